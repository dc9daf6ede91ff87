"""AWS's binary event stream.

A frame is its length, the length of its headers, a CRC-32 of those eight bytes, the headers, the
payload, and a CRC-32 of all that. A `chunk` frame wraps an event of the model's own, in base64.
"""

import base64
import contextlib
import re
import struct
import zlib
from collections.abc import Iterable

from lab.dialects.wire import Framing
from lab.plumbing import jsontext
from lab.plumbing.jsontext import Object

_PRELUDE = struct.Struct(">III")
_CHECKSUM = 4  # bytes
_TEXT = b"\x07"  # the type of a header's value
_KIND = re.compile(rb":(event|exception)-type\x07\x00(.)", re.DOTALL)
_CHUNK = b":event-type\x07\x00\x05chunk"


def frame(name: str, payload: Object, kind: str = "event") -> bytes:
    fields = {f":{kind}-type": name, ":content-type": "application/json", ":message-type": kind}
    headers = b"".join(
        bytes([len(key)]) + key.encode() + _TEXT + len(value).to_bytes(2) + value.encode()
        for key, value in fields.items()
    )
    return _packed(headers, jsontext.encode(payload))


def chunk(event: bytes) -> bytes:
    return frame("chunk", {"bytes": base64.b64encode(event).decode()})


def _packed(headers: bytes, payload: bytes) -> bytes:
    size = _PRELUDE.size + len(headers) + len(payload) + _CHECKSUM
    return _with_checksum(
        _with_checksum(struct.pack(">II", size, len(headers))) + headers + payload
    )


def _with_checksum(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(_CHECKSUM)


def _size(stream: bytes, at: int) -> int:
    """The length of the frame that starts here, or 0 if no whole one does."""
    if len(stream) - at < _PRELUDE.size:
        return 0
    size, headers, checksum = _PRELUDE.unpack_from(stream, at)
    is_sound = checksum == zlib.crc32(stream[at : at + 8])
    fits = _PRELUDE.size + headers + _CHECKSUM <= size <= len(stream) - at
    return size if is_sound and fits else 0


def split(stream: bytes) -> list[bytes]:
    frames, at = [], 0
    while size := _size(stream, at):
        frames.append(stream[at : at + size])
        at += size
    return [*frames, stream[at:]] if at < len(stream) else frames


def _headers(frame: bytes) -> bytes:
    return frame[_PRELUDE.size :][: _PRELUDE.unpack_from(frame)[1]]


def payload(frame: bytes) -> bytes:
    """Of a broken frame, all of it, so that a secret in it is masked too."""
    if not _size(frame, 0):
        return frame
    data = frame[_PRELUDE.size + len(_headers(frame)) : -_CHECKSUM]
    if _CHUNK in _headers(frame):
        with contextlib.suppress(ValueError):
            wrapped = jsontext.as_text(jsontext.as_object(jsontext.loads(data)).get("bytes"))
            return base64.b64decode(wrapped, validate=True) or data
    return data


def with_payload(frame: bytes, data: bytes) -> bytes:
    if not _size(frame, 0):
        return data
    return chunk(data) if _CHUNK in _headers(frame) else _packed(_headers(frame), data)


def events(frames: Iterable[bytes]) -> tuple[list[Object], bool]:
    """Each as `{name: payload}`, but a chunk as its event, and an exception as an error."""
    found: list[Object] = []
    for each in frames:
        value = jsontext.loads_or(payload(each), None)
        kind = _KIND.search(headers := _headers(each)) if _size(each, 0) else None
        if not (kind and isinstance(value, dict)):
            return found, False
        name = headers[kind.end() :][: kind[2][0]].decode(errors="replace")
        event: Object = value if name == "chunk" else {name: value}
        found.append(event if kind[1] == b"event" else {"error": value | {"type": name}})
    return found, True


FRAMING = Framing(
    "application/vnd.amazon.eventstream", split, payload, with_payload, events, is_text=False
)
