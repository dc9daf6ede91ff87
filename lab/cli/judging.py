"""Commands that run experiments and report on them: tables, audit and ablate."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from lab.cli import flags
from lab.cli.flags import log, say_json


def tables(
    names: Annotated[
        list[str] | None, Argument(metavar="[NAME]...", help="Else, all but crashes and live.")
    ] = None,
    model: flags.Model = None,
    html: flags.Html = None,
    as_json: flags.Json = False,
) -> None:
    """Run the experiments, and print the cost and exit tables."""
    from lab.experiments import catalog
    from lab.report import terminal
    from lab.trace import files

    made = []
    for table in catalog.run(names or (), model):
        made.append(table)
        if not as_json:
            terminal.print_table(table)
    if as_json:
        say_json({table.name: table.rows for table in made})
    if html:
        from lab.report import pages

        files.write(html, pages.tables_page(made).encode())
        log(f"wrote {html}")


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
) -> None:
    """Put any agent through the ways in which providers and models fail.

    Exits 1 if a probe fails, and 3 if the agent cannot finish a plain task.
    """
    from lab import process
    from lab.audit import runner
    from lab.report import pages, scorecard, terminal
    from lab.trace import files

    process.interrupt_on_termination()
    names = runner.chosen(only or (), skip or ())
    for path in filter(None, (junit, html)):
        files.check_writable(path)
    plan = runner.Plan(command, workspace, tools, timeout or 20, jobs or 1)
    with terminal.progress("probes", len(names)) as advance:
        findings = runner.audit(plan, names, advance)
    if as_json:
        say_json({"probes": findings})
    else:
        terminal.print_scorecard(findings)
    if junit:
        files.write(junit, scorecard.junit(findings))
    if html:
        files.write(html, pages.audit_page(findings, command).encode())
    if findings[0].verdict != "pass":
        raise typer.Exit(3)
    raise typer.Exit(int(any(each.verdict == "fail" for each in findings)))


def ablate(
    study: Annotated[
        Path | None, Argument(metavar="[STUDY]", help="A YAML study. Else, the built-in one.")
    ] = None,
    failures: Annotated[bool, Option("--failures", help="Say why each trial failed.")] = False,
    jobs: flags.Jobs = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the trials on this Dask cluster.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Measure what one harness component is worth."""
    from lab.ablation import figures, runner
    from lab.ablation.study import load_study
    from lab.report import terminal

    loaded = load_study(study)
    with terminal.progress("trials", loaded.size) as advance:
        outcomes = runner.run(loaded, jobs, scheduler, advance)
    made = figures.tables(loaded, outcomes)
    if as_json:
        listed = {"failures": figures.failures(outcomes)} if failures else {}
        say_json({table.name: table.rows for table in made} | listed)
    elif failures:
        flags.say(figures.failures_in_words(outcomes))
    else:
        for table in made:
            terminal.print_table(table)
