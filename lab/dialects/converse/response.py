"""Parses a ConverseResponse, or its events."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from lab.conversation import Finish, Reply, Usage
from lab.dialects import parsing
from lab.dialects.converse import parts
from lab.dialects.wire import ApiError, ParsedResponse
from lab.plumbing.jsontext import Object, as_count, as_object, as_objects, as_text

_FINISHES: dict[str, Finish] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "content_filtered": "content_filter",
    "guardrail_intervened": "refusal",
}


def _usage(usage: Object) -> Usage | None:
    fresh, cached, written, output = (
        as_count(usage.get(f"{kind}Tokens"))
        for kind in ("input", "cacheReadInput", "cacheWriteInput", "output")
    )
    details = as_objects(usage.get("cacheDetails"))
    long = sum(as_count(each.get("inputTokens")) for each in details if each.get("ttl") == "1h")
    total = fresh + cached + written
    return Usage(total, output, cached, written, False, min(long, written)) if total else None


def parse_response(body: Object) -> ParsedResponse:
    message = as_object(as_object(body.get("output")).get("message"))
    reply = Reply.of(
        map(parts.of_block, as_objects(message.get("content"))),
        _FINISHES.get(as_text(body.get("stopReason")), "stop"),
        _usage(as_object(body.get("usage"))),
    )
    complaint = as_text(body.get("message") or body.get("Message"))
    error = ApiError(complaint, code=as_text(body.get("code")), type="") if complaint else None
    tier = as_text(as_object(body.get("serviceTier")).get("type"))
    return ParsedResponse(reply, "", error, "output" in body, service_tier=tier)


def parse_stream(events: Iterable[Object]) -> ParsedResponse:
    deltas: defaultdict[int, list[Object]] = defaultdict(list)  # by block, with its start first
    body: Object = {}
    error = None
    for event in events:
        error = error or parsing.error_in(event)
        body |= as_object(event.get("messageStop")) | as_object(event.get("metadata"))
        if piece := as_object(event.get("contentBlockStart") or event.get("contentBlockDelta")):
            delta = as_object(piece.get("start") or piece.get("delta"))
            deltas[as_count(piece.get("contentBlockIndex"))].append(delta)
    content = [block for each in deltas.values() for block in _blocks(each)]
    parsed = parse_response(body | {"output": {"message": {"content": content}}})
    return replace(parsed, error=error, whole="stopReason" in body)


def _blocks(deltas: list[Object]) -> Iterable[Object]:
    """The deltas of one index, as the blocks that a plain response would have."""
    by_kind: defaultdict[str, list[object]] = defaultdict(list)
    for delta in deltas:
        for kind, value in delta.items():
            by_kind[kind].append(value)
    for kind, values in by_kind.items():
        if kind == "text":
            yield {kind: "".join(map(as_text, values))}
        elif kind == "toolUse":
            yield {kind: as_object(values[0]) | {"input": {}, "pieces": _joined(values, "input")}}
        elif kind == "reasoningContent":
            thought = {key: _joined(values, key) for key in ("text", "signature")}
            hidden = _joined(values, "redactedContent")
            yield {kind: {"reasoningText": thought, "redactedContent": hidden}}
        else:
            yield {kind: as_object(values[0]) | {"type": "streamed", "deltas": values[1:]}}


def _joined(values: list[object], key: str) -> str:
    return "".join(as_text(as_object(value).get(key)) for value in values)
