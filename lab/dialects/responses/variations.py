"""The other forms of a Response."""

from collections.abc import Callable, Iterator

from lab.conversation import Reply
from lab.dialects import sse, variations
from lab.dialects.variations import last_index
from lab.dialects.wire import Request, Variation, Variations
from lab.plumbing.jsontext import Object, as_count, as_object, as_objects, as_text

_OPENAI = "OpenAI, Azure"
_CITATION = {
    "type": "url_citation",
    "url": "https://example.com/",
    "title": "Example",
    "start_index": 0,
    "end_index": 1,
}


def reasons(request: Request) -> bool:
    effort = as_object(variations.settings(request).get("reasoning")).get("effort")
    return effort != "none" and bool(effort or variations.is_a_reasoning_model(request))


def _kind(event: Object) -> str:
    return as_text(event.get("type")).removeprefix("response.")


def _items(holder: Object, kind: str) -> Iterator[Object]:
    """Those of a Response, or of an event."""
    output = as_objects(as_object(holder.get("response", holder)).get("output"))
    return (each for each in (*output, as_object(holder.get("item"))) if each.get("type") == kind)


def _of_items(
    kind: str, edit: Callable[[Object], object], events: Callable[[list[Object]], object] = len
) -> Variation:
    """Edits each item of this kind wherever it stands, and then the events."""

    def in_body(body: Object) -> None:
        for item in _items(body, kind):
            edit(item)

    return Variation(_OPENAI, body=in_body, events=lambda e: [*map(in_body, e), events(e)])


def _without(start: str) -> Callable[[list[Object]], None]:
    def edit(events: list[Object]) -> None:
        events[:] = [each for each in events if not _kind(each).startswith(start)]

    return edit


def _obfuscate(events: list[Object]) -> None:
    for each in events:
        each |= {"obfuscation": "Zq"} if "delta" in each else {}


def _add_keys(holder: Object) -> None:
    response = as_object(holder.get("response", holder))
    response |= {"billing": {"payer": "developer"}} if "output" in response else {}


def _keys_in_body(body: Object, has_calls: bool | None = None) -> None:
    _add_keys(body)
    has_calls = any(_items(body, "function_call")) if has_calls is None else has_calls
    for item in _items(body, "message"):
        item["phase"] = "commentary" if has_calls else "final_answer"


def _keys_in_events(events: list[Object]) -> None:
    _obfuscate(events)
    for each in events:
        _keys_in_body(each, any(_items(events[-1], "function_call")))


def _summary_as_content(item: Object) -> None:
    parts = [part | {"type": "reasoning_text"} for part in as_objects(item["summary"])]
    item |= {"summary": [], "content": parts}


def _stream_as_content(events: list[Object]) -> None:
    for each in (each for each in events if "summary_index" in each):
        each["content_index"] = each.pop("summary_index")
        kind = as_text(each["type"]).replace("reasoning_summary_part", "content_part")
        each["type"] = kind.replace("_summary", "")
        as_object(each.get("part")).update(type="reasoning_text")


def _lead_with(senders: str, does: str, first: Callable[[Object], Object | None]) -> Variation:
    """Puts one more item before the others, if `first` gives one for the Response."""

    def in_body(body: Object) -> Object | None:
        item = first(body)
        body["output"] = [*filter(None, [item]), *as_objects(body["output"])]
        return item

    def in_events(events: list[Object]) -> None:
        if item := in_body(as_object(events[-1]["response"])):
            for each in (each for each in events if "output_index" in each):
                each["output_index"] = as_count(each["output_index"]) + 1
            at = last_index(events, lambda each: _kind(each) == "in_progress") + 1
            events[at:at] = [
                {"type": f"response.output_item.{end}", "output_index": 0, "item": item}
                for end in ("added", "done")
            ]

    return Variation(senders, does, body=in_body, events=in_events)


def _more_reasoning(response: Object) -> Object | None:
    item = next(_items(response, "reasoning"), None)
    return item and item | {"id": f"{item['id']}a", "summary": []}


def _search(response: Object) -> Object | None:
    kinds = (as_text(tool.get("type")) for tool in as_objects(response.get("tools")))
    item: Object = {"id": f"ws_{as_text(response['id'])[5:]}", "type": "web_search_call"}
    item |= {"status": "completed", "action": {"type": "search", "query": "an example"}}
    return item if any(kind.startswith("web_search") for kind in kinds) else None


def _cite(item: Object) -> None:
    for part in (each for each in as_objects(item["content"]) if each.get("text")):
        part["annotations"] = [_CITATION]


def _announce_citation(events: list[Object]) -> None:
    if (at := last_index(events, lambda each: _kind(each) == "output_text.done")) > 0:
        place = {key: events[at][key] for key in ("item_id", "output_index", "content_index")}
        cited = {"annotation_index": 0, "annotation": _CITATION}
        events.insert(at, {"type": "response.output_text.annotation.added", **place, **cited})


def _queued(events: list[Object]) -> None:
    waiting = as_object(events[0]["response"]) | {"status": "queued"}
    events.insert(1, {"type": "response.queued", "response": waiting})


def _empty_delta(events: list[Object]) -> None:
    if (at := last_index(events, lambda each: "delta" in each)) > 0:
        events.insert(at + 1, events[at] | {"delta": ""})


def _cut_after_reasoning(body: Object) -> None:
    body |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    body["output"] = list(_items(body, "reasoning"))


def _cut_stream_after_reasoning(events: list[Object]) -> None:
    _cut_after_reasoning(as_object(events[-1]["response"]))
    events[-1]["type"] = "response.incomplete"
    events[:] = [each for each in events if not each.get("output_index")]


def _fail(response: Object) -> None:
    error = {"code": "server_error", "message": "The model failed to generate a response."}
    response |= {"status": "failed", "error": error, "output": []}


def _fail_stream(events: list[Object]) -> None:
    _fail(as_object(events[-1]["response"]))
    events[2:] = [events[-1] | {"type": "response.failed"}]


def _bare(frame: bytes) -> bytes:
    is_last = sse.has_line(frame, rb"event: response\.(completed|incomplete)")
    return frame[frame.index(b"data:") :] + sse.DONE_FRAME * is_last


def _frames(events: list[Object]) -> list[bytes]:
    return [sse.named_frame(each | {"sequence_number": at}) for at, each in enumerate(events)]


_REASONING = variations.reasoning_if(reasons)
_ROWS = {
    "extra_keys": Variation(_OPENAI, body=_keys_in_body, events=_keys_in_events),
    "text_beside_call": Variation(_OPENAI, reply=variations.with_preamble),
    "reasoning": Variation(_OPENAI, reply=_REASONING),
    "hidden_reasoning": _of_items(
        "reasoning", lambda item: item.update(summary=[]), _without("reasoning_summary")
    )._replace(reply=variations.reasoning_if(reasons, "")),
    "several_reasonings": _lead_with(_OPENAI, "two reasoning items", _more_reasoning)._replace(
        reply=_REASONING
    ),
    "reasoning_content": _of_items("reasoning", _summary_as_content, _stream_as_content)._replace(
        senders="DeepSeek, OpenRouter, Bedrock",
        does="reasoning in `content`, and not in `summary`",
        reply=_REASONING,
    ),
    "long_deltas": Variation(_OPENAI, split=variations.long_pieces),
    "one_delta": Variation("OpenRouter, Bedrock", split=variations.one_piece),
    "empty_delta": Variation("OpenRouter", events=_empty_delta),
    "unnamed_arguments": Variation(
        _OPENAI,
        "`function_call_arguments.done` has no `name`",
        events=lambda events: [each.pop("name", None) for each in events],
    ),
    "no_argument_deltas": Variation(
        "OpenAI behind a proxy",
        "arguments come only in the `done` events",
        events=_without("function_call_arguments.delta"),
    ),
    "ping_events": Variation(
        "OpenAI", events=lambda events: events.insert(len(events) // 2, {"type": "keepalive"})
    ),
    "queued_event": Variation(_OPENAI, "a `response.queued` event", events=_queued),
    "citations": _of_items("message", _cite, _announce_citation)._replace(
        does="the text has an annotation"
    ),
    "hosted_call": _lead_with(_OPENAI, "a web search, if the request offers one", _search),
    "no_final_output": Variation(
        "some gateways",
        "the last event's `output` is null",
        events=lambda events: as_object(events[-1]["response"]).update(output=None),
    ),
    "failed_response": Variation(
        _OPENAI,
        "200 with the status `failed`, and no error event",
        reply=lambda *_: Reply(),
        body=_fail,
        events=_fail_stream,
        group="content",
    ),
    "bare_events": Variation(
        "OpenRouter",
        "no `event:` lines, and a last `[DONE]`",
        frame=_bare,
    ),
    "reasoning_only": Variation(
        _OPENAI, body=_cut_after_reasoning, events=_cut_stream_after_reasoning
    ),
}
VARIATIONS = Variations(
    {"": "OpenAI", "azure": "Azure"}, _ROWS, _frames, reasons, {"keep_alives": "OpenRouter"}
)
