"""Results in a terminal. What came from a trace or an agent is printed as text, never as markup."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table as Grid
from rich.text import Text

from lab.billing.prices import dollars
from lab.errors import clip
from lab.report.table import Table
from lab.trace.format import events
from lab.trace.format.exchanges import Trace
from lab.trace.views import summary

_WIDEST = 100
_RULED = box.Box("    \n    \n ── \n    \n    \n    \n    \n    \n")


def _console() -> Console:
    console = Console(highlight=False)
    console.width = min(console.width, _WIDEST)
    return console


def _text(words: str, style: str = "") -> Text:
    return Text(summary.printable(words), style)


def print_table(table: Table) -> None:
    console = _console()
    grid = Grid(box=_RULED, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    cells = table.cells()
    for index, column in enumerate(table.columns):
        widest = max((len(row[index]) for row in cells), default=0)
        is_prose = widest > 14 and any(" " in row[index] for row in cells)
        grid.add_column(
            column.heading,
            justify="right" if table.is_numeric(column) else "left",
            overflow="fold",
            no_wrap=not is_prose,
        )
    for row in cells:
        grid.add_row(*map(_text, row))
    console.print(_text(table.name, "bold") + _text(f": {table.title}"))
    console.print(grid)
    console.print(_text(table.shows, "italic"), end="\n\n")


def print_trace(trace: Trace) -> None:
    console = _console()
    guesses = trace.guesses()
    has_children = len({event.run_id for event in trace.events}) > 1
    for event, words in summary.lines(trace, lambda text: clip(text, 160)):
        if isinstance(event, events.Turn) and not event.discarded:
            continue
        if isinstance(event, events.Response):
            if event.usage:
                words += f" ({event.usage.input:,} in, {event.usage.output:,} out"
                cost = event.cost_usd
                words += ")" if cost is None else f", {dollars(cost, event.request in guesses)})"
            words += "".join(f" [{note}]" for note in event.notes)
        run = f"{event.run_id.replace(trace.header.run_id, 'r0', 1):<5}" if has_children else ""
        console.print(_text(f"{run}{event.type:<17} ", "bold") + _text(words), soft_wrap=True)
    console.print(_text(f"\n{trace.bill()}"), soft_wrap=True)


def print_line(words: str, style: str = "") -> None:
    _console().print(_text(words, style), soft_wrap=True)


def print_columns(rows: Sequence[tuple[str, str, str, str]]) -> None:
    """Each row is the style of its first cell, two short cells, and prose."""
    grid = Grid(box=None, show_header=False, pad_edge=False)
    for is_prose in (False, False, True):
        grid.add_column(overflow="fold", no_wrap=not is_prose)
    for style, first, second, prose in rows:
        grid.add_row(_text(first, style), _text(second), _text(prose))
    _console().print(grid, "")


def print_block(title: str, style: str, lines: Mapping[str, str]) -> None:
    console = _console()
    console.print(_text(title, style))
    for label, text in lines.items():
        if text.startswith("lab "):  # a command must stay on one line, to be copied
            console.print(_text(f"  {label:<5}  ", "dim") + _text(text), soft_wrap=True)
        else:
            grid = Grid.grid(padding=(0, 2, 0, 0))
            grid.add_column(no_wrap=True)
            grid.add_column(overflow="fold")
            grid.add_row(_text(f"  {label:<5}", "dim"), _text(text))
            console.print(grid)
    console.print()


@contextlib.contextmanager
def progress_bar(what: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on stderr, where that is a terminal. It is told how many are done, of how many."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task(what, total=0)
        yield lambda done, total: bar.update(task, total=total, completed=done)


@contextlib.contextmanager
def progress(what: str, total: int) -> Iterator[Callable[[], None]]:
    with progress_bar(what) as show:
        done = itertools.count(1)
        show(0, total)
        yield lambda: show(next(done), total)
