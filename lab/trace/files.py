"""Traces on disk."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from lab import jsontext, limits
from lab.errors import LabError
from lab.trace.events import FORMAT, AnyEvent, Event, Header
from lab.trace.exchanges import Trace

_EVENT = msgspec.json.Decoder(AnyEvent)
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
# An event wraps what was sent in a few levels of its own.
_WRAPPING = 8


def line(event: Event) -> bytes:
    return msgspec.json.encode(event) + b"\n"


def read(path: Path) -> Trace:
    try:
        with path.open("rb") as file:
            return parse(iter(lambda: file.readline(limits.TRACE_LINE_BYTES + 1), b""), str(path))
    except OSError as error:
        raise LabError(f"{path}: {error.strerror}") from None


def parse(lines: Iterable[bytes], name: str) -> Trace:
    trace = Trace(name=name)
    for number, text in enumerate(lines, 1):
        try:
            if len(text) > limits.TRACE_LINE_BYTES:
                raise ValueError(f"over the limit of {limits.TRACE_LINE_BYTES // limits.MIB} MiB")
            if text := text.removeprefix(_BYTE_ORDER_MARK).strip():
                trace.add(_event(text, len(trace.events)))
        except ValueError as error:
            raise LabError(f"{name}, line {number}: {error}") from None
    if not trace.events:
        raise LabError(f"{name}: it is empty")
    return trace


def _event(text: bytes, seq: int) -> Event:
    if not seq:
        _check_format(text)
    try:
        event: Event = jsontext.decode(text, _EVENT)
    except ValueError as error:
        raise ValueError(f"damaged event: {error}") from None
    if text.count(b"[") + text.count(b"{") > limits.JSON_DEPTH:
        jsontext.check_depth(msgspec.json.decode(text), limits.JSON_DEPTH + _WRAPPING)
    if event.seq != seq or (seq and isinstance(event, Header)):
        raise ValueError(f"expected seq {seq}, found {event.seq}: a line was lost, added or moved")
    return event


def _check_format(text: bytes) -> None:
    if b"\0" in text:
        raise ValueError("this is not UTF-8 text; save it as UTF-8")
    try:
        first = jsontext.as_object(jsontext.loads(text))
    except ValueError as error:
        raise ValueError(f"not the header of a looplab trace: {error}") from None
    if first.get("type") != "header" or not jsontext.as_count(first.get("format")):
        raise ValueError("not a looplab trace: it does not start with a header")
    if first["format"] != FORMAT:
        raise ValueError(
            f"format {first['format']} is newer than this looplab reads ({FORMAT}); upgrade looplab"
        )


class WriteError(LabError):
    """A full disk, or a path that cannot be written."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror}") from None


class LineFile:
    """Appends whole lines, unbuffered, so that a kill or a full disk leaves a readable file."""

    def __init__(self, path: Path, mode: str, shown: Path | None = None) -> None:
        self._shown = shown or path
        with writing(self._shown):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = open(path, mode, buffering=0)  # noqa: SIM115

    def append(self, data: bytes) -> None:
        written = 0
        with writing(self._shown):
            try:
                while written < len(data):
                    written += self._file.write(data[written:])
            except OSError:
                if written:
                    self._file.truncate(self._file.seek(-written, os.SEEK_CUR))
                raise

    def sync(self) -> None:
        with writing(self._shown):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class TraceFile(LineFile):
    """A new trace. If the file exists, the new one is FILE.partial until it is whole."""

    def __init__(self, path: Path) -> None:
        self._target = Path(os.path.realpath(path)) if os.path.isfile(path) else None
        self.path = Path(f"{self._target}.partial") if self._target else path
        super().__init__(self.path, "wb", shown=path)

    def commit(self) -> None:
        self.close()
        if self._target:
            with writing(self._target):
                self.path.replace(self._target)

    def discard(self) -> None:
        self.close()
        if self.path.is_file():
            self.path.unlink()


def sync_folder(folder: Path) -> None:
    with writing(folder):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def check_writable(path: Path) -> None:
    """Fails before the work is done rather than after it."""
    TraceFile(path).discard()


def write(path: Path, data: bytes, durable: bool = False) -> None:
    """Writes a whole file, and keeps the old one if that fails."""
    file = TraceFile(path)
    try:
        file.append(data)
        if durable:
            file.sync()
    except LabError:
        file.discard()
        raise
    file.commit()
