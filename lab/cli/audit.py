"""`lab audit`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from lab.cli import flags
from lab.cli.flags import say_json


def audit(
    command: flags.Command,
    workspace: flags.Workspace = None,
    tools: Annotated[
        Path | None, Option(metavar="FILE", help="YAML that names the agent's file tools.")
    ] = None,
    only: Annotated[list[str] | None, Option(metavar="PROBE,...", help="Run just these.")] = None,
    skip: Annotated[list[str] | None, Option(metavar="PROBE,...", help="Leave these out.")] = None,
    jobs: flags.Jobs = 4,
    timeout: flags.Timeout = 20,
    junit: flags.JUnit = None,
    html: flags.Html = None,
    as_json: flags.Json = False,
    vendor: flags.Vendors = None,
    shell: Annotated[
        bool,
        Option(
            "--shell", help="Run ls, cat and rm on the audit's own files, by the agent's shell."
        ),
    ] = False,
    baseline: flags.Baseline = None,
    update: flags.UpdateBaseline = False,
) -> None:
    """Put any agent through the ways in which providers and models fail.

    Exits 1 if a probe fails, and 3 if the agent cannot finish a plain task.
    """
    from lab.audit import runner
    from lab.dialects import vendors
    from lab.observe import baseline as baselines
    from lab.plumbing import process
    from lab.report import pages, scorecard, terminal
    from lab.trace.format import files

    process.interrupt_on_termination()
    names = runner.chosen(only or (), skip or ())
    flags.check_reports(junit, html, baseline)
    known = baselines.read(baseline, "audit", update)
    insisted = names if baseline else runner.named(only or ())
    plan = runner.Plan(
        command,
        workspace,
        tools,
        timeout or 20,
        jobs or 1,
        vendors.checked(vendor or ()),
        shell,
        insisted,
    )
    with terminal.progress("probes", len(names)) as advance:
        findings = runner.audit(plan, names, advance)
    failed = [each.name for each in findings if each.verdict == "fail"]
    fixed = [each.name for each in findings if each.name in known and each.verdict == "pass"]
    has_begun = findings[0].verdict == "pass"
    if baseline and update and has_begun:
        known = {name: [] for name in (*known, *failed) if name not in fixed}
        baselines.write(baseline, "audit", known)
    # The files come first, since whatever reads the output may not wait for all of it.
    if junit:
        files.write(
            junit,
            scorecard.junit([each.as_known() if each.name in known else each for each in findings]),
        )
    if html:
        files.write(html, pages.audit_page(findings, plan.shown_command).encode())
    if as_json:
        say_json(
            {"probes": findings}
            | ({"known": sorted({*known} & {*failed}), "fixed": fixed} if baseline else {})
        )
    else:
        terminal.print_scorecard(findings)
        for label, listed in (
            ("known", [name for name in failed if name in known]),
            ("fixed", fixed),
        ):
            if listed:
                flags.say(f"{label}: {', '.join(listed)}")
    raise typer.Exit(int(bool({*failed} - {*known})) if has_begun else 3)
