"""Commands that read traces: show, diff and script."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

from lab.cli import flags
from lab.cli.flags import log, say

if TYPE_CHECKING:
    from lab.trace.record import Trace

TraceFile = Annotated[Path, Argument(metavar="TRACE", help="A trace, or the id of a run.")]


def _read(path: Path) -> "Trace":
    """A trace, or the trace of the run with that id."""
    from lab.trace import files

    of_run = Path(".lab/runs", path.name, "trace.jsonl")
    return files.read(of_run if not os.path.exists(path) and os.path.exists(of_run) else path)


def show(trace: TraceFile, html: flags.Html = None) -> None:
    """Read a trace, in the terminal or as a web page."""
    from lab.trace import files

    recorded = _read(trace)
    if html:
        from lab.report import pages

        files.write(html, pages.trace_page(recorded).encode())
        log(f"wrote {html}")
    else:
        from lab.report import terminal

        terminal.print_trace(recorded)


def diff(
    old: Annotated[Path, Argument(metavar="A")],
    new: Annotated[Path, Argument(metavar="B")],
    ignore: flags.Ignore = None,
) -> None:
    """Compare two traces. Exits 1 if they differ."""
    from lab.billing.prices import dollars
    from lab.trace.diff import divergence

    traces = _read(old), _read(new)
    problem = divergence(*traces, ignore or ())
    was, now = (each.bill() for each in traces)
    say(f"First divergence: {problem}\n" if problem else "The traces are the same.\n")
    for name in ("turns", "input_tokens", "cached_tokens", "output_tokens"):
        a, b = getattr(was, name), getattr(now, name)
        say(f"{name.replace('_', ' '):<14}{a:>12,} -> {b:<12,} {b - a:+,}")
    change = f"{'+' if now.usd >= was.usd else ''}{dollars(now.usd - was.usd)}"
    say(f"{'cost':<14}{dollars(was.usd):>12} -> {dollars(now.usd):<12} {change}")
    raise typer.Exit(int(bool(problem)))


def script(trace: TraceFile) -> None:
    """Turn a trace into a script, on stdout."""
    from lab.report.as_script import as_script

    sys.stdout.buffer.write(as_script(_read(trace)).encode())
