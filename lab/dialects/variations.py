"""Variations: the same reply, in another form that real servers send.

Each dialect has its rows in its own `variations.py`. Here is what they share.
"""

import re
from collections.abc import Callable, Sequence

from lab.billing import tokens
from lab.conversation import Reasoning, Reply, Text
from lab.dialects.wire import Request
from lab.plumbing.jsontext import Object, as_object, as_objects, loads

PREAMBLE = "Let me check that."
THOUGHT = "I should work out what is needed here."
_MODELS_THAT_REASON = re.compile(
    r"(?i)(?:^|[/.])(?:o[1-9]|gpt-[5-9](?!.*chat)|gpt-oss|gemini-(?:2\.5|[3-9]))"
    r"|deepseek[-.]r|qwq|qwen3|think|magistral"
)
# One name means one thing in every dialect that has it.
DOES = {
    "extra_keys": "keys that the SDK's types may lack",
    "text_beside_call": "some text before the calls",
    "reasoning": "reasoning before the reply",
    "hidden_reasoning": "reasoning whose text is withheld",
    "redacted_reasoning": "reasoning that is only encrypted data",
    "long_deltas": "several tokens in each delta",
    "one_delta": "all of a text, or of a call's arguments, in one delta",
    "empty_delta": "a delta that adds nothing, after the last one",
    "empty_arguments": "no JSON at all for a call with no arguments",
    "ping_events": "events that only keep the connection alive",
    "several_texts": "the text in two blocks",
}


def settings(request: Request) -> Object:
    return as_object(loads(request.body or b"{}"))


def is_strict(request: Request, name: str) -> bool:
    """The provider then holds the model to the tool's schema."""
    body = settings(request)
    tools = as_objects(body.get("tools") or as_object(body.get("toolConfig")).get("tools"))
    specs = (as_object(each.get("function", each.get("toolSpec", each))) for each in tools)
    return any(each.get("name") == name and each.get("strict") for each in specs)


def is_a_reasoning_model(request: Request) -> bool:
    return bool(_MODELS_THAT_REASON.search(request.conversation.model))


def with_preamble(reply: Reply, request: Request) -> Reply:
    """A model that is made to call, or to write JSON, says nothing else."""
    asked = request.conversation
    if reply.text or not reply.calls or asked.tool_choice != "auto" or asked.response_format:
        return reply
    return reply.with_parts([*filter(None, [reply.reasoning]), Text(PREAMBLE), *reply.calls])


def reasoning_if(
    reasons: Callable[[Request], bool], text: str = THOUGHT
) -> Callable[[Reply, Request], Reply]:
    def with_reasoning(reply: Reply, request: Request) -> Reply:
        rest = [part for part in reply.parts if not isinstance(part, Reasoning)]
        if (reply.reasoning and text) or not (reply.reasoning or reasons(request)):
            return reply
        return reply.with_parts([Reasoning(text), *rest])

    return with_reasoning


def long_pieces(text: str) -> Sequence[str]:
    pieces = tokens.pieces(text)
    return ["".join(pieces[at : at + 3]) for at in range(0, len(pieces), 3)]


def one_piece(text: str) -> list[str]:
    return [text] if text else []


def halves(text: str) -> list[str]:
    """Cut before a space. JSON, and a single word, stay whole."""
    at = text.find(" ", len(text) // 3)
    is_cut = at > 0 and text[at:].strip() and text[0] not in "{[`"
    return [text[:at], text[at:]] if is_cut else one_piece(text)


def last_index(events: Sequence[Object], fits: Callable[[Object], object]) -> int:
    return max((at for at, each in enumerate(events) if fits(each)), default=-1)
