"""Server-sent events. Only CR and LF end a line here, unlike in `str.splitlines`."""

import re
from collections.abc import Iterable

from lab.dialects.wire import Framing
from lab.plumbing import jsontext
from lab.plumbing.jsontext import Object

DONE = "[DONE]"  # the event `{DONE: True}` stands for this payload, which is not JSON
DONE_FRAME = b"data: [DONE]\n\n"
_BLANK_LINE = re.compile(rb"(?:\r\n|\n|\r(?!\n)){2}")
_DATA_LINE = re.compile(rb"(?:\A(?:\xef\xbb\xbf)?|(?<=[\r\n]))data: *([^\r\n]*)")


def frame(data: object) -> bytes:
    return b"data: " + jsontext.encode(data) + b"\n\n"


def named_frame(data: Object) -> bytes:
    return f"event: {data['type']}\n".encode() + frame(data)


def split(stream: bytes) -> list[bytes]:
    ends = [blank.end() for blank in _BLANK_LINE.finditer(stream)]
    bounds = zip([0, *ends], [*ends, len(stream)], strict=True)
    return [stream[start:end] for start, end in bounds if start < end]


def payload(frame: bytes) -> bytes:
    """A frame's data. Empty for a comment or a keep-alive, even one that is sent as data."""
    data = b"\n".join([line.rstrip(b" ") for line in _DATA_LINE.findall(frame)])
    return b"" if data.startswith(b":") else data


def with_payload(frame: bytes, data: bytes) -> bytes:
    lines = iter(data.split(b"\n"))
    return _DATA_LINE.sub(lambda old: frame[old.start() : old.start(1)] + next(lines, b""), frame)


def events(frames: Iterable[bytes]) -> tuple[list[Object], bool]:
    found: list[Object] = []
    for data in filter(None, map(payload, frames)):
        value = {DONE: True} if data == DONE.encode() else jsontext.loads_or(data, None)
        if isinstance(value, dict):
            found.append(value)
        elif data.startswith(b"{"):  # a broken frame may have held any part of the reply
            return found, False
    return found, True


def has_line(frame: bytes, pattern: bytes) -> bool:
    """Whether the frame is complete, and one of its first lines starts with this regex."""
    is_complete = frame.endswith((b"\n\n", b"\r\n\r\n"))
    return is_complete and bool(re.search(b"(?m)^" + pattern, frame[:200]))


FRAMING = Framing(
    "text/event-stream", split, payload, with_payload, events, keep_alives=(b":\n\n", b": ping\n\n")
)
