"""Runs someone else's program, and leaves nothing of it behind."""

import contextlib
import os
import secrets
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from lab.errors import LabError
from lab.plumbing import limits
from lab.plumbing.waiting import Awaited, what_it_waits_for

_KEPT_BYTES = 256 * 1024
_GRACE = 1.0


@dataclass(frozen=True)
class Exit:
    code: int  # as a shell gives it: 128 + N for signal N
    seconds: float
    stopped: str = ""  # why we ended it, if we did
    timed_out: bool = False
    stdout: str = ""
    stderr: str = ""
    waited_for: Awaited = ""  # when its time was up


class Interrupted(KeyboardInterrupt):
    """Ctrl-C while a program ran. There is no `Exit` then, so this says what it waited for."""

    def __init__(self, waited_for: Awaited) -> None:
        super().__init__()
        self.waited_for = waited_for


class CannotStart(LabError):
    """The program is missing, or may not be run."""


class _Tail(threading.Thread):
    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__(daemon=True)
        self.pipe = pipe
        self.data = b""
        self.total = 0
        self.start()

    def run(self) -> None:
        with self.pipe:
            while chunk := os.read(self.pipe.fileno(), _KEPT_BYTES):
                self.total += len(chunk)
                self.data = (self.data + chunk)[-_KEPT_BYTES:]

    def text(self) -> str:
        self.join(_GRACE)
        return self.data.decode(errors="replace")


def _check_platform() -> None:
    if not hasattr(signal, "SIGKILL"):
        raise LabError(
            "looplab cannot run another program on Windows. Use WSL, or start `lab serve` and "
            "point the program at it."
        )


def interrupt_on_termination() -> None:
    """Makes SIGTERM and SIGHUP act as Ctrl-C does, so that a child is ended on the way out."""
    _check_platform()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


def on_interrupt(handle: Callable[[], None]) -> None:
    """Handles the first Ctrl-C, SIGTERM or SIGHUP. Later ones must not break off the tidying up."""
    _check_platform()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def first(*_: object) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: None)
        handle()

    for number in numbers:
        signal.signal(number, first)


def run(
    command: Sequence[str],
    *,
    env: Mapping[str, str | None],
    cwd: Path | None = None,
    timeout: float | None = None,
    capture: bool = False,
    stop: Callable[[], str] = str,
    abruptly: bool = False,
) -> Exit:
    """Runs until it exits, the time is up, or `stop` gives a reason. None unsets a variable.

    A program that is ended `abruptly` gets SIGKILL, with no chance to tidy up.
    """
    _check_platform()
    mark = new_mark()
    pipe = subprocess.PIPE if capture else None
    began = time.monotonic()
    try:
        child = subprocess.Popen(
            command,
            env={k: v for k, v in {**os.environ, **env, mark: "1"}.items() if v is not None},
            cwd=cwd,
            stdin=subprocess.DEVNULL if capture else None,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
        )
    except OSError as error:
        raise CannotStart(f"cannot run {command[0]!r}: {error.strerror}") from None
    tails = [_Tail(stream) for stream in (child.stdout, child.stderr) if stream]
    stopped, timed_out, farewell = "", False, signal.SIGKILL if abruptly else signal.SIGTERM
    try:
        while not stopped and not _ends_within(child, 0.02):
            stopped = stop()
            if timeout is not None and time.monotonic() - began > timeout:
                stopped, timed_out = f"it was still running after {timeout:.3g} s", True
            elif sum(tail.total for tail in tails) > limits.OUTPUT_BYTES:
                stopped = f"it printed more than {limits.OUTPUT_BYTES // limits.MIB} MiB"
        waited_for = what_it_waits_for(child.pid) if timed_out else ""
    except KeyboardInterrupt:
        farewell = signal.SIGINT
        raise Interrupted(what_it_waits_for(child.pid)) from None
    finally:
        _end(child, farewell, mark)
    code = child.returncode if child.returncode >= 0 else 128 - child.returncode
    seconds = time.monotonic() - began
    stdout, stderr = [tail.text() for tail in tails] or ("", "")
    return Exit(code, seconds, stopped, timed_out, stdout, stderr, waited_for)


def _ends_within(child: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)
    return child.returncode is not None


def _end(child: subprocess.Popen[bytes], farewell: signal.Signals, mark: str) -> None:
    try:
        if child.returncode is None:
            _signal(-child.pid, farewell)
            _ends_within(child, _GRACE)
    finally:
        _signal(-child.pid, signal.SIGKILL)
        child.wait()
        end_marked(mark)


def new_mark() -> str:
    """The name of a variable to give a program. A descendant that leaves its group still has it."""
    return f"LAB_PROCESS_{secrets.token_hex(8)}"


def end_marked(mark: str) -> None:
    deadline = time.monotonic() + _GRACE
    while (strays := _marked(mark)) and time.monotonic() < deadline:
        for pid in strays:
            _signal(pid, signal.SIGKILL)


def _signal(pid: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _marked(mark: str) -> list[int]:
    import psutil

    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if mark in psutil.Process(pid).environ():
                found.append(pid)
    return found
