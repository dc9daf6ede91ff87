"""Warm starts: nearly all of a Python agent's run is imports, so runs are forked after them.

`in_agent/looplab_warm.py` is the other end.
"""

import contextlib
import json
import os
import re
import select
import shlex
import socket
import subprocess
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from lab.checking.ledger import Ledger, without_numbers
from lab.checking.runners.program import Command, Program
from lab.checking.runners.workspace import PREFIX
from lab.plumbing.process import Running

_PYTHON = re.compile(r"python[\d.]*")
_HARMLESS_FLAG = re.compile(r"-[uBOsbq]+|-[WX].+")
_PLAIN_LINE = re.compile(r"""(?:[\w./:@%+,= -]|'[^']*'|"[^"$`\\]*")+""")
_SERVE = "import sys; sys.modules['looplab_warm'].serve(int(sys.argv[1]))"


def split(command: Command) -> tuple[list[str], list[str]] | None:
    """The Python with its flags, and what it runs, if that is a file or `-m MODULE`."""
    if isinstance(command, str) and not _PLAIN_LINE.fullmatch(command.strip()):
        return None
    words = shlex.split(command) if isinstance(command, str) else list(command)
    if not (words and _PYTHON.fullmatch(Path(words[0]).name)):
        return None
    at = next((i for i, word in enumerate(words) if i and not _HARMLESS_FLAG.fullmatch(word)), 0)
    is_program = at and (words[at].endswith(".py") or (words[at] == "-m" and words[at + 1 :]))
    return (words[:at], words[at:]) if is_program else None


def are_alike(cold: Ledger, warm: Ledger) -> bool:
    def summary(run: Ledger) -> object:
        steps = Counter(each.step.for_any_caller for each in run.steps if each.step)
        requests = Counter((each.gist, each.path, each.conversation.tools) for each in run.requests)
        printed = sorted(without_numbers(run.exit.stdout).split())
        return run.exit.code, steps, requests, printed, run.check and run.check.code

    return summary(cold) == summary(warm)


class _Forked:
    """A run that is the child of the warm Python, which tells us its exit code."""

    def __init__(self, channel: socket.socket, stdout: int, stderr: int) -> None:
        self._channel, self._lines, self._code = channel, channel.makefile("rb", 0), list[int]()
        self.stdout: IO[bytes] | None = open(stdout, "rb", 0)  # noqa: SIM115
        self.stderr: IO[bytes] | None = open(stderr, "rb", 0)  # noqa: SIM115
        self.pid = int(self._lines.readline())

    def wait(self, timeout: float | None = None) -> int:
        if not self._code:
            waiting = select.poll()
            waiting.register(self._channel, select.POLLIN)
            if not waiting.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired("a warm run", timeout or 0)
            with self._channel, self._lines:
                self._code.append(int(self._lines.readline() or -9))
        return self._code[0]


class WarmPython:
    """It takes no run until `start` has worked, and none after `give_up`."""

    def __init__(self, program: Program, stack: contextlib.ExitStack) -> None:
        self._stack, self._sending = stack, threading.Lock()
        self._control: socket.socket | None = None
        self.cold_because = ""  # said only of a command that could have started warm
        self.is_possible = bool(split(program.command)) and not (program.is_cold or program.service)
        if self.is_possible:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=PREFIX)))

    @property
    def is_ready(self) -> bool:
        return self._control is not None

    @property
    def recording(self) -> dict[str, str]:
        """The variable that makes a cold run write down its imports."""
        return {"LAB_IMPORTS": str(self._folder / "imports")} if self.is_possible else {}

    def start(self, program: Program, env: dict[str, str | None], stop: Callable[[], str]) -> None:
        """`program` and `env` are as in a run, and must last as long as the search."""
        self.is_possible, parts = False, split(program.command)
        log = self._folder / "imports"
        imports, models = json.loads((log.exists() and log.read_bytes()) or b"[[], []]")
        if not (parts and any(name and "-packages" in path for name, path, _ in imports)):
            return  # it imports nothing that is worth the trouble
        of_one_run = [k for k, v in env.items() if v and ("://127.0.0.1:" in v or k == "PWD")]
        self._python = parts[0]
        ours, theirs = socket.socketpair()
        self._stack.enter_context(ours)
        with theirs:
            own = {"LAB_WARM_RUNS": str(self._folder), "LAB_TOOL_URL": None}
            words = [*self._python, "-c", _SERVE, str(theirs.fileno())]
            parent = Running(
                words,
                env=env | own,
                cwd=program.cwd,
                capture=True,
                abruptly=True,
                handles=[theirs.fileno()],
            )
        self._stack.enter_context(parent)
        flaw = "its packages could not be imported by themselves"
        with contextlib.suppress(OSError, ValueError), ours.makefile("rb", 0) as lines:
            ours.sendall(json.dumps([imports, models, of_one_run]).encode() + b"\n")
            while not select.select([ours], [], [], 0.05)[0]:
                if stop():
                    return
            flaw = json.loads(lines.readline())
        self._control, self.cold_because = None if flaw else ours, flaw

    def give_up(self) -> None:
        self._control, self.cold_because = None, "a warm run with no fault differed from a cold one"

    def fork(
        self, command: Sequence[str], env: dict[str, str], cwd: Path | None, stdin: IO[bytes] | None
    ) -> _Forked | None:
        """A `process.Start`. It declines any other command, such as a resume in the shell."""
        parts = split(command[2] if list(command[:2]) == ["/bin/sh", "-c"] else command)
        if not (self._control and parts and _named(parts[0]) == _named(self._python)):
            return None
        ours, theirs = socket.socketpair()
        with (
            theirs,
            _pipe() as (stdout, to_stdout),
            _pipe() as (stderr, to_stderr),
            open(os.devnull) as nothing,
        ):
            handles = [(stdin or nothing).fileno(), to_stdout, to_stderr, theirs.fileno()]
            with self._sending:
                socket.send_fds(self._control, [b"."], handles)
        forked = _Forked(ours, stdout, stderr)
        (self._folder / str(forked.pid)).write_text(env.get("LAB_TOOL_URL", ""))  # for `lab mcp`
        ours.sendall(json.dumps([parts[1], env, str(cwd)]).encode() + b"\n")
        return forked


def _named(python: list[str]) -> list[str]:
    """The same for each run's copy of one Python."""
    return [re.sub(rf"^.*/{PREFIX}\w+", "", python[0]), *python[1:]]


@contextlib.contextmanager
def _pipe() -> Iterator[tuple[int, int]]:
    reading, writing = os.pipe()
    try:
        yield reading, writing
    finally:
        os.close(writing)
