"""The table of routes: what a method, path and query mean. Nothing else looks at a path."""

import functools
import re
from typing import NamedTuple
from urllib.parse import unquote

from lab.dialects import chat, messages, responses
from lab.dialects.wire import CREATED, Dialect, Framing, Operation, Route
from lab.jsontext import Object

VERSION = "/v1"  # a base URL ends in it, and a stored path leaves it out


class _Row(NamedTuple):
    method: str
    tail: str  # a regex for the end of the path. Its groups `model` and `stream` fill the route.
    dialect: Dialect
    operation: Operation
    vendor: str = ""  # if it is not the dialect's name


_TABLE = (
    _Row("POST", "/v1/chat/completions", chat.DIALECT, "reply"),
    _Row("POST", "/v1/responses", responses.DIALECT, "reply"),
    _Row("POST", "/v1/messages", messages.DIALECT, "reply"),
    _Row("POST", "/v1/messages/count_tokens", messages.DIALECT, "count_tokens"),
    _Row("GET", "/v1/models", chat.DIALECT, "list_models"),
    _Row("POST", "/v1/embeddings", chat.DIALECT, "embed"),
    _Row("GET", "/v1/responses/[^/]+", responses.DIALECT, "retrieve"),
    # What a script cannot answer is still recorded, and gets errors in its vendor's form.
    _Row("*", "/v1/messages.*", messages.DIALECT, "other"),
    _Row("*", "/v1/responses.*", responses.DIALECT, "other"),
    _Row("*", "/v1/.*", chat.DIALECT, "other"),
)
DIALECTS = {row.dialect.name: row.dialect for row in _TABLE}
HISTORY_KEYS = tuple(dict.fromkeys(each.history_key for each in DIALECTS.values()))
# The fields that a stream delivers in pieces, also on other routes, and those that say of what.
PIECE_KEYS = {key for each in DIALECTS.values() for key in each.piece_keys}
PIECE_KEYS |= {"response", "completion", "token"}
INDEX_KEYS = ("index", "output_index", "contentBlockIndex")
# An id that the lab issued, up to its stamp, as it would stand in a text.
ID_START = r"\b(?:call_|toolu_|tooluse_|fc_|ctc_|msg_|resp_|rs_|chatcmpl-)"
USUAL_QUERIES = ("", "beta=true")  # these say nothing that the path and body do not
SERVED = "POST chat/completions, responses, messages and messages/count_tokens, and GET models"
ANTHROPIC_HEADER = "anthropic-version"  # tells the vendor on the paths that two of them share

MODEL: Object = {
    "id": "lab",
    "object": "model",
    "created": CREATED,
    "owned_by": "looplab",
    "type": "model",
    "display_name": "lab",
    "created_at": "2026-01-01T00:00:00Z",
}
MODELS: Object = {
    "object": "list",
    "data": [MODEL],
    "has_more": False,
    "first_id": "lab",
    "last_id": "lab",
}


@functools.lru_cache(maxsize=4096)
def resolve(method: str, path: str, query: str, is_anthropic: bool) -> tuple[str, Route]:
    """The part of the path before the route, which names a scope, and the route."""
    for row in _TABLE:
        if row.method in (method, "*") and (found := re.fullmatch(f"(.*)({row.tail})", path)):
            break
    else:
        row, found = _Row("*", "", chat.DIALECT, "other"), None
    prefix, tail = found.group(1, 2) if found else ("", path)
    named = found.groupdict("") if found else {}
    is_shared = row.dialect is chat.DIALECT and row.operation != "reply"
    dialect = messages.DIALECT if is_shared and is_anthropic else row.dialect
    return unquote(prefix).strip("/"), Route(
        dialect,
        row.operation,
        tail.removeprefix(f"{VERSION}/"),
        row.vendor or dialect.name,
        unquote(named.get("model", "")),
        bool(named.get("stream")),
        query,
        found is not None,
    )


def whole_path(stored_path: str) -> str:
    return stored_path if stored_path.startswith("/") else f"{VERSION}/{stored_path}"


def stored(method: str, stored_path: str, query: str = "") -> Route:
    """The route of a request in a trace."""
    return resolve(method or "POST", whole_path(stored_path), query, False)[1]


def framing_of(content_type: str) -> Framing | None:
    """The framing of a response of this type, on whatever route, if it is a stream."""
    framings = (dialect.framing for dialect in DIALECTS.values())
    return next(
        (each for each in framings if content_type.lower().startswith(each.content_type)), None
    )
