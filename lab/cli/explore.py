"""`lab explore`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from lab.cli import flags, searching
from lab.errors import LabError


def explore(
    words: Annotated[
        list[str],
        Argument(metavar="SCRIPT|TRACE -- COMMAND...", help="The happy path, and the agent."),
    ],
    workspace: Annotated[
        Path | None, Option(metavar="DIR", help="Each run starts in a copy of this folder.")
    ] = None,
    check: Annotated[
        str, Option(metavar="COMMAND", help="Looks at the world after each run. Gets LAB_EXIT.")
    ] = "",
    resume: Annotated[
        str, Option(metavar="COMMAND", help="Also kill the agent, and carry on with this.")
    ] = "",
    depth: Annotated[int, Option(min=1, max=10, help="The most faults in one run.")] = 1,
    runs: Annotated[int, Option(min=1, max=100_000, help="The most combinations to try.")] = 500,
    seed: Annotated[int, Option(help="Chooses the sample of combinations.")] = 0,
    fault: Annotated[
        list[str] | None, Option(metavar="KIND,...", help="Try only these. Repeatable.")
    ] = None,
    case: Annotated[
        Path | None, Option(metavar="FILE", help="Run one case file, in place of a script.")
    ] = None,
    cases: Annotated[Path, Option(metavar="DIR", help="Where case files go.")] = Path("lab-cases"),
    baseline: flags.Baseline = None,
    update: flags.UpdateBaseline = False,
    strict: flags.Strict = False,
    vendor: flags.Vendors = None,
    jobs: flags.Jobs = None,
    scheduler: flags.Scheduler = None,
    timeout: flags.Timeout = None,
    junit: flags.JUnit = None,
    html: flags.Html = None,
    as_json: flags.Json = False,
) -> None:
    """Break an agent's happy path in every way, and keep each bug as a file.

    Exits 1 on a finding, and 3 if the run with no fault fails.
    """
    import os
    import sys

    from lab.checking.baseline import Baseline
    from lab.checking.events import Report
    from lab.checking.explore import reports, schedules
    from lab.checking.explore.search import CannotExplore, SearchOptions
    from lab.checking.explore.session import Session
    from lab.checking.rules import RULES
    from lab.checking.runners.process import Program
    from lab.dialects import vendors
    from lab.plumbing import process
    from lab.redaction.credentials import masked_command
    from lab.trace.format import files

    process.interrupt_on_termination()
    after_dashes = (
        len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else len(words) - (not case)
    )
    sources, command = words[: len(words) - after_dashes], words[len(words) - after_dashes :]
    if len(sources) != (not case) or not command:
        raise LabError(
            "write `lab explore SCRIPT -- COMMAND` or `lab explore --case FILE -- COMMAND`"
        )
    only = flags.names(fault)
    schedules.check_names(only)
    if "kill" in only and not resume:
        raise LabError("--fault kill needs --resume COMMAND")
    if case and (only or baseline or depth > 1):
        raise LabError("--case runs its own faults, so it takes no --fault, --depth or --baseline")
    if workspace and not workspace.is_dir():
        raise LabError(f"the workspace {workspace} is not a folder")
    if scheduler and not workspace:
        raise LabError("--scheduler needs --workspace DIR, since runs go on at the same time")
    flags.check_reports(junit, html, baseline)
    program = Program(
        command, timeout or 0, vendors.checked(vendor or ()), workspace, check, resume
    )
    options = SearchOptions(depth, runs, seed, only, bool(resume), strict)
    session = Session(program, options, jobs or os.cpu_count() or 1, scheduler)

    def write_files(report: Report) -> None:
        if junit:
            rules = [rule for rule in RULES if rule != "check" or check]
            files.write(junit, reports.as_junit(report, rules))
        if html:
            files.write(html, reports.as_page(report, masked_command(command)).encode())

    if case:
        events = session.run_case(case)
    else:
        events = session.explore(sources[0], cases, Baseline(baseline, "explore", update))
    try:
        report = searching.follow(events, write_files, None if as_json else reports.print_event)
    except CannotExplore as error:
        flags.log(f"lab: {error}")
        raise typer.Exit(3) from None
    if as_json:
        flags.say_json(reports.as_json(report))
    raise typer.Exit(int(not update and any(not each.is_known for each in report.findings)))
