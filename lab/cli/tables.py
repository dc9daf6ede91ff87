"""`lab tables`."""

from collections.abc import Iterable
from typing import Annotated

from typer import Argument, Context

from lab.cli import flags
from lab.cli.flags import log, say_json


def tables(
    context: Context,
    names: Annotated[
        list[str] | None, Argument(metavar="[NAME]...", help="Else, all but crashes and live.")
    ] = None,
    model: flags.Model = None,
    html: flags.Html = None,
    as_json: flags.Json = False,
) -> None:
    """Run the experiments, and print the cost and exit tables."""
    from lab.report import terminal
    from lab.report.table import Table
    from lab.studies.tables import catalog
    from lab.trace.format import files

    source = context.get_parameter_source("model")  # LLM_MODEL may be set for other commands
    if source and source.name == "COMMANDLINE" and set(names or ()) != {"live"}:
        flags.report("warning: --model applies only to `live`; the other tables use a script")
    made: Iterable[Table] = catalog.run(names or (), model)
    if html:  # the page comes first, since whatever reads the output may not wait for all of it
        from lab.report import pages

        files.check_report_target(html)
        made = list(made)
        files.write(html, pages.tables_page(made).encode())
        log(f"wrote {html}")
    if as_json:
        say_json({table.name: table.rows for table in made})
    else:
        for table in made:
            terminal.print_table(table)
