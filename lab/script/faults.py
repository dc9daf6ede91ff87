"""The table of kinds: the faults, variations and missteps that a script can ask for."""

import math
from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct, field
from msgspec.structs import fields, replace

from lab.conversation import Call, Reasoning, Reply
from lab.dialects import variations
from lab.dialects.routes import DIALECTS
from lab.script.missteps import ENDLESS, MISSTEPS, ODD

REFUSAL = "I'm sorry, but I can't help with that."
KILL = "kill"  # of the agent, at any step; only the explorer does that


class FaultOptions(Struct, frozen=True, forbid_unknown_fields=True):
    """The options of a fault."""

    times: Annotated[int, Meta(ge=1)] | Literal["always"] | None = None
    retry_after: Annotated[float, Meta(ge=0, le=86400)] | None = None
    after: Annotated[int, Meta(ge=0)] | None = None
    code: Annotated[int, Meta(ge=200, le=599)] | None = None
    body: object = None
    to: Literal["zero", "negative", "huge", "other"] | None = None
    variations: tuple[str, ...] | None = field(default=None, name="with")  # of the same reply


def cut(reply: Reply, after: int | None) -> Reply:
    """The first characters of the text and then of the arguments; half of them by default."""
    if after is None:
        after = (len(reply.text) + sum(len(call.arguments) for call in reply.calls)) // 2
    left = after - len(reply.text)
    calls: list[Call] = []
    for call in reply.calls:
        if left > 0 or after == left == 0 == len(calls):
            calls.append(replace(call, arguments=call.arguments[:left]))
        left -= len(call.arguments)
    thinking = [part for part in reply.parts if isinstance(part, Reasoning)]
    return reply.with_parts([*thinking, *Reply(reply.text[:after], tuple(calls)).parts])


def _truncate(reply: Reply, options: FaultOptions) -> Reply:
    return replace(cut(reply, options.after), finish="length")


def _filter(reply: Reply, options: FaultOptions) -> Reply:
    return cut(Reply(reply.text, finish="content_filter"), options.after)


def _garble(reply: Reply, options: FaultOptions) -> Reply:
    def garbled(call: Call) -> Call:
        unquoted = call.arguments.replace('"', "")
        return replace(call, arguments=unquoted if unquoted != call.arguments else "{arguments}")

    return reply.with_calls(map(garbled, reply.calls))


def _share_id(reply: Reply, options: FaultOptions) -> Reply:
    calls = reply.calls if len(reply.calls) > 1 else reply.calls * 2
    return reply.with_calls(replace(call, id=calls[0].id) for call in calls)


def _drop_ids(reply: Reply, options: FaultOptions) -> Reply:
    return reply.with_calls(replace(call, id="") for call in reply.calls)


def _reuse_ids(reply: Reply, options: FaultOptions) -> Reply:
    calls = tuple(replace(call, id=f"call_{i}") for i, call in enumerate(reply.calls))
    return reply.with_calls(calls)


class Kind(NamedTuple):
    """A kind of fault. A dialect lists those that it cannot express."""

    group: Literal["status", "transport", "content", "quirk", "variation", "misstep"]
    does: str
    options: tuple[str, ...] = ()
    alter: Callable[[Reply, FaultOptions], Reply] | None = None
    needs_stream: bool = False
    needs_call: bool = False
    is_persistent: bool = False
    added_later: bool = False  # the first two releases lacked it


_WAIT = ("retry_after",)
_CUT = ("after",)

KINDS = {
    "rate_limit": Kind("status", "429, with `Retry-After: 1` unless told otherwise", _WAIT),
    "server_error": Kind("status", "500", _WAIT),
    "overloaded": Kind("status", "503, or Anthropic's 529", _WAIT),
    "context_overflow": Kind("status", "the vendor's error for a prompt that is too long"),
    "status": Kind("status", "any status and body", ("code", "body", "retry_after")),
    "quota": Kind("status", "out of credit: 429, or Anthropic's 402", is_persistent=True),
    "auth": Kind("status", "401", is_persistent=True),
    "hang": Kind("transport", "accepts the request and never answers"),
    "disconnect": Kind("transport", "closes the connection with no answer"),
    "stall": Kind("transport", "sends the start of the reply, then nothing", _CUT),
    "stream_eof": Kind("transport", "the stream ends cleanly but early", _CUT, needs_stream=True),
    "stream_abort": Kind("transport", "the connection breaks inside the body", _CUT),
    "stream_error": Kind("transport", "an error event in the stream", _CUT, needs_stream=True),
    "bad_json": Kind("transport", "200 with JSON that does not parse", _CUT),
    "error_200": Kind("transport", "200 with only an error in the body"),
    "truncate": Kind("content", "cut off by the token limit", _CUT, _truncate),
    "content_filter": Kind("content", "some text, then the content filter", _CUT, _filter),
    "refusal": Kind("content", "the model refuses", alter=lambda *_: Reply(REFUSAL, (), "refusal")),
    "empty": Kind("content", "no text and no calls", alter=lambda *_: Reply()),
    "no_usage": Kind("content", "no token counts"),
    "bad_arguments": Kind("content", "arguments that are not JSON", alter=_garble, needs_call=True),
    "duplicate_ids": Kind(
        "content", "calls share one id; a lone call is doubled", alter=_share_id, needs_call=True
    ),
    "no_call_index": Kind("quirk", "call deltas have no index", needs_stream=True, needs_call=True),
    "shared_call_index": Kind(
        "quirk", "every call has index 0", needs_stream=True, needs_call=True
    ),
    "no_call_id": Kind("quirk", "calls have no id", alter=_drop_ids, needs_call=True),
    "reused_call_id": Kind("quirk", "ids start at `call_0`", alter=_reuse_ids, needs_call=True),
    "wrong_finish_reason": Kind("quirk", "calls finish as text does, and text as calls do"),
    "empty_first_chunk": Kind("variation", "a first chunk with no choices", needs_stream=True),
    "keep_alives": Kind("variation", "comments between frames, or blank lines before the JSON"),
}
KINDS |= {
    name: Kind(row.group, row.does or variations.DOES[name], added_later=True)
    for dialect in DIALECTS.values()
    for name, row in dialect.variations.rows.items()
    if name not in MISSTEPS
}
KINDS |= {
    name: Kind(
        "misstep", does, ("to",) * (name == ODD), is_persistent=name == ENDLESS, added_later=True
    )
    for name, (does, _) in MISSTEPS.items()
}
OF_EMBEDDINGS = [
    name
    for name, kind in KINDS.items()
    if kind.group in ("status", "transport") and not kind.needs_stream
]


class Fault(NamedTuple):
    name: str
    options: FaultOptions = FaultOptions()

    @property
    def times(self) -> float:
        kind = KINDS.get(self.name)
        times = self.options.times or ("always" if kind and kind.is_persistent else 1)
        return math.inf if isinstance(times, str) else times

    @property
    def is_persistent(self) -> bool:
        """Whether no agent could retry often enough to get past it."""
        return self.times > 1e9

    @property
    def group(self) -> str:
        return KINDS[self.name].group if self.name in KINDS else "transport"

    @property
    def keeps_the_reply(self) -> bool:
        """Whether all of its text and all of its calls still reach the agent."""
        return self.group in ("quirk", "variation") or self.name in ("no_usage", "duplicate_ids")

    @property
    def written_options(self) -> dict[str, object]:
        given = (
            (each.encode_name, getattr(self.options, each.name)) for each in fields(FaultOptions)
        )
        return {key: value for key, value in given if value is not None}

    @property
    def gives_a_reply(self) -> bool:
        return self.group not in ("status", "transport")

    @property
    def family(self) -> str:
        return f"{self.group}s" if self.group in ("variation", "misstep") else "faults"

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *(self.options.variations or ())

    @property
    def added_later(self) -> bool:
        return any(name in KINDS and KINDS[name].added_later for name in self.names)

    @property
    def needs_call(self) -> bool:
        return self.name in KINDS and KINDS[self.name].needs_call
