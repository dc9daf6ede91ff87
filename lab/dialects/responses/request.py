"""Reads a Responses request, and finds what the real API would refuse in it."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Annotated, Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from lab.conversation import (
    Call,
    Conversation,
    Message,
    OfferedTool,
    Reasoning,
    Result,
    Text,
    Unknown,
)
from lab.dialects import openai, parsing, signing, wire
from lab.dialects.responses import parts, rules
from lab.dialects.responses.rules import Item
from lab.dialects.wire import ApiError, InvalidRequest, Request
from lab.plumbing.jsontext import Object, as_list, as_object, as_objects, as_text, encode, loads


class _Body(Struct):
    model: str | None = None
    conversation: object = None
    prompt: object = None
    include: object = None
    reasoning: object = None
    truncation: object = None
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
    content: str | list[Object] | None = None


class _Called(Struct):
    call_id: str
    name: str
    arguments: str


class _Output(Struct):
    call_id: str
    output: object = None


_SHAPES = {"message": _Said, "function_call": _Called, "function_call_output": _Output}
_UNASKED_SUMMARY = "OpenAI would leave this summary out: the request has no `reasoning.summary`"


def parse_request(data: bytes, route: wire.Route, recall: wire.Recall) -> Request:
    body = parsing.parse_body(data, _DECODER, "input")
    if body.input is None and not (body.previous_response_id or body.conversation or body.prompt):
        cause = "Missing required parameter: 'input'."
        raise InvalidRequest(ApiError(cause, "input", "missing_required_parameter"))
    messages = [Message("system", body.instructions)] if body.instructions else []
    if previous := body.previous_response_id:
        if (earlier := recall(previous)) is None:
            cause = f"Previous response with id {previous!r} not found."
            error = ApiError(cause, "previous_response_id", "previous_response_not_found")
            raise InvalidRequest(error)
        messages += earlier
    conversation_id = as_text(body.conversation) or as_text(as_object(body.conversation).get("id"))
    if conversation_id:  # one that the lab has not seen is taken as new
        messages += recall(conversation_id) or ()
    items: list[Item] = []
    if isinstance(body.input, str):
        messages.append(Message("user", body.input))
    else:
        items = _ITEMS.read(body.input or [], len(data))
        messages += _as_messages(_recalled(items, recall))
    tools, echoed, lax_tools = _TOOLS.read(body.tools)
    form, lax_form = _FORMATS.read(body.text)
    model = openai.model_of("" if body.prompt and body.model is None else body.model, route)
    ranges = openai.out_of_range(body.temperature, "temperature", 2)
    refused, doubts = openai.sorted_out(
        model, [*lax_tools, *lax_form, *ranges, *rules.followers_without_ids(items)]
    )
    has_full_history = not conversation_id or recall(conversation_id) is not None
    violations = [
        *rules.item_violations(items, body.store is not False),
        *rules.pairing_violations(messages, items, has_full_history),
        *refused,
    ]
    conversation = Conversation(
        tuple(messages),
        tools + tuple(tool for item in items for tool in item.tools),
        model,
        *openai.tool_choice(body.tool_choice),
        form,
        body.max_output_tokens,
        allowed_tools=openai.allowed_tools(body.tool_choice),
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
    if conversation_id:
        echo["conversation"] = {"id": conversation_id}
    asks_encrypted = "reasoning.encrypted_content" in as_list(body.include)
    asks_summary = any(map(as_object(body.reasoning).get, ("summary", "generate_summary")))
    return Request(
        conversation,
        bool(body.stream),
        violations,
        echo=echo,
        previous_id=body.previous_response_id or "",
        stored_in=conversation_id,
        parallel_calls=body.parallel_tool_calls is not False,
        doubts=(*doubts, *rules.repeated_lab_ids(items)),
        reasoning_doubts=() if asks_summary else (_UNASKED_SUMMARY,),
        has_foreign_reasoning=signing.is_last_foreign(conversation.messages),
        leaves_unsigned=body.store is False and not asks_encrypted,
        may_truncate=body.truncation == "auto",
    )


def _item(data: bytes) -> Item:
    item = parsing.parse_as(data, Object)
    item_id = as_text(item.get("id"))
    kind = as_text(item.get("type")) or ("item_reference" if set(item) == {"id"} else "message")
    if kind == "item_reference" and item_id.startswith("rs_"):
        return Item("reasoning", Message.of("assistant", (Reasoning(),), id=item_id))
    if kind == "item_reference":
        # The id of one of our own calls holds its call id, so a restart loses only the arguments.
        is_own_call = item_id.startswith(("fc_lab", "ctc_lab"))
        calls = (Call("", id="call_" + item_id.split("_")[1]),) if is_own_call else ()
        return Item(kind, Message("assistant", calls=calls, id=item_id))
    if kind in _SHAPES:
        msgspec.convert(item, _SHAPES[kind])
    found = parts.of_item(item)
    if kind == "message":
        role = openai.ROLES[as_text(item["role"])]
        known = ("content", "role") if role == item["role"] else ("content",)
        extra = parts.extra_of_item(item, *known)
        if item_id and not found:  # so that it is not taken for a reference to a stored item
            found = (Text(""),)
        return Item(kind, Message.of(role, found, id=item_id, extra=extra))
    adds_tools = kind in ("additional_tools", "tool_search_output")
    tools = tuple(_offered(as_objects(item.get("tools")), False)) if adds_tools else ()
    if isinstance(found[0], Result):
        return Item(kind, replace(Message.of_result(found[0]), id=item_id), tools)
    if isinstance(found[0], Unknown):
        message = Message.of("user", found)  # it is billed as an empty message
        return Item(kind, replace(message, opaque=kind != "additional_tools"), tools)
    return Item(kind, Message.of("assistant", found, id=item_id))


def _recalled(items: list[Item], recall: wire.Recall) -> Iterator[Message]:
    """The items with references looked up, and with reasoning joined to the item that it led to."""
    reasoning: list[Message] = []
    for kind, message, _ in items:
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


def _tools(data: bytes) -> tuple[tuple[OfferedTool, ...], Raw, list[ApiError]]:
    """The tools, the same as the response repeats them, and what OpenAI refuses in them."""
    listed = parsing.parse_objects(data)
    lax = []
    for index, entry in enumerate(listed):
        if entry.get("type") == "function":
            if not as_text(entry.get("name")):
                raise ValueError(f"missing required parameter 'tools[{index}].name'")
            lax += openai.not_strict(entry, "parameters", f"tools[{index}].parameters")
            entry.setdefault("strict", True)
            entry.setdefault("parameters", None)
    return tuple(_offered(listed, is_counted=True)), Raw(encode(listed)), lax


def _offered(listed: list[Object], is_counted: bool, namespace: str = "") -> Iterator[OfferedTool]:
    for entry in listed:
        kind, tool = entry.get("type"), openai.offered(entry)
        if kind == "namespace":
            yield from _offered(as_objects(entry.get("tools")), False, tool.name)
        elif kind == "custom":
            yield replace(tool, kind="custom", namespace=namespace, is_counted=False)
        elif kind == "function":
            yield replace(tool, namespace=namespace, is_counted=is_counted)


def _format(data: bytes) -> tuple[OfferedTool | None, list[ApiError]]:
    form = as_object(as_object(loads(data)).get("format"))
    if form.get("type") != "json_schema":
        return None, []
    return openai.offered(form, "schema"), openai.not_strict(form, "schema", "text.format.schema")


_DECODER = msgspec.json.Decoder(_Body)
_ITEMS = parsing.Transcripts("input", _item)
_TOOLS = parsing.Field("tools", _tools, copies=3)
_FORMATS = parsing.Field("text", _format)
