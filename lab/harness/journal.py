"""A run's durable, unredacted record. It is append-only and locked, and traces are made from it."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock
from msgspec.structs import replace

from lab.errors import LabError
from lab.harness.loop.state import Fold
from lab.plumbing.jsontext import loads_or
from lab.redaction.credentials import MASK
from lab.trace.format import events, files

NAME = "journal.jsonl"


def _complete_lines(path: Path) -> tuple[bytes, int]:
    """The journal without a torn last line, and how many bytes that line had."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise LabError(f"{path}: {error.strerror}") from None
    tail = data[data.rfind(b"\n") + 1 :]
    if isinstance(loads_or(tail, None), dict):
        return data + b"\n", 0
    return data[: len(data) - len(tail)], len(tail)


def _folded(data: bytes, path: Path) -> tuple[list[events.Event], Fold]:
    recorded = files.parse(data.split(b"\n"), str(path)).events if data else []
    fold = Fold()
    for event in recorded:
        try:
            fold.apply(event)
        except KeyError:
            cause = f"this {event.type} does not follow from the lines before it"
            raise LabError(f"{path}, line {event.seq + 1}: {cause}") from None
    if not fold.states:
        raise LabError(f"{path}: the run was stopped before it began; start it again")
    return recorded, fold


def peek(folder: Path) -> tuple[list[events.Event], Fold]:
    return _folded(_complete_lines(folder / NAME)[0], folder / NAME)


class Journal:
    def __init__(
        self, folder: Path, open_file: Callable[[Path, str], files.LineFile] = files.LineFile
    ) -> None:
        self.folder = folder
        self.events: list[events.Event] = []
        self.fold = Fold()
        self.torn_bytes = 0
        self._is_listed = False
        self._lock = filelock.FileLock(folder / "lock", blocking=False)
        with files.writing(folder):
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise LabError(f"run {folder.name} is being run by another process") from None
        try:
            self._file = open_file(folder / NAME, "ab")
        except LabError:
            self._lock.release()
            raise

    def load(self) -> None:
        path = self.folder / NAME
        data, self.torn_bytes = _complete_lines(path)
        self.events, self.fold = _folded(data, path)
        if self.torn_bytes:
            with files.writing(path):
                os.truncate(path, len(data))
        elif len(data) > path.stat().st_size:
            self._file.append(b"\n")

    def append(self, event: events.Event) -> None:
        event.seq = len(self.events)
        self.write(event)
        self.events.append(event)
        self.fold.apply(event)

    def write(self, event: events.Event) -> None:
        self._file.append(files.line(event))

    def sync(self) -> None:
        """Makes all so far survive a loss of power, and not only the end of the process."""
        self._file.sync()
        if not self._is_listed:
            self._is_listed = True
            for folder in (self.folder, self.folder.parent):
                files.sync_folder(folder)

    def close(self) -> None:
        self._file.close()
        self._lock.release()


def without_handles(event: events.Event) -> events.Event:
    """The event without a task's id or a question's state, with which one could act on a call."""
    if isinstance(event, events.TaskStarted):
        return replace(event, task_id=MASK)
    return replace(event, state=None) if isinstance(event, events.Question) else event


def as_golden(trace: Sequence[events.Event]) -> bytes:
    """The trace with local run ids and no times, so that the same run gives the same bytes."""
    local = (replace(e, record="") if isinstance(e, events.Snapshot) else e for e in trace)
    data = b"".join(files.line(replace(event, time=None)) for event in local)
    return data.replace(trace[0].run_id.encode(), b"r0")
