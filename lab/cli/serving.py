"""Commands that put a provider behind a base URL: serve, exec, record and replay."""

import gc
import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from lab.cli import flags
from lab.cli.flags import log, say
from lab.errors import LabError

if TYPE_CHECKING:
    from lab.provider.session import Session

_SCRIPT = "A built-in name, a YAML file, a folder of them, or file.py:function."
_PORT = 8400
_MAX_REQUESTS = 1000


def _session(host: str = "127.0.0.1", port: int = 0, max_requests: int | None = None) -> "Session":
    from lab.provider.server import Server
    from lab.provider.session import Session, idle_site

    server = Server(idle_site(), host, port)
    return Session(server, max_requests=max_requests, report=lambda text: log(f"lab {text}"))


def _serve_until_stopped(session: "Session") -> None:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    say(session.server.base_url)
    gc.freeze()  # what was loaded so far need never be scanned again
    gc.set_threshold(50_000)  # the caches grow all the time, and hold no cycles
    gc.enable()
    with session.server:
        stop.wait()
        had_file = session.site.log.file is not None or not session.site.log.is_recording
        if note := session.close():
            log(f"lab: {note}")
    if not had_file:
        raise typer.Exit(2)


def _run_child(
    session: "Session", command: list[str], timeout: float | None, real_keys: bool = False
) -> int:
    from lab import process
    from lab.provider.session import NO_REQUEST

    process.interrupt_on_termination()
    with session.server:
        try:
            ended = session.run(command, timeout=timeout, real_keys=real_keys)
        except (KeyboardInterrupt, LabError):
            if (note := session.close(whole=False)) and session.site.requests:
                log(f"lab: {note}")
            raise
        note = session.close(whole=not (ended.stopped and real_keys))
    problems = session.problems()
    lines = [f"lab error: {each}" for each in problems if each not in session.site.log.errors]
    if ended.stopped:
        lines.append(f"lab: the program was stopped: {ended.stopped}")
    if not session.site.requests:
        lines.append(f"lab warning: {NO_REQUEST}. Does the program read OPENAI_BASE_URL?")
    lines += [f"lab: {note}"] if note else []
    log("\n".join([*lines, f"lab: {session.trace(redacted=True).bill()}"]))
    if ended.stopped or (real_keys and note):
        return 1
    return ended.code or int(bool(problems))


def serve(
    scripts: Annotated[list[str] | None, Argument(metavar="[SCRIPT]...", help=_SCRIPT)] = None,
    host: flags.Host = "127.0.0.1",
    port: flags.Port = _PORT,
    trace: flags.Trace = None,
    fault: flags.Faults = None,
    chaos: flags.Chaos = 0,
    seed: flags.Seed = 0,
    lenient: flags.Lenient = False,
    cache: flags.Cache = False,
    redact: flags.Redact = None,
) -> None:
    """Serve scripts. The first line on stdout is the base URL."""
    gc.disable()  # until all is loaded: starting up makes no garbage worth collecting
    from lab.provider.session import options_of

    options = options_of(fault or (), chaos, seed, lenient, cache)
    session = _session(host, port)
    session.script(scripts or ["plan"], options, trace, redact=redact or ())
    _serve_until_stopped(session)


def execute(
    script: Annotated[str, Argument(metavar="SCRIPT", help=_SCRIPT)],
    command: flags.Command,
    trace: flags.Trace = None,
    fault: flags.Faults = None,
    chaos: flags.Chaos = 0,
    seed: flags.Seed = 0,
    lenient: flags.Lenient = False,
    cache: flags.Cache = False,
    ignore: flags.Ignore = None,
    redact: flags.Redact = None,
    timeout: flags.Timeout = None,
    max_requests: flags.MaxRequests = _MAX_REQUESTS,
) -> None:
    """Run any program against a script, then print its bill."""
    from lab.provider.session import options_of

    if sys.argv[-len(command) - 2 : -len(command)] == ["--", script]:
        raise LabError("SCRIPT is missing before the --, as in: lab exec plan -- COMMAND")
    options = options_of(fault or (), chaos, seed, lenient, cache)
    session = _session(max_requests=max_requests)
    session.script([script], options, trace, ignore or (), redact or ())
    raise typer.Exit(_run_child(session, command, timeout))


def record(
    upstream: Annotated[
        list[str],
        Option(metavar="[DIALECT=]URL", help="Where to send requests. A bare URL is OpenAI's."),
    ],
    trace: Annotated[Path, Option(metavar="FILE", help="Write the trace here.")],
    command: Annotated[
        list[str] | None, Argument(metavar="[-- COMMAND...]", help="Else, serve until Ctrl-C.")
    ] = None,
    ignore: flags.Ignore = None,
    redact: flags.Redact = None,
    timeout: flags.Timeout = None,
    max_requests: flags.MaxRequests = _MAX_REQUESTS,
    host: flags.Host = "127.0.0.1",
    port: Annotated[
        int | None, Option(min=0, max=65535, help="The port; 0 picks a free one.")
    ] = None,
) -> None:
    """Record real traffic through a proxy."""
    usual_port = 0 if command else _PORT
    session = _session(
        host, usual_port if port is None else port, max_requests if command else None
    )
    session.record(upstream, trace, ignore or (), redact or ())
    if command:
        raise typer.Exit(_run_child(session, command, timeout, real_keys=True))
    _serve_until_stopped(session)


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
    max_requests: flags.MaxRequests = _MAX_REQUESTS,
) -> None:
    """Replay a program against traces; with no program, replay the built-in harness."""
    code = 0
    for path in traces:
        if command := context.meta["command"]:
            session = _session(max_requests=max_requests)
            session.replay(path, ignore or (), redact or ())
            outcome = _run_child(session, command, timeout)
        else:
            outcome = _replay_harness(path, ignore or [])
        code = code or outcome
    raise typer.Exit(code)


def _replay_harness(path: Path, ignore: list[str]) -> int:
    from lab.harness.replay import divergence
    from lab.trace import files
    from lab.trace.compare import Ignore

    trace = files.read(path)
    problem = divergence(trace, Ignore([*trace.header.ignore, *ignore]))
    say(
        f"FAIL {problem}"
        if problem
        else f"ok   {path}: the same decisions in {len(trace.events)} events"
    )
    return int(bool(problem))
