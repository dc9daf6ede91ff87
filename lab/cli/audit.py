"""`lab audit`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from lab.cli import flags
from lab.cli.flags import say_json
from lab.errors import LabError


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
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None,
    html: flags.Html = None,
    as_json: flags.Json = False,
    vendor: flags.Vendors = None,
) -> None:
    """Put any agent through the ways in which providers and models fail.

    Exits 1 if a probe fails, and 3 if the agent cannot finish a plain task.
    """
    from lab import process
    from lab.audit import runner
    from lab.dialects import vendors
    from lab.report import pages, scorecard, terminal
    from lab.trace import files

    process.interrupt_on_termination()
    names = runner.chosen(only or (), skip or ())
    for path in filter(None, (junit, html)):
        files.check_report_target(path)
    if junit and html and junit.resolve() == html.resolve():
        raise LabError("--junit and --html name the same file")
    plan = runner.Plan(
        command, workspace, tools, timeout or 20, jobs or 1, vendors.checked(vendor or ())
    )
    with terminal.progress("probes", len(names)) as advance:
        findings = runner.audit(plan, names, advance)
    if as_json:
        say_json({"probes": findings})
    else:
        terminal.print_scorecard(findings)
    if junit:
        files.write(junit, scorecard.junit(findings))
    if html:
        files.write(html, pages.audit_page(findings, plan.shown_command).encode())
    if findings[0].verdict != "pass":
        raise typer.Exit(3)
    raise typer.Exit(int(any(each.verdict == "fail" for each in findings)))
