"""Runs someone else's program, and leaves nothing of it behind."""

import contextlib
import dataclasses
import os
import secrets
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol, Self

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


class Process(Protocol):
    """What is used of a `subprocess.Popen`. It leads a session of its own."""

    pid: int
    stdout: IO[bytes] | None
    stderr: IO[bytes] | None

    def wait(self, timeout: float | None = None) -> int: ...


# Another way to start a command, given its variables, its folder and its input. It may decline.
Start = Callable[[Sequence[str], dict[str, str], Path | None, IO[bytes] | None], Process | None]


class Running:
    """A program that has been started. When the `with` ends, so has it, and all that it started.

    None in `env` unsets a variable. One that is ended `abruptly` gets no chance to tidy up.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str | None],
        cwd: Path | None = None,
        capture: bool = False,
        abruptly: bool = False,
        stdin: IO[bytes] | None = None,
        start: Start | None = None,
        handles: Sequence[int] = (),
    ) -> None:
        _check_platform()
        self._mark, self._began = new_mark(), time.monotonic()
        self._farewell = signal.SIGKILL if abruptly else signal.SIGTERM
        variables = {
            k: v for k, v in {**os.environ, **env, self._mark: "1"}.items() if v is not None
        }
        pipe = subprocess.PIPE if capture else None
        try:
            self._child: Process = (
                start and start(command, variables, cwd, stdin)
            ) or subprocess.Popen(
                command,
                env=variables,
                cwd=cwd,
                stdin=stdin or (subprocess.DEVNULL if capture else None),
                stdout=pipe,
                stderr=pipe,
                start_new_session=True,
                pass_fds=handles,
            )
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise CannotStart(f"cannot run {command[0]!r}: {cause}") from None
        self._tails = [_Tail(each) for each in (self._child.stdout, self._child.stderr) if each]
        self._exit = Exit(0, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()

    def ends_within(self, seconds: float) -> bool:
        try:
            self._child.wait(seconds)
        except subprocess.TimeoutExpired:
            return False
        return True

    def wait(self, timeout: float | None = None, stop: Callable[[], str] = str) -> Exit:
        """Until it exits, the time is up, or `stop` gives a reason."""
        stopped, timed_out = "", False
        try:
            while not stopped and not self.ends_within(0.02):
                stopped = stop()
                if timeout is not None and time.monotonic() - self._began > timeout:
                    stopped, timed_out = f"it was still running after {timeout:.3g} s", True
                elif sum(tail.total for tail in self._tails) > limits.OUTPUT_BYTES:
                    stopped = f"it printed more than {limits.OUTPUT_BYTES // limits.MIB} MiB"
            waited_for = self.waits_for() if timed_out else ""
        except KeyboardInterrupt:
            self._farewell = signal.SIGINT
            raise Interrupted(self.waits_for()) from None
        return dataclasses.replace(
            self.end(), stopped=stopped, timed_out=timed_out, waited_for=waited_for
        )

    def waits_for(self) -> Awaited:
        return what_it_waits_for(self._child.pid)

    def end(self) -> Exit:
        if self._mark:
            mark, self._mark = self._mark, ""
            try:
                if not self.ends_within(0):
                    _signal(-self._child.pid, self._farewell)
                    self.ends_within(_GRACE)
            finally:
                _signal(-self._child.pid, signal.SIGKILL)
                code = self._child.wait()
                end_marked(mark)
            seconds = time.monotonic() - self._began
            stdout, stderr = [tail.text() for tail in self._tails] or ("", "")
            self._exit = Exit(
                code if code >= 0 else 128 - code, seconds, stdout=stdout, stderr=stderr
            )
        return self._exit


def run(
    command: Sequence[str],
    *,
    env: Mapping[str, str | None],
    cwd: Path | None = None,
    timeout: float | None = None,
    capture: bool = False,
    stop: Callable[[], str] = str,
) -> Exit:
    with Running(command, env=env, cwd=cwd, capture=capture) as program:
        return program.wait(timeout, stop)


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
