"""Understands a Message, or its events."""

from collections import defaultdict
from collections.abc import Iterable

from lab.conversation import Call, Finish, Reply, Usage
from lab.dialects import wire
from lab.dialects.wire import Heard
from lab.jsontext import Object, as_count, as_object, as_objects, as_text, dumps

_FINISHES: dict[str, Finish] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}


def _usage(usage: Object) -> Usage | None:
    fresh, cached, written = (
        as_count(usage.get(f"{kind}input_tokens"))
        for kind in ("", "cache_read_", "cache_creation_")
    )
    total = fresh + cached + written
    return Usage(total, as_count(usage.get("output_tokens")), cached, written) if total else None


def hear(body: Object) -> Heard:
    blocks = as_objects(body.get("content"))
    calls = tuple(
        Call(
            as_text(block.get("name")),
            as_text(block.get("partial_json")) or dumps(block.get("input", {})),
            as_text(block.get("id")),
        )
        for block in blocks
        if block.get("type") == "tool_use"
    )
    finish = _FINISHES.get(as_text(body.get("stop_reason")), "stop")
    reply = Reply(wire.text_of(blocks)[0], calls, finish, _usage(as_object(body.get("usage"))))
    return Heard(reply, as_text(body.get("model")), wire.error_in(body), "content" in body)


def hear_stream(events: Iterable[Object]) -> Heard:
    message: Object = {}
    usage: Object = {}
    blocks: dict[int, Object] = {}
    pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
    error = None
    for event in events:
        kind, index = event.get("type"), as_count(event.get("index"))
        delta = as_object(event.get("delta"))
        error = error or wire.error_in(event)
        if kind in ("message_start", "message_delta"):
            message |= as_object(event.get("message")) | delta
            counts = as_object(event.get("usage") or message.get("usage"))
            usage |= {key: count for key, count in counts.items() if count is not None}
        elif kind == "content_block_start":
            blocks[index] = as_object(event.get("content_block"))
        for key in delta.keys() & {"text", "partial_json"}:
            pieces[index, key].append(as_text(delta[key]))
    for (index, key), parts in pieces.items():
        blocks[index] = blocks.get(index, {}) | {key: "".join(parts)}
    heard = hear(message | {"content": list(blocks.values()), "usage": usage})
    return Heard(heard.reply, heard.model, error, bool(message.get("stop_reason")))
