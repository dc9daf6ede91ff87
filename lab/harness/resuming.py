"""Checks what a person says on resuming a run against what the run is waiting for."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lab.errors import LabError
from lab.harness.loop import questions
from lab.harness.loop.pending import CallState, Pending
from lab.harness.loop.state import RESUMABLE, State
from lab.harness.tools import still_running
from lab.trace.format import events
from lab.trace.format.settings import ToolSpec


@dataclass(frozen=True)
class Decision:
    approve: bool
    reject: str | None
    settle: Literal["done", "not-done"] | None
    answer: Mapping[str, object] | None

    def __post_init__(self) -> None:
        settles = self.settle or self.answer is not None
        if sum(map(bool, (self.approve, self.reject is not None, settles))) > 1:
            raise LabError("give only one of approve, reject and settle, which may have an answer")
        if self.settle not in (None, "done", "not-done"):
            raise LabError("settle is either done or not-done")


def check_resumable(root: State, now: float) -> None:
    if root.stopped and root.stopped.status not in RESUMABLE:
        raise LabError(f"run {root.run_id} has {root.stopped.status}, and cannot be resumed")
    for state in root.active():
        if (wait := state.not_before - now) > state.settings.max_wait:
            raise LabError(f"the provider asked for a wait; resume in {wait:.0f} s")


def redeclared(root: State, declared: Mapping[str, ToolSpec]) -> tuple[ToolSpec, ...]:
    """The run's tools that are now declared otherwise."""
    known = {name: spec for state in root.active() for name, spec in state.tools.items()}
    if missing := known.keys() - declared.keys():
        raise LabError(f"run {root.run_id} needs the tools {', '.join(sorted(missing))}")
    return tuple(declared[name] for name, spec in known.items() if declared[name] != spec)


def verdicts(
    root: State, decision: Decision, resume: events.Resume, folder: Path, was_in: str
) -> list[events.Verdict]:
    *_, state = root.active()
    pending = state.pending[0] if state.pending else None
    waits_for = pending.state if pending else None
    asked = pending.question if pending and waits_for is CallState.AWAITING_ANSWER else None
    rulings: list[tuple[events.Ruling, str]] = []
    if decision.answer is not None or (asked and decision.reject is not None):
        if asked is None:
            raise LabError(f"run {root.run_id} is not waiting for an answer")
        rulings.append(("answer", questions.answered(asked.questions, decision.answer)))
    elif decision.approve or decision.reject is not None:
        if not (pending and waits_for is CallState.AWAITING_APPROVAL):
            instead = ", but for an answer" if asked else ""
            raise LabError(f"run {root.run_id} is not waiting for an approval{instead}")
        if decision.approve:
            _check_still_bound(state, pending, resume, was_in)
        reason = (decision.reject or "").encode(errors="replace").decode()
        rulings.append(("approve" if decision.approve else "reject", reason))
    if decision.settle:
        if not (pending and (asked or pending.is_unknown or pending.is_running or pending.task_id)):
            raise LabError(f"run {root.run_id} has no unknown outcome to settle")
        operation = state.operation_id(pending)
        if decision.settle == "not-done" and still_running.is_running(folder, operation):
            raise LabError(f"{pending.call.name} is still running, so it may yet happen")
        rulings.append((decision.settle, ""))
    return [
        events.Verdict(run_id=state.run_id, **pending.about, verdict=ruling, reason=reason)
        for ruling, reason in rulings
        if pending
    ]


def _check_still_bound(state: State, pending: Pending, resume: events.Resume, was_in: str) -> None:
    spec = state.tools[pending.call.name]
    if resume.moved:
        cause = f"was asked about in another workspace, {was_in}"
    elif any(each.name == spec.name and not spec.means_the_same(each) for each in resume.tools):
        cause = "is now declared otherwise than when it was asked about"
    else:
        return
    raise LabError(f"{spec.name} {cause}. Resume without approving, and it is asked about again.")
