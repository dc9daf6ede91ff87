"""The other forms of a GenerateContentResponse."""

import copy
import re
from collections.abc import Callable

from lab.conversation import Reply
from lab.dialects import variations
from lab.dialects.gemini.render import frame
from lab.dialects.wire import Request, Variation, Variations
from lab.plumbing.jsontext import Object, as_count, as_object, as_objects, as_text

_OWN = "Google"


def reasons(request: Request) -> bool:
    return bool(as_object(request.echo).get("shows_thoughts"))


def _candidate(body: Object) -> Object:
    return next(iter(as_objects(body.get("candidates"))), {})


def _parts(body: Object) -> list[Object]:
    return as_objects(as_object(_candidate(body).get("content")).get("parts"))


def _holding(body: Object, parts: list[Object], is_last: bool = True) -> Object:
    body = copy.deepcopy(body)
    as_object(_candidate(body)["content"])["parts"] = parts
    if not is_last:
        _candidate(body).pop("finishReason", None)
    return body


def _in_both(does: str, edit: Callable[[Object], object]) -> Variation:
    return Variation(_OWN, does, body=edit, events=lambda bodies: list(map(edit, bodies)))


def _add_keys(body: Object) -> None:
    usage = as_object(body.get("usageMetadata"))
    count = as_count(usage.get("promptTokenCount"))
    usage["promptTokensDetails"] = [{"modality": "TEXT", "tokenCount": count}]
    _candidate(body)["avgLogprobs"] = -0.25


def _text_with_finish(bodies: list[Object]) -> None:
    last = _parts(bodies[-1])
    if bodies[1:] and last and last[0].get("text") == "":
        last[0]["text"] = _parts(bodies.pop(-2))[0]["text"]


def _late_finish(bodies: list[Object]) -> None:
    last = bodies[-1]
    if any("functionCall" in part for part in _parts(last)):
        bodies[-1:] = [_holding(last, _parts(last), is_last=False), _holding(last, [{"text": ""}])]


def _calls_apart(bodies: list[Object]) -> None:
    parts = _parts(last := bodies[-1])
    if parts[1:]:
        bodies[-1:] = [_holding(last, [part], part is parts[-1]) for part in parts]


def _call_ids(body: Object) -> None:
    for at, part in enumerate(_parts(body)):
        as_object(part.get("functionCall")).setdefault("id", f"call_{body['responseId']}p{at}")


def _unsign(body: Object) -> None:
    """From Gemini 3 on, a call is always signed."""
    is_older = re.search(r"gemini-[12]", as_text(body.get("modelVersion")))
    for part in (each for each in _parts(body) if is_older or "functionCall" not in each):
        part.pop("thoughtSignature", None)


def _two_parts(body: Object) -> None:
    parts: list[Object] = []
    for part in _parts(body):
        *first, last = variations.halves(as_text(part.get("text"))) or [""]
        is_cut = first and not part.get("thought")
        parts += [{"text": first[0]}, part | {"text": last}] if is_cut else [part]
    body |= _holding(body, parts) if parts else {}


def _block(body: Object) -> None:
    body.pop("candidates", None)
    body["promptFeedback"] = {"blockReason": "PROHIBITED_CONTENT"}


def _block_stream(bodies: list[Object]) -> None:
    del bodies[:-1]
    _block(bodies[0])


def _no_early_counts(bodies: list[Object]) -> None:
    for body in bodies[:-1]:
        body["usageMetadata"] = {"trafficType": "ON_DEMAND"}


_ROWS = {
    "extra_keys": _in_both("", _add_keys),
    "text_beside_call": Variation(_OWN, reply=variations.with_preamble),
    "reasoning": Variation(_OWN, reply=variations.reasoning_if(reasons)),
    "long_deltas": Variation(_OWN, split=variations.long_pieces),
    "one_delta": Variation(_OWN, split=variations.one_piece),
    "text_with_finish": Variation(
        _OWN, "the frame with `finishReason` still holds text", events=_text_with_finish
    ),
    "several_texts": _in_both("", _two_parts)._replace(split=variations.one_piece),
    "late_finish": Variation(_OWN, "the finish comes after the calls", events=_late_finish),
    "calls_apart": Variation(_OWN, "parallel calls in separate frames", events=_calls_apart),
    "call_ids": _in_both("calls have ids", _call_ids),
    "no_signature": _in_both("no signature on text, nor on Gemini 2's calls", _unsign),
    "no_index": _in_both("a candidate has no `index`", lambda e: _candidate(e).pop("index", None)),
    "no_early_counts": Variation(
        _OWN, "early frames have `usageMetadata` with no counts", events=_no_early_counts
    ),
    "blocked_prompt": Variation(
        _OWN,
        "`promptFeedback`, and no candidates",
        reply=lambda *_: Reply(finish="content_filter"),
        body=_block,
        events=_block_stream,
        group="content",
    ),
}
VARIATIONS = Variations(
    {"": _OWN},
    _ROWS,
    lambda bodies: list(map(frame, bodies)),
    lambda request: reasons(request) or variations.is_a_reasoning_model(request),
    {"empty_first_chunk": "gateways"},
)
