"""What happens next to a pending call. Whatever is decided goes to the model as text."""

from msgspec.structs import replace

from lab.errors import clip
from lab.harness.loop import limits, questions, unknown_outcomes
from lab.harness.loop.actions import Action, PollTask, Reconcile, StartTool, StepChild
from lab.harness.loop.pending import CallState, Pending
from lab.harness.loop.state import State
from lab.plumbing import schemas
from lab.plumbing.jsontext import as_object, as_text, dumps
from lab.trace.format import events
from lab.trace.format.settings import Settings, ToolSpec

_DECLINED = "The user declined the server's question, so the call was cut off, perhaps part done."


def advance(state: State, pending: Pending) -> Action | StepChild:
    spec = state.tools.get(pending.call.name)
    if spec is None:
        names = ", ".join(state.tools) or "none"
        return _error(
            state, pending, f"unknown tool {pending.call.name!r}. The tools are: {names}."
        )
    match pending.state:
        case CallState.RUNNING if spec.agent:
            return _delegate(state, pending, spec, spec.agent)
        case CallState.POLLING | CallState.ANSWERED if pending.task_id:
            if state.cancelled:
                return pending.failure("unknown", "the run was cancelled")
            return PollTask(pending)
        case CallState.RUNNING if spec.effect != "read":
            cause = "the run was cancelled" if state.cancelled else "the process ended"
            return pending.failure("unknown", f"{cause} while it ran")
        case CallState.AWAITING_ANSWER:
            return events.RunStopped(status="interrupted", reason=questions.describe(pending))
        case CallState.ANSWERED if pending.question and pending.question.cut_off:
            if pending.is_declined:
                return pending.result(_DECLINED, is_error=True)
            if spec.effect != "read":
                cause = "it was cut off at its question, and would start again"
                return pending.failure("unknown", cause)
        case CallState.CONFIRMED:
            return pending.result("The reply was lost, but a person confirmed that this was done.")
        case CallState.UNKNOWN if not (state.cancelled or pending.is_stranded or pending.task_id):
            return Reconcile(pending)
        case CallState.UNKNOWN | CallState.KEY_VALID | CallState.NOT_DONE | CallState.UNRESOLVED:
            if unknown_outcomes.may_resend(state, pending, spec):
                return _start(state, pending, spec)
            return unknown_outcomes.stop_for_a_person(state, pending)
        case CallState.FAILED:
            # A read that was taken up at its question may start again, as the answer is known.
            retries = spec.retries + bool(pending.question)
            if not (pending.is_transient and pending.tries <= retries) or state.cancelled:
                return _error(state, pending, pending.reason)
    return _start_if_allowed(state, pending, spec)


def _start_if_allowed(state: State, pending: Pending, spec: ToolSpec) -> Action:
    if state.cancelled or state.ending:
        has_begun = pending.is_running or pending.question
        stage = "before it finished" if has_begun else "and was not run"
        return pending.result(f"This call was cancelled {stage}.", is_error=True)
    if mistake := _argument_error(pending, spec):
        return _error(state, pending, mistake)
    if (spec.approval or pending.was_asked) and not pending.is_approved:
        return _hold(state, pending)
    if state.settings.cache_reads and not spec.agent and pending.cache_key in state.cache:
        return pending.result(state.cache[pending.cache_key], source="cache")
    return _start(state, pending, spec)


def _error(state: State, pending: Pending, message: str) -> events.ToolResult:
    return pending.result(state.settings.error_wording.replace("{error}", message), is_error=True)


def _start(state: State, pending: Pending, spec: ToolSpec) -> StartTool:
    operation = "" if spec.effect == "read" else state.operation_id(pending)
    arguments = dumps(pending.arguments)
    return StartTool(
        pending, events.ToolStart(**pending.about, arguments=arguments, operation_id=operation)
    )


def _argument_error(pending: Pending, spec: ToolSpec) -> str:
    written = clip(pending.call.arguments, 300)
    if pending.is_cut:
        return f"the reply was cut off by the token limit, so this call was not run: {written}"
    if not isinstance(pending.arguments, dict):
        return f"the arguments are not a whole JSON object, so the call was not run: {written}"
    breach = schemas.breach(dumps(spec.schema), pending.arguments)
    return breach and f"bad arguments {breach}"


def _hold(state: State, pending: Pending) -> Action:
    """What holds up a call that needs approval, and does not have it."""
    arguments = dumps(pending.arguments)
    if pending.state is CallState.AWAITING_APPROVAL:
        reason = f"approval needed for {pending.call.name} {arguments}"
        return events.RunStopped(status="interrupted", reason=reason)
    if pending.state is CallState.REJECTED:
        reason = pending.reason or "none given"
        return pending.result(
            state.settings.rejection_wording.replace("{reason}", reason), is_error=True
        )
    return StartTool(pending, events.ApprovalRequired(**pending.about, arguments=arguments))


def child_of(state: State, task: str, own: Settings, tools: tuple[ToolSpec, ...]) -> Action:
    """Starts a child, which talks to the model as its parent does, within limits of its own."""
    settings = replace(
        state.settings,
        system=own.system,
        max_turns=own.max_turns,
        budget=own.budget,
        hard_budget=state.settings.hard_budget and own.budget is not None,
        checks=(),
        evaluator=False,
    )
    run_id = f"{state.run_id}.{state.children + 1}"
    return events.RunStarted(
        run_id=run_id, parent=state.run_id, task=task, settings=settings, tools=tools
    )


def passed_up(state: State, child: State, name: str) -> events.RunStopped | None:
    """The child's exit as the parent's own, if it is one that only a person can fix."""
    assert child.stopped
    status = child.stopped.status
    is_our_budget = child.settings.budget is None or limits.budget(state)
    if status == "interrupted" or (status == "budget_exceeded" and is_our_budget):
        return events.RunStopped(status=status, reason=f"{name}: {child.stopped.reason}")
    return None


def _delegate(state: State, pending: Pending, spec: ToolSpec, own: Settings) -> Action | StepChild:
    child = state.subagent
    if child and not child.stopped:
        return StepChild(child)
    if child and child.stopped and child.stopped.answer is not None:
        return pending.result(child.stopped.answer)
    if state.cancelled and not (child and child.pending):
        return pending.result("This call was cancelled before it finished.", is_error=True)
    if child is None or child.stopped is None:
        return child_of(state, as_text(as_object(pending.arguments)["task"]), own, spec.agent_tools)
    ended = f"the sub-agent ended with {child.stopped.status}: {child.stopped.reason}"
    return passed_up(state, child, spec.name) or _error(state, pending, ended)
