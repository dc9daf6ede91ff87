"""Reads a chat request and finds what the real API would refuse in it."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from lab.conversation import Call, Conversation, Message, OfferedTool, Result, Text
from lab.dialects import openai, parsing, signing, wire
from lab.dialects.chat import parts
from lab.dialects.wire import ApiError, Request
from lab.plumbing.jsontext import Object, as_object, as_text, loads, loads_or

_MAX_TOOLS = 128
_RESULT_KEYS = ("role", "content", "tool_call_id", "name")
_HERE = "{here}"  # stands for the index of a message, which is read once wherever it appears
_Limit = Annotated[int, msgspec.Meta(ge=0)] | None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct):
    messages: Annotated[list[Raw], msgspec.Meta(min_length=1)]
    model: str | None = None
    temperature: object = None
    top_p: object = None
    function_call: object = None
    tools: Raw = parsing.NULL
    functions: Raw = parsing.NULL
    tool_choice: object = None
    response_format: Raw = parsing.NULL
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: _Limit = None
    max_completion_tokens: _Limit = None
    parallel_tool_calls: object = None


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


def parse_request(data: bytes, route: wire.Route, recall: wire.Recall) -> Request:
    body = parsing.parse_body(data, _DECODER, "messages")
    entries = _MESSAGES.read(body.messages, len(data))
    messages, own_violations, asked_ids, answered_ids = zip(*entries, strict=True)
    is_legacy = body.tools is parsing.NULL and body.functions is not parsing.NULL
    listed = body.functions if is_legacy else body.tools
    tools, tool_violations, lax_tools = _TOOLS.read(listed)
    form, lax_form = _FORMATS.read(body.response_format)
    violations = list(tool_violations)
    disputed = [*lax_tools, *lax_form, *_settings(body, tools)]
    for index, each in enumerate(own_violations) if any(own_violations) else ():
        if each:
            (disputed if each.code == "empty_array" else violations).append(_placed(each, index))
    if "".join(asked_ids) != "".join(answered_ids):
        violations += _pairing(messages)
    model = openai.model_of(body.model, route)
    refused, doubts = openai.sorted_out(model, disputed)
    signs_calls = route.vendor == "gemini" and not is_legacy and signing.ON_EVERY_CALL.search(model)
    if signs_calls:
        violations += map(ApiError, _unsigned(messages))
    conversation = Conversation(
        messages,
        tools,
        model,
        *openai.tool_choice(body.function_call if is_legacy else body.tool_choice),
        form,
        body.max_completion_tokens or body.max_tokens or None,
        allowed_tools=openai.allowed_tools(body.tool_choice),
    )
    asked = body.stream_options is not None and bool(body.stream_options.include_usage)
    return Request(
        conversation,
        bool(body.stream),
        violations + refused,
        wants_usage=asked or not body.stream,
        echo={"is_legacy": True} if is_legacy else None,
        parallel_calls=body.parallel_tool_calls is not False and not is_legacy,
        doubts=doubts,
        signs_calls=bool(signs_calls),
    )


def _unsigned(messages: Sequence[Message]) -> Iterator[str]:
    """The first call of each reply since the user last spoke must have Gemini's signature."""
    start = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
    for position, message in enumerate(messages[start:], start + 1):
        for call in message.calls[:1]:
            extra = as_object(as_object(loads_or(call.extra, None)).get("extra_content"))
            signature = as_text(as_object(extra.get("google")).get("thought_signature"))
            if not signature:
                yield signing.missing_from(call, position)
            elif signing.check(signature).is_damaged():
                yield signing.CORRUPTED


def _settings(body: _Body, tools: tuple[OfferedTool, ...]) -> Iterator[ApiError]:
    if body.tool_choice is not None and not tools and bytes(body.tools) == b"null":
        cause = "'tool_choice' is only allowed when 'tools' are specified"
        yield ApiError(f"Invalid value for 'tool_choice': {cause}.", "tool_choice")
    if body.stream_options is not None and not body.stream:
        cause = "The 'stream_options' parameter is only allowed when 'stream' is enabled."
        yield ApiError(cause, "stream_options")
    if body.temperature is not None or body.top_p is not None:
        yield from openai.out_of_range(body.temperature, "temperature", 2)
        yield from openai.out_of_range(body.top_p, "top_p", 1)


def _entry(data: bytes) -> tuple[Message, ApiError | None, str, str]:
    """With the ids that it asks for and that it answers, each reply's on a line of their own.

    Joined over a transcript, the two are equal if every call is answered at once and in order.
    """
    message, violation = _message(data)
    if message.role == "tool":
        return message, violation, "", repr(message.call_id)
    return message, violation, "\n" + "".join([repr(call.id) for call in message.calls]), "\n"


def _message(data: bytes) -> tuple[Message, ApiError | None]:
    entry = loads(data)
    sent = msgspec.convert(entry, _Message)
    entry = as_object(entry)
    if len(entry) == 2 and sent.role == "user" and isinstance(sent.content, str):
        return Message("user", sent.content), None  # the usual case
    if (
        len(entry) == 3
        and sent.role == "tool"
        and sent.tool_call_id
        and isinstance(sent.content, str)
    ):
        return Message("tool", sent.content, call_id=sent.tool_call_id), None
    content = tuple(parts.content(sent.content))
    if sent.role in ("tool", "function"):
        call_id = sent.tool_call_id if sent.role == "tool" else parts.LEGACY_ID
        if call_id is None:
            raise ValueError("missing required parameter 'tool_call_id'")
        result = Result(call_id, content, extra=parsing.extra_of(entry, _RESULT_KEYS))
        message = Message.of_result(result, joint="", name=sent.name or "")
    else:
        role = openai.ROLES[sent.role]
        known = parts.MESSAGE_KEYS | {"name"}
        if sent.refusal and not content:
            content = (Text(sent.refusal),)
        else:
            known -= {"refusal"}
        calls = map(parts.call, parts.entries(entry))
        message = Message.of(
            role,
            (*parts.reasoning(entry), *content, *calls),
            name=sent.name or "",
            extra=parsing.extra_of(entry, known if role == sent.role else known - {"role"}),
        )
    violations = () if sent.role == "function" else _own_violations(sent, message.calls)
    return message, next(filter(None, violations), None)


def _own_violations(sent: _Message, calls: tuple[Call, ...]) -> Iterator[ApiError | None]:
    param = f"messages[{_HERE}].tool_calls"
    if sent.tool_calls == []:
        cause = "empty array. Expected an array with minimum length 1"
        yield ApiError(f"Invalid '{param}': {cause}.", param, "empty_array")
    if sent.content is None and not (calls or sent.refusal or sent.function_call or sent.audio):
        cause = "Invalid value for 'content': expected a string, got null."
        yield ApiError(cause, f"messages.[{_HERE}].content")
    yield _too_many(calls, param)
    for index, call in enumerate(calls):
        place = f"{param}[{index}].function.name"
        if not (call.name or call.id):
            cause = "empty string. Expected a string with minimum length 1"
            yield ApiError(f"Invalid '{place}': {cause}.", place, "empty_string")
        elif call.name:  # reports of an empty name alone being refused are unconfirmed
            yield openai.bad_name(call.name, place)


def _placed(violation: ApiError, index: int) -> ApiError:
    message, param = (
        text.replace(_HERE, str(index)) for text in (violation.message, violation.param or "")
    )
    return ApiError(message, param, violation.code)


def _too_many(items: Sequence[object], param: str) -> ApiError | None:
    if len(items) <= _MAX_TOOLS:
        return None
    cause = f"array too long. Expected an array with maximum length {_MAX_TOOLS}, got {len(items)}"
    return ApiError(f"Invalid '{param}': {cause}.", param, "array_above_max_length")


def _pairing(messages: tuple[Message, ...]) -> Iterator[ApiError]:
    answered: dict[str, bool] = {}  # the calls of the last reply
    waiting = 0
    for index, message in enumerate(messages):
        call_id = message.call_id
        if call_id == parts.LEGACY_ID:
            continue
        if message.role != "tool":
            if waiting:
                yield _unanswered(answered, f"messages.[{index}].role")
            answered = {}
            for call in message.calls:
                if call.id != parts.LEGACY_ID:
                    answered[call.id] = False
            waiting = len(answered)
        elif call_id in answered:
            waiting -= not answered[call_id]
            answered[call_id] = True
        elif answered:
            yield ApiError(
                f"Invalid parameter: 'tool_call_id' of {call_id!r} not found in "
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


def _tools(data: bytes) -> tuple[tuple[OfferedTool, ...], list[ApiError], list[ApiError]]:
    """The tools, what any server refuses in them, and what OpenAI does."""
    listed = parsing.parse_objects(data)
    tools, violations, lax = [], [_too_many(listed, "tools")], []
    for index, entry in enumerate(listed):
        kind = as_text(entry.get("type")) or ("function" if "function" in entry else "")
        if kind == "function" and "function" not in entry:
            raise ValueError(f"missing required parameter 'tools[{index}].function'")
        definition, param = as_object(entry.get(kind, entry)), f"tools[{index}].function"
        tool = openai.offered(definition)
        tools.append(replace(tool, kind="custom") if kind == "custom" else tool)
        if kind in ("", "function"):
            violations.append(openai.bad_name(tool.name, f"{param}.name"))
            lax += openai.not_strict(definition, "parameters", f"{param}.parameters")
    return tuple(tools), [violation for violation in violations if violation], lax


def _format(data: bytes) -> tuple[OfferedTool | None, list[ApiError]]:
    form = as_object(as_object(loads(data)).get("json_schema"))
    lax = openai.not_strict(form, "schema", "response_format")
    return openai.offered(form, "schema") if form else None, lax


_DECODER = msgspec.json.Decoder(_Body)
_MESSAGES = parsing.Transcripts("messages", _entry)
_TOOLS = parsing.Field("tools", _tools)
_FORMATS = parsing.Field("response_format", _format)
