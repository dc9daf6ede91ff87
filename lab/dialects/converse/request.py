"""Reads a Converse request, and finds what the real API would refuse in it."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from lab.conversation import Conversation, Message, OfferedTool, Reasoning, Result, Role, Text
from lab.dialects import openai, parsing, signing, wire
from lab.dialects.converse import parts
from lab.dialects.messages import request as anthropic
from lab.dialects.wire import ApiError, InvalidRequest, Request
from lab.plumbing.jsontext import (
    Object,
    as_count,
    as_object,
    as_objects,
    as_text,
    dumps,
    loads,
    loads_or,
)

_FROM_THE_MODEL = "The model returned the following errors: "
_NO_OBJECT = "is invalid. Provide a json object for the field and try again."


class _Body(Struct, rename="camel"):
    messages: list[Raw] = []
    system: Raw = parsing.NULL
    tool_config: Raw = parsing.NULL
    inference_config: Object | None = None
    additional_model_request_fields: object = None
    output_config: Object | None = None
    prompt_variables: Object | None = None  # a managed prompt brings its own messages
    input: dict[str, Raw] = {}  # what count-tokens wraps a request in


class _Invocation(Struct):
    body: bytes


class _Sent(Struct):
    role: Literal["user", "assistant", "system"]
    content: list[Object]


class _Turn(NamedTuple):
    role: Role
    messages: list[Message]
    violations: list[str]  # `{here}` stands for its place
    breaches: list[str]


class _Tools(NamedTuple):
    tools: tuple[OfferedTool, ...]
    choice: Object
    violations: list[str]


def parse_request(data: bytes, route: wire.Route, recall: wire.Recall) -> Request:
    body = parsing.parse_body(data, _DECODER, "messages")
    if "invokeModel" in body.input:
        return _invocation(bytes(body.input["invokeModel"]), route, recall)
    if "converse" in body.input:
        body = parsing.parse_body(bytes(body.input["converse"]), _DECODER, "messages")
    if not (body.messages or body.prompt_variables or ":prompt/" in route.model):
        raise InvalidRequest(ApiError("A conversation must start with a user message."))
    turns = _TURNS.read(body.messages, len(data))
    system = _SYSTEMS.read(body.system)
    tools, choice, tool_violations = _TOOLS.read(body.tool_config)
    conversation = Conversation(
        (*system.messages, *(message for turn in turns for message in turn.messages)),
        tools,
        route.model,
        "required" if choice.keys() & {"any", "tool"} else "auto",
        as_text(as_object(choice.get("tool")).get("name")),
        _format(body.output_config or {}),
        as_count((body.inference_config or {}).get("maxTokens")) or None,
    )
    thinking = as_object(body.additional_model_request_fields).get("thinking")
    temperature = as_object(body.inference_config).get("temperature")
    marks = sum(map(attrgetter("cache_point"), (*tools, *conversation.messages)))
    refused, doubts = anthropic.claudes_limits(route, conversation, thinking, temperature, marks)
    violations = [*tool_violations, *_transcript_violations(turns)]
    violations += [_FROM_THE_MODEL + each for each in refused]
    if not tools and any(message.calls for message in conversation.messages):
        cause = "must be defined when using toolUse and toolResult content blocks"
        violations.append(f"The toolConfig field {cause}.")
    roles = [turn.role for turn in turns if turn.role != "system"]
    if any(role != ("user", "assistant")[i % 2] for i, role in enumerate(roles)):
        doubts += ("many models need roles to alternate, from `user` on",)
    return Request(
        conversation,
        route.stream,
        [ApiError(violation) for violation in violations],
        has_foreign_reasoning=signing.is_last_foreign(conversation.messages),
        has_prefill=roles[-1:] == ["assistant"],
        doubts=doubts,
        breaches=(
            *(breach for turn in turns[-2:] for breach in turn.breaches),
            *signing.misplaced(conversation.messages),
        ),
    )


def _invocation(data: bytes, route: wire.Route, recall: wire.Recall) -> Request:
    """Bedrock counts for Claude, whose own form of a request it takes too, in base64."""
    return anthropic.parse_request(parsing.parse_body(data, _INVOCATION).body, route, recall)


def _turn(entry: object) -> _Turn:
    sent = msgspec.convert(entry, _Sent)
    turn = _Turn(sent.role, [], [], [])
    is_ours = any(
        as_text(as_object(block.get("toolUse")).get("toolUseId")).startswith("tooluse_lab")
        for block in sent.content
    )
    if not sent.content and sent.role != "system":
        turn.violations.append("The content field in the Message object at {here} is empty.")
    for index, block in enumerate(sent.content):
        if block == {"cachePoint": {"type": "default"}} and turn.messages:
            turn.messages[-1] = replace(turn.messages[-1], cache_point=True)
            continue
        part, at = parts.of_block(block), f"{{here}}.content.{index}"
        if part == Text("") and sent.role != "system":
            turn.violations.append(f"The text field in the ContentBlock object at {at} is blank.")
        for field in _not_objects(block):
            turn.violations.append(f"The format of the value at {at}.{field} {_NO_OBJECT}")
        if isinstance(part, Reasoning):
            checked = signing.check(part.signature, part.text)
            if checked.is_damaged(is_ours):
                cause = "Invalid `signature` in `thinking` block"
                turn.violations.append(f"{_FROM_THE_MODEL}{at}: {cause}")
            elif checked.stamp and not checked.fits_text:
                turn.breaches.append("the text of a reasoning block came back changed")
        if isinstance(part, Result) and sent.role == "user":
            turn.messages.append(Message.of_result(part))
        else:
            turn.messages.append(Message.of(sent.role, (part,), cache_point="cachePoint" in block))
    if sent.role == "assistant" and turn.messages:
        turn.messages[:] = [parsing.as_one_message(turn.messages)]
    if turn.messages and (extra := parsing.extra_of(as_object(entry), ("role", "content"))):
        turn.messages[0] = replace(turn.messages[0], extra=extra)
    return turn


def _not_objects(block: Object) -> Iterator[str]:
    """The SDKs take any JSON in these fields, and the service only an object."""
    if not isinstance(as_object(block.get("toolUse")).get("input", {}), dict):
        yield "toolUse.input"
    for index, each in enumerate(as_objects(as_object(block.get("toolResult")).get("content"))):
        if not isinstance(each.get("json"), dict | None):
            yield f"toolResult.content.{index}.json"


def _transcript_violations(turns: list[_Turn]) -> Iterator[str]:
    for index, turn in enumerate(turns):
        yield from (each.replace("{here}", f"messages.{index}") for each in turn.violations)
    asked: list[str] = []
    index = 0
    for role, run in groupby(turns, attrgetter("role")):
        same_role, at = list(run), f"messages.{index}.content"
        messages = [message for turn in same_role for message in turn.messages]
        index += len(same_role)
        if role == "assistant":
            asked = [call.id for message in messages for call in message.calls]
            if len(set(asked)) < len(asked):
                twice = max(asked, key=asked.count)
                yield f"The toolUse blocks at {at} contain duplicate Ids: {twice}"
        elif role == "user":
            answered = [message.call_id for message in messages if message.role == "tool"]
            if len(answered) > len(asked):
                yield (
                    f"The number of toolResult blocks at {at} exceeds the number of toolUse "
                    "blocks of previous turn."
                )
            elif missing := ", ".join(sorted(set(asked) - set(answered))):
                yield f"Expected toolResult blocks at {at} for the following Ids: {missing}"
            asked = []


def _format(config: Object) -> OfferedTool | None:
    structure = as_object(as_object(config.get("textFormat")).get("structure"))
    if not (form := as_object(structure.get("jsonSchema"))):
        return None
    schema = as_object(loads_or(as_text(form.get("schema")), None))
    return OfferedTool(as_text(form.get("name")), schema=dumps(schema), is_counted=False)


def _tools(data: bytes) -> _Tools:
    config = parsing.parse_as(data, Object) if data != b"null" else {}
    tools: list[OfferedTool] = []
    violations = []
    for index, entry in enumerate(as_objects(config.get("tools"))):
        if "cachePoint" in entry:
            tools[-1:] = [replace(last, cache_point=True) for last in tools[-1:]]
            continue
        spec = as_object(entry.get("toolSpec") or entry.get("systemTool"))
        name, description = as_text(spec.get("name")), as_text(spec.get("description"))
        schema = as_object(as_object(spec.get("inputSchema")).get("json"))
        tools.append(OfferedTool(name, description, dumps(schema)))
        if openai.bad_name(name, "name"):
            violations.append(
                f"1 validation error detected: Value at 'toolConfig.tools.{index + 1}.member."
                "toolSpec.name' failed to satisfy constraint: Member must satisfy regular "
                "expression pattern: [a-zA-Z0-9_-]+, and have length less than or equal to 64"
            )
    return _Tools(tuple(tools), as_object(config.get("toolChoice")), violations)


_DECODER = msgspec.json.Decoder(_Body)
_TURNS = parsing.Transcripts("messages", lambda data: _turn(loads(data)))
_SYSTEMS = parsing.Field(
    "system", lambda data: _turn({"role": "system", "content": loads(data) or []})
)
_TOOLS = parsing.Field("toolConfig", _tools)
_INVOCATION = msgspec.json.Decoder(_Invocation)
