"""What a script sees and what it gives, in no vendor's format."""

from operator import attrgetter
from typing import Literal

from msgspec import Struct

from lab import jsontext

Role = Literal["system", "user", "assistant", "tool"]
Finish = Literal["stop", "length", "content_filter", "refusal"]


class Call(Struct, frozen=True, omit_defaults=True):
    """A tool call. `arguments` is JSON text as the model wrote it, so it may be broken."""

    name: str
    arguments: str = "{}"
    id: str = ""
    extra: str = ""  # a JSON object of vendor fields that must be sent back with the call


class Message(Struct, frozen=True, cache_hash=True, gc=False):
    role: Role
    text: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # the call that a tool message answers
    name: str = ""
    id: str = ""
    opaque: bool = False  # it also held an image, or another part that is not text
    cache_point: bool = False
    extra: str = ""


class OfferedTool(Struct, frozen=True, cache_hash=True):
    name: str
    description: str = ""
    schema: str = "{}"  # JSON text, so that a tool can be a key
    cache_point: bool = False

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
        return name in map(attrgetter("name"), self.tools)


class Usage(Struct, frozen=True, omit_defaults=True):
    """Tokens of one request. `cached` and `written` (to the cache) are part of `input`."""

    input: int = 0
    output: int = 0
    cached: int = 0
    written: int = 0
    estimated: bool = False  # the provider sent none, so they were counted here

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input + other.input,
            self.output + other.output,
            self.cached + other.cached,
            self.written + other.written,
            self.estimated or other.estimated,
        )


class Reply(Struct, frozen=True, omit_defaults=True):
    """One model turn. `usage`, if given, is billed instead of the counted tokens."""

    text: str = ""
    calls: tuple[Call, ...] = ()
    finish: Finish = "stop"
    usage: Usage | None = None
    extra: str = ""

    @classmethod
    def call(cls, name: str, /, **arguments: object) -> "Reply":
        return cls(calls=(Call(name, jsontext.dumps(arguments)),))


def message_size(message: Message) -> int:
    if not message.calls:
        return len(message.text)
    return len(message.text) + sum(len(call.arguments) + 100 for call in message.calls)
