"""Reads a Messages request, and finds what the real API would refuse in it."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from lab.conversation import Conversation, Message, OfferedTool, Reasoning, Result, Role
from lab.dialects import parsing, signing, wire
from lab.dialects.messages import parts
from lab.dialects.wire import ApiError, InvalidRequest, Request
from lab.plumbing.jsontext import Object, as_count, as_object, as_text, dumps, loads

# Clients that keep their history on the server take this as a cue to send all of it instead.
THREAD_DECLINED = ApiError(
    "thread: threads are not supported here. Send the full conversation without `thread`.",
    code="thread_unsupported_request",
    is_negotiation=True,
)
_ID = re.compile(r"[a-zA-Z0-9_-]+")
_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_LEAST_BUDGET = 1024
_MOST_CACHE_MARKS = 4
_CHOICES = {"any": "required", "tool": "required", "none": "none"}


class _Body(Struct, kw_only=True):
    model: str
    messages: Annotated[list[Raw], msgspec.Meta(min_length=1)]
    max_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    system: Raw = parsing.NULL
    tools: Raw = parsing.NULL
    tool_choice: Object | None = None
    stream: bool | None = None
    thread: object = None
    thinking: object = None
    temperature: object = None
    output_config: object = None
    output_format: object = None
    cache_control: object = None


class _CloudBody(_Body, kw_only=True):
    model: str = ""  # Bedrock and Vertex have it in the path


class _Sent(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Object] = ""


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
    violations: list[str]  # `{here}` stands for its place
    breaches: list[str]
    cache_marks: int


def parse_request(data: bytes, route: wire.Route, recall: wire.Recall) -> Request:
    body = parsing.parse_body(data, _CLOUD_DECODER if route.model else _DECODER, "messages")
    if body.thread:
        raise InvalidRequest(THREAD_DECLINED)
    turns = _TURNS.read(body.messages, len(data))
    system = _SYSTEMS.read(body.system)
    tools, tool_violations = _TOOLS.read(body.tools)
    messages = [*system.messages, *(message for turn in turns for message in turn.messages)]
    marks = sum([turn.cache_marks for turn in (system, *turns)] + [t.cache_point for t in tools])
    if body.cache_control and messages:
        marks += not messages[-1].cache_point
        messages[-1] = replace(messages[-1], cache_point=True)
    choice = body.tool_choice or {}
    conversation = Conversation(
        tuple(messages),
        tools,
        route.model or body.model,
        _CHOICES.get(as_text(choice.get("type")), "auto"),
        as_text(choice.get("name")),
        _format(body),
        body.max_tokens,
    )
    refused, doubts = claudes_limits(route, conversation, body.thinking, body.temperature, marks)
    violations = [*tool_violations, *_transcript_violations(turns), *refused]
    if body.max_tokens is None and route.operation == "reply":
        violations.insert(0, "max_tokens: Field required")
    return Request(
        conversation,
        bool(body.stream) or route.stream,
        [ApiError(violation) for violation in violations],
        doubts=doubts,
        breaches=(
            *(breach for turn in turns[-2:] for breach in turn.breaches),
            *signing.misplaced(conversation.messages),
        ),
        has_foreign_reasoning=signing.is_last_foreign(conversation.messages),
        has_prefill=turns[-1].role == "assistant",
        parallel_calls=not choice.get("disable_parallel_tool_use"),
    )


def _turn(entry: object) -> _Turn:
    sent = msgspec.convert(entry, _Sent)
    extra = parsing.extra_of(as_object(entry), ("role", "content"))
    blocks = sent.content
    if isinstance(blocks, str):
        blocks = [{"type": "text", "text": blocks}] if blocks else []
    marks = sum(bool(block.get("cache_control")) for block in blocks)
    turn = _Turn(sent.role, [], [], [], [], [], marks)
    is_ours = any(as_text(block.get("id")).startswith("toolu_lab") for block in blocks)
    for index, block in enumerate(blocks):
        kind, marked = block.get("type"), bool(block.get("cache_control"))
        if kind == "text" and not as_text(block.get("text")).strip():
            rule = "contain non-whitespace text" if block.get("text") else "be non-empty"
            turn.violations.append(f"messages: text content blocks must {rule}")
        elif kind == "tool_use":
            turn.uses.append((index, msgspec.convert(block, _Use).id))
        part = parts.of_block(block)
        if isinstance(part, Reasoning):
            _check_thinking(turn, index, part, is_ours)
        if isinstance(part, Result):
            if part.is_error and not part.content:
                cause = "content cannot be empty if `is_error` is true"
                turn.violations.append(f"{{here}}.content.{index}.tool_result: {cause}")
            turn.results.append((index, part.call_id))
            turn.messages.append(Message.of_result(part, cache_point=marked))
        else:
            turn.messages.append(Message.of(sent.role, (part,), cache_point=marked))
    if sent.role == "assistant" and turn.messages:
        turn.messages[:] = [parsing.as_one_message(turn.messages)]
    if extra and turn.messages:
        turn.messages[0] = replace(turn.messages[0], extra=extra)
    return turn


def _check_thinking(turn: _Turn, index: int, part: Reasoning, is_ours: bool) -> None:
    checked = signing.check(part.signature, part.text)
    if checked.is_damaged(is_ours) or not part.signature:
        turn.violations.append(f"{{here}}.content.{index}: Invalid `signature` in `thinking` block")
    elif checked.stamp and not checked.fits_text:
        turn.breaches.append("the text of a thinking block came back changed")


def claudes_limits(
    route: wire.Route, asked: Conversation, thinking: object, temperature: object, cache_marks: int
) -> tuple[list[str], tuple[str, ...]]:
    """What Claude refuses in the settings, and what is only in doubt, as for any other model."""
    if route.operation != "reply" or not (thinking or cache_marks):
        return [], ()
    kind, budget = as_object(thinking).get("type"), as_object(thinking).get("budget_tokens")
    refused, doubts = [], []
    if cache_marks > _MOST_CACHE_MARKS:
        cause = f"{_MOST_CACHE_MARKS} blocks with cache_control may be provided"
        refused.append(f"A maximum of {cause}. Found {cache_marks}.")
    if kind in ("enabled", "adaptive") and temperature not in (None, 1):
        refused.append("`temperature` may only be set to 1 when thinking is enabled.")
    if kind == "enabled":
        if as_count(budget) < _LEAST_BUDGET:
            cause = f"Input should be greater than or equal to {_LEAST_BUDGET}"
            refused.append(f"thinking.enabled.budget_tokens: {cause}")
        if asked.max_tokens and as_count(budget) >= asked.max_tokens:
            doubts.append("`budget_tokens` should be under `max_tokens`")
        if asked.tool_choice == "required":
            doubts.append("some models refuse `thinking` beside a `tool_choice` that forces a call")
    if "claude" in asked.model.lower():
        return refused, tuple(doubts)
    return [], (*doubts, *(f"Claude would refuse this: {each}" for each in refused))


def _format(body: _Body) -> OfferedTool | None:
    form = as_object(as_object(body.output_config).get("format") or body.output_format)
    if not (schema := as_object(form.get("schema"))):
        return None
    return OfferedTool(as_text(schema.get("title")), schema=dumps(schema), is_counted=False)


def _transcript_violations(turns: list[_Turn]) -> Iterator[str]:
    """Messages of one role in a row count as one, as the real API merges them."""
    answerable: dict[str, None] = {}
    answered: set[str] = set()
    asked_at, may_answer = 0, True  # results must come before all else that the user sends
    for index, turn in enumerate(turns):
        for violation in turn.violations:
            yield violation.replace("{here}", f"messages.{index}")
        is_last_reply = turn.role == "assistant" and index + 1 == len(turns)
        if not (turn.messages or is_last_reply or turn.role == "system"):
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
            if use_id in answerable:
                yield f"{at}: `tool_use` ids must be unique"
            answerable[use_id] = None
            asked_at, may_answer = index, True
        for position, (block, use_id) in enumerate(turn.results):
            at = f"messages.{index}.content.{block}"
            if use_id not in answerable:
                yield (
                    f"{at}: unexpected `tool_use_id` found in `tool_result` blocks: {use_id}. Each "
                    "`tool_result` block must have a corresponding `tool_use` block in the "
                    "previous message."
                )
            elif use_id in answered:
                yield (
                    f"{at}: each tool_use must have a single result. Found multiple "
                    f"`tool_result` blocks with id: {use_id}"
                )
            elif may_answer and block == position:
                answered.add(use_id)
        if turn.role == "user" and len(turn.messages) > len(turn.results):
            may_answer = False
    yield from _unanswered(asked_at, answerable, answered)


def _unanswered(index: int, asked: Iterable[str], answered: set[str]) -> Iterator[str]:
    if missing := [use_id for use_id in asked if use_id not in answered]:
        yield (
            f"messages.{index}: `tool_use` ids were found without `tool_result` blocks "
            f"immediately after: {', '.join(missing)}. Each `tool_use` block must have a "
            "corresponding `tool_result` block in the next message."
        )


def _tools(data: bytes) -> tuple[tuple[OfferedTool, ...], list[str]]:
    listed = parsing.parse_objects(data)
    tools = tuple(
        OfferedTool(
            as_text(entry.get("name") or entry.get("type")),
            as_text(entry.get("description")),
            dumps(as_object(entry.get("input_schema"))),
            bool(entry.get("cache_control")),
        )
        for entry in listed
    )
    violations = [
        f"tools.{index}.custom.name: String should match pattern '^{_NAME.pattern}$'"
        for index, tool in enumerate(tools)
        if not _NAME.fullmatch(tool.name)
    ]
    names = [as_text(entry["name"]) for entry in listed if "name" in entry]
    if len(set(names)) < len(names):
        violations.append("tools: Tool names must be unique.")
    return tools, violations


_DECODER = msgspec.json.Decoder(_Body)
_CLOUD_DECODER: msgspec.json.Decoder[_Body] = msgspec.json.Decoder(_CloudBody)
_TURNS = parsing.Transcripts("messages", lambda data: _turn(loads(data)))
_SYSTEMS = parsing.Field(
    "system", lambda data: _turn({"role": "system", "content": loads(data) or ""})
)
_TOOLS = parsing.Field("tools", _tools)
