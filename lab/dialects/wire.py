"""The `Dialect` interface, and the values that cross it."""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec import Struct

from lab.billing import cache, counting
from lab.billing.prices import Charge
from lab.conversation import Conversation, Message, Reply, Usage
from lab.plumbing.jsontext import Object

CREATED = 1767225600  # every reply is dated 2026-01-01, so that it is the same bytes each time
JSON = "application/json"

# How a response ended. `hang` and `disconnect` come before any byte of it.
End = Literal["complete", "abort", "stall", "hang", "disconnect"]
Operation = Literal[
    "reply", "count_tokens", "embed", "retrieve", "list_models", "get_model", "other"
]


class ApiError(Struct, frozen=True):
    message: str
    param: str | None = None
    code: str | None = None
    status: int = 400
    type: str = "invalid_request_error"
    retry_after: float | None = None
    is_negotiation: bool = False  # it only tells the client to ask in another way


class InvalidRequest(Exception):
    """A request that cannot be answered, even leniently."""

    def __init__(self, error: ApiError) -> None:
        super().__init__(error.message)
        self.error = error


class Route(Struct, frozen=True):
    """What a method, path and query mean. `routes.py` has the table."""

    dialect: "Dialect"
    operation: Operation
    path: str  # as a trace holds it: what follows /v1/, or else the whole path
    vendor: str  # whose upstream it is recorded from
    model: str = ""  # where the path names it
    stream: bool = False  # where the path says so
    query: str = ""
    is_known: bool = True  # it is under a vendor's own prefix


class Request(Struct):
    """A parsed request for a reply."""

    conversation: Conversation
    stream: bool
    violations: list[ApiError]  # what the real API would answer 400 for
    wants_usage: bool = True
    echo: Object | None = None  # what the dialect's own renderer needs of the request
    has_prefill: bool = False  # a last assistant message is the start of the reply, not a turn
    previous_id: str = ""  # the stored response that it continues
    stored_in: str = ""  # the stored conversation that it adds to
    parallel_calls: bool = True
    may_truncate: bool = False  # the provider shortens a prompt that is too long
    doubts: tuple[str, ...] = ()  # what some models or servers would refuse, and others not
    breaches: tuple[str, ...] = ()  # what did not come back as it should; an error under `strict`
    has_foreign_reasoning: bool = False  # the last reply's signature is not one of the lab's
    leaves_unsigned: bool = False  # its reasoning is neither stored nor asked for encrypted
    body: bytes = b""
    reasoning_doubts: tuple[str, ...] = ()  # that hold only if the reply has reasoning
    signs_calls: bool = False  # as Gemini does when it is asked in OpenAI's format


class EmbeddingRequest(Struct):
    model: str
    inputs: list[str | list[int]]  # text, or token ids
    dimensions: int
    echo: Object  # what the dialect's own renderer needs of the request
    has_vendors_limits: bool = False  # else the model may be another maker's, with its own


class Embeddings(NamedTuple):
    parse_request: Callable[[bytes, Route], EmbeddingRequest]  # raises InvalidRequest
    render_response: Callable[[EmbeddingRequest, list[list[float]], int], bytes]  # and the tokens
    excess: Callable[[list[int]], str] = lambda sizes: ""  # over the limits, by each input's tokens


class StampedReply(Struct):
    """A finished reply with all that rendering it needs."""

    reply: Reply
    usage: Usage | None
    stamp: str  # to be put in every id, so that the turn can be read back
    quirk: str = ""  # the name of this attempt's fault
    reasoning_tokens: int = 0  # part of the usage's output


class Stream(NamedTuple):
    """`ending` is what a cut stream loses: all that follows the last piece of content."""

    frames: list[bytes]
    ending: list[bytes]
    as_json: Callable[[list[bytes]], list[bytes]] | None = None  # if it is sent as one document


class ParsedResponse(Struct):
    """A response, as a client understands it."""

    reply: Reply = Reply()
    model: str = ""
    error: ApiError | None = None
    whole: bool = True
    ids: tuple[str, ...] = ()  # of the response and its items, which a later request may name
    alternatives: tuple[Reply, ...] = ()  # the other choices, where several were asked for
    service_tier: str = ""
    is_background: bool = False
    is_pending: bool = False  # it goes on in the background, and a later request fetches it
    hosted: tuple[str, ...] = ()  # tools that the provider ran, and that left no part in the reply


class HttpResponse(Struct):
    """What goes on the wire, and what the recorder should know of it."""

    status: int
    headers: dict[str, str]
    chunks: list[bytes]
    end: End = "complete"
    first_delay: float = 0
    delay: float = 0  # between chunks
    usage: Usage | None = None
    charge: Callable[[Usage], Charge] | None = None  # asked only if a trace is kept
    host: str = ""  # the real provider that gave it, by its id in the price list, if known
    cache_break: str = ""
    branch: str = ""  # the name of the script's branch that answered
    notes: tuple[str, ...] = ()  # warnings that the trace holds too
    warnings: tuple[str, ...] = ()
    lab_error: str = ""

    def ask_to_wait(self, seconds: float | None) -> "HttpResponse":
        if seconds is not None:
            self.headers["retry-after"] = str(math.ceil(seconds))
            if seconds % 1 or not seconds:  # the SDKs take a wait of 0 as none given
                self.headers["retry-after-ms"] = str(max(1, round(seconds * 1000)))
        return self


def json_response(body: bytes, status: int = 200) -> HttpResponse:
    return HttpResponse(status, {"content-type": JSON}, [body])


def render_model(name: str) -> Object:
    """In one form that both OpenAI's and Anthropic's SDKs read."""
    return {
        "id": name,
        "object": "model",
        "created": CREATED,
        "owned_by": "looplab",
        "type": "model",
        "display_name": "lab",
        "created_at": "2026-01-01T00:00:00Z",
    }


def render_models(name: str) -> Object:
    page = {"has_more": False, "first_id": name, "last_id": name}
    return {"object": "list", "data": [render_model(name)], **page}


@dataclass(frozen=True)
class Framing:
    """How a stream is cut into frames, each of which carries one JSON payload or none."""

    content_type: str
    split: Callable[[bytes], list[bytes]]  # joining the frames gives the stream back
    payload: Callable[[bytes], bytes]  # empty for a keep-alive
    with_payload: Callable[[bytes, bytes], bytes]  # the same frame, valid, with another payload
    events: Callable[[Iterable[bytes]], tuple[list[Object], bool]]  # and whether none was broken
    is_text: bool = True
    keep_alives: tuple[bytes, bytes] = (b"", b"")  # frames to put before and after a real one


Split = Callable[[str], Sequence[str]]  # text into the pieces that a stream sends
Recall = Callable[[str], tuple[Message, ...] | None]  # what the provider stored under an id
Stored = Iterable[tuple[str, tuple[Message, ...]]]


class Variation(NamedTuple):
    """Each hook is optional. Where none changes a byte, the reply cannot have this form."""

    senders: str  # with commas between
    does: str = ""  # if `variations.DOES` lacks its name
    request: Callable[[Request], Request] | None = None  # answers as if it had been asked so
    reply: Callable[[Reply, Request], Reply] | None = None
    split: Split | None = None
    body: Callable[[Object], object] | None = None  # edits a plain response in place
    events: Callable[[list[Object]], object] | None = None  # edits a stream's events in place
    frame: Callable[[bytes], bytes] | None = None
    takes_back: str = ""  # words of a 400 that its senders do not give when it comes back
    # A form that a careful agent may take for damage is a fault.
    group: Literal["variation", "quirk", "content"] = "variation"


class Variations(NamedTuple):
    vendors: Mapping[str, str]  # the own sender of each route's vendor, and under "", of any other
    rows: Mapping[str, Variation]
    frames: Callable[[list[Object]], list[bytes]]  # from a stream's events
    reasons: Callable[[Request], bool]  # whether the model may reason before this reply
    released: Mapping[str, str] = {}  # the senders of variations that are rendered as quirks
    wrap: Callable[[bytes], bytes] | None = None  # each frame, where a cloud has its own framing

    def named(self, names: Container[str]) -> list[Variation]:
        """In the order of the rows, since a later one may rely on what an earlier one leaves."""
        return [row for name, row in self.rows.items() if name in names]

    def senders(self, name: str) -> str:
        return self.rows[name].senders if name in self.rows else self.released.get(name, "")

    def is_foreign(self, name: str, vendor: str) -> bool:
        """Whether only other servers than this vendor's send it."""
        own, senders = self.vendors.get(vendor, self.vendors[""]), self.senders(name)
        return bool(senders) and own not in senders.split(", ")


@dataclass(frozen=True, eq=False, kw_only=True)
class Dialect:
    """All that is particular to one wire format."""

    name: str

    # Requests. `parse_request` raises InvalidRequest for one that cannot be understood at all.
    parse_request: Callable[[bytes, Route, Recall], Request]
    history_key: str  # the list in the body that grows with each turn
    message_keys: tuple[str, ...]  # all top-level keys that become messages, or stand for some
    tools_key: str = "tools"
    unparsed_keys: tuple[str, ...] = ()  # the server declines these; a recording is read without

    # Replies.
    render_response: Callable[[Request, StampedReply], bytes]
    render_stream: Callable[[Request, StampedReply, Split], Stream]
    variations: Variations
    framing: Framing
    stream_query: str = ""  # what clients add to a path that says to stream
    call_prefix: str  # of a call's id
    signs_its_ids: bool = False  # the lab signs every reply, only to carry its stamp as its id
    id_header: str  # the response header that names the request
    to_store: Callable[[Request, StampedReply], Stored] | None = None  # for `Recall` to give later
    embeddings: Embeddings | None = None
    can_pause: bool = False
    needs_reasoning_back: bool = True  # within a tool loop
    demands_reasoning: bool = False  # its vendor's manual says so, and it is not only better
    render_token_count: Callable[[int], Object] | None = None
    render_model: Callable[[str], Object] = render_model  # given its name
    render_models: Callable[[str], Object] = render_models  # a list of that one model

    # Errors and faults.
    statuses: Mapping[str, ApiError]  # the vendor's words for each status fault
    render_error: Callable[[ApiError], HttpResponse]
    render_error_frame: Callable[[ApiError, int], bytes]  # given its position in the stream
    render_overflow: Callable[[Request, int, int], HttpResponse]  # given the tokens and the limit
    error_header: str = ""  # the response header that names an error, where the body does not
    cannot_express: tuple[str, ...] = ()  # names of faults

    # Responses, the lab's own or recorded ones. These never raise.
    parse_response: Callable[[Object], ParsedResponse]
    parse_stream: Callable[[Iterable[Object]], ParsedResponse]
    # Whether a client goes ahead once it has this frame. With None, it reads to the end.
    is_last_frame: Callable[[bytes], bool] | None = None
    piece_keys: tuple[str, ...]  # the fields whose text a stream delivers in pieces
    role_in_pieces: str = ""  # of replies, if clients send a stream back as it was cut up

    # Billing.
    counting: counting.TokenRule
    cache: cache.Policy
