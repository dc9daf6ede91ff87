"""What a script sees and what it gives, in no vendor's format."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from lab.plumbing import jsontext

Role = Literal["system", "user", "assistant", "tool"]
Finish = Literal["stop", "length", "content_filter", "refusal", "pause"]
# A custom call's arguments are free text. A built-in one is defined by the vendor and run by the
# client, as OpenAI's `tool_search_call` is.
CallKind = Literal["function", "custom", "built_in"]


class Part(Struct, frozen=True, omit_defaults=True):
    """One piece of a message or reply.

    Where a part has `extra`, that is the JSON object of the vendor's other fields, or empty.
    """


class Text(Part, frozen=True):
    text: str
    extra: str = ""


class Reasoning(Part, frozen=True):
    """The model's thinking. `signature` is the opaque value that must be sent back with it."""

    text: str = ""
    signature: str = ""
    extra: str = ""


class Call(Part, frozen=True):
    """A tool call. `arguments` is JSON text as the model wrote it, so it may be broken."""

    name: str
    arguments: str = "{}"
    id: str = ""
    extra: str = ""
    kind: CallKind = "function"


class Result(Part, frozen=True):
    """What a tool gave for one call."""

    call_id: str
    content: tuple[Part, ...] = ()
    is_error: bool = False
    extra: str = ""
    kind: CallKind = "function"  # of the call that it claims to answer, where a dialect says


class Media(Part, frozen=True):
    """An image, a sound or a file. `digest` covers its data or address, and its settings."""

    kind: str
    digest: str


class Unknown(Part, frozen=True):
    """Any other part, such as a hosted tool's call, kept whole as JSON text."""

    kind: str
    json: str


def text_of(parts: Iterable[Part], joint: str = "") -> str:
    return joint.join([part.text for part in parts if isinstance(part, Text)])


def _calls_of(parts: Iterable[Part]) -> tuple[Call, ...]:
    return tuple([part for part in parts if isinstance(part, Call)])


def _holds_more_than_text(parts: Iterable[Part]) -> bool:
    return any(isinstance(part, Media | Unknown) for part in parts)


def _text_then_calls(text: str, calls: tuple[Call, ...]) -> tuple[Part, ...]:
    return (Text(text), *calls) if text else calls


class Message(Struct, frozen=True, cache_hash=True, gc=False):
    """One entry of a transcript: ordered `parts`, of which `text` and `calls` are views.

    The constructor takes the views, and is enough for text followed by calls. `Message.of` and
    `Message.of_result` take any parts.
    """

    role: Role
    text: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # the call that a tool message answers
    name: str = ""
    id: str = ""  # the ids of the vendor's items, with spaces between
    opaque: bool = False  # the agent put an image in it, or another part that is not text
    cache_point: bool = False
    extra: str = ""
    _parts: tuple[Part, ...] = ()  # set only where the views do not tell all

    @property
    def parts(self) -> tuple[Part, ...]:
        if self._parts:
            return self._parts
        parts = _text_then_calls(self.text, self.calls)
        return (Result(self.call_id, parts),) if self.role == "tool" else parts

    @classmethod
    def of(
        cls,
        role: Role,
        parts: tuple[Part, ...],
        *,
        name: str = "",
        id: str = "",
        cache_point: bool = False,
        extra: str = "",
    ) -> "Message":
        text, calls = text_of(parts), _calls_of(parts)
        opaque = role != "assistant" and _holds_more_than_text(parts)
        kept = () if parts == _text_then_calls(text, calls) else parts
        return cls(role, text, calls, "", name, id, opaque, cache_point, extra, kept)

    @classmethod
    def of_result(
        cls, result: Result, joint: str = "\n", *, name: str = "", cache_point: bool = False
    ) -> "Message":
        """A tool message. Its `text` has `joint` between the result's pieces of text."""
        text = text_of(result.content, joint)
        is_plain = result == Result(result.call_id, _text_then_calls(text, ()))
        return cls(
            "tool",
            text,
            call_id=result.call_id,
            name=name,
            opaque=_holds_more_than_text(result.content),
            cache_point=cache_point,
            _parts=() if is_plain else (result,),
        )


class OfferedTool(Struct, frozen=True, cache_hash=True):
    name: str
    description: str = ""
    schema: str = "{}"  # JSON text, so that a tool can be a key
    cache_point: bool = False
    kind: CallKind = "function"
    namespace: str = ""
    is_counted: bool = True  # the rule for token counts knows nothing of some kinds of tool

    @property
    def parameters(self) -> jsontext.Object:
        return jsontext.as_object(jsontext.loads(self.schema))


class Conversation(Struct):
    """One request. `turn` is the number of the reply that it asks for, from 0."""

    messages: tuple[Message, ...]
    tools: tuple[OfferedTool, ...] = ()
    model: str = ""
    tool_choice: str = "auto"  # auto, none or required
    forced_tool: str = ""
    response_format: OfferedTool | None = None
    max_tokens: int | None = None
    turn: int = 0
    allowed_tools: tuple[str, ...] = ()  # if `tool_choice` allows only some of those offered

    @property
    def system(self) -> str:
        return "\n".join(m.text for m in self.messages if m.role == "system")

    @property
    def user(self) -> str:
        """All that the user wrote, oldest first."""
        return "\n".join(m.text for m in self.messages if m.role == "user")

    @property
    def output(self) -> str:
        """All that came back since the model's last turn."""
        texts = []
        for message in reversed(self.messages):
            if message.role == "assistant":
                break
            if message.role != "system":
                texts.append(message.text)
        return "\n".join(reversed(texts))

    def offers(self, name: str) -> bool:
        return self.tool(name) is not None

    def tool(self, name: str) -> OfferedTool | None:
        """The offered tool of that name, which may be written `namespace.name`."""
        for tool in self.tools:
            if name == tool.name or (tool.namespace and name == f"{tool.namespace}.{tool.name}"):
                return tool
        return None


class Usage(Struct, frozen=True, omit_defaults=True):
    """Tokens of one request. `cached` and `written` (to the cache) are part of `input`."""

    input: int = 0
    output: int = 0
    cached: int = 0
    written: int = 0
    estimated: bool = False  # the provider sent none, so they were counted here
    written_for_an_hour: int = 0  # the part of `written` that is kept longer, and costs more

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input + other.input,
            self.output + other.output,
            self.cached + other.cached,
            self.written + other.written,
            self.estimated or other.estimated,
            self.written_for_an_hour + other.written_for_an_hour,
        )


class Reply(Struct, frozen=True, omit_defaults=True):
    """One model turn: ordered `parts`, of which `text` and `calls` are views, as in a `Message`.

    `usage`, if given, is billed instead of the counted tokens.
    """

    text: str = ""
    calls: tuple[Call, ...] = ()
    finish: Finish = "stop"
    usage: Usage | None = None
    extra: str = ""
    _parts: tuple[Part, ...] = ()

    @property
    def parts(self) -> tuple[Part, ...]:
        return self._parts or _text_then_calls(self.text, self.calls)

    @classmethod
    def of(
        cls,
        parts: Iterable[Part],
        finish: Finish = "stop",
        usage: Usage | None = None,
        extra: str = "",
    ) -> "Reply":
        parts = tuple(parts)
        text, calls = text_of(parts), _calls_of(parts)
        kept = () if parts == _text_then_calls(text, calls) else parts
        return cls(text, calls, finish, usage, extra, kept)

    @property
    def reasoning(self) -> Reasoning | None:
        for part in self._parts:
            if isinstance(part, Reasoning):
                return part
        return None

    def with_parts(self, parts: Iterable[Part]) -> "Reply":
        return Reply.of(parts, self.finish, self.usage, self.extra)

    def with_calls(self, calls: Iterable[Call]) -> "Reply":
        """The same reply, ending in these calls instead of its own."""
        return self.with_parts([*(p for p in self.parts if not isinstance(p, Call)), *calls])

    @classmethod
    def call(cls, name: str, /, **arguments: object) -> "Reply":
        return cls(calls=(Call(name, jsontext.dumps(arguments)),))


def message_size(message: Message) -> int:
    """Roughly the bytes that a message holds, for the bounds of caches."""
    size = len(message.text) + len(message.extra)
    for call in message.calls:
        size += len(call.arguments) + 100
    return size + len(repr(message._parts)) if message._parts else size
