"""The table of routes: what a method, path and query mean. Nothing else looks at a path."""

import functools
import re
from typing import NamedTuple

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
    # What a script cannot answer is still recorded, and gets errors in its vendor's form.
    _Row("*", "/v1/messages.*", messages.DIALECT, "other"),
    _Row("*", "/v1/responses.*", responses.DIALECT, "other"),
    _Row("*", "/v1/.*", chat.DIALECT, "other"),
)
DIALECTS = {row.dialect.name: row.dialect for row in _TABLE}
HISTORY_KEYS = tuple(dict.fromkeys(each.history_key for each in DIALECTS.values()))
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
    return prefix.strip("/"), Route(
        dialect,
        row.operation,
        tail.removeprefix(f"{VERSION}/"),
        row.vendor or dialect.name,
        named.get("model", ""),
        bool(named.get("stream")),
        query,
    )


def whole_path(stored_path: str) -> str:
    return stored_path if stored_path.startswith("/") else f"{VERSION}/{stored_path}"


def stored(method: str, stored_path: str, query: str = "") -> Route:
    """The route of a request in a trace."""
    return resolve(method, whole_path(stored_path), query, False)[1]


def framing_of(content_type: str) -> Framing | None:
    """The framing of a response of this type, on whatever route, if it is a stream."""
    framings = (dialect.framing for dialect in DIALECTS.values())
    return next((each for each in framings if content_type.startswith(each.content_type)), None)
