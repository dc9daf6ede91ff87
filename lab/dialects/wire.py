"""What all dialects have in common."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from lab import jsontext, limits
from lab.conversation import Conversation, Message, Reply, Usage
from lab.jsontext import Object, as_object, as_text
from lab.memo import Memo, Recent

T = TypeVar("T")

CREATED = 1767225600  # every reply is dated 2026-01-01, so that it is the same bytes each time
_LONG = 16  # entries
_OPENING = 4
NULL = msgspec.Raw(b"null")

# How a response ended. `hang` and `disconnect` come before any byte of it.
End = Literal["complete", "abort", "stall", "hang", "disconnect"]


class ApiError(Struct, frozen=True):
    message: str
    param: str | None = None
    code: str | None = None
    status: int = 400
    type: str = "invalid_request_error"


class Refused(Exception):
    """A request that cannot be answered, even leniently."""

    def __init__(self, error: ApiError) -> None:
        super().__init__(error.message)
        self.error = error


class Request(Struct):
    conversation: Conversation
    stream: bool
    flaws: list[ApiError]  # what the real API would refuse it for
    wants_usage: bool = True
    echo: Object | None = None  # settings that the reply repeats


class Served(Struct):
    """A finished reply with all that rendering it needs."""

    reply: Reply
    usage: Usage | None
    stamp: str
    habit: str = ""


class Stream(NamedTuple):
    """`ending` is what a cut stream loses: all that follows the last piece of content."""

    frames: list[bytes]
    ending: list[bytes]


class Heard(Struct):
    """A response, as a client understands it."""

    reply: Reply = Reply()
    model: str = ""
    error: ApiError | None = None
    whole: bool = True


Split = Callable[[str], Sequence[str]]
Recall = Callable[[str], tuple[Message, ...] | None]


@dataclass(frozen=True)
class Dialect:
    name: str
    path: str
    call_prefix: str
    id_header: str
    statuses: Mapping[str, ApiError]  # the vendor's words for each status fault
    read: Callable[[bytes, Recall], Request]
    write: Callable[[Request, Served], bytes]
    stream: Callable[[Request, Served, Split], Stream]
    overflow: Callable[[int, int], ApiError]
    error_body: Callable[[ApiError], bytes]
    error_frame: Callable[[ApiError, int], bytes]
    hear: Callable[[Object], Heard]
    hear_stream: Callable[[Iterable[Object]], Heard]


def parse_body(data: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        return jsontext.decode(data, decoder)
    except ValueError as error:
        raise Refused(ApiError(f"The request body is not valid: {error}.")) from None


def parse_part(data: bytes, kind: type[T]) -> T:
    """Raises ValueError, which `Transcripts` turns into a refusal that names the place."""
    return msgspec.convert(jsontext.loads(data), kind)


class Transcripts(Generic[T]):
    """Reads the entries of a transcript. Only those that were not seen before are parsed."""

    def __init__(self, key: str, read_one: Callable[[bytes], T]) -> None:
        self._key = key
        self._memo = Memo(read_one, lambda data: 2 * len(data))
        self._latest: Recent[bytes, tuple[list[msgspec.Raw], list[T]]] = Recent(limits.MEMO_BYTES)

    def read(self, parts: list[msgspec.Raw], size: int) -> list[T]:
        if len(parts) > limits.MESSAGES:
            cause = f"has {len(parts):,} entries, over the limit of {limits.MESSAGES:,}"
            raise Refused(ApiError(f"'{self._key}' {cause}.", self._key, "array_above_max_length"))
        if len(parts) < _LONG or size > limits.MEMO_BYTES:
            return self._extended([], parts)
        # Comparing with this conversation's last request is quicker than hashing every entry.
        opening = b"".join(parts[:_OPENING])
        old, known = self._latest.get(opening) or ([], [])
        same = max(len(old) - 1, 0)
        read = self._extended(known[:same] if parts[:same] == old[:same] else [], parts)
        self._latest.put(opening, (parts, read), 2 * size + 100 * len(parts))
        return read

    def _extended(self, read: list[T], parts: list[msgspec.Raw]) -> list[T]:
        try:
            read.extend(map(self._memo.__getitem__, map(bytes, parts[len(read) :])))
        except ValueError as error:
            raise invalid(f"{self._key}[{len(read)}]", error) from None
        return read


def read_field(raw: msgspec.Raw, memo: Mapping[bytes, T], key: str) -> T:
    try:
        return memo[bytes(raw)]
    except ValueError as error:
        raise invalid(key, error) from None


def invalid(param: str, cause: object) -> Refused:
    return Refused(ApiError(f"Invalid '{param}': {cause}.", param, "invalid_value"))


def text_of(content: str | Sequence[Object] | None, joint: str = "") -> tuple[str, bool]:
    """The text of some content, and whether it held anything else."""
    if content is None or isinstance(content, str):
        return content or "", False
    texts = [part.get("text", part.get("refusal")) for part in content]
    found = [text for text in texts if isinstance(text, str)]
    return joint.join(found), len(found) < len(texts)


def as_one_reply(parts: Sequence[Message]) -> Message:
    """The blocks or items of one reply as one message, as the chat dialect has them."""
    return Message(
        "assistant",
        "".join(part.text for part in parts),
        tuple(call for part in parts for call in part.calls),
        id=" ".join(part.id for part in parts if part.id),
        cache_point=any(part.cache_point for part in parts),
    )


def error_in(body: Object, status: int = 200) -> ApiError | None:
    """The error that a body or a stream event reports, in any vendor's envelope."""
    error = body.get("error") or (body if body.get("type") == "error" else None)
    if not error:
        return None
    fields = as_object(error)
    code = fields.get("code") or as_object(fields.get("details")).get("error_code")
    message = as_text(fields.get("message")) or as_text(error) or jsontext.dumps(error)
    return ApiError(message, None, str(code) if code else None, status, as_text(fields.get("type")))
