"""`lab tables`."""

from typing import Annotated

from typer import Argument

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

    if html:
        files.check_report_target(html)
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
