"""The other forms of a ConverseResponse. An event is `{name: payload}`."""

from collections.abc import Callable

from lab.dialects import variations
from lab.dialects.converse.eventstream import frame
from lab.dialects.variations import last_index
from lab.dialects.wire import Request, Variation, Variations
from lab.plumbing.jsontext import Object, as_count, as_object, as_objects, as_text

_OWN, _INDEX = "Bedrock", "contentBlockIndex"


def reasons(request: Request) -> bool:
    fields = as_object(variations.settings(request).get("additionalModelRequestFields"))
    thinking = as_object(fields.get("thinking") or fields.get("reasoning_config"))
    return thinking.get("type", "disabled") != "disabled" or _reasons_unsigned(request)


def _reasons_unsigned(request: Request) -> bool:
    return variations.is_a_reasoning_model(request) and "claude" not in request.conversation.model


def _payload(event: Object) -> Object:
    return as_object(next(iter(event.values())))


def _delta(event: Object, key: str = "") -> Object:
    delta = as_object(_payload(event).get("delta"))
    return as_object(delta.get(key)) if key else delta


def _keep(events: list[Object], fits: Callable[[Object], object]) -> None:
    events[:] = filter(fits, events)


def _in_blocks(edit: Callable[[Object], list[Object]]) -> Callable[[Object], None]:
    def in_body(body: Object) -> None:
        message = as_object(as_object(body["output"])["message"])
        message["content"] = [new for old in as_objects(message["content"]) for new in edit(old)]

    return in_body


def _add_keys(body: Object) -> None:
    usage = as_object(body.get("usage"))
    usage |= {
        "serverToolUsage": {},
        "cacheReadInputTokenCount": usage.get("cacheReadInputTokens", 0),
    }


def _pad(events: list[Object]) -> None:
    for payload in map(_payload, events):
        _add_keys(payload)
        payload["p"] = "abcdefgh"


def _empty_delta(events: list[Object]) -> None:
    if (at := last_index(events, lambda each: _delta(each).keys() & {"text", "toolUse"})) > 0:
        nothing = {"text": ""} if "text" in _delta(events[at]) else {"toolUse": {"input": ""}}
        events.insert(at + 1, {"contentBlockDelta": _payload(events[at]) | {"delta": nothing}})


def _no_json(events: list[Object]) -> None:
    inputs: dict[object, str] = {}
    for each in events:
        index = _payload(each).get(_INDEX)
        inputs[index] = inputs.get(index, "") + as_text(_delta(each, "toolUse").get("input"))
    for each in (each for each in events if inputs[_payload(each).get(_INDEX)] == "{}"):
        _delta(each, "toolUse").update(input="")


def _two_blocks(block: Object) -> list[Object]:
    texts = variations.halves(as_text(block.get("text")))
    return [{"text": each} for each in texts] if texts[1:] else [block]


def _stream_two_blocks(events: list[Object]) -> None:
    """The text came in two deltas."""
    at = last_index(events, lambda each: "text" in _delta(each))
    if at > 0 and "text" in _delta(events[at - 1]):
        events.insert(at, {"contentBlockStop": {_INDEX: _payload(events[at])[_INDEX]}})
        for payload in (each for each in map(_payload, events[at + 1 :]) if _INDEX in each):
            payload[_INDEX] = as_count(payload[_INDEX]) + 1


def _signed(block: Object) -> Object:
    return as_object(as_object(block.get("reasoningContent")).get("reasoningText"))


def _unsigned(block: Object) -> list[Object]:
    _signed(block).pop("signature", None)
    return [block]


def _redacted(block: Object) -> list[Object]:
    signature = _signed(block).get("signature")
    return [{"reasoningContent": {"redactedContent": signature}} if signature else block]


def _stream_redacted(events: list[Object]) -> None:
    for thought in (_delta(each, "reasoningContent") for each in events):
        thought |= {"redactedContent": thought.pop("signature")} if thought else {}


_ROWS = {
    "extra_keys": Variation(_OWN, body=_add_keys, events=_pad),
    "text_beside_call": Variation(_OWN, reply=variations.with_preamble),
    "reasoning": Variation(_OWN, reply=variations.reasoning_if(reasons)),
    "redacted_reasoning": Variation(
        _OWN,
        reply=variations.reasoning_if(reasons, ""),
        body=_in_blocks(_redacted),
        events=_stream_redacted,
    ),
    "unsigned_reasoning": Variation(
        _OWN,
        "reasoning with no signature, from a model that is not Claude",
        reply=variations.reasoning_if(_reasons_unsigned),
        takes_back="Invalid `signature`",
        body=_in_blocks(_unsigned),
        events=lambda events: _keep(
            events, lambda each: "signature" not in _delta(each, "reasoningContent")
        ),
    ),
    "long_deltas": Variation(_OWN, split=variations.long_pieces),
    "one_delta": Variation(_OWN, split=variations.one_piece),
    "empty_delta": Variation(_OWN, events=_empty_delta),
    "empty_arguments": Variation(_OWN, events=_no_json),
    "several_texts": Variation(
        _OWN, split=variations.halves, body=_in_blocks(_two_blocks), events=_stream_two_blocks
    ),
}
VARIATIONS = Variations(
    {"": _OWN},
    _ROWS,
    lambda events: [frame(next(iter(each)), _payload(each)) for each in events],
    reasons,
)
