"""`lab diff`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from lab.cli import flags
from lab.cli.flags import say


def diff(
    old: Annotated[Path, Argument(metavar="A")],
    new: Annotated[Path, Argument(metavar="B")],
    ignore: flags.Ignore = None,
) -> None:
    """Compare two traces. Exits 1 if they differ."""
    from lab.billing.prices import dollars
    from lab.trace.matching.diff import divergences

    traces = flags.read_trace(old), flags.read_trace(new)
    found = divergences(*traces, ignore or ())
    was, now = (each.bill() for each in traces)
    say(
        "First divergence: " + "\n\nAlso: ".join(found) + "\n"
        if found
        else "The traces are the same.\n"
    )
    for name in ("turns", "input_tokens", "cached_tokens", "output_tokens"):
        a, b = getattr(was, name), getattr(now, name)
        say(f"{name.replace('_', ' '):<14}{a:>12,} -> {b:<12,} {b - a:+,}")
    change = f"{'+' if now.usd >= was.usd else ''}{dollars(now.usd - was.usd)}"
    say(f"{'cost':<14}{dollars(was.usd):>12} -> {dollars(now.usd):<12} {change}")
    for trace, bill in zip(traces, (was, now), strict=True):
        if bill.guessed:
            say(f"The cost of {trace.name} is a guess: {next(iter(trace.guesses().values()))}.")
    raise typer.Exit(int(bool(found)))
