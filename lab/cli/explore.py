"""`lab explore`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from lab.cli import flags, searching
from lab.errors import LabError

_INTERRUPTED = 130


def explore(
    words: Annotated[
        list[str] | None,
        Argument(metavar="[SCRIPT|TRACE] -- COMMAND...", help="The happy path, and the agent."),
    ] = None,
    workspace: Annotated[
        Path | None, Option(metavar="DIR", help="Each run starts in a copy of this folder.")
    ] = None,
    check: Annotated[
        list[str] | None,
        Option(metavar="COMMAND", help="Looks at the world after each run. Repeatable."),
    ] = None,
    resume: Annotated[
        str, Option(metavar="COMMAND", help="Also kill the agent, and carry on with this.")
    ] = "",
    depth: Annotated[int, Option(min=1, max=10, help="The most faults in one run.")] = 1,
    runs: Annotated[int, Option(min=1, max=100_000, help="The most combinations to try.")] = 500,
    seed: Annotated[int, Option(help="Chooses the sample of combinations.")] = 0,
    fault: Annotated[
        list[str] | None,
        Option(metavar="KIND,...", help="Only these kinds, or faults, variations or missteps."),
    ] = None,
    call: flags.Call = None,
    case: Annotated[
        list[Path] | None,
        Option(metavar="FILE|DIR", help="Run these cases, in place of a script. Repeatable."),
    ] = None,
    cases: Annotated[Path, Option(metavar="DIR", help="Where case files go.")] = Path("lab-cases"),
    baseline: flags.Baseline = None,
    update: Annotated[
        bool, Option("--update", help="Write the baseline, or a stale case's reference run.")
    ] = False,
    fail_on: Annotated[
        Literal["finding", "warning"], Option(help="The least that makes it exit 1.")
    ] = "finding",
    max_time: Annotated[float | None, flags.seconds("End the search after this long.")] = None,
    strict: flags.Strict = False,
    vendor: flags.Vendors = None,
    jobs: flags.Jobs = None,
    scheduler: flags.Scheduler = None,
    cold: flags.Cold = False,
    timeout: flags.Timeout = None,
    junit: flags.JUnit = None,
    html: flags.Html = None,
    as_json: flags.Json = False,
) -> None:
    """Break an agent's happy path in every way, and keep each bug as a file.

    Exits 1 on a finding, and 3 if the run with no fault fails or a case is stale.
    """
    import os
    import sys

    from lab.checking.baseline import Baseline
    from lab.checking.events import Report
    from lab.checking.explore import reports, schedules
    from lab.checking.explore.happy_path import CannotExplore
    from lab.checking.explore.search import SearchOptions
    from lab.checking.explore.session import Session
    from lab.checking.rules import RULES
    from lab.checking.runners.program import Program
    from lab.dialects import vendors
    from lab.plumbing import process
    from lab.trace.format import files

    words = words or []
    has_dashes = "--" in sys.argv
    start = len(words) - len(sys.argv[sys.argv.index("--") + 1 :]) if has_dashes else int(not case)
    sources, command = words[:start], words[start:]
    if len(sources) > (not case) or not (words or case):
        raise LabError("write `lab explore [SCRIPT] -- COMMAND` or `lab explore --case FILE`")
    only = flags.names(fault)
    schedules.check_names(only)
    if case and (only or baseline or depth > 1):
        raise LabError("--case runs its own faults, so it takes no --fault, --depth or --baseline")
    flags.check_reports(junit, html, baseline)
    checks = [each for each in check or () if each]
    session = Session(
        Program(
            command,
            timeout or 0,
            vendors.checked(vendor or ()),
            workspace,
            checks,
            resume,
            is_cold=cold,
        ),
        SearchOptions(depth, runs, seed, only, strict=strict, may_call=flags.names(call)),
        jobs or os.cpu_count() or 1,
        scheduler,
        max_time,
        fail_on == "warning",
    )
    process.on_interrupt(session.interrupt)

    def write_files(report: Report) -> None:
        if junit:
            rules = [rule for rule in RULES if rule != "check" or session.program.checks]
            files.write(junit, reports.as_junit(report, rules, session.fails_on_warnings))
        if html:
            files.write(html, reports.as_page(report, session.program.shown).encode())

    if case:
        events = session.run_cases(case, update)
    else:
        events = session.explore("".join(sources), cases, Baseline(baseline, "explore", update))
    events = searching.or_no_result(events, "explore", junit, html)
    try:
        report = searching.follow(events, write_files, None if as_json else reports.print_event)
    except CannotExplore as error:
        flags.log(f"lab: {error}")
        raise typer.Exit(_INTERRUPTED if session.is_interrupted else 3) from None
    if as_json:
        flags.say_json(
            reports.as_json(report) | ({"script": session.drafted} if session.drafted else {})
        )
    codes = {each.exit for each in report.cases}
    gating = report.findings + report.warnings * session.fails_on_warnings
    if 1 in codes or not (update or all(each.is_known for each in gating)):
        raise typer.Exit(1)
    has_no_reference = not (report.steps or report.cases or gating)
    raise typer.Exit(
        _INTERRUPTED if session.is_interrupted else 3 * (3 in codes or has_no_reference)
    )
