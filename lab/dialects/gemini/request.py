"""Reads a generateContent request, and finds what the real API would refuse in it."""

from collections.abc import Iterator
from itertools import groupby, pairwise, takewhile
from operator import attrgetter
from typing import NamedTuple
from urllib.parse import unquote

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from lab.conversation import Call, Conversation, Message, OfferedTool, Part, Reasoning, Result, Role
from lab.dialects import parsing, signing, wire
from lab.dialects.gemini import parts
from lab.dialects.gemini.parts import camel
from lab.dialects.wire import ApiError, InvalidRequest, Request
from lab.errors import clip
from lab.plumbing import jsontext
from lab.plumbing.jsontext import (
    Object,
    as_count,
    as_list,
    as_object,
    as_objects,
    as_text,
    dumps,
    loads,
)

AS_EVENTS = "alt=sse"  # without it, a stream is one JSON array
_ROLES: dict[str, Role] = {
    "model": "assistant",
    **dict.fromkeys(("", "user", "function", "tool"), "user"),
}
_MODES = {"ANY": "required", "NONE": "none", 2: "required", 3: "none"}
_FIELDS = msgspec.json.Decoder(dict[str, Raw])


class _Body(Struct):
    contents: list[Raw] | Object | None = None


class _Sent(Struct):
    role: str | None = None
    parts: list[Object] | Object | None = None


class _Content(NamedTuple):
    role: Role
    messages: list[Message]
    results: int
    violations: list[str]  # `{here}` stands for its place


def parse_request(data: bytes, route: wire.Route, recall: wire.Recall) -> Request:
    fields = _fields(data)
    if "generateContentRequest" in fields:  # the longer form of countTokens
        data = bytes(fields["generateContentRequest"])
        fields = _fields(data)
    sent = parsing.parse_body(data, _DECODER, "contents").contents
    if not sent:
        raise InvalidRequest(
            ApiError("* GenerateContentRequest.contents: contents is not specified")
        )
    contents = _CONTENTS.read(sent if isinstance(sent, list) else [fields["contents"]], len(data))
    turns = [list(run) for _, run in groupby(contents, attrgetter("role"))]
    system, system_violations = _SYSTEMS.read(fields.get("systemInstruction", parsing.NULL))
    tools, doubts = _TOOLS.read(fields.get("tools", parsing.NULL))
    settings, tool_config = (
        camel(loads(bytes(fields.get(key, parsing.NULL))))
        for key in ("generationConfig", "toolConfig")
    )
    calling = camel(tool_config.get("functionCallingConfig"))
    mode = calling.get("mode")
    choice = _MODES.get(mode if isinstance(mode, int) else as_text(mode).upper(), "auto")
    allowed = as_list(calling.get("allowedFunctionNames"))
    messages = (*system, *(message for turn in turns for message in _messages(turn)))
    conversation = Conversation(
        messages,
        tools,
        route.model,
        choice,
        as_text(allowed[0]) if choice == "required" and len(allowed) == 1 else "",
        _format(settings),
        as_count(settings.get("maxOutputTokens")) or None,
        allowed_tools=tuple(map(as_text, allowed)),
    )
    violations = system_violations + [
        violation.replace("{here}", f"contents[{index}]")
        for index, content in enumerate(contents)
        for violation in content.violations
    ]
    if route.operation == "reply":
        violations += _unpaired(turns)
        violations += _unsigned(messages) if signing.ON_EVERY_CALL.search(route.model) else ()
    if any(sum(bool(content.results) for content in turn) > 1 for turn in turns[-1:]):
        doubts = (*doubts, "some models refuse the results of one turn in several contents")
    query = unquote(route.query).replace("$", "")
    return Request(
        conversation,
        route.stream,
        [ApiError(violation) for violation in violations],
        echo={
            "as_events": AS_EVENTS in query,
            "shows_thoughts": camel(settings.get("thinkingConfig")).get("includeThoughts"),
        },
        has_prefill=contents[-1].role == "assistant",
        doubts=doubts,
        breaches=(*_lost_signature(messages), *_misnamed(messages)),
        has_foreign_reasoning=signing.is_last_foreign(messages),
    )


def _fields(data: bytes) -> dict[str, Raw]:
    fields = camel(parsing.parse_body(data, _FIELDS, check_depth=False))
    return {key: raw for key, raw in fields.items() if isinstance(raw, Raw)}


def _content(data: bytes) -> _Content:
    entry = loads(data)
    sent = msgspec.convert(entry, _Sent)
    blocks = [sent.parts] if isinstance(sent.parts, dict) else sent.parts or []
    role, found = _ROLES.get((sent.role or "").lower()), parts.of_content({"parts": blocks})
    violations = [] if role else ["Please use a valid role: user, model."]
    if not blocks and role != "assistant":
        violations.append(
            "* GenerateContentRequest.{here}.parts: contents.parts must not be empty."
        )
    violations += _malformed(blocks, "{here}")
    for part in found:
        if isinstance(part, Reasoning) and signing.check(part.signature).is_damaged():
            violations.append(signing.CORRUPTED)
    if role == "assistant":
        messages = [_reply(found)]
    else:
        results = (camel(block).get("functionResponse") for block in blocks)
        names = (as_text(as_object(each).get("name")) for each in results if each is not None)
        messages = [
            Message.of_result(part, name=next(names, ""))
            if isinstance(part, Result)
            else Message.of("user", (part,))
            for part in found
        ]
    is_usual = sent.role in (None, "user", "model")
    if messages and (extra := parsing.extra_of(as_object(entry), ("parts", "role" * is_usual))):
        messages[0] = replace(messages[0], extra=extra)
    results_held = sum(message.role == "tool" for message in messages)
    return _Content(role or "user", messages, results_held, violations)


def _malformed(blocks: list[Object], place: str) -> Iterator[str]:
    for index, block in enumerate(map(camel, blocks)):
        at = f"{place}.parts[{index}]"
        if block.keys() <= {"thought"}:
            cause = "required oneof field 'data' must have one initialized field"
            yield f"* GenerateContentRequest.{at}.data: {cause}"
        for kind, field in (("Call", "args"), ("Response", "response")):
            if not isinstance(as_object(block.get(f"function{kind}")).get(field), dict | None):
                path = f"{at}.function_{kind.lower()}.{field}"
                yield f"Invalid value at '{path}' (type.googleapis.com/google.protobuf.Struct)"


def _reply(pieces: list[Part]) -> Message:
    return Message.of("assistant", tuple(parts.whole(pieces)), id=" ".join(parts.stamps(pieces)))


def _messages(turn: list[_Content]) -> list[Message]:
    """Clients keep a streamed reply as one content for each frame."""
    messages = [message for content in turn for message in content.messages]
    if turn[0].role != "assistant" or len(turn) == 1:
        return messages
    reply = _reply([part for message in messages for part in message.parts])
    return [replace(reply, extra="".join(message.extra for message in messages))]


def _unpaired(turns: list[list[_Content]]) -> Iterator[str]:
    """Calls and results are paired by their number, since ids need not come back."""
    calls = [sum(len(m.calls) for each in turn for m in each.messages) for turn in turns]
    results = [sum(each.results for each in turn) for turn in turns]
    if calls[0] and turns[0][0].role == "assistant":
        yield (
            "Please ensure that function call turn comes immediately after a user turn or after "
            "a function response turn."
        )
    for asked, answered in zip([0, *calls], results, strict=False):
        if answered and not asked:
            yield (
                "Please ensure that function response turn comes immediately after a function "
                "call turn."
            )
        elif asked != answered:
            yield (
                "Please ensure that the number of function response parts is equal to the number "
                "of function call parts of the function call turn."
            )


def _unsigned(messages: tuple[Message, ...]) -> Iterator[str]:
    """The first call of each step since the user last spoke must have its signature."""
    history = [message for message in messages if message.role != "system"]
    start = max((i for i, message in enumerate(history) if message.role == "user"), default=0)
    for position, message in enumerate(history[start:], start + 1):
        pairs = pairwise([*message.parts, None]) if message.calls else iter(())
        call, after = next(((a, b) for a, b in pairs if isinstance(a, Call)), (None, None))
        if call and not (isinstance(after, Reasoning) and after.signature):
            yield signing.missing_from(call, position)


def _lost_signature(messages: tuple[Message, ...]) -> tuple[str, ...]:
    """The text of a thought is only a summary. The reasoning itself is in the signature."""
    last = next((message for message in reversed(messages) if message.role != "tool"), None)
    if last is None or not last.calls:
        return ()
    thoughts = [part for part in last.parts if isinstance(part, Reasoning)]
    if thoughts and not any(each.signature for each in thoughts):
        return ("the text of a thought came back, but not the signature of its call",)
    return ()


def _misnamed(messages: tuple[Message, ...]) -> Iterator[str]:
    """With no ids, a name is all that tells the model which call a result is for."""
    results = list(takewhile(lambda message: message.role != "assistant", reversed(messages)))
    if len(results) == len(messages):
        return
    waiting = [call.name for call in messages[-len(results) - 1].calls]
    for name in [each.name for each in reversed(results) if each.role == "tool" and each.name]:
        if name in waiting:
            waiting.remove(name)
        elif waiting:
            yield f"a functionResponse names {clip(name)}, but the call was to {clip(waiting[0])}"
            return


def _format(settings: Object) -> OfferedTool | None:
    schema = _schema(settings, "responseJsonSchema", "responseSchema")
    name = as_text(schema.get("title"))
    return OfferedTool(name, schema=dumps(schema), is_counted=False) if schema else None


def _schema(holder: Object, as_json_schema: str, as_googles: str) -> Object:
    return as_object(holder.get(as_json_schema) or _as_json_schema(holder.get(as_googles)))


def _as_json_schema(value: object) -> object:
    """Google's own schemas write types in capitals, and `nullable` beside them."""
    if not isinstance(value, dict):
        return value
    schema = camel(value)
    if isinstance(kind := schema.get("type"), str):
        schema["type"] = [kind.lower(), "null"] if schema.get("nullable") else kind.lower()
    if "properties" in schema:
        inner = as_object(schema["properties"])
        schema["properties"] = {name: _as_json_schema(each) for name, each in inner.items()}
    if "anyOf" in schema:
        schema["anyOf"] = list(map(_as_json_schema, as_list(schema["anyOf"])))
    if "items" in schema:
        schema["items"] = _as_json_schema(schema["items"])
    return schema


def _system(data: bytes) -> tuple[tuple[Message, ...], list[str]]:
    sent = loads(data)
    blocks = {"text": sent} if isinstance(sent, str) else as_object(sent).get("parts")
    listed = as_objects([blocks] if isinstance(blocks, dict) else blocks)
    messages = tuple(Message.of("system", (part,)) for part in parts.of_content({"parts": listed}))
    return messages, list(_malformed(listed, "system_instruction"))


def _tools(data: bytes) -> tuple[tuple[OfferedTool, ...], tuple[str, ...]]:
    sent = loads(data)
    tools, doubts = [], []
    for group in map(camel, [sent] if isinstance(sent, dict) else as_objects(sent)):
        for entry in map(camel, as_objects(group.pop("functionDeclarations", None))):
            name, description = as_text(entry.get("name")), as_text(entry.get("description"))
            schema = _schema(entry, "parametersJsonSchema", "parameters")
            tools.append(OfferedTool(name, description, dumps(schema)))
            if b'"additionalProperties":' in jsontext.encode(entry.get("parameters")):
                doubts.append(f"Gemini may refuse `additionalProperties` in the tool {name}")
        tools += [OfferedTool(hosted, is_counted=False) for hosted in group]
    return tuple(tools), tuple(doubts[:5])


_DECODER = msgspec.json.Decoder(_Body)
_CONTENTS = parsing.Transcripts("contents", _content)
_SYSTEMS = parsing.Field("system", _system)
_TOOLS = parsing.Field("tools", _tools)
