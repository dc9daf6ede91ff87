"""Checks that today's loop decides as it did in a trace. Nothing is sent, run or written."""

from collections.abc import Callable

from msgspec.structs import replace

from lab.conversation import Message
from lab.dialects.client import ROUTE
from lab.errors import LabError
from lab.harness.loop import limits
from lab.harness.loop.actions import Action, CallModel, StartTool, WriteHandoff
from lab.harness.loop.state import Fold, Result
from lab.harness.loop.step import step
from lab.harness.tools.demo import BUILT_IN
from lab.plumbing.jsontext import Object, as_list, encode, loads
from lab.plumbing.prefixes import common_start
from lab.trace.format import capture, delta, events
from lab.trace.format.exchanges import Trace
from lab.trace.matching.compare import first_difference
from lab.trace.matching.diff import comparable
from lab.trace.matching.ignore import Ignore
from lab.trace.views import summary

# What came from outside the loop is taken as recorded. All else is a decision.
_INPUTS = (
    events.Response,
    events.ToolProgress,
    events.ToolFailure,
    events.Reconciled,
    events.TaskStarted,
    events.Question,
    events.Verdict,
    events.Resume,
    events.Cancel,
    events.Check,
    events.Snapshot,
)


class _Matched:
    """Compares a request from where it leaves the last one that matched exactly."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[int, tuple[Message, ...]]] = {}

    def is_same(self, event: events.Request, recorded: Object, action: CallModel) -> bool:
        key, messages = ROUTE.dialect.history_key, action.conversation.messages
        seq, earlier = self._latest.get(event.run_id, (None, ()))
        kept = delta.kept(event, key) if event.after == seq else 0
        same = min(kept, common_start(earlier, messages))
        if same > 1:  # `kept` does not vouch for the first message
            history = as_list(recorded.get(key))
            recorded = recorded | {key: history[:1] + history[same:]}
            rest = replace(action.conversation, messages=messages[:1] + messages[same:])
            action = CallModel(rest, action.stream)
        if encode(recorded) != encode(action.body):
            return False
        self._latest[event.run_id] = event.seq, messages
        return True


def divergence(trace: Trace, ignore: Ignore) -> str:
    """Says where the loop now decides otherwise, if it does."""
    first = trace.events[1] if len(trace.events) > 1 else None
    if not isinstance(first, events.RunStarted):
        raise LabError(
            f"{trace.name} was not written by the built-in harness. "
            f"Name the program to replay: lab replay {trace.name} -- COMMAND"
        )
    # Built-in tools are replayed as they are defined today, so that a change to one is found.
    tools = tuple(
        BUILT_IN[t.name].spec if t.built_in and t.name in BUILT_IN else t for t in first.tools
    )
    fold, matched = Fold(), _Matched()
    fold.apply(replace(first, tools=tools))
    for event in trace.events[2:]:
        try:
            if problem := _compare(trace, fold, matched, event, ignore):
                turn = fold.states.get(event.run_id, fold.root).turns
                return f"{trace.name}: turn {turn}, seq {event.seq}: {problem}"
            fold.apply(event)
        except KeyError:
            return (
                f"{trace.name}: seq {event.seq}: this {event.type} has no call or run to belong to"
            )
    if fold.root.stopped is None:
        return f"{trace.name}: it ends at turn {fold.root.turns}, before the run has stopped"
    return ""


def _is_input(event: events.Event) -> bool:
    if isinstance(event, events.ToolResult):
        return event.source in ("tool", "lookup")
    return isinstance(event, _INPUTS)


def _compare(
    trace: Trace, fold: Fold, matched: _Matched, event: events.Event, ignore: Ignore
) -> str:
    if isinstance(event, events.Response):
        again = replace(event, usage=None, cost_usd=None, guess="")
        sent = (
            b""
            if event.usage and not event.usage.estimated
            else encode(trace.exchanges[event.request].body)
        )
        capture.charge(ROUTE, sent, again, fold.states[event.run_id].tariff)
        return _difference("bill", comparable(event), comparable(again), ignore)
    if _is_input(event):
        return ""
    if fold.root.stopped:
        return f"the run has stopped, but the trace goes on with a {event.type}"
    _, action = step(fold.root, [_recorded_condition(event)])
    if isinstance(action, CallModel) and isinstance(event, events.Request):
        recorded = trace.exchanges[event.seq].body
        if matched.is_same(event, recorded, action):
            return ""
        return _difference("request", ignore.pruned(recorded), ignore.pruned(action.body), ignore)
    decided = _event_of(action, event)
    if decided is None or decided.type != event.type:
        now = (
            f"{decided.type} {summary.describe(decided, str)}" if decided else type(action).__name__
        )
        return f"a {event.type} was recorded, but the harness now decides on: {now}"
    return _difference(event.type, comparable(event), comparable(decided), ignore)


def _recorded_condition(event: events.Event) -> Callable[[Result], str | None]:
    """A user's stop condition is code that the trace does not hold, so its word is taken."""
    reason = event.reason if isinstance(event, events.RunStopped) else ""
    return lambda _: (
        reason.removeprefix(limits.CUSTOM) if reason.startswith(limits.CUSTOM) else None
    )


def _event_of(action: Action, recorded: events.Event) -> events.Event | None:
    if isinstance(action, WriteHandoff) and isinstance(recorded, events.Compaction):
        return replace(action.event, summary=recorded.summary)  # a handoff reads the workspace
    if isinstance(action, StartTool):
        return action.event
    return action if isinstance(action, events.Event) else None


def _difference(what: str, recorded: object, now: object, ignore: Ignore) -> str:
    found = first_difference(ignore.value(recorded), ignore.value(loads(encode(now))))
    return f"the {what} differs {found.explain('recorded', 'now')}" if found else ""
