"""Flags that several commands take. One meaning has one name."""

import gc
import math
import os
import sys
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from lab.errors import LabError

if TYPE_CHECKING:
    from lab.trace.format import exchanges

SCRIPT_HELP = "A built-in name, a YAML file, a folder of them, or file.py:function."
PORT = 8400
MAX_REQUESTS = 1000


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < 1e9:
        raise typer.BadParameter(f"{text!r} is not a positive number of seconds")
    return value


def usd(text: str) -> Decimal:
    try:
        if 0 <= (value := Decimal(text.removeprefix("$"))) < 10**9:
            return value
    except InvalidOperation:
        pass
    raise typer.BadParameter(f"{text!r} is not an amount in dollars, such as 0.05")


def _cap(text: str) -> str:
    if text.lower() == "none" or (text.isascii() and text.isdecimal() and len(text) < 10):
        return text.lower()
    raise typer.BadParameter(f"{text!r} is neither a whole number nor 'none'")


def _rate(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise typer.BadParameter(f"{text!r} is not between 0 and 1")
    return float(text)


def seconds(what: str) -> object:
    return Option(parser=number, metavar="SECONDS", help=what)


Command = Annotated[list[str], Argument(metavar="-- COMMAND...", help="The program to run.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained web page.")]
Trace = Annotated[Path | None, Option(metavar="FILE", help="Write the trace here.")]
TraceArgument = Annotated[Path, Argument(metavar="TRACE", help="A trace, or the id of a run.")]
Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, help="The port; 0 picks a free one.")]
Faults = Annotated[
    list[str] | None,
    Option("--fault", metavar="TURN:KIND", help="Lay a fault over a turn, or 'all'. Repeatable."),
]
Chaos = Annotated[
    float,
    Option(parser=_rate, metavar="RATE", help="Give this share of attempts a transient fault."),
]
Seed = Annotated[int, Option(help="The seed of --chaos.")]
Lenient = Annotated[bool, Option("--lenient", help="Warn of a bad transcript; do not refuse it.")]
Strict = Annotated[bool, Option("--strict", help="All that is written must be played.")]
Vendors = Annotated[
    list[str] | None,
    Option(
        "--vendor",
        metavar="NAME",
        help="Also point this vendor's SDKs at the lab: azure, gemini or converse.",
    ),
]
Cache = Annotated[bool, Option("--cache", help="Simulate the prompt cache.")]
Timeout = Annotated[float | None, seconds("Stop the program after this long.")]
MaxRequests = Annotated[int, Option(min=1, help="Stop the program after this many requests.")]
Ignore = Annotated[
    list[str] | None,
    Option(
        metavar="RULE",
        help="A JSON path ($.metadata), a regex, or a preset such as timestamps. Repeatable.",
    ),
]
Redact = Annotated[list[str] | None, Option(metavar="REGEX", help="Mask this too. Repeatable.")]
Mcp = Annotated[
    list[str] | None,
    Option(metavar="NAME=COMMAND|URL", help="Offer the tools of this MCP server. Repeatable."),
]
JUnit = Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")]
Baseline = Annotated[
    Path | None, Option(metavar="FILE", help="Fail only on a finding that is not in this file.")
]
UpdateBaseline = Annotated[bool, Option("--update", help="Write the findings to the baseline.")]
Call = Annotated[
    list[str] | None,
    Option(metavar="TOOL,...", help="The agent's tools that the model may call, or all."),
]
Cold = Annotated[bool, Option("--cold", help="Start each run afresh, and fork none.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")]
Workspace = Annotated[Path | None, Option(metavar="DIR", help="The folder that the tools work in.")]
Model = Annotated[str | None, Option(envvar="LLM_MODEL", help="The name of the model.")]
MaxTurns = Annotated[
    str | None, Option(parser=_cap, metavar="N|none", help="The run's turn cap; 20 at the start.")
]
Budget = Annotated[Decimal | None, Option(parser=usd, metavar="USD", help="The run's budget.")]
Jobs = Annotated[int | None, Option(min=1, max=256, help="How many to run at once.")]


def names(given: list[str] | None) -> list[str]:
    """The values of a flag that can be repeated, and that takes several with commas between."""
    return [name.strip() for each in given or () for name in each.split(",")]


def say(text: str) -> None:
    """A result, on stdout."""
    from lab.trace.views.summary import printable

    print(printable(text), flush=True)


def log(text: str) -> None:
    """Progress, on stderr."""
    from lab.trace.views.summary import printable

    print(printable(text), file=sys.stderr, flush=True)


def report(problem: str) -> None:
    """An error or warning of a scope, as it arises."""
    log(f"lab {problem}")


def say_json(value: object) -> None:
    import msgspec

    from lab.plumbing.jsontext import encode

    sys.stdout.buffer.write(msgspec.json.format(encode(value)) + b"\n")
    sys.stdout.flush()


def read_trace(path: Path) -> "exchanges.Trace":
    """A trace, or the trace of the run with that id."""
    from lab.trace.format import files

    # The command ends soon and makes few cycles. Looking for them would walk every long history.
    gc.disable()
    of_run = Path(".lab/runs", path.name, "trace.jsonl")
    return files.read(of_run if not os.path.exists(path) and os.path.exists(of_run) else path)


def check_reports(junit: Path | None, html: Path | None, baseline: Path | None) -> None:
    """Refuses a file that cannot be written before the work is done, and not after."""
    from lab.trace.format import files

    for path in filter(None, (junit, html)):
        files.check_report_target(path)
    given = [path.resolve() for path in (junit, html, baseline) if path]
    if len(set(given)) < len(given):
        raise LabError("two of --junit, --html and --baseline name the same file")
