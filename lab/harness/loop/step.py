"""The loop's one decision: given the state of a run, what happens next? Pure."""

from collections.abc import Callable, Sequence

from lab.harness.loop import acceptance, calls, compaction, limits, prompt, retries
from lab.harness.loop.actions import Action, CallModel, StepChild
from lab.harness.loop.state import Result, State
from lab.trace.format.events import RunStopped, UserMessage

StopCondition = Callable[[Result], str | None]


def step(state: State, stop_when: Sequence[StopCondition] = ()) -> tuple[State, Action]:
    """The next action, and the run that it belongs to, which may be a descendant."""
    action = _decide(state, stop_when)
    return step(action.child, stop_when) if isinstance(action, StepChild) else (state, action)


def _decide(state: State, stop_when: Sequence[StopCondition]) -> Action | StepChild:
    if state.response:
        return retries.judge(state, state.response)
    if state.pending:
        return calls.advance(state, state.pending[0])
    if state.ending:
        status, reason = state.ending
        # A reply that a hard budget cut short is the budget's doing.
        starved = status == "interrupted" and limits.hard_budget(state)
        return starved or RunStopped(status=status, reason=reason)
    if state.cancelled:
        return RunStopped(status="interrupted", reason="cancelled")
    if state.inbox:
        return UserMessage(text=state.inbox[0])
    if state.answer is not None:
        return acceptance.judge(state, state.answer)
    if shrink := compaction.when_full(state):
        return shrink
    for limit in limits.LIMITS:
        if stop := limit(state):
            return stop
    for condition in stop_when:
        if why := condition([*state.lineage()][-1].result()):
            return RunStopped(status="interrupted", reason=limits.CUSTOM + why)
    caps = (limits.output_cap(state), state.settings.max_tokens)
    conversation = prompt.conversation(state)
    conversation.max_tokens = min(filter(None, caps), default=None)
    return CallModel(conversation, state.settings.stream)
