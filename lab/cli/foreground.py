"""Keeps a scope open for as long as a program runs, or until Ctrl-C, and reports on it."""

import gc
import signal
import threading

import typer

from lab import process
from lab.cli.flags import log, say
from lab.errors import LabError
from lab.provider.scope import NO_REQUEST, Scope
from lab.provider.server import Server


def serve_until_stopped(server: Server, scope: Scope) -> None:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    say(server.open(scope).base_url)
    gc.freeze()  # what was loaded so far need never be scanned again
    gc.set_threshold(50_000)  # the caches grow all the time, and hold no cycles
    gc.enable()
    with server:
        stop.wait()
        lost_its_file = scope.recorder.file is None and scope.recorder.is_recording
        if note := scope.close().note:
            log(f"lab: {note}")
    if lost_its_file:
        raise typer.Exit(2)


def run_program(server: Server, scope: Scope, command: list[str], timeout: float | None) -> int:
    """Runs the program against the scope, and gives the exit code of the command."""
    process.interrupt_on_termination()
    with server:
        try:
            ended = server.open(scope).run(command, timeout=timeout)
        except (KeyboardInterrupt, LabError):
            if (note := scope.close(whole=False).note) and scope.requests:
                log(f"lab: {note}")
            raise
        verdict = scope.close(whole=not (ended.stopped and scope.is_live))
    lines = [f"lab error: {each}" for each in verdict.problems if each not in scope.errors]
    if ended.stopped:
        lines.append(f"lab: the program was stopped: {ended.stopped}")
    if not scope.requests:
        lines.append(f"lab warning: {NO_REQUEST}. Does the program read OPENAI_BASE_URL?")
    lines += [f"lab: {verdict.note}"] if verdict.note else []
    log("\n".join([*lines, f"lab: {scope.trace(redacted=True).bill()}"]))
    if ended.stopped or (scope.is_live and verdict.note):
        return 1
    return ended.code or int(bool(verdict.problems))
