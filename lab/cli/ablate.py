"""`lab ablate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lab.cli import flags
from lab.cli.flags import say_json


def ablate(
    study: Annotated[
        Path | None, Argument(metavar="[STUDY]", help="A YAML study. Else, the built-in one.")
    ] = None,
    failures: Annotated[bool, Option("--failures", help="Say why each trial failed.")] = False,
    jobs: flags.Jobs = None,
    scheduler: flags.Scheduler = None,
    as_json: flags.Json = False,
) -> None:
    """Measure what one harness component is worth."""
    from lab.report import terminal
    from lab.studies.ablation import figures, runner
    from lab.studies.ablation.study import load_study, unused_faults

    loaded = load_study(study)
    for warning in unused_faults(loaded):
        flags.log(f"lab warning: {warning}")
    with terminal.progress("trials", loaded.size) as advance:
        outcomes = runner.run(loaded, jobs, scheduler, advance)
    made = figures.tables(loaded, outcomes)
    if as_json:
        listed = {"failures": figures.failures(outcomes)} if failures else {}
        say_json({table.name: table.rows for table in made} | listed)
    elif failures:
        flags.say(figures.describe_failures(outcomes))
    else:
        for table in made:
            terminal.print_table(table)
