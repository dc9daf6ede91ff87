"""Reads a Responses request, and finds what the real API would refuse in it."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Annotated, Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from lab.conversation import Call, Conversation, Message, OfferedTool, Result, Unknown
from lab.dialects import openai, parsing, wire
from lab.dialects.responses import parts
from lab.dialects.wire import ApiError, InvalidRequest, Request
from lab.jsontext import Object, as_object, as_text, encode, loads
from lab.memo import Memo

_MAX_CALL_ID = 64
_MAX_OUTPUT = 10_485_760


class _Body(Struct):
    model: str
    input: str | list[Raw] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Raw = parsing.NULL
    tool_choice: object = None
    text: Raw = parsing.NULL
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


_SHAPES = {"message": _Said, "function_call": _Called, "function_call_output": _Output}


def parse_request(data: bytes, route: wire.Route, recall: wire.Recall) -> Request:
    body = parsing.parse_body(data, _DECODER, "input")
    if body.input is None and not body.previous_response_id:
        cause = "Missing required parameter: 'input'."
        raise InvalidRequest(ApiError(cause, "input", "missing_required_parameter"))
    messages = [Message("system", body.instructions)] if body.instructions else []
    if previous := body.previous_response_id:
        if (earlier := recall(previous)) is None:
            cause = f"Previous response with id {previous!r} not found."
            raise InvalidRequest(
                ApiError(cause, "previous_response_id", "previous_response_not_found")
            )
        messages += earlier
    violations: list[ApiError] = []
    if isinstance(body.input, str):
        messages.append(Message("user", body.input))
    else:
        items = _ITEMS.read(body.input or [], len(data))
        violations += _item_violations(items)
        messages += _as_messages(_recalled(items, recall))
    tools, echoed = parsing.read_field(body.tools, _TOOLS, "tools")
    conversation = Conversation(
        tuple(messages),
        tools,
        body.model,
        *openai.tool_choice(body.tool_choice),
        parsing.read_field(body.text, _FORMATS, "text"),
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
    return Request(
        conversation,
        bool(body.stream),
        [*violations, *_pairing(messages)],
        echo=echo,
        previous_id=body.previous_response_id or "",
        parallel_calls=body.parallel_tool_calls is not False,
    )


def _item(data: bytes) -> tuple[str, Message]:
    item = parsing.parse_as(data, Object)
    item_id = as_text(item.get("id"))
    kind = as_text(item.get("type")) or ("item_reference" if set(item) == {"id"} else "message")
    if kind == "item_reference":
        # The id of one of our own calls holds its call id, so a restart loses only the arguments.
        is_own_call = item_id.startswith("fc_lab")
        calls = (Call("", id="call_" + item_id.split("_")[1]),) if is_own_call else ()
        return kind, Message("assistant", calls=calls, id=item_id)
    if kind in _SHAPES:
        msgspec.convert(item, _SHAPES[kind])
    found = parts.of_item(item)
    if kind == "message":
        role = openai.ROLES[as_text(item["role"])]
        known = ("content", "role") if role == item["role"] else ("content",)
        return kind, Message.of(role, found, id=item_id, extra=parts.extra_of_item(item, *known))
    if isinstance(found[0], Result):
        return kind, replace(Message.of_result(found[0]), id=item_id)
    if isinstance(found[0], Unknown):
        return kind, Message.of("user", found)  # it is billed as an empty message
    return kind, Message.of("assistant", found, id=item_id)


def _recalled(items: list[tuple[str, Message]], recall: wire.Recall) -> Iterator[Message]:
    """The items with references looked up, and with reasoning joined to the item that it led to."""
    reasoning: list[Message] = []
    for kind, message in items:
        if kind == "item_reference":
            message = (recall(message.id) or (message,))[0]
        if kind == "reasoning":
            reasoning.append(message)
        elif reasoning and message.role != "tool":
            yield parsing.as_one_message([*reasoning, message])
            reasoning = []
        else:
            yield message
    if reasoning:
        yield parsing.as_one_message(reasoning)


def _as_messages(items: Iterable[Message]) -> Iterator[Message]:
    for role, group in groupby(items, attrgetter("role")):
        run = list(group)
        if len(run) > 1 and role == "assistant" and any(item.calls for item in run):
            yield parsing.as_one_message(run)
        else:
            yield from run


def _item_violations(items: list[tuple[str, Message]]) -> Iterator[ApiError]:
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
            if violation := openai.too_long(
                message.call_id, _MAX_CALL_ID, f"input[{index}].call_id"
            ):
                yield violation
            if violation := openai.too_long(message.text, _MAX_OUTPUT, f"input[{index}].output"):
                yield violation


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
    listed = [] if data == b"null" else parsing.parse_as(data, list[Object])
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
_ITEMS = parsing.Transcripts("input", _item)
_TOOLS = Memo(_tools, lambda data: 3 * len(data))
_FORMATS = Memo(_format, lambda data: 2 * len(data))
