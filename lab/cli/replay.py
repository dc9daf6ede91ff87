"""`lab replay`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from lab.cli import flags, repeated_flags
from lab.cli.flags import say
from lab.errors import LabError


class ReplayCommand(repeated_flags.Command):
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
    fault: flags.Faults = None,
    strict: flags.Strict = False,
    keep_going: Annotated[
        bool, Option("--keep-going", help="After a miss, go on, to show every difference.")
    ] = False,
    update: Annotated[
        bool, Option("--update", help="Accept changed requests, and keep the replies.")
    ] = False,
    upstream: Annotated[
        list[str] | None,
        Option(metavar="[DIALECT=]URL", help="With --update, record what has changed."),
    ] = None,
) -> None:
    """Replay a program against traces; with no program, replay the built-in harness."""
    from lab.cli import foreground
    from lab.provider.proxied import Proxied
    from lab.provider.replayed import ReplayOptions
    from lab.provider.scope import Scope
    from lab.provider.server import Server
    from lab.script import load

    command = context.meta["command"]
    if upstream and not update:
        raise LabError("--upstream changes the trace, so it needs --update too")
    if not command and (update or keep_going or fault):
        raise LabError("name the program to replay, as in: lab replay TRACE --update -- COMMAND")
    options = ReplayOptions(
        schedule=load.schedule(fault or ()), strict=strict, keeps_going=keep_going, updates=update
    )
    code = 0
    for path in traces:
        if command:
            tracing = foreground.tracing(path if update else None, ignore, redact, max_requests)
            scope = Scope.of_recording(
                path, tracing, options, Proxied(upstream) if upstream else None
            )
            outcome = foreground.run_program(Server(), scope, command, timeout)
        else:
            outcome = _replay_harness(path, ignore or [])
        code = code or outcome
    raise typer.Exit(code)


def _replay_harness(path: Path, ignore: list[str]) -> int:
    from lab.harness.replay import divergence
    from lab.trace.format import files
    from lab.trace.matching.ignore import Ignore

    trace = files.read(path)
    problem = divergence(trace, Ignore([*trace.header.ignore, *ignore]))
    say(
        f"FAIL {problem}"
        if problem
        else f"ok   {path}: the same decisions in {len(trace.events)} events"
    )
    return int(bool(problem))
