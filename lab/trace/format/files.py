"""Traces on disk."""

import codecs
import contextlib
import itertools
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from lab.errors import LabError
from lab.plumbing import jsontext, limits
from lab.trace.format.events import FORMAT, AnyEvent, Event, Header
from lab.trace.format.exchanges import Trace

_EVENT = msgspec.json.Decoder(AnyEvent)
# An event wraps what was sent in a few levels of its own.
_WRAPPING = 8
_HEADER = re.compile(rb'\s*\{[^\n]*"type": ?"header"')
_HEAD_BYTES = 4096
_SOURCES = (".yaml", ".yml", ".py", ".js", ".ts", ".sh", ".toml", ".md", ".ambr")
_NOT_TRACES = (*_SOURCES, ".json")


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
            if text := text.removeprefix(codecs.BOM_UTF8).strip():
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
    if first["format"] not in range(1, FORMAT + 1):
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
        self.shown = shown or path
        with writing(self.shown):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = open(path, mode, buffering=0)  # noqa: SIM115

    def append(self, data: bytes) -> None:
        written = 0
        with writing(self.shown):
            try:
                while written < len(data):
                    written += self._file.write(data[written:])
            except OSError:
                if written:
                    self._file.truncate(self._file.seek(-written, os.SEEK_CUR))
                raise

    def sync(self) -> None:
        with writing(self.shown):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class NewFile(LineFile):
    """If the file exists, the new one is FILE.partial until it is committed.

    Where that name is taken too, by an earlier failure or another process, it gets a number.
    """

    def __init__(self, path: Path) -> None:
        real = Path(os.path.realpath(path))
        is_new = False
        with writing(path):
            if not os.path.exists(path):
                real.parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):  # another process was quicker
                    real.touch(exist_ok=False)
                    is_new = True
        self.replaces = real if os.path.isfile(path) and not is_new else None
        self._was_in_use = bool(self.replaces) and _is_locked(real)
        self._found = _version(real)
        self.path = path
        for number in itertools.count(1) if self.replaces else ():
            self.path = Path(f"{self.replaces}{f'.{number}' if number > 1 else ''}.partial")
            with writing(path), contextlib.suppress(FileExistsError):
                self.path.touch(stat.S_IMODE(path.stat().st_mode) | stat.S_IWUSR, exist_ok=False)
                break
        super().__init__(self.path, "wb", shown=path)
        if is_new:  # tells a second writer that this is no old file, but one in the making
            with contextlib.suppress(OSError, ImportError):
                import fcntl  # Windows has none

                fcntl.flock(self._file, fcntl.LOCK_EX)

    def is_overtaken(self) -> bool:
        """Whether the file that this would replace was written by another since this began."""
        if not (self.replaces and self.replaces.exists()):
            return False
        return self._was_in_use or _version(self.replaces) != self._found

    def commit(self) -> None:
        if self.replaces:
            self.sync()
        self.close()
        if self.replaces:
            with writing(self.replaces):
                self.path.replace(self.replaces)

    def discard(self) -> None:
        self.close()
        if self.path.is_file():
            self.path.unlink()


def _version(path: Path) -> tuple[int, int, int] | None:
    with contextlib.suppress(OSError):
        found = path.stat()
        return found.st_ino, found.st_size, found.st_mtime_ns
    return None


def _is_locked(path: Path) -> bool:
    try:
        import fcntl

        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (OSError, ImportError) as error:  # Windows and some file systems have no such locks
        return isinstance(error, BlockingIOError)
    return False


def is_trace(path: Path) -> bool:
    if not os.path.isfile(path):  # reading a pipe could wait for ever
        return False
    with contextlib.suppress(OSError), path.open("rb") as file:
        return bool(_HEADER.match(file.read(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8)))
    return False


def read_if_trace(path: Path) -> Trace | None:
    with contextlib.suppress(LabError):
        return read(path)
    return None


def check_trace_target(path: Path) -> None:
    """Refuses to let a trace take the place of a file that is plainly something else."""
    is_other = path.suffix in _NOT_TRACES and path.is_file() and path.stat().st_size
    if (is_other and not is_trace(path)) or (path.name == "journal.jsonl" and is_trace(path)):
        raise LabError(
            f"{path} exists and is not a trace, so it is not replaced; name another file"
        )


def check_report_target(path: Path) -> None:
    """Refuses to let a page or report take the place of a trace or of a source file."""
    is_source = path.suffix in _SOURCES and path.is_file()
    if is_source or is_trace(path):
        what = "a source file" if is_source else "a trace"
        raise LabError(f"{path} is {what}, so it is not replaced; name another file")
    check_writable(path)


def sync_folder(folder: Path) -> None:
    with writing(folder):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def check_writable(path: Path) -> None:
    """Fails before the work is done rather than after it."""
    NewFile(path).discard()


def write(path: Path, data: bytes, durable: bool = False) -> None:
    """Writes a whole file, and keeps the old one if that fails."""
    file = NewFile(path)
    try:
        file.append(data)
        if durable:
            file.sync()
    except LabError:
        file.discard()
        raise
    file.commit()
