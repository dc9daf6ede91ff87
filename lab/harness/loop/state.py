"""The state of a run, which is the fold of its journal and nothing else."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from lab.billing.prices import DEFAULT_PRICES, Tariff
from lab.conversation import Call, Message, Usage
from lab.dialects.client import is_tool_name
from lab.harness.loop import clipping
from lab.harness.loop.pending import Pending
from lab.plumbing.jsontext import loads_or
from lab.trace.format import events
from lab.trace.format.events import Status
from lab.trace.format.settings import Settings, ToolSpec

RESUMABLE = ("max_turns_exceeded", "budget_exceeded", "interrupted")


class Result(Struct, frozen=True):
    """How a run stands. Tokens, cost and tool runs include those of its sub-agents."""

    run_id: str
    status: Status | None  # None while it runs, as a stop condition sees it
    reason: str
    answer: str | None
    turns: int
    tool_runs: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    cost_usd: Decimal
    overshoot_usd: Decimal
    estimated: bool
    guessed: bool = False  # the model's prices are not known
    changed: tuple[str, ...] = ()  # files of the workspace


@dataclass
class State:
    run_id: str
    task: str
    settings: Settings
    tools: dict[str, ToolSpec]
    parent: "State | None"
    tariff: Tariff
    children: int = 0
    guessed: bool = False

    messages: list[Message] = field(default_factory=list)  # all that follows the task
    dropped: list[Message] = field(default_factory=list)
    summary: str = ""
    call_ids: set[str] = field(default_factory=set)
    inbox: list[str] = field(default_factory=list)

    turns: int = 0
    tool_runs: int = 0
    usage: Usage = field(default_factory=Usage)
    cost: Decimal = Decimal(0)

    response: events.Response | None = None  # not yet judged
    failures: int = 0
    not_before: float = 0
    pending: list[Pending] = field(default_factory=list)
    subagent: "State | None" = None  # the run that the first pending call was handed to
    cache: dict[tuple[str, str], str] = field(default_factory=dict)
    changed: dict[str, str] = field(default_factory=dict)
    branch: str = ""

    answer: str | None = None  # claimed, not yet accepted
    check: events.Check | None = None
    evaluator: "State | None" = None
    confirmed: events.Snapshot | None = None
    voided: int = 0

    cancelled: bool = False
    ending: tuple[Status, str] | None = None  # decided, once pending calls are answered
    stopped: events.RunStopped | None = None

    def lineage(self) -> Iterator["State"]:
        yield self
        if self.parent:
            yield from self.parent.lineage()

    def active(self) -> Iterator["State"]:
        """This run, and the descendants that it is waiting for."""
        yield self
        if child := self.subagent if self.pending else self.evaluator:
            yield from child.active()

    def operation_id(self, pending: Pending) -> str:
        return f"{self.run_id}-{pending.turn}-{pending.position}"

    def backoff(self, earlier_waits: int) -> float:
        return min(self.settings.backoff * 2.0**earlier_waits, self.settings.max_wait)

    def result(self) -> Result:
        stopped, budget = self.stopped, self.settings.budget
        return Result(
            self.run_id,
            stopped.status if stopped else None,
            stopped.reason if stopped else "",
            stopped.answer if stopped else None,
            self.turns,
            self.tool_runs,
            self.usage.input,
            self.usage.cached,
            self.usage.output,
            self.cost,
            max(self.cost - budget, Decimal(0)) if budget is not None else Decimal(0),
            self.usage.estimated,
            self.guessed,
            tuple(sorted(self.changed)),
        )


class Fold:
    """A run and its descendants."""

    def __init__(self) -> None:
        self.states: dict[str, State] = {}

    @property
    def root(self) -> State:
        return next(iter(self.states.values()))

    def apply(self, event: events.Event) -> None:
        if isinstance(event, events.RunStarted):
            self._start(event)
        elif isinstance(event, events.CallEvent):
            _apply_to_call(self.states[event.run_id], event)
        elif not isinstance(event, events.Header):
            _apply(self.states[event.run_id], event)

    def _start(self, event: events.RunStarted) -> None:
        parent = self.states[event.parent] if event.parent else None
        tools = {spec.name: spec for spec in event.tools}
        own = event.tariff or Tariff(event.settings.prices or DEFAULT_PRICES)
        tariff = parent.tariff if parent else own
        state = State(event.run_id, event.task, event.settings, tools, parent, tariff)
        self.states[event.run_id] = state
        if parent:
            parent.children += 1
            if parent.pending:
                parent.subagent = state
            else:
                parent.evaluator = state


def asked_wait(response: events.Response) -> float | None:
    for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        wait = loads_or(response.headers.get(header, ""), None)
        if isinstance(wait, int | float) and 0 <= wait < 1e12:
            return wait * unit
    return None


def _apply(state: State, event: events.Event) -> None:
    match event:
        case events.Response():
            state.response = event
            wait = asked_wait(event) if event.status != 200 else None
            state.not_before = (event.time or 0) + (wait or 0)
            for each in state.lineage():
                each.usage += event.usage or Usage()
                each.cost += event.cost_usd or 0
                each.guessed = each.guessed or bool(event.guess)
        case events.Retry():
            state.response = None
            state.failures += 1
            state.not_before = max(state.not_before, (event.time or 0) + event.wait)
        case events.Turn():
            _take_turn(state, event)
        case events.UserMessage():
            state.messages.append(Message("user", event.text))
            state.inbox = state.inbox[1:]
            state.answer = state.check = state.evaluator = None
        case events.Compaction():
            state.response = None
            state.dropped += state.messages[: event.dropped]
            del state.messages[: event.dropped]
            state.summary = event.summary
            if event.clipped_to:
                state.messages = [_clipped(each, event.clipped_to) for each in state.messages]
        case events.Check():
            state.check = event
            state.cache.clear()  # a check may write files, such as its report
        case events.Snapshot() if state.check and event.digest == state.check.digest:
            state.confirmed = event
        case events.Snapshot():
            state.check = state.evaluator = None
            state.voided += 1
        case events.Cancel():
            for each in state.active():
                each.cancelled = True
        case events.Resume():
            _resume(state, event)
        case events.RunStopped():
            state.stopped, state.response, state.ending = event, None, None


def _clipped(message: Message, width: int) -> Message:
    if message.role != "tool":
        return message
    return Message("tool", clipping.shorten(message.text, width), call_id=message.call_id)


def _take_turn(state: State, event: events.Turn) -> None:
    reply = event.reply
    state.response, state.failures = None, 0
    state.turns += 1
    if event.discarded:
        state.ending = ("interrupted", event.discarded)
        return
    is_cut = reply.finish == "length"
    state.pending = [Pending(event.turn, i, call, is_cut) for i, call in enumerate(reply.calls)]
    state.call_ids.update(call.id for call in reply.calls)
    calls = tuple(map(_sendable, reply.calls))
    text = reply.text if reply.text.strip() else ""  # some providers refuse blank text
    state.messages.append(Message("assistant", text, calls, extra=reply.extra))
    state.answer = None if calls else text


def _sendable(call: Call) -> Call:
    """Providers refuse broken names and arguments even in history. The result quotes them."""
    is_object = isinstance(loads_or(call.arguments, None), dict)
    name = call.name if is_tool_name(call.name) else "invalid_name"
    return replace(call, name=name, arguments=call.arguments if is_object else "{}")


def _resume(state: State, event: events.Resume) -> None:
    state.settings = replace(state.settings, max_turns=event.max_turns, budget=event.budget)
    state.inbox += [event.message] if event.message else []
    # The world may have changed while the run was stopped.
    state.check = state.confirmed = state.evaluator = None
    state.voided = 0
    for each in state.active():
        each.cache.clear()
        each.cancelled, each.failures = False, 0
        if each.stopped and each.stopped.status in RESUMABLE:
            each.stopped = None
        redeclared = {spec.name: spec for spec in event.tools if spec.name in each.tools}
        for pending in each.pending:
            pending.resume()
            was = each.tools.get(pending.call.name)
            if was and (event.moved or not was.means_the_same(redeclared.get(was.name, was))):
                pending.rebind(was_write=was.effect != "read")
        each.tools |= redeclared


def _apply_to_call(state: State, event: events.CallEvent) -> None:
    key = (event.turn, event.position)
    pending = {(each.turn, each.position): each for each in state.pending}[key]
    pending.apply(event)
    match event:
        case events.ToolStart():
            for each in state.lineage():
                each.tool_runs += 1
                if state.tools[event.name].effect != "read":
                    each.cache.clear()
        case events.ToolFailure(kind="permanent"):
            state.ending = ("failed", f"{event.name} failed for good: {event.message}")
        case events.ToolResult():
            state.pending.remove(pending)
            state.subagent = None
            state.messages.append(Message("tool", event.result, call_id=event.call_id))
            if event.source == "tool" and state.tools[event.name].effect == "read":
                state.cache[pending.cache_key] = event.result
            for each in state.lineage():
                each.changed |= event.files
                each.branch = event.branch or each.branch
