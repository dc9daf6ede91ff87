"""The other forms of a Message."""

from collections.abc import Callable

from lab.conversation import Reply
from lab.dialects import sse, variations
from lab.dialects.variations import last_index
from lab.dialects.wire import Request, Variation, Variations
from lab.plumbing.jsontext import Object, as_count, as_object, as_objects, as_text

_OWN = "Anthropic"
_HOSTED_TOOLS = ("web_search", "web_fetch", "code_execution")


def reasons(request: Request) -> bool:
    thinking = as_object(variations.settings(request).get("thinking"))
    return thinking.get("type", "disabled") != "disabled"


def _delta(event: Object) -> Object:
    return as_object(event.get("delta"))


def _of_block(events: list[Object], kind: str) -> list[list[Object]]:
    """The events of each block of this kind."""
    starts = (each for each in events if as_object(each.get("content_block")).get("type") == kind)
    return [[each for each in events if each.get("index") == start["index"]] for start in starts]


def _replace(events: list[Object], old: list[Object], new: list[Object]) -> None:
    at = events.index(old[0])
    events[at : at + len(old)] = new


def _add_keys(holder: Object) -> None:
    message = as_object(holder.get("message", holder))
    cache = {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0}
    as_object(message.get("usage")).update(cache_creation=cache, service_tier="standard")
    message |= {"stop_details": None} if "stop_reason" in message else {}
    for block in (*as_objects(message.get("content")), as_object(message.get("content_block"))):
        block |= {"caller": {"type": "direct"}} if block.get("type") == "tool_use" else {}


def _pings(events: list[Object]) -> None:
    for at in (len(events) - 2, 2):
        events.insert(at, {"type": "ping"})


def _no_json(events: list[Object]) -> None:
    for block in _of_block(events, "tool_use"):
        if "".join(as_text(_delta(each).get("partial_json")) for each in block) == "{}":
            _replace(events, block, [*block[:2], block[-1]])


def _empty_delta(events: list[Object]) -> None:
    at = last_index(events, lambda each: _delta(each).keys() & {"text", "partial_json"})
    if at > 0:
        nothing = {key: value if key == "type" else "" for key, value in _delta(events[at]).items()}
        events.insert(at + 1, events[at] | {"delta": nothing})


def _in_blocks(edit: Callable[[Object], list[Object]]) -> Callable[[Object], None]:
    def in_message(message: Object) -> None:
        message["content"] = [new for old in as_objects(message["content"]) for new in edit(old)]

    return in_message


def _two_blocks(block: Object) -> list[Object]:
    texts = variations.halves(as_text(block.get("text")))
    return [block | {"text": each, "citations": None} for each in texts] if texts[1:] else [block]


def _stream_two_blocks(events: list[Object]) -> None:
    for start, *deltas, stop in _of_block(events, "text"):
        texts = variations.halves("".join(as_text(_delta(each)["text"]) for each in deltas))
        if not texts[1:]:
            return
        for each in events[events.index(stop) + 1 :]:
            each |= {"index": as_count(each["index"]) + 1} if "index" in each else {}
        new = [
            each | {"index": index}
            for index, text in enumerate(texts, as_count(start["index"]))
            for each in (start, deltas[0] | {"delta": {"type": "text_delta", "text": text}}, stop)
        ]
        _replace(events, [start, *deltas, stop], new)


def _redacted(block: Object) -> list[Object]:
    is_thinking = block.get("type") == "thinking"
    return [{"type": "redacted_thinking", "data": block["signature"]} if is_thinking else block]


def _stream_redacted(events: list[Object]) -> None:
    for start, *deltas, stop in _of_block(events, "thinking"):
        (block,) = _redacted(_delta(deltas[-1]) | {"type": "thinking"})
        _replace(events, [start, *deltas, stop], [start | {"content_block": block}, stop])


def _paused(reply: Reply, request: Request) -> Reply:
    tools = as_objects(variations.settings(request).get("tools"))
    is_hosted = any(as_text(each.get("type")).startswith(_HOSTED_TOOLS) for each in tools)
    return Reply(variations.PREAMBLE, finish="pause") if is_hosted else reply


_HIDDEN = variations.reasoning_if(reasons, "")
_ROWS = {
    "extra_keys": Variation(
        _OWN,
        body=_add_keys,
        events=lambda events: list(map(_add_keys, events)),
    ),
    "text_beside_call": Variation(_OWN, reply=variations.with_preamble),
    "reasoning": Variation(_OWN, reply=variations.reasoning_if(reasons)),
    "hidden_reasoning": Variation(_OWN, reply=_HIDDEN),
    "redacted_reasoning": Variation(
        _OWN, reply=_HIDDEN, body=_in_blocks(_redacted), events=_stream_redacted
    ),
    "long_deltas": Variation(_OWN, split=variations.long_pieces),
    "one_delta": Variation(_OWN, split=variations.one_piece),
    "empty_delta": Variation(_OWN, events=_empty_delta),
    "empty_arguments": Variation(_OWN, events=_no_json),
    "several_texts": Variation(_OWN, body=_in_blocks(_two_blocks), events=_stream_two_blocks),
    "pause_turn": Variation(
        _OWN, "`pause_turn`, if a hosted tool is offered", reply=_paused, group="content"
    ),
    "ping_events": Variation(_OWN, events=_pings),
    "padded_json": Variation(
        _OWN, "spaces before an event's last brace", frame=lambda frame: frame[:-3] + b"   }\n\n"
    ),
}
VARIATIONS = Variations(
    {"": _OWN},
    _ROWS,
    lambda events: list(map(sse.named_frame, events)),
    reasons,
    {"keep_alives": "gateways"},
)
