"""`lab audit`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from lab.cli import flags, searching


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
    call: flags.Call = None,
    shell: Annotated[
        bool,
        Option(
            "--shell", help="Run ls, cat and rm on the audit's own files, by the agent's shell."
        ),
    ] = False,
    cold: flags.Cold = False,
    baseline: flags.Baseline = None,
    update: flags.UpdateBaseline = False,
) -> None:
    """Put any agent through the ways in which providers and models fail.

    Exits 1 if a probe fails, and 3 if the agent cannot finish a plain task.
    """
    import signal

    from lab.checking.audit import reports, session
    from lab.checking.baseline import Baseline
    from lab.checking.events import Report
    from lab.checking.runners.program import Program
    from lab.dialects import vendors
    from lab.plumbing import process
    from lab.redaction.credentials import masked_command
    from lab.trace.format import files

    process.on_interrupt(lambda: signal.default_int_handler(signal.SIGINT, None))
    names = session.chosen(flags.names(only), flags.names(skip))
    flags.check_reports(junit, html, baseline)
    program = Program(command, timeout or 20, vendors.checked(vendor or ()), is_cold=cold)
    work = session.Audit(
        program, workspace, tools, shell, names if baseline or only else (), flags.names(call)
    )

    def write_files(report: Report) -> None:
        if junit:
            files.write(junit, reports.as_junit(report))
        if html:
            files.write(html, reports.as_page(report, masked_command(command)).encode())

    events = work.run(names, jobs or 1, Baseline(baseline, "audit", update))
    events = searching.or_no_result(events, "audit", junit, html)
    report = searching.follow(events, write_files, None if as_json else reports.print_event)
    if as_json:
        flags.say_json(reports.as_json(report, bool(baseline)))
    is_failed = any(e.verdict == "fail" and not e.is_known for e in report.findings)
    raise typer.Exit(int(is_failed) if report.findings[0].verdict == "pass" else 3)
