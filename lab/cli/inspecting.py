"""Commands that read traces: show, diff and script."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from lab.cli import flags
from lab.cli.flags import log, say

TraceFile = Annotated[Path, Argument(metavar="TRACE")]


def show(trace: TraceFile, html: flags.Html = None) -> None:
    """Read a trace, in the terminal or as a web page."""
    from lab.trace import files

    recorded = files.read(trace)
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
    from lab.trace import files
    from lab.trace.diff import divergence

    traces = files.read(old), files.read(new)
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
    from lab.trace import files

    sys.stdout.buffer.write(as_script(files.read(trace)).encode())
