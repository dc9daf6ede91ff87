"""Tells a programming error in a program's last words from an error that someone meant to raise."""

import re
import signal
from pathlib import PurePath
from typing import NamedTuple

from lab.plumbing.process import Exit

_PYTHONS = re.compile(
    r"(?:Type|Key|Index|Attribute|Name|UnboundLocal|ZeroDivision|Recursion)Error|StopIteration"
)
_START = "Traceback (most recent call last):"
_FRAME = re.compile(r'(?m)^  File "(.+)", line \d+, in (.+)\n(?:    (.*)\n)?')
_OF_PYTHON_ITSELF = re.compile(r"/python[\d.]+/(?!.*-packages/)|^<frozen")
# Each has the error's type, and perhaps its place. Node has TypeErrors for network faults too.
_OTHERS = [
    re.compile(each, re.MULTILINE)
    for each in (
        r"^(?:Uncaught )?((?:Type|Reference|Range)Error): "
        r"(?:Cannot (?:read|set|destructure|convert)"
        r"|Maximum call|.* is not (?:a function|defined|iterable)).*(?:\n\s+at (.+))?",
        r"^(panic): runtime error.*(?:\n(?:.*\n)*?(main\..+)\()?",
        r"^thread .* (panic)ked at ([^:]+).*\n(?:index out of bounds|.*on a `None` value)",
        r"^Exception in thread .*\.((?:NullPointer|ClassCast|\w*IndexOutOfBounds)Exception).*"
        r"(?:\n\s+at ([^(]+))?",
    )
]
_FATAL_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)
_MOST_LINES, _MOST_FRAMES = 8, 4


class Crash(NamedTuple):
    kind: str
    place: str  # with no line number, so that it outlasts an edit
    traceback: str


def crash_of(ended: Exit) -> Crash | None:
    if ended.stopped or not ended.code:
        return None
    text = re.sub(r"(?m)^ +[|+] (?:Exception Group )?|\x1b\[[\d;]*m", "", ended.stderr[-100_000:])
    if _START in text:
        return _in_python(text.rpartition(_START)[2])
    if found := next(filter(None, (each.search(text) for each in _OTHERS)), None):
        place = re.sub(r"[^\s(]*/|:\d+", "", found[2] or "")
        return Crash(found[1], place, "\n".join(text[found.start() :].splitlines()[:_MOST_LINES]))
    if ended.code - 128 in _FATAL_SIGNALS:
        return Crash(signal.Signals(ended.code - 128).name, "", "")
    return None


def _in_python(traceback: str) -> Crash | None:
    frames = [e for e in _FRAME.findall(traceback) if not _OF_PYTHON_ITSELF.search(e[0])]
    while frames[1:] and frames[-1][1] in ("__getattr__", "__getitem__"):
        frames.pop()
    error = re.search(r"(?m)^([\w.]+)(?:: .*)?$", traceback)
    if not (frames and error and _PYTHONS.fullmatch(error[1])) or frames[-1][2].startswith(
        "raise "
    ):
        return None
    lines = re.sub(r"(?m)^ +[~^]+\n", "", traceback[: error.end()]).strip("\n").splitlines()
    start = [at for at, line in enumerate(lines) if line.startswith("  File ")][-_MOST_FRAMES:][0]
    place = f"{frames[-1][1]} ({PurePath(frames[-1][0]).name})"
    return Crash(error[1], place, "\n".join(lines[start:]))
