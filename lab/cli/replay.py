"""`lab replay`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument
from typer.core import TyperCommand

from lab.cli import flags
from lab.cli.flags import say


class ReplayCommand(TyperCommand):
    """Keeps what follows `--` apart from the traces, which the parser alone would not."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:  # typer keeps its Context private
        at = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[at + 1 :]
        return super().parse_args(ctx, args[:at])


def replay(
    context: typer.Context,
    traces: Annotated[list[Path], Argument(metavar="TRACE... [-- COMMAND...]")],
    ignore: flags.Ignore = None,
    redact: flags.Redact = None,
    timeout: flags.Timeout = None,
    max_requests: flags.MaxRequests = flags.MAX_REQUESTS,
) -> None:
    """Replay a program against traces; with no program, replay the built-in harness."""
    from lab.cli import foreground
    from lab.provider.scope import Scope, Tracing
    from lab.provider.server import Server

    tracing = Tracing(
        ignore=ignore or (), redact=redact or (), max_requests=max_requests, report=flags.report
    )
    code = 0
    for path in traces:
        if command := context.meta["command"]:
            scope = Scope.of_recording(path, tracing)
            outcome = foreground.run_program(Server(), scope, command, timeout)
        else:
            outcome = _replay_harness(path, ignore or [])
        code = code or outcome
    raise typer.Exit(code)


def _replay_harness(path: Path, ignore: list[str]) -> int:
    from lab.harness.replay import divergence
    from lab.trace import files
    from lab.trace.ignore import Ignore

    trace = files.read(path)
    problem = divergence(trace, Ignore([*trace.header.ignore, *ignore]))
    say(
        f"FAIL {problem}"
        if problem
        else f"ok   {path}: the same decisions in {len(trace.events)} events"
    )
    return int(bool(problem))
