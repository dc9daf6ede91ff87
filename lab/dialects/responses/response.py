"""Parses a Response, or its events."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from lab.conversation import Finish, Reply
from lab.dialects import openai, parsing
from lab.dialects.responses import parts
from lab.dialects.wire import ParsedResponse
from lab.plumbing.jsontext import Object, as_count, as_object, as_objects, as_text

_ENDS = ("response.completed", "response.incomplete", "response.failed")
_DELTAS = tuple(
    f"response.{kind}.delta"
    for kind in ("output_text", "function_call_arguments", "custom_tool_call_input")
)


def parse_response(body: Object) -> ParsedResponse:
    items = as_objects(body.get("output"))
    content = [block for item in items for block in as_objects(item.get("content"))]
    finish: Finish = "refusal" if any(b.get("type") == "refusal" for b in content) else "stop"
    if body.get("status") == "incomplete":
        filtered = as_object(body.get("incomplete_details")).get("reason") == "content_filter"
        finish = "content_filter" if filtered else "length"
    usage = openai.parse_usage(body.get("usage"), "input_tokens", "output_tokens")
    found = (part for item in items for part in parts.of_item(item))
    extra = "".join(
        parts.extra_of_item(item, "role", "content")
        for item in items
        if item.get("type") == "message"
    )
    return ParsedResponse(
        Reply.of(found, finish, usage, extra),
        as_text(body.get("model")),
        parsing.error_in(body),
        "output" in body,
        ids=tuple(as_text(each.get("id")) for each in (body, *items)),
        service_tier=as_text(body.get("service_tier")),
        is_background=bool(body.get("background")),
        is_pending=bool(body.get("background")) and body.get("status") in ("queued", "in_progress"),
    )


def parse_stream(events: Iterable[Object]) -> ParsedResponse:
    response: Object = {}
    items: dict[int, Object] = {}
    pieces: defaultdict[int, list[str]] = defaultdict(list)
    error, ended = None, False
    for event in events:
        kind, index = event.get("type"), as_count(event.get("output_index"))
        error = error or parsing.error_in(event)
        ended = ended or kind in _ENDS
        response = as_object(event.get("response")) or response
        if "item" in event:
            items[index] = as_object(event["item"])
            pieces.pop(index, None)
        elif kind in _DELTAS:
            pieces[index].append(as_text(event.get("delta")))
    for index, texts in pieces.items():
        text = "".join(texts)
        item = items.get(index, {})
        key = parts.ARGUMENT_KEYS.get(as_text(item.get("type")))
        items[index] = item | ({key: text} if key else {"content": [{"text": text}]})
    parsed = parse_response(response | {"output": response.get("output") or list(items.values())})
    return replace(parsed, error=error or parsed.error, whole=ended)
