"""Understands a Response, or its events."""

from collections import defaultdict
from collections.abc import Iterable

from lab.conversation import Call, Finish, Reply
from lab.dialects import openai, wire
from lab.dialects.wire import Heard
from lab.jsontext import Object, as_count, as_object, as_objects, as_text

_ENDS = ("response.completed", "response.incomplete", "response.failed")
_DELTAS = ("response.output_text.delta", "response.function_call_arguments.delta")


def hear(body: Object) -> Heard:
    items = as_objects(body.get("output"))
    said = [item for item in items if item.get("type") == "message"]
    parts = [part for item in said for part in as_objects(item.get("content"))]
    calls = tuple(
        Call(*(as_text(item.get(key)) for key in ("name", "arguments", "call_id")))
        for item in items
        if item.get("type") == "function_call"
    )
    finish: Finish = "refusal" if any(part.get("type") == "refusal" for part in parts) else "stop"
    if body.get("status") == "incomplete":
        filtered = as_object(body.get("incomplete_details")).get("reason") == "content_filter"
        finish = "content_filter" if filtered else "length"
    usage = openai.heard_usage(body.get("usage"), "input_tokens", "output_tokens")
    reply = Reply(wire.text_of(parts)[0], calls, finish, usage)
    return Heard(reply, as_text(body.get("model")), wire.error_in(body), "output" in body)


def hear_stream(events: Iterable[Object]) -> Heard:
    response: Object = {}
    items: dict[int, Object] = {}
    pieces: defaultdict[int, list[str]] = defaultdict(list)
    error, ended = None, False
    for event in events:
        kind, index = event.get("type"), as_count(event.get("output_index"))
        error = error or wire.error_in(event)
        ended = ended or kind in _ENDS
        response = as_object(event.get("response")) or response
        if "item" in event:
            items[index] = as_object(event["item"])
            pieces.pop(index, None)
        elif kind in _DELTAS:
            pieces[index].append(as_text(event.get("delta")))
    for index, parts in pieces.items():
        text = "".join(parts)
        items[index] = items.get(index, {}) | {"arguments": text, "content": [{"text": text}]}
    heard = hear(response | {"output": response.get("output") or list(items.values())})
    return Heard(heard.reply, heard.model, error or heard.error, ended)
