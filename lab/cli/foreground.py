"""Keeps a scope open for as long as a program runs, or until Ctrl-C, and reports on it."""

import gc
import signal
import threading
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from lab.cli.flags import log, report, say
from lab.dialects import vendors
from lab.errors import LabError
from lab.plumbing import process
from lab.provider.scope import NO_REQUEST, Scope, Tracing
from lab.provider.server import Server
from lab.provider.trace_replacement import ScopeOutcome
from lab.trace.format.exchanges import counted

if TYPE_CHECKING:
    from lab.provider.control import Control


def tracing(
    file: Path | None, ignore: list[str] | None, redact: list[str] | None, limit: int | None
) -> Tracing:
    """What --trace, --ignore, --redact and --max-requests ask for."""
    return Tracing(
        file=file, ignore=ignore or (), redact=redact or (), max_requests=limit, report=report
    )


def serve_until_stopped(
    server: Server, scope: Scope, strict: bool = False, control: "Control | None" = None
) -> None:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    gc.freeze()  # what is loaded by now need never be scanned
    gc.set_threshold(10_000)  # the usual 700 costs a tenth on long transcripts
    gc.enable()
    say(server.open(scope).base_url)
    with server:
        stop.wait()
        lost_its_file = scope.recorder.file is None and scope.recorder.is_recording
        verdict = scope.close(is_whole=True)
    if control and not scope.requests:  # the server was there for its other scopes
        verdict = ScopeOutcome(scope.errors, verdict.note)
    _report(scope, verdict)
    counts = Counter(
        request=scope.requests, error=len(verdict.problems), warning=len(scope.warnings)
    )
    counts.update(control.totals() if control else {})
    log(f"lab: {', '.join(counted(count, noun) for noun, count in counts.items())}")
    if lost_its_file:
        raise typer.Exit(2)
    is_kept_aside = scope.is_live and scope.requests and verdict.note
    raise typer.Exit(int(bool((strict and verdict.problems) or is_kept_aside)))


def _report(scope: Scope, verdict: ScopeOutcome) -> None:
    """Says what was not said as it arose."""
    for problem in verdict.problems:
        if problem not in scope.errors:
            log(f"lab error: {problem}")
    if verdict.note:
        log(f"lab: {verdict.note}")


def _warn_if_nothing_came(scope: Scope, command: list[str], waited_for: str) -> None:
    if not scope.was_reached:
        hint = vendors.hint(
            command, scope.vendors, scope.is_live, scope.writes_recording, waited_for
        )
        log(f"lab warning: {NO_REQUEST}. {hint}")


def run_program(server: Server, scope: Scope, command: list[str], timeout: float | None) -> int:
    """Runs the program against the scope, and gives the exit code of the command."""
    process.interrupt_on_termination()
    with server:
        try:
            ended = server.open(scope).run(command, timeout=timeout)
        except (KeyboardInterrupt, LabError) as error:
            if isinstance(error, process.Interrupted) and error.waited_for:
                _warn_if_nothing_came(scope, command, error.waited_for)
            if (note := scope.close(passed=False).note) and scope.requests:
                log(f"lab: {note}")
            raise
        verdict = scope.close(passed=not (ended.code or ended.stopped), is_whole=True)
    if ended.stopped:
        log(f"lab: the program was stopped: {ended.stopped}")
    _warn_if_nothing_came(scope, command, ended.waited_for)
    _report(scope, verdict)
    log(f"lab: {scope.trace(redacted=True).bill()}")
    if ended.stopped or verdict.was_overtaken or (scope.is_live and not scope.requests):
        return 1
    return ended.code or int(bool(verdict.problems))
