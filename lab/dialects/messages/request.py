"""Reads a Messages request, and finds what the real API would refuse in it."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from lab.conversation import Conversation, Message, OfferedTool, Result, Role
from lab.dialects import parsing, wire
from lab.dialects.messages import parts
from lab.dialects.wire import ApiError, InvalidRequest, Request
from lab.jsontext import Object, as_object, as_text, dumps, loads
from lab.memo import Memo

# Clients that keep their history on the server take this as a cue to send all of it instead.
THREAD_DECLINED = ApiError(
    "thread: threads are not supported here. Send the full conversation without `thread`.",
    code="thread_unsupported_request",
    is_negotiation=True,
)
_ID = re.compile(r"[a-zA-Z0-9_-]+")
_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_CHOICES = {"any": "required", "tool": "required", "none": "none"}


class _Body(Struct):
    model: str
    messages: Annotated[list[Raw], msgspec.Meta(min_length=1)]
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    system: Raw = parsing.NULL
    tools: Raw = parsing.NULL
    tool_choice: Object | None = None
    stream: bool | None = None
    thread: object = None
    cache_control: object = None


class _Sent(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Object]


class _Use(Struct):
    id: str
    name: str
    input: Object


class _Turn(NamedTuple):
    """One wire message. Ids come with the position of their block."""

    role: Role
    messages: list[Message]
    uses: list[tuple[int, str]]
    results: list[tuple[int, str]]
    violations: list[str]


def parse_request(data: bytes, route: wire.Route, recall: wire.Recall) -> Request:
    body = parsing.parse_body(data, _DECODER, "messages")
    if body.thread:
        raise InvalidRequest(THREAD_DECLINED)
    turns = _TURNS.read(body.messages, len(data))
    system = parsing.read_field(body.system, _SYSTEMS, "system")
    tools, tool_violations = parsing.read_field(body.tools, _TOOLS, "tools")
    messages = [*system.messages, *(message for turn in turns for message in turn.messages)]
    if body.cache_control and messages:
        messages[-1] = replace(messages[-1], cache_point=True)
    choice = body.tool_choice or {}
    conversation = Conversation(
        tuple(messages),
        tools,
        body.model,
        _CHOICES.get(as_text(choice.get("type")), "auto"),
        as_text(choice.get("name")),
        max_tokens=body.max_tokens,
    )
    violations = [*tool_violations, *_transcript_violations(turns)]
    if body.max_tokens is None and route.operation == "reply":
        violations.insert(0, "max_tokens: Field required")
    return Request(
        conversation,
        bool(body.stream),
        [ApiError(violation) for violation in violations],
        has_prefill=turns[-1].role == "assistant",
        parallel_calls=not choice.get("disable_parallel_tool_use"),
    )


def _turn(entry: object) -> _Turn:
    sent = msgspec.convert(entry, _Sent)
    turn = _Turn(sent.role, [], [], [], [])
    extra = parsing.extra_of(as_object(entry), ("role", "content"))
    blocks = sent.content
    if isinstance(blocks, str):
        blocks = [{"type": "text", "text": blocks}] if blocks else []
    for index, block in enumerate(blocks):
        kind, marked = block.get("type"), bool(block.get("cache_control"))
        if kind == "text" and not as_text(block.get("text")).strip():
            rule = "contain non-whitespace text" if block.get("text") else "be non-empty"
            turn.violations.append(f"messages: text content blocks must {rule}")
        elif kind == "tool_use":
            turn.uses.append((index, msgspec.convert(block, _Use).id))
        part = parts.of_block(block)
        if isinstance(part, Result):
            turn.results.append((index, part.call_id))
            turn.messages.append(Message.of_result(part, cache_point=marked))
        else:
            turn.messages.append(Message.of(sent.role, (part,), cache_point=marked))
    if sent.role == "assistant" and turn.messages:
        turn.messages[:] = [parsing.as_one_message(turn.messages)]
    if extra and turn.messages:
        turn.messages[0] = replace(turn.messages[0], extra=extra)
    return turn


def _transcript_violations(turns: list[_Turn]) -> Iterator[str]:
    """Messages of one role in a row count as one, as the real API merges them."""
    used: set[str] = set()
    answerable: dict[str, None] = {}
    answered: set[str] = set()
    asked_at = 0
    for index, turn in enumerate(turns):
        yield from turn.violations
        if not turn.messages and (turn.role != "assistant" or index + 1 < len(turns)):
            yield (
                f"messages.{index}: all messages must have non-empty content except for the "
                "optional final assistant message"
            )
        if turn.role == "assistant" and index and turns[index - 1].role != "assistant":
            yield from _unanswered(asked_at, answerable, answered)
            answerable, answered = {}, set()
        for block, use_id in turn.uses:
            at = f"messages.{index}.content.{block}"
            if not _ID.fullmatch(use_id):
                yield f"{at}.tool_use.id: String should match pattern '^{_ID.pattern}$'"
            if use_id in used:
                yield f"{at}: `tool_use` ids must be unique"
            used.add(use_id)
            answerable[use_id] = None
            asked_at = index
        for block, use_id in turn.results:
            answered.add(use_id)
            if use_id not in answerable:
                yield (
                    f"messages.{index}.content.{block}: unexpected `tool_use_id` found in "
                    f"`tool_result` blocks: {use_id}. Each `tool_result` block must have a "
                    "corresponding `tool_use` block in the previous message."
                )
    yield from _unanswered(asked_at, answerable, answered)


def _unanswered(index: int, asked: Iterable[str], answered: set[str]) -> Iterator[str]:
    if missing := [use_id for use_id in asked if use_id not in answered]:
        yield (
            f"messages.{index}: `tool_use` ids were found without `tool_result` blocks "
            f"immediately after: {', '.join(missing)}. Each `tool_use` block must have a "
            "corresponding `tool_result` block in the next message."
        )


def _system(data: bytes) -> _Turn:
    return _turn({"role": "system", "content": loads(data) or ""})


def _tools(data: bytes) -> tuple[tuple[OfferedTool, ...], list[str]]:
    tools = tuple(
        OfferedTool(
            as_text(entry.get("name") or entry.get("type")),
            as_text(entry.get("description")),
            dumps(as_object(entry.get("input_schema"))),
            bool(entry.get("cache_control")),
        )
        for entry in ([] if data == b"null" else parsing.parse_as(data, list[Object]))
    )
    violations = [
        f"tools.{index}.custom.name: String should match pattern '^{_NAME.pattern}$'"
        for index, tool in enumerate(tools)
        if not _NAME.fullmatch(tool.name)
    ]
    if len({tool.name for tool in tools}) < len(tools):
        violations.append("tools: Tool names must be unique.")
    return tools, violations


_DECODER = msgspec.json.Decoder(_Body)
_TURNS = parsing.Transcripts("messages", lambda data: _turn(loads(data)))
_SYSTEMS = Memo(_system, lambda data: 2 * len(data))
_TOOLS = Memo(_tools, lambda data: 2 * len(data))
