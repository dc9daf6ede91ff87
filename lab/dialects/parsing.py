"""What every dialect needs in order to read JSON into messages and parts."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import groupby
from typing import Generic, TypeVar

import msgspec

from lab.conversation import Media, Message, Part, Text, Unknown, text_of
from lab.dialects.known_starts import LONG, KnownStarts
from lab.dialects.wire import ApiError, InvalidRequest
from lab.plumbing import jsontext, limits
from lab.plumbing.jsontext import Object, as_object, as_text, canonical
from lab.plumbing.memo import Memo, Recent
from lab.plumbing.prefixes import PrefixCache

T = TypeVar("T")

NULL = msgspec.Raw(b"null")
_SHORT_BODY = 4096  # bytes
_LONG = 16  # entries of a transcript
_OPENING = 4  # entries by which a conversation is recognised
_COPIES = 2  # of some JSON: roughly what it takes to remember it and its parsed form
_EMPTY: tuple[object, ...] = (None, "", [], {})
_MEDIA = ("image", "audio", "video", "file", "document")
_TEXT_KEYS = {"type", "text", "refusal", "logprobs", "parsed", "parsed_output"}


def parse_body(
    data: bytes, decoder: msgspec.json.Decoder[T], history_key: str = "", check_depth: bool = True
) -> T:
    try:
        if history_key and len(data) in LONG:
            starts: KnownStarts[T] = _known_starts(decoder, history_key)
            return starts.decode(data)
        return (
            _decoded(decoder, history_key, data) if check_depth else jsontext.decode(data, decoder)
        )
    except ValueError as error:
        raise InvalidRequest(ApiError(f"The request body is not valid: {error}.")) from None


@functools.cache
def _known_starts(decoder: msgspec.json.Decoder[T], history_key: str) -> KnownStarts[T]:
    return KnownStarts(functools.partial(_decoded, decoder, history_key), history_key)


def _decoded(decoder: msgspec.json.Decoder[T], history_key: str, data: bytes) -> T:
    body = jsontext.decode(data, decoder)
    _check_depth(data, getattr(body, history_key, None))
    return body


def _check_depth(data: bytes, history: object) -> None:
    """Checks what the decoder skipped. The history is checked entry by entry, as it is read."""
    if len(data) > _SHORT_BODY and isinstance(history, list) and history:
        # Searching for the whole of a huge entry would hold up the other threads.
        first, last = memoryview(history[0]), memoryview(history[-1])
        tail = last[-_SHORT_BODY:]
        start, end = data.find(first[:_SHORT_BODY]), data.rfind(tail) + len(tail)
        is_found = data.startswith(first, start) and data.endswith(last, 0, end)
        if is_found and _IS_SHALLOW[data[:start] + b"0" + data[end:]]:
            return
    if data.count(b"[") + data.count(b"{") > limits.JSON_DEPTH:
        jsontext.loads(data)


_IS_SHALLOW = Memo(lambda data: jsontext.loads_or(data, None) is not None, bytes.__len__)


def parse_as(data: bytes, kind: type[T]) -> T:
    """Raises ValueError, which `Field` or `Transcripts` turns into a 400 that names the place."""
    return msgspec.convert(jsontext.loads(data), kind)


def parse_objects(data: bytes) -> list[Object]:
    return [] if data == b"null" else parse_as(data, list[Object])


class Field(Generic[T]):
    """Reads a field that each request repeats. Only a value that was not seen before is parsed."""

    def __init__(self, key: str, parse: Callable[[bytes], T], copies: int = _COPIES) -> None:
        self._key = key
        self._memo = Memo(parse, lambda data: copies * len(data))

    def read(self, raw: msgspec.Raw) -> T:
        try:
            return self._memo[bytes(raw)]
        except ValueError as error:
            raise invalid(self._key, error) from None


class Transcripts(Generic[T]):
    """Reads the entries of a transcript. Only those that were not seen before are parsed."""

    def __init__(self, key: str, read_one: Callable[[bytes], T]) -> None:
        self._key = key
        self._memo = Memo(read_one, lambda data: _COPIES * len(data))
        self._latest: Recent[bytes, PrefixCache[msgspec.Raw, T]] = Recent(limits.MEMO_BYTES)

    def read(self, parts: list[msgspec.Raw], size: int) -> list[T]:
        if len(parts) > limits.MESSAGES:
            cause = f"has {len(parts):,} entries, over the limit of {limits.MESSAGES:,}"
            raise InvalidRequest(
                ApiError(f"'{self._key}' {cause}.", self._key, "array_above_max_length")
            )
        try:
            if len(parts) < _LONG or size > limits.MEMO_BYTES:
                return list(self._read_each(parts))
            # Comparing with this conversation's last request is quicker than hashing every entry.
            opening = b"".join(parts[:_OPENING])
            cache = self._latest.get(opening) or PrefixCache(self._read_each)
            read = cache.results(parts)
        except ValueError as error:
            raise invalid(f"{self._key}[{self._first_unreadable(parts)}]", error) from None
        self._latest.put(opening, cache, 2 * size + 100 * len(parts))
        return read

    def _read_each(self, parts: Sequence[msgspec.Raw]) -> Iterable[T]:
        return map(self._memo.__getitem__, map(bytes, parts))

    def _first_unreadable(self, parts: list[msgspec.Raw]) -> int:
        read: list[T] = []
        with contextlib.suppress(ValueError):
            read.extend(self._read_each(parts))
        return len(read)


def invalid(param: str, cause: object) -> InvalidRequest:
    return InvalidRequest(ApiError(f"Invalid '{param}': {cause}.", param, "invalid_value"))


def error_in(body: Object) -> ApiError | None:
    """The error that a body or a stream event reports, in any vendor's envelope."""
    error = body.get("error") or (body if body.get("type") == "error" else None)
    if not error:
        return None
    fields = as_object(error)
    code = fields.get("code") or as_object(fields.get("details")).get("error_code")
    message = as_text(fields.get("message")) or as_text(error) or jsontext.dumps(error)
    return ApiError(message, None, str(code) if code else None, 200, as_text(fields.get("type")))


def extra_of(entry: Object, known: Container[str]) -> str:
    """The fields of `entry` that are neither known nor empty, as a part's `extra`."""
    rest = {key: value for key, value in entry.items() if key not in known and value not in _EMPTY}
    return canonical(rest) if rest else ""


def media(kind: str, block: Object) -> Media:
    return Media(kind, hashlib.sha256(canonical(block).encode()).hexdigest()[:16])


def unknown(kind: str, block: Object) -> Unknown:
    return Unknown(kind, extra_of(block, ()) or "{}")


def content_part(block: Object) -> Part:
    """A block that names its `type`: text, media, or else unknown."""
    kind, text = as_text(block.get("type")), block.get("text", block.get("refusal"))
    if isinstance(text, str):
        is_usual = kind in ("", "text", "input_text", "output_text", "refusal")
        return Text(text, extra_of(block, _TEXT_KEYS if is_usual else ("text",)))
    medium = next((word for word in _MEDIA if word in kind.split("_")), None)
    return media(medium, block) if medium else unknown(kind, block)


def content_parts(content: object) -> tuple[Part, ...]:
    """Content that is text, or a list of blocks."""
    if isinstance(content, str):
        return (Text(content),) if content else ()
    if not isinstance(content, list):
        return () if content is None else (Unknown("content", canonical(content)),)
    return tuple(
        content_part(block) if isinstance(block, dict) else Unknown("content", canonical(block))
        for block in content
    )


def joined(pieces: Iterable[Part]) -> list[Part]:
    """The parts of a stream, with each run of plain pieces of text made one."""
    whole: list[Part] = []
    for is_text, run in groupby(pieces, lambda part: isinstance(part, Text) and not part.extra):
        parts = list(run)
        whole += [Text(text_of(parts))] if is_text else parts
    return [part for part in whole if part != Text("")]


def as_one_message(messages: Sequence[Message]) -> Message:
    """Several items of one turn as one message, with the role of the last."""
    return Message.of(
        messages[-1].role,
        tuple(part for message in messages for part in message.parts),
        id=" ".join(message.id for message in messages if message.id),
        cache_point=any(message.cache_point for message in messages),
        extra="".join(message.extra for message in messages),
    )
