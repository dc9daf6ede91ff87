"""What happens when the model says that it is done. Its word alone proves nothing."""

from lab.errors import clip
from lab.harness.loop import calls
from lab.harness.loop.actions import Action, ConfirmSnapshot, RunChecks, StepChild
from lab.harness.loop.state import State
from lab.trace.format.events import Check, RunStopped, UserMessage
from lab.trace.format.exchanges import counted
from lab.trace.format.settings import Settings

EVALUATOR = Settings(
    system="You review work that another agent says is done. Look at the workspace yourself. "
    "Reply with the one word ACCEPT if every part of the task is met. Otherwise say what is not."
)
_MOST_VOIDED = 3


def judge(state: State, answer: str) -> Action | StepChild:
    settings = state.settings
    if settings.checks and state.check is None:
        if state.voided >= _MOST_VOIDED:
            return RunStopped(status="interrupted", reason="the workspace keeps changing")
        return RunChecks()
    if state.check and (failure := _not_accepted(state.check)):
        return failure
    if settings.evaluator and (objection := _evaluate(state, answer)):
        return objection
    if state.check is None:
        return RunStopped(status="completed", reason="the model answered", answer=answer)
    if state.confirmed is None:
        return ConfirmSnapshot()
    reason = f"{counted(len(settings.checks), 'check')} passed on {state.confirmed.digest[:12]}"
    return RunStopped(status="completed", reason=reason, answer=answer)


def _not_accepted(check: Check) -> Action | None:
    failed = [
        f"$ {each.command}\n{each.output}\n(exit {each.exit_code})"
        for each in check.results
        if each.outcome == "failed"
    ]
    if failed:
        return UserMessage(text="\n\n".join(["Not accepted: a required check failed.", *failed]))
    for each in check.results:
        if each.outcome == "inconclusive":
            cause = clip(each.output.strip().rpartition("\n")[2], 300)
            reason = f"not accepted: the check `{each.command}` was inconclusive: {cause}"
            return RunStopped(status="interrupted", reason=reason)
    return None


def _evaluate(state: State, answer: str) -> Action | StepChild | None:
    """The evaluator is asked only after the checks have passed, so it cannot overrule one."""
    child = state.evaluator
    if child is None:
        reads = tuple(t for t in state.tools.values() if t.effect == "read" and not t.agent)
        task = f"The task was:\n{state.task}\n\nThe agent reports:\n{answer}"
        return calls.child_of(state, task, EVALUATOR, reads)
    if child.stopped is None:
        return StepChild(child)
    verdict = child.stopped.answer
    if verdict is None:
        silent = f"the evaluator gave no verdict: {child.stopped.reason}"
        passed = calls.passed_up(state, child, "evaluator")
        return passed or RunStopped(status="interrupted", reason=silent)
    if verdict.strip().partition("\n")[0].strip(" .*!").upper() == "ACCEPT":
        return None
    return UserMessage(text=f"Not accepted: a reviewer objects.\n\n{verdict}")
