"""The table of routes: what a method, path and query mean. Nothing else looks at a path."""

import functools
import re
from typing import NamedTuple
from urllib.parse import unquote

from msgspec.structs import replace

from lab.dialects import chat, converse, gemini, messages, responses
from lab.dialects.converse import claude
from lab.dialects.wire import Dialect, Framing, Operation, Route

VERSION = "/v1"  # a base URL ends in it, and a stored path leaves it out
MCP = "/mcp"
_PROJECT = "/projects/[^/]+/locations/[^/]+"  # on Vertex
# Some clouds serve Anthropic's or OpenAI's own paths. The base URL that the lab gives their clients
# names the cloud, so that a recording sends each key to its owner and a replay knows what to set.
VIA = re.compile(r"/via/(azure|gemini|converse)(?=/v1/)")


class _Row(NamedTuple):
    method: str
    tail: str  # a regex for the end of the path. Its groups `model` and `stream` fill the route.
    dialect: Dialect
    operation: Operation
    vendor: str = ""  # if it is not the dialect's name

    @property
    def pattern(self) -> str:
        """The whole path's regex. Where a path starts in several ways, the shortest prefix wins."""
        is_short = self.dialect in (gemini.DIALECT, converse.DIALECT, claude.DIALECT)
        return f"({'.*?' if is_short else '.*'})({self.tail})"


def _openai(start: str, vendor: str = "") -> list[_Row]:
    return [
        _Row("POST", f"{start}/chat/completions", chat.DIALECT, "reply", vendor),
        _Row("POST", f"{start}/responses", responses.DIALECT, "reply", vendor),
        _Row("POST", f"{start}/responses/input_tokens", responses.DIALECT, "count_tokens", vendor),
        _Row("GET", f"{start}/responses/[^/]+", responses.DIALECT, "retrieve", vendor),
        _Row("POST", f"{start}/embeddings", chat.DIALECT, "embed", vendor),
        _Row("GET", f"{start}/models", chat.DIALECT, "list_models", vendor),
        _Row("GET", f"{start}/models/(?P<model>.+)", chat.DIALECT, "get_model", vendor),
    ]


def _anthropic(start: str) -> list[_Row]:
    return [
        _Row("POST", f"{start}/messages", messages.DIALECT, "reply"),
        _Row("POST", f"{start}/messages/count_tokens", messages.DIALECT, "count_tokens"),
    ]


def _google(start: str) -> list[_Row]:
    owner = f"(?:{_PROJECT})?(?:/publishers/[^/]+)?"
    model = f"{start}{owner}/(?:models|tunedModels|endpoints)/(?P<model>[^/:]+)(?::|%3[Aa])"
    claudes = f"{start}{_PROJECT}/publishers/anthropic/models"
    raw = "(?::|%3[Aa])(?:raw|(?P<stream>streamRaw))Predict"
    return [
        _Row("POST", f"{model}(?i:(?P<stream>stream)?generateContent)", gemini.DIALECT, "reply"),
        _Row("POST", f"{model}countTokens", gemini.DIALECT, "count_tokens"),
        _Row("POST", f"{model}(?:embedContent|batchEmbedContents)", gemini.DIALECT, "embed"),
        _Row("POST", f"(?=.*embedding){model}predict", gemini.DIALECT, "embed"),
        _Row("POST", f"{claudes}/count-tokens{raw}", messages.DIALECT, "count_tokens", "gemini"),
        _Row("POST", f"{claudes}/(?P<model>[^/:]+){raw}", messages.DIALECT, "reply", "gemini"),
    ]


_BEDROCK = "(?:/v1)?/model/(?P<model>.+)"
# The body is in the form of the model's maker. An id that is no real one is taken for Claude's.
_CLAUDE = r"(?:/v1)?/model/(?P<model>.*anthropic\.(?!claude-(?:v\d|instant)).+|(?!arn)[^./]+)"
_INVOKE = "invoke(?P<stream>-with-response-stream)?"
_GOOGLES_OWN = r"/v\d+(?:alpha|beta)\d*"  # versions that no other vendor has
_GOOGLES_MODELS = f"(?:{_GOOGLES_OWN}|/v1(?=/p))(?:{_PROJECT})?(?:/publishers/[^/]+)?/models"

# The first row that fits wins. A script cannot answer the operation `other`, but such a request is
# recorded and replayed, and gets its errors in its vendor's form.
_TABLE = (
    *_openai(f"{_GOOGLES_OWN}/openai", "gemini"),
    *_openai(rf"/v\d+\w*{_PROJECT}/endpoints/[^/]+", "gemini"),
    *_openai("/openai(?:/v1|/deployments/(?P<deployment>[^/]+))?", "azure"),
    *_openai("/v1"),
    *_anthropic("/v1"),
    *_google(r"/v\d+\w*"),
    *_openai("/v1/deployments/(?P<deployment>[^/]+)", "azure"),  # AzureOpenAI in JavaScript
    _Row("GET", _GOOGLES_MODELS, gemini.DIALECT, "list_models"),
    _Row("GET", f"{_GOOGLES_MODELS}/(?P<model>[^/:]+)", gemini.DIALECT, "get_model"),
    _Row("POST", f"{_BEDROCK}/converse(?P<stream>-stream)?", converse.DIALECT, "reply"),
    _Row("POST", f"{_BEDROCK}/count-tokens", converse.DIALECT, "count_tokens"),
    _Row("POST", f"{_CLAUDE}/{_INVOKE}", claude.DIALECT, "reply", "converse"),
    _Row("POST", f"{_BEDROCK}/invoke[-a-z]*", converse.DIALECT, "other"),
    _Row("*", f"(?:/upload)?{_GOOGLES_OWN}/.*", gemini.DIALECT, "other"),
    _Row("*", "/openai/(?:v1|deployments)/.*", chat.DIALECT, "other", "azure"),
    _Row("*", "/v1/messages.*", messages.DIALECT, "other"),
    _Row("*", "/v1/responses.*", responses.DIALECT, "other"),
    _Row("*", "/v1/.*", chat.DIALECT, "other"),
    _Row("*", "/openai/.*", chat.DIALECT, "other", "azure"),
)
# Some clients leave the version out. Such a path is taken for the one that has it.
_WITHOUT_VERSION = (*_openai(""), *_anthropic(""), *_google(""))
DIALECTS = {row.dialect.name: row.dialect for row in _TABLE if row.dialect is not claude.DIALECT}
HISTORY_KEYS = tuple(dict.fromkeys(each.history_key for each in DIALECTS.values()))
# The fields that a stream delivers in pieces, also on other routes, and those that say of what.
PIECE_KEYS = {key for each in DIALECTS.values() for key in each.piece_keys}
PIECE_KEYS |= {"response", "completion", "token"}
ROLES_IN_PIECES = {  # by the key of the history
    each.history_key: each.role_in_pieces for each in DIALECTS.values() if each.role_in_pieces
}
INDEX_KEYS = ("index", "output_index", "contentBlockIndex")
# Headers that a client acts on, beside the general ones, so that a trace has to keep them.
REQUEST_HEADERS = ("anthropic-version", "anthropic-beta")
RESPONSE_HEADERS = ("x-amzn-errortype", "mcp-session-id")
# An id that the lab issued, up to its stamp, as it would stand in a text.
ID_START = r"\b(?:call_|toolu_|tooluse_|fc_|ctc_|msg_|resp_|rs_|chatcmpl-)"
SERVED = "replies, embeddings, token counts and the list of models"


@functools.lru_cache(maxsize=4096)
def resolve(method: str, path: str, query: str, vendor: str = "") -> tuple[str, Route]:
    """The part of the path before the route, which names a scope, and the route.

    `vendor` is whose headers the request has, which settles the paths that vendors share.
    """
    if via := VIA.search(path):
        route = resolve(method, path[via.end() :], query, vendor)[1]
        prefix = unquote(path[: via.start()]).strip("/")
        return prefix, replace(route, path=path[via.start() :], vendor=via[1])
    for row in (*_TABLE, *_WITHOUT_VERSION):
        if row.method in (method, "*") and (found := re.fullmatch(row.pattern, path)):
            break
    else:
        dialect = DIALECTS.get(vendor, chat.DIALECT)
        return "", Route(
            dialect, "other", path, vendor or dialect.name, query=query, is_known=False
        )
    named = found.groupdict("")
    is_shared = row.dialect is chat.DIALECT and row.operation != "reply" and not row.vendor
    dialect = DIALECTS.get(vendor, row.dialect) if is_shared else row.dialect
    return unquote(found[1]).strip("/"), Route(
        dialect,
        row.operation,
        found[2].removeprefix("/" if row in _WITHOUT_VERSION else f"{VERSION}/"),
        row.vendor or dialect.name,
        unquote(named.get("model") or named.get("deployment", "")),
        bool(named.get("stream")),
        query,
    )


def before_mcp(path: str) -> str | None:
    """If it is the path of a script's tools, the prefix before that."""
    before, _, last = path.rstrip("/").rpartition("/")
    return unquote(before).strip("/") if f"/{last}" == MCP else None


def has_usual_query(route: Route) -> bool:
    """Whether the query says nothing that the path and body do not."""
    return route.query in ((route.dialect.stream_query,) if route.stream else ("", "beta=true"))


def whole_path(stored_path: str) -> str:
    return stored_path if stored_path.startswith("/") else f"{VERSION}/{stored_path}"


def stored(method: str, stored_path: str, query: str = "") -> Route:
    """The route of a request in a trace."""
    return resolve(method or "POST", whole_path(stored_path), query)[1]


def framing_of(content_type: str) -> Framing | None:
    """The framing of a response of this type, on whatever route, if it is a stream."""
    framings = (dialect.framing for dialect in DIALECTS.values())
    return next(
        (each for each in framings if content_type.lower().startswith(each.content_type)), None
    )
