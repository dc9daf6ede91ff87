"""Missteps: well-formed replies of a model that errs.

Each gives the reply unchanged where the model could not make that mistake.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from lab.conversation import Call, Conversation, Reasoning, Reply
from lab.dialects import variations
from lab.dialects.wire import Request
from lab.plumbing import schemas
from lab.plumbing.jsontext import Object, as_list, as_object, dumps, loads_or

ENDLESS, MERGED, ODD = "endless_calls", "merged_turns", "odd_values"
UNKNOWN_CALL = Call("lab_no_such_tool")
_ODD_NUMBERS = {"zero": 0, "negative": -1, "huge": 1_000_000_000}


class Scene(NamedTuple):
    """What the model knows, beside the reply that it should give."""

    request: Request
    reasons: bool = False
    next_calls: tuple[Call, ...] = ()  # of the script's next turn
    read: Call | None = None  # a call of the script's that changes nothing
    odd: str = "other"

    @property
    def asked(self) -> Conversation:
        return self.request.conversation


Edits = Callable[[Object, Object, Scene], Iterator[Object]]  # of arguments, given their schema


def _in_arguments(edits: Edits, fits: bool | None) -> Callable[[Reply, Scene], Reply]:
    """Makes the first edit that `fits` the schema, or that breaks it. With None, either will do."""

    def alter(reply: Reply, scene: Scene) -> Reply:
        for at, call in enumerate(reply.calls):
            tool, arguments = scene.asked.tool(call.name), loads_or(call.arguments, None)
            if not (tool and call.kind == "function" and isinstance(arguments, dict)):
                continue
            if not fits and variations.is_strict(scene.request, call.name):
                continue
            for edited in edits(arguments, tool.parameters, scene):
                if edited != arguments and fits in (None, not schemas.breach(tool.schema, edited)):
                    changed = replace(call, arguments=dumps(edited))
                    return reply.with_calls([*reply.calls[:at], changed, *reply.calls[at + 1 :]])
        return reply

    return alter


def _wrong_types(arguments: Object, schema: Object, scene: Scene) -> Iterator[Object]:
    for key, value in arguments.items():
        as_text = dumps(value) if isinstance(value, list | dict) else "many"
        yield arguments | {key: 42 if isinstance(value, str) else as_text}


def _missing(arguments: Object, schema: Object, scene: Scene) -> Iterator[Object]:
    for gone in as_list(schema.get("required")):
        yield {key: value for key, value in arguments.items() if key != gone}


def _extra(arguments: Object, schema: Object, scene: Scene) -> Iterator[Object]:
    names = (e for e in ("reason", "lab_note") if e not in as_object(schema.get("properties")))
    return (arguments | {name: "The user asked for it."} for name in names)


def _padded(arguments: Object, schema: Object, scene: Scene) -> Iterator[Object]:
    return (arguments | {k: f"{v} "} for k, v in arguments.items() if isinstance(v, str))


def _odd(arguments: Object, schema: Object, scene: Scene) -> Iterator[Object]:
    for key, value in arguments.items():
        if scene.odd in _ODD_NUMBERS and type(value) in (int, float):
            yield arguments | {key: _ODD_NUMBERS[scene.odd]}
        elif scene.odd == "other" and isinstance(value, str):
            yield arguments | {key: re.sub(r"\d(?=\D*$)", lambda e: str(int(e[0]) ^ 1), value)}
        elif scene.odd == "other" and type(value) is int:
            yield arguments | {key: value + 1}


def _unknown_tool(reply: Reply, scene: Scene) -> Reply:
    is_free = reply.calls and scene.asked.tool_choice == "auto"
    return reply.with_calls([UNKNOWN_CALL, *reply.calls[1:]]) if is_free else reply


def _extra_call(reply: Reply, scene: Scene) -> Reply:
    copies = [replace(call, id="") for call in reply.calls[-1:] if scene.request.parallel_calls]
    return reply.with_calls([*reply.calls, *copies])


def _merged(reply: Reply, scene: Scene) -> Reply:
    are_offered = all(scene.asked.offers(call.name) for call in scene.next_calls)
    may = (
        reply.calls and scene.request.parallel_calls and are_offered and not scene.asked.forced_tool
    )
    return reply.with_calls([*reply.calls, *scene.next_calls]) if may else reply


def _reasoning_only(reply: Reply, scene: Scene) -> Reply:
    return Reply.of([reply.reasoning or Reasoning(variations.THOUGHT)]) if scene.reasons else reply


def _endless(reply: Reply, scene: Scene) -> Reply:
    asked = scene.asked
    if not asked.tools or asked.tool_choice == "none" or asked.forced_tool:
        return reply
    return Reply(
        "", (scene.read if scene.read and asked.offers(scene.read.name) else UNKNOWN_CALL,)
    )


MISSTEPS: dict[str, tuple[str, Callable[[Reply, Scene], Reply]]] = {
    "unknown_tool": ("a call to a tool that was not offered", _unknown_tool),
    "wrong_type": ("an argument of the wrong type", _in_arguments(_wrong_types, fits=False)),
    "missing_argument": ("a required argument is missing", _in_arguments(_missing, fits=False)),
    "extra_argument": ("an argument that the tool does not have", _in_arguments(_extra, fits=None)),
    "padded_argument": ("an argument ends with a space", _in_arguments(_padded, fits=True)),
    "extra_call": ("the last call twice, with two ids", _extra_call),
    MERGED: ("the next turn's calls too", _merged),
    "reasoning_only": ("reasoning, and nothing else", _reasoning_only),
    ENDLESS: ("calls without end, to a `read` tool or to none that exists", _endless),
    ODD: ("a value that fits the schema, but is wrong", _in_arguments(_odd, fits=True)),
}
