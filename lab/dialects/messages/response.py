"""Parses a Message, or its events."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from lab.conversation import Finish, Reply, Usage
from lab.dialects import parsing
from lab.dialects.messages import parts
from lab.dialects.messages.request import THREAD_DECLINED
from lab.dialects.wire import ApiError, ParsedResponse
from lab.plumbing.jsontext import (
    Object,
    as_count,
    as_list,
    as_object,
    as_objects,
    as_text,
    loads_or,
)

_FINISHES: dict[str, Finish] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
    "pause_turn": "pause",
}


def _usage(usage: Object) -> Usage | None:
    fresh, cached, written = (
        as_count(usage.get(f"{kind}input_tokens"))
        for kind in ("", "cache_read_", "cache_creation_")
    )
    total = fresh + cached + written
    long = as_count(as_object(usage.get("cache_creation")).get("ephemeral_1h_input_tokens"))
    output = as_count(usage.get("output_tokens"))
    return Usage(total, output, cached, written, False, min(long, written)) if total else None


def parse_response(body: Object) -> ParsedResponse:
    blocks = map(parts.of_block, as_objects(body.get("content")))
    finish = _FINISHES.get(as_text(body.get("stop_reason")), "stop")
    usage = as_object(body.get("usage"))
    reply = Reply.of(blocks, finish, _usage(usage))
    tier = "fast" if usage.get("speed") == "fast" else as_text(usage.get("service_tier"))
    return ParsedResponse(
        reply, as_text(body.get("model")), _error(body), "content" in body, service_tier=tier
    )


def _error(body: Object) -> ApiError | None:
    error = parsing.error_in(body)
    if error and error.code == THREAD_DECLINED.code:
        return replace(error, is_negotiation=True)
    return error


def parse_stream(events: Iterable[Object]) -> ParsedResponse:
    message: Object = {}
    usage: Object = {}
    blocks: dict[int, Object] = {}
    pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
    error = None
    for event in events:
        kind, index = event.get("type"), as_count(event.get("index"))
        delta = as_object(event.get("delta"))
        error = error or parsing.error_in(event)
        if kind in ("message_start", "message_delta"):
            message |= as_object(event.get("message")) | delta
            counts = as_object(event.get("usage") or message.get("usage"))
            usage |= {key: count for key, count in counts.items() if count is not None}
        elif kind == "content_block_start":
            blocks[index] = as_object(event.get("content_block"))
        for key in delta.keys() & {"text", "partial_json", "thinking", "signature"}:
            pieces[index, key].append(as_text(delta[key]))
        if "citation" in delta:
            cited = [*as_list(blocks.get(index, {}).get("citations")), delta["citation"]]
            blocks[index] = blocks.get(index, {}) | {"citations": cited}
    for (index, key), texts in pieces.items():
        block, text = blocks.get(index, {}), "".join(texts)
        if key == "partial_json" and block.get("type") != "tool_use":  # a hosted tool's input
            blocks[index] = block | {"input": loads_or(text, text)}
        else:
            blocks[index] = block | {key: text}
    parsed = parse_response(message | {"content": list(blocks.values()), "usage": usage})
    return replace(parsed, error=error, whole=bool(message.get("stop_reason")))
