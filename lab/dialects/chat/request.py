"""Reads a chat request and finds what the real API would refuse in it; also writes one."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Raw, Struct

from lab.conversation import Call, Conversation, Message, OfferedTool, Role
from lab.dialects import openai, wire
from lab.dialects.wire import ApiError, Request
from lab.jsontext import Object, as_object, as_text, loads
from lab.memo import Memo

_MAX_TOOLS = 128
_HERE = "{here}"  # stands for the index of a message, which is read once wherever it appears
_Limit = Annotated[int, msgspec.Meta(ge=1)] | None
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "function": "user",
    "assistant": "assistant",
    "tool": "tool",
}


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct):
    model: str
    messages: Annotated[list[Raw], msgspec.Meta(min_length=1)]
    tools: Raw = wire.NULL
    functions: Raw = wire.NULL
    tool_choice: object = None
    response_format: Raw = wire.NULL
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: _Limit = None
    max_completion_tokens: _Limit = None


class _Function(Struct):
    name: str
    arguments: str


class _Call(Struct):
    id: str
    function: _Function | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Object] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    refusal: str | None = None
    function_call: object = None
    audio: object = None


def read(data: bytes, recall: wire.Recall) -> Request:
    body = wire.parse_body(data, _DECODER)
    messages, own_flaws = zip(*_MESSAGES.read(body.messages, len(data)), strict=True)
    listed = body.functions if body.tools is wire.NULL else body.tools
    tools, tool_flaws = wire.read_field(listed, _TOOLS, "tools")
    flaws = list(tool_flaws)
    if any(own_flaws):
        flaws += [_placed(flaw, index) for index, flaw in enumerate(own_flaws) if flaw]
    flaws += _pairing(messages)
    conversation = Conversation(
        messages,
        tools,
        body.model,
        *openai.tool_choice(body.tool_choice),
        wire.read_field(body.response_format, _FORMATS, "response_format"),
        body.max_completion_tokens or body.max_tokens,
    )
    asked = body.stream_options is not None and bool(body.stream_options.include_usage)
    return Request(conversation, bool(body.stream), flaws, asked or not body.stream)


def _message(data: bytes) -> tuple[Message, ApiError | None]:
    sent = wire.parse_part(data, _Message)
    if sent.role == "tool" and sent.tool_call_id is None:
        raise ValueError("missing required parameter 'tool_call_id'")
    if isinstance(sent.content, str) and sent.role == "user":  # the usual case, and a flawless one
        return Message("user", sent.content, name=sent.name or ""), None
    text, opaque = wire.text_of(sent.content)
    calls = tuple(
        Call(call.function.name, call.function.arguments, call.id)
        if call.function
        else Call("custom", id=call.id)
        for call in sent.tool_calls or ()
    )
    message = Message(
        _ROLES[sent.role],
        text or sent.refusal or "",
        calls,
        sent.tool_call_id or "",
        "" if sent.role == "tool" else sent.name or "",
        opaque=opaque,
    )
    return message, next(filter(None, _own_flaws(sent, calls)), None)


def _own_flaws(sent: _Message, calls: tuple[Call, ...]) -> Iterator[ApiError | None]:
    param = f"messages[{_HERE}].tool_calls"
    if sent.tool_calls == []:
        cause = "empty array. Expected an array with minimum length 1"
        yield ApiError(f"Invalid '{param}': {cause}.", param, "empty_array")
    if sent.content is None and not (calls or sent.refusal or sent.function_call or sent.audio):
        cause = "Invalid value for 'content': expected a string, got null."
        yield ApiError(cause, f"messages.[{_HERE}].content")
    yield _too_many(calls, param)
    for index, call in enumerate(calls):
        if call.name:  # reports of an empty name being refused are unconfirmed
            yield openai.bad_name(call.name, f"{param}[{index}].function.name")


def _placed(flaw: ApiError, index: int) -> ApiError:
    message, param = (text.replace(_HERE, str(index)) for text in (flaw.message, flaw.param or ""))
    return ApiError(message, param, flaw.code)


def _too_many(items: Sequence[object], param: str) -> ApiError | None:
    if len(items) <= _MAX_TOOLS:
        return None
    cause = f"array too long. Expected an array with maximum length {_MAX_TOOLS}, got {len(items)}"
    return ApiError(f"Invalid '{param}': {cause}.", param, "array_above_max_length")


def _pairing(messages: tuple[Message, ...]) -> Iterator[ApiError]:
    answered: dict[str, bool] = {}  # the calls of the last reply
    waiting = 0
    for index, message in enumerate(messages):
        if message.role != "tool":
            if waiting:
                yield _unanswered(answered, f"messages.[{index}].role")
            answered = {}
            for call in message.calls:
                answered[call.id] = False
            waiting = len(answered)
        elif message.call_id in answered:
            waiting -= not answered[message.call_id]
            answered[message.call_id] = True
        elif answered:
            yield ApiError(
                f"Invalid parameter: 'tool_call_id' of {message.call_id!r} not found in "
                "'tool_calls' of previous message.",
                f"messages.[{index}].tool_call_id",
            )
        else:
            yield ApiError(
                "Invalid parameter: messages with role 'tool' must be a response to a "
                "preceeding message with 'tool_calls'.",  # misspelt as the real one is
                f"messages.[{index}].role",
            )
    if waiting:
        yield _unanswered(answered, "messages")


def _unanswered(answered: dict[str, bool], param: str) -> ApiError:
    return ApiError(
        "An assistant message with 'tool_calls' must be followed by tool messages responding to "
        "each 'tool_call_id'. The following tool_call_ids did not have response messages: "
        + ", ".join(call_id for call_id, is_answered in answered.items() if not is_answered),
        param,
    )


def _tools(data: bytes) -> tuple[tuple[OfferedTool, ...], list[ApiError]]:
    listed = [] if data == b"null" else wire.parse_part(data, list[Object])
    tools, flaws = [], [_too_many(listed, "tools")]
    for index, entry in enumerate(listed):
        kind = as_text(entry.get("type"))
        if kind == "function" and "function" not in entry:
            raise ValueError(f"missing required parameter 'tools[{index}].function'")
        tools.append(openai.offered(as_object(entry.get(kind, entry))))
        if kind in ("", "function"):
            flaws.append(openai.bad_name(tools[-1].name, f"tools[{index}].function.name"))
    return tuple(tools), [flaw for flaw in flaws if flaw]


def _format(data: bytes) -> OfferedTool | None:
    form = as_object(as_object(loads(data)).get("json_schema"))
    return openai.offered(form, "schema") if form else None


_DECODER = msgspec.json.Decoder(_Body)
_MESSAGES = wire.Transcripts("messages", _message)
_TOOLS = Memo(_tools, lambda data: 2 * len(data))
_FORMATS = Memo(_format, lambda data: 2 * len(data))


def write_message(message: Message) -> Object:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": message.call_id, "content": message.text}
    if not message.calls:
        return {"role": message.role, "content": message.text}
    calls = [write_call(call) for call in message.calls]
    sent: Object = {"role": "assistant", "content": message.text or None, "tool_calls": calls}
    return as_object(loads(message.extra)) | sent if message.extra else sent


def write_call(call: Call) -> Object:
    function = {"name": call.name, "arguments": call.arguments}
    sent: Object = {"id": call.id, "type": "function", "function": function}
    return as_object(loads(call.extra)) | sent if call.extra else sent


def write_tool(name: str, description: str, schema: Object) -> Object:
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}
