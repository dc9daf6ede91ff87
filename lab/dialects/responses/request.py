"""Reads a Responses request, and finds what the real API would refuse in it."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Annotated, Literal

import msgspec
from msgspec import Raw, Struct

from lab.conversation import Call, Conversation, Message, OfferedTool
from lab.dialects import openai, wire
from lab.dialects.wire import ApiError, Refused, Request
from lab.jsontext import Object, as_object, as_text, encode, loads
from lab.memo import Memo

_MAX_CALL_ID = 64
_MAX_OUTPUT = 10_485_760


class _Body(Struct):
    model: str
    input: str | list[Raw] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Raw = wire.NULL
    tool_choice: object = None
    text: Raw = wire.NULL
    stream: bool | None = None
    store: bool | None = None
    max_output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    parallel_tool_calls: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    metadata: dict[str, str] | None = None


class _Said(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Object]


class _Called(Struct):
    call_id: str
    name: str
    arguments: str


class _Output(Struct):
    call_id: str
    output: str | list[Object]


def read(data: bytes, recall: wire.Recall) -> Request:
    body = wire.parse_body(data, _DECODER)
    if body.input is None and not body.previous_response_id:
        cause = "Missing required parameter: 'input'."
        raise Refused(ApiError(cause, "input", "missing_required_parameter"))
    messages = [Message("system", body.instructions)] if body.instructions else []
    if previous := body.previous_response_id:
        if (earlier := recall(previous)) is None:
            cause = f"Previous response with id {previous!r} not found."
            raise Refused(ApiError(cause, "previous_response_id", "previous_response_not_found"))
        messages += earlier
    flaws: list[ApiError] = []
    if isinstance(body.input, str):
        messages.append(Message("user", body.input))
    else:
        items = _ITEMS.read(body.input or [], len(data))
        flaws += _item_flaws(items)
        messages += _as_messages(
            (recall(message.id) or (message,))[0] if kind == "item_reference" else message
            for kind, message in items
            if kind != "reasoning"
        )
    tools, echoed = wire.read_field(body.tools, _TOOLS, "tools")
    conversation = Conversation(
        tuple(messages),
        tools,
        body.model,
        *openai.tool_choice(body.tool_choice),
        wire.read_field(body.text, _FORMATS, "text"),
        body.max_output_tokens,
    )
    echo: Object = {
        "id": hashlib.sha1(data, usedforsecurity=False).hexdigest()[:16],
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "tools": echoed,
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "max_output_tokens": body.max_output_tokens,
        "temperature": 1.0 if body.temperature is None else body.temperature,
        "top_p": 1.0 if body.top_p is None else body.top_p,
        "metadata": body.metadata or {},
        "store": body.store is not False,
    }
    return Request(conversation, bool(body.stream), [*flaws, *_pairing(messages)], echo=echo)


def _item(data: bytes) -> tuple[str, Message]:
    item = wire.parse_part(data, Object)
    item_id = as_text(item.get("id"))
    kind = as_text(item.get("type")) or ("item_reference" if set(item) == {"id"} else "message")
    if kind == "message":
        said = msgspec.convert(item, _Said)
        text, opaque = wire.text_of(said.content)
        role = "system" if said.role == "developer" else said.role
        return kind, Message(role, text, id=item_id, opaque=opaque)
    if kind == "function_call":
        call = msgspec.convert(item, _Called)
        calls = (Call(call.name, call.arguments, call.call_id),)
        return kind, Message("assistant", calls=calls, id=item_id)
    if kind == "function_call_output":
        output = msgspec.convert(item, _Output)
        text, opaque = wire.text_of(output.output, "\n")
        return kind, Message("tool", text, call_id=output.call_id, opaque=opaque)
    if kind == "item_reference" and item_id.startswith("fc_lab"):
        # The id of one of our own calls holds its call id, so a restart loses only the arguments.
        calls = (Call("", id="call_" + item_id.split("_")[1]),)
        return kind, Message("assistant", calls=calls, id=item_id)
    if kind in ("item_reference", "reasoning"):
        return kind, Message("assistant", id=item_id)
    return kind, Message("user", opaque=True)


def _as_messages(items: Iterable[Message]) -> Iterator[Message]:
    for role, group in groupby(items, attrgetter("role")):
        run = list(group)
        if len(run) > 1 and role == "assistant" and any(item.calls for item in run):
            yield wire.as_one_reply(run)
        else:
            yield from run


def _item_flaws(items: list[tuple[str, Message]]) -> Iterator[ApiError]:
    for index, (kind, message) in enumerate(items):
        if kind == "reasoning":
            follower = items[index + 1][1] if index + 1 < len(items) else None
            if follower is None or not (follower.role == "assistant" or follower.opaque):
                yield ApiError(
                    f"Item {message.id!r} of type 'reasoning' was provided without its "
                    "required following item.",
                    "input",
                )
        elif kind == "function_call_output":
            if not message.call_id:
                param = f"input[{index}].call_id"
                yield ApiError(f"Invalid '{param}': empty string.", param, "empty_string")
            if flaw := openai.too_long(message.call_id, _MAX_CALL_ID, f"input[{index}].call_id"):
                yield flaw
            if flaw := openai.too_long(message.text, _MAX_OUTPUT, f"input[{index}].output"):
                yield flaw


def _pairing(messages: list[Message]) -> Iterator[ApiError]:
    waiting: dict[str, bool] = {}
    for message in messages:
        for call in message.calls:
            waiting[call.id] = True
        if message.role == "tool":
            if message.call_id not in waiting:
                cause = "No tool call found for function call output with call_id"
                yield ApiError(f"{cause} {message.call_id}.", "input")
            waiting[message.call_id] = False
    for call_id, is_waiting in waiting.items():
        if is_waiting:
            yield ApiError(f"No tool output found for function call {call_id}.", "input")


def _tools(data: bytes) -> tuple[tuple[OfferedTool, ...], Raw]:
    listed = [] if data == b"null" else wire.parse_part(data, list[Object])
    functions = [entry for entry in listed if entry.get("type") == "function"]
    for entry in functions:
        if not as_text(entry.get("name")):
            raise ValueError(f"missing required parameter 'tools[{listed.index(entry)}].name'")
        entry.setdefault("strict", True)
        entry.setdefault("parameters", None)
    return tuple(map(openai.offered, functions)), Raw(encode(listed))


def _format(data: bytes) -> OfferedTool | None:
    form = as_object(as_object(loads(data)).get("format"))
    return openai.offered(form, "schema") if form.get("type") == "json_schema" else None


_DECODER = msgspec.json.Decoder(_Body)
_ITEMS = wire.Transcripts("input", _item)
_TOOLS = Memo(_tools, lambda data: 3 * len(data))
_FORMATS = Memo(_format, lambda data: 2 * len(data))
