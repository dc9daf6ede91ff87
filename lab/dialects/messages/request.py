"""Reads a Messages request, and finds what the real API would refuse in it."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from lab.conversation import Call, Conversation, Message, OfferedTool, Role
from lab.dialects import wire
from lab.dialects.wire import ApiError, Refused, Request
from lab.jsontext import Object, as_object, as_objects, as_text, dumps, loads
from lab.memo import Memo

# Clients that keep their history on the server take this as a cue to send all of it instead.
THREAD_REFUSAL = ApiError(
    "thread: threads are not supported here. Send the full conversation without `thread`.",
    code="thread_unsupported_request",
)
_ID = re.compile(r"[a-zA-Z0-9_-]+")
_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_CHOICES = {"any": "required", "tool": "required", "none": "none"}


class _Body(Struct):
    model: str
    messages: Annotated[list[Raw], msgspec.Meta(min_length=1)]
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    system: Raw = wire.NULL
    tools: Raw = wire.NULL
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
    flaws: list[str]


def read(data: bytes, recall: wire.Recall) -> Request:
    request = read_for_counting(data)
    if request.conversation.max_tokens is None:
        request.flaws.insert(0, ApiError("max_tokens: Field required"))
    return request


def read_for_counting(data: bytes) -> Request:
    body = wire.parse_body(data, _DECODER)
    if body.thread:
        raise Refused(THREAD_REFUSAL)
    turns = _TURNS.read(body.messages, len(data))
    system = wire.read_field(body.system, _SYSTEMS, "system")
    tools, tool_flaws = wire.read_field(body.tools, _TOOLS, "tools")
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
    flaws = [*tool_flaws, *_transcript_flaws(turns)]
    return Request(conversation, bool(body.stream), [ApiError(flaw) for flaw in flaws])


def _turn(sent: _Sent) -> _Turn:
    turn = _Turn(sent.role, [], [], [], [])
    blocks = sent.content
    if isinstance(blocks, str):
        blocks = [{"type": "text", "text": blocks}] if blocks else []
    for index, block in enumerate(blocks):
        kind, marked = block.get("type"), bool(block.get("cache_control"))
        message = Message(sent.role, as_text(block.get("text")), opaque=kind != "text")
        if kind == "text" and not message.text.strip():
            rule = "contain non-whitespace text" if message.text else "be non-empty"
            turn.flaws.append(f"messages: text content blocks must {rule}")
        elif kind == "tool_use":
            use = msgspec.convert(block, _Use)
            turn.uses.append((index, use.id))
            message = Message(sent.role, calls=(Call(use.name, dumps(use.input), use.id),))
        elif kind == "tool_result":
            content = block.get("content")
            text, opaque = wire.text_of(as_text(content) or as_objects(content), "\n")
            message = Message(
                "tool", text, call_id=as_text(block.get("tool_use_id")), opaque=opaque
            )
            turn.results.append((index, message.call_id))
        turn.messages.append(replace(message, cache_point=marked))
    if sent.role == "assistant" and turn.messages:
        turn.messages[:] = [wire.as_one_reply(turn.messages)]
    return turn


def _transcript_flaws(turns: list[_Turn]) -> Iterator[str]:
    """Messages of one role in a row count as one, as the real API merges them."""
    used: set[str] = set()
    answerable: dict[str, None] = {}
    answered: set[str] = set()
    asked_at = 0
    for index, turn in enumerate(turns):
        yield from turn.flaws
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
    return _turn(msgspec.convert({"role": "system", "content": loads(data) or ""}, _Sent))


def _tools(data: bytes) -> tuple[tuple[OfferedTool, ...], list[str]]:
    tools = tuple(
        OfferedTool(
            as_text(entry.get("name") or entry.get("type")),
            as_text(entry.get("description")),
            dumps(as_object(entry.get("input_schema"))),
            bool(entry.get("cache_control")),
        )
        for entry in ([] if data == b"null" else wire.parse_part(data, list[Object]))
    )
    flaws = [
        f"tools.{index}.custom.name: String should match pattern '^{_NAME.pattern}$'"
        for index, tool in enumerate(tools)
        if not _NAME.fullmatch(tool.name)
    ]
    if len({tool.name for tool in tools}) < len(tools):
        flaws.append("tools: Tool names must be unique.")
    return tools, flaws


_DECODER = msgspec.json.Decoder(_Body)
_TURNS = wire.Transcripts("messages", lambda data: _turn(wire.parse_part(data, _Sent)))
_SYSTEMS = Memo(_system, lambda data: 2 * len(data))
_TOOLS = Memo(_tools, lambda data: 2 * len(data))
