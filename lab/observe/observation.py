"""What was seen of one run of an agent, as plain values."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lab.conversation import Call, Reply
from lab.plumbing.process import Exit
from lab.script.model import normal
from lab.trace.format.events import Event

CallKey = tuple[str, str]


def key_of(call: Call) -> CallKey:
    return call.name, normal(call.arguments)


class Answer(NamedTuple):
    """What an agent sent back for a call."""

    call: Call  # as the script meant it
    result: str | None
    is_echoed: bool  # the agent kept the call in its transcript
    was_broken: bool  # it was served cut off or malformed
    shared_its_id: bool
    was_repeated: bool  # the model made it for the second time


@dataclass
class Asked:
    """A request to the model. It has no `place` if the script gave it no turn."""

    place: str = ""  # as in `2` or `guard/0`
    caller: str = ""  # tells conversations that are at one place apart
    digest: str = ""  # of its messages
    branch: int = -1
    turn: int = -1
    reply: Reply = Reply()  # as the script meant it
    sent: Reply | None = None  # what went out in its place, if anything that could be read
    fault: str = ""
    is_whole: bool = False
    is_repeat: bool = False  # the model says again what a fault had spoiled
    answers: list[Answer] = field(default_factory=list)  # to the reply that it goes on from
    refusal: str = ""  # why the real API would not take it
    faults_possible: tuple[str, ...] = ()

    @property
    def broken_calls(self) -> list[Call]:
        sent = self.sent.calls if self.sent else ()
        return [
            meant
            for meant, call in zip(self.reply.calls, sent, strict=False)
            if normal(call.arguments or "{}") != normal(meant.arguments or "{}")
        ]

    @property
    def intact_calls(self) -> list[Call]:
        arrived = self.reply.calls[: len(self.sent.calls)] if self.sent else ()
        broken = self.broken_calls
        return [call for call in arrived if call not in broken]


@dataclass
class Used:
    """A call to one of the lab's tools, or a request for embeddings."""

    place: str  # as in `refund#0`
    name: str
    arguments: str = ""
    fault: str = ""
    ran: bool = False
    must_not_repeat: bool = False
    faults_possible: tuple[str, ...] = ()

    @property
    def key(self) -> CallKey:
        return key_of(Call(self.name, self.arguments))


Step = Asked | Used


@dataclass
class Observation:
    exit: Exit
    steps: list[Step]
    errors: list[str]  # the lab's own, such as a request that the script has no answer to
    warnings: list[str]
    is_runaway: bool = False  # it was stopped while it kept asking
    check: Exit | None = None
    events: list[Event] = field(default_factory=list)  # masked, and only if they were asked for

    @property
    def asked(self) -> list[Asked]:
        return [step for step in self.steps if isinstance(step, Asked)]

    @property
    def effects(self) -> list[Used]:
        return [step for step in self.steps if isinstance(step, Used) and step.ran]

    @property
    def answers(self) -> list[Answer]:
        return [answer for step in self.asked for answer in step.answers]

    @property
    def claims_success(self) -> bool:
        return self.exit.code == 0 and not self.exit.stopped

    @property
    def ending(self) -> str:
        stopped = self.exit.stopped
        return f"was stopped, as {stopped}" if stopped else f"exited {self.exit.code}"

    @property
    def output(self) -> str:
        return "\n".join(filter(None, (self.exit.stdout.strip(), self.exit.stderr.strip())))
