"""What a fresh context needs in order to carry on, with each claim checked first."""

from pathlib import Path

from lab.errors import clip
from lab.harness import workspace
from lab.harness.loop.pending import Pending
from lab.harness.loop.state import State

OPENING = "Progress handoff from an earlier context, checked against the workspace just now."


def write(state: State, root: Path) -> str:
    history = [*state.dropped, *state.messages]
    results = {message.call_id: message.text for message in history if message.role == "tool"}
    finished = [call for message in history for call in message.calls if call.id in results]
    plans = [message.text for message in history if message.role == "assistant" and message.text]

    branch = workspace.branch(root) or "none"
    if state.branch not in ("", branch):
        branch += f" (STALE: the work was done on {state.branch})"
    lines = [OPENING, f"Branch: {branch}", "Changed files:" + ("" if state.changed else " none")]
    for name, digest in state.changed.items():
        holds = workspace.file_digest(root / name) == digest
        lines.append(f"- {name} ({'verified' if holds else 'STALE: it has changed since'})")
    if finished:
        last = finished[-1]
        lines.append(f"Last command: {last.name} {clip(last.arguments)}")
        lines.append(f"Its result: {clip(results[last.id], 300)}")
    waiting = [_describe(each) for run in state.active() for each in run.pending]
    lines.append(f"Pending operations: {'; '.join(waiting) or 'none'}")
    lines.append(f"Next step: {clip(plans[-1], 300) if plans else 'not stated'}")
    return "\n".join(lines)


def _describe(pending: Pending) -> str:
    may_have_run = pending.is_unknown or pending.is_running
    remark = "outcome unknown: do not repeat it" if may_have_run else "not run"
    return f"{pending.call.name} {clip(pending.call.arguments)} ({remark})"
