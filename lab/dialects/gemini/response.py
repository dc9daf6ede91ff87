"""Parses a stream of GenerateContentResponses. A plain response is a stream of one."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from lab.conversation import Finish, Part, Reply, Usage
from lab.dialects import parsing
from lab.dialects.gemini import parts
from lab.dialects.wire import ApiError, ParsedResponse
from lab.plumbing.jsontext import Object, as_count, as_object, as_objects, as_text

# With `enum-encoding=int`, a reason is a number.
_FILTERS = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "IMAGE_SAFETY")
_FINISHES: dict[str, Finish] = {
    "MAX_TOKENS": "length",
    "2": "length",
    **dict.fromkeys((*_FILTERS, "MODEL_ARMOR", "3", "4", "6", "7", "8"), "content_filter"),
}
_HOSTED = {"groundingMetadata": "grounding", "urlContextMetadata": "url context"}
_TIERS = {"ON_DEMAND_PRIORITY": "priority", "ON_DEMAND_FLEX": "flex"}


def parse_stream(events: Iterable[Object]) -> ParsedResponse:
    pieces: defaultdict[int, list[Part]] = defaultdict(list)  # by candidate
    reasons: dict[int, str] = {}
    usage: Object = {}
    hosted: dict[str, None] = {}
    model, error = "", None
    for event in events:
        error = error or _error(event)
        model = as_text(event.get("modelVersion")) or model
        counts = as_object(event.get("usageMetadata"))
        if counts.get("promptTokenCount"):  # each is the total so far
            usage = counts
        if as_object(event.get("promptFeedback")).get("blockReason"):
            reasons[0] = "SAFETY"
        for position, candidate in enumerate(as_objects(event.get("candidates"))):
            index = as_count(candidate.get("index", position))
            pieces[index] += parts.of_content(candidate.get("content"))
            hosted |= {name: None for key, name in _HOSTED.items() if candidate.get(key)}
            if reason := candidate.get("finishReason"):
                reasons[index] = str(reason)
    first, *others = (
        Reply.of(parts.whole(pieces[index]), _FINISHES.get(reasons.get(index, ""), "stop"))
        for index in sorted({0, *pieces})
    )
    tier = _TIERS.get(as_text(usage.get("trafficType"))) or as_text(usage.get("serviceTier"))
    return ParsedResponse(
        replace(first, usage=_usage(usage)),
        model.removeprefix("models/"),
        error,
        0 in reasons,
        parts.stamps(first.parts),
        tuple(others),
        tier,
        hosted=tuple(hosted),
    )


def _usage(usage: Object) -> Usage | None:
    prompt, of_tools, cached, said, thought = (
        as_count(usage.get(f"{kind}TokenCount"))
        for kind in ("prompt", "toolUsePrompt", "cachedContent", "candidates", "thoughts")
    )
    return Usage(prompt + of_tools, said + thought, min(cached, prompt)) if prompt else None


def _error(body: Object) -> ApiError | None:
    """Its `code` only repeats the status, so the reason or the status's name takes its place."""
    fields = as_object(body.get("error"))
    reasons = (as_text(each.get("reason")) for each in as_objects(fields.get("details")))
    code = next(filter(None, reasons), as_text(fields.get("status")))
    error = parsing.error_in(body)
    return error and replace(error, code=code or error.code)
