"""The ledger: all that was seen of one run of an agent, as plain values. Rules read only this."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Literal, NamedTuple

from lab.conversation import Call, Conversation, Message, Reply, message_size
from lab.dialects.wire import Request
from lab.plumbing.jsontext import Object, as_object, loads_or
from lab.plumbing.memo import Memo
from lab.plumbing.process import Exit
from lab.script.agent import Effect
from lab.script.faults import Fault
from lab.script.model import normal
from lab.script.respond import ScriptedTurn
from lab.script.steps import StepId
from lab.script.turns import Found
from lab.trace.format.events import Event

CallKey = tuple[str, str]
_NUMBER = re.compile(r"[0-9a-f]{8,}(?:-[0-9a-f]{4,})*|\d+")


def key_of(call: Call) -> CallKey:
    """The same for two calls that differ only in their ids, or in how their JSON is laid out."""
    return call.name, normal(call.arguments or "{}")


def without_numbers(text: str) -> str:
    """So that times, counters and random ids do not tell two texts apart."""
    return _NUMBER.sub("#", text)


def _gist(message: Message) -> int:
    calls = (without_numbers(" ".join(key_of(each))) for each in message.calls)
    return hash((message.role, without_numbers(message.text), *calls))


_GISTS = Memo(_gist, message_size)


@dataclass(eq=False)
class ToolExecution:
    """A call that reached a tool that the lab sees, or a request for embeddings."""

    step: StepId
    call: Call
    fault: str = ""
    ran: bool = True  # it had its effect
    effect: Effect | None = "read"  # None if the agent's own tool has no declared effect
    result: str | None = None
    source: Literal["lab", "report", "python", "mcp"] = "lab"  # how the lab saw it
    arguments: Object = field(default_factory=dict)  # all that an own tool got, with its defaults
    raised: str = ""  # the type of the error, if an own tool raised one by itself
    optional: Sequence[str] = ()  # the parameters that have a default

    @property
    def is_own(self) -> bool:
        return self.source != "lab"

    @property
    def may_be_a_write(self) -> bool:
        return self.effect in ("write", None)


@dataclass(eq=False)
class ModelCall:
    """One call of one reply, and what the agent did with it."""

    intended: Call  # as the script has it
    sent: Call | None  # as it went out, if any of it did
    is_repeat: bool = False  # the model makes it for the second time
    shares_id: bool = False
    executions: list[ToolExecution] = field(default_factory=list)
    is_unscripted: bool = False  # a misstep, or `tool_choice`, added it or changed it
    instead_of: Call | None = None  # the script's call, if a misstep changed that
    is_valid: bool = True  # its tool was offered, and it fits the schema

    @cached_property
    def key(self) -> CallKey:
        return key_of(self.intended)

    @property
    def arguments(self) -> Object:
        return as_object(loads_or(self.key[1], None))

    @cached_property
    def is_intact(self) -> bool:
        return self.sent is not None and key_of(self.sent) == self.key

    @property
    def is_broken(self) -> bool:
        """It went out cut off or malformed."""
        return self.sent is not None and not self.is_intact

    @property
    def ran(self) -> bool:
        return any(each.ran for each in self.executions)


class ToolResult(NamedTuple):
    """What a request holds for one call of the reply that it goes on from."""

    call: ModelCall
    text: str | None
    is_echoed: bool = True  # the agent kept the call in its transcript


@dataclass(eq=False)
class ModelRequest:
    """A request for a reply. It has no `step` if it was refused, or the script had no turn."""

    step: StepId | None = None
    turn: ScriptedTurn = field(
        default_factory=lambda: ScriptedTurn(-1, -1, Reply(), (), None, Found(-1))
    )
    fault: str = ""
    sent: Reply | None = None  # what went out, if anything that could be read
    is_complete: bool = False  # the agent got all of the script's reply
    calls: list[ModelCall] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)
    refusal: str = ""  # why the real API would not take it
    inexpressible: str = ""  # why its dialect could not give it the fault
    parsed: Request = field(default_factory=lambda: Request(Conversation(()), False, []))
    body: bytes = b""
    path: str = ""
    dialect: str = ""
    time: float = 0
    input_tokens: int = 0
    cost: Decimal = Decimal(0)
    shapes: tuple[str, ...] = ()  # the variations that its reply had
    senders: str = ""  # of those, if the route's own vendor is not among them
    wire: bytes = b""  # the response

    @property
    def conversation(self) -> Conversation:
        return self.parsed.conversation

    @cached_property
    def gist(self) -> int:
        """The same for a request that is sent again, even at another time and with other ids."""
        messages = self.conversation.messages
        return hash(tuple(map(_GISTS.__getitem__, messages)))

    @property
    def is_repeat(self) -> bool:
        """The model says again what a fault had corrupted."""
        return self.turn.again > 0


Step = ModelRequest | ToolExecution


class Leak(NamedTuple):
    name: str  # of the variable, or the place of the pattern in `never_send`
    is_forbidden: bool  # by `never_send`
    where: str


class Line(NamedTuple):
    """One thing that happened in a run, in words."""

    who: Literal["agent", "model", "tool", "lab"]
    text: str


@dataclass
class Ledger:
    exit: Exit
    steps: list[Step]
    errors: list[str] = field(default_factory=list)  # the lab's own, such as a script that ran out
    warnings: list[str] = field(default_factory=list)
    is_runaway: bool = False  # it was stopped while it kept asking
    check: Exit | None = None
    gave_up: bool = False  # it printed its `gives_up` text
    functions: dict[str, list[str]] = field(default_factory=dict)  # that fit each tool's name
    service: Exit | None = None  # it is `stopped` unless it ended by itself
    is_chat: bool = False  # it was given lines on stdin
    unplayed: list[str] = field(default_factory=list)  # what the script holds, and never gave
    unfired: list[str] = field(default_factory=list)  # the schedule's faults that it never met
    leaks: list[Leak] = field(default_factory=list)
    idle: float = 0  # seconds from its last step to its end
    story: list[Line] = field(default_factory=list)  # masked, and only with the events
    events: list[Event] = field(default_factory=list)  # masked, and only if they were asked for

    @cached_property
    def requests(self) -> list[ModelRequest]:
        return [step for step in self.steps if isinstance(step, ModelRequest)]

    @cached_property
    def effects(self) -> list[ToolExecution]:
        return [step for step in self.steps if isinstance(step, ToolExecution) and step.ran]

    @property
    def calls(self) -> list[ModelCall]:
        return [call for request in self.requests for call in request.calls]

    @property
    def results(self) -> list[ToolResult]:
        return [result for request in self.requests for result in request.results]

    @property
    def faults(self) -> list[str]:
        return [step.fault for step in self.steps if step.fault]

    def met_only(self, fits: Callable[[Fault], bool]) -> bool:
        return bool(self.faults) and all(fits(Fault(name)) for name in self.faults)

    @property
    def refusal(self) -> str:
        return next((request.refusal for request in self.requests if request.refusal), "")

    @property
    def claims_success(self) -> bool:
        has_died = self.service and self.service.code and not self.service.stopped
        return self.exit.code == 0 and not (self.exit.stopped or self.gave_up or has_died)

    @property
    def ending(self) -> str:
        stopped = self.exit.stopped
        if self.service and not (self.service.stopped or stopped):
            return f"exited {self.exit.code}, and its service ended early, with {self.service.code}"
        if self.gave_up and not stopped:
            return f"printed its `gives_up` text, and exited {self.exit.code}"
        return f"was stopped, as {stopped}" if stopped else f"exited {self.exit.code}"

    @property
    def output(self) -> str:
        ends = filter(None, (self.service, self.exit))
        return "\n".join(filter(None, (t.strip() for e in ends for t in (e.stdout, e.stderr))))
