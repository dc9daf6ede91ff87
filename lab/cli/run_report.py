"""What `lab run` and `lab resume` print: the progress, the result, and how to go on."""

import os
from pathlib import Path

from lab.billing.prices import dollars
from lab.cli.flags import log, say, say_json
from lab.errors import clip
from lab.harness import Result, journal
from lab.harness.loop.pending import CallState
from lab.harness.loop.state import RESUMABLE
from lab.trace.format import events
from lab.trace.format.exchanges import counted
from lab.trace.format.redact import Redactor
from lab.trace.views import summary

EXIT_CODES = {
    "completed": 0,
    "failed": 1,
    "max_turns_exceeded": 3,
    "budget_exceeded": 4,
    "interrupted": 5,
}
_SHOWN = (
    events.ToolStart,
    events.ToolProgress,
    events.Retry,
    events.Check,
    events.Reconciled,
    events.TaskStarted,
    events.Compaction,
    events.Resume,
)


def show_event(event: events.Event, redactor: Redactor) -> None:
    if isinstance(event, events.RunStarted) and not event.parent:
        log(f"run {event.run_id}")
    elif isinstance(event, events.Snapshot) and event.record:
        log(f"  the record of acceptance is {event.record}")
    elif _is_worth_showing(event):
        words = summary.describe(event, lambda text: clip(redactor.text(text), 200))
        log(f"  {event.type} {words}")


def _is_worth_showing(event: events.Event) -> bool:
    if isinstance(event, events.ToolFailure):  # any other kind is about to be a result
        return event.kind in ("transient", "unknown")
    return event.is_error if isinstance(event, events.ToolResult) else isinstance(event, _SHOWN)


def show_result(result: Result, folder: Path, as_json: bool) -> None:
    if as_json:
        say_json(result)
    elif result.answer is not None:
        say(result.answer)
    if result.changed:
        log(f"changed: {clip(', '.join(result.changed), 2000)}")
    estimated = " (partly estimated)" if result.estimated else ""
    log(
        f"{result.status}: {result.reason}\n"
        f"{counted(result.turns, 'turn')}, {counted(result.tool_runs, 'tool run')}, "
        f"{result.input_tokens:,} input and {result.output_tokens:,} output tokens, "
        f"{dollars(result.cost_usd, result.guessed)}{estimated}\n"
        f"trace: {os.path.relpath(folder / 'trace.jsonl')}"
    )
    if result.status in RESUMABLE:
        log("\n".join(_resume_hints(result, folder)))


def _resume_hints(result: Result, folder: Path) -> list[str]:
    *_, state = journal.peek(folder)[1].root.active()
    pending = state.pending[0] if state.pending else None
    options = [""]
    if result.status == "max_turns_exceeded":
        options = [f" --max-turns {max(2 * result.turns, 20)}"]
    elif result.status == "budget_exceeded":
        options = [" --budget USD"]
    elif pending and pending.is_unknown:
        options = [*(options if pending.task_id else []), " --settle done", " --settle not-done"]
    elif pending and pending.state is CallState.AWAITING_ANSWER:
        options = [" --answer JSON", " --reject REASON"]
    elif pending and pending.state is CallState.AWAITING_APPROVAL:
        options = [" --approve", " --reject REASON"]
    lines = [f"resume: lab resume {result.run_id}{option}" for option in options]
    if state.check and not state.confirmed:
        lines.append(f"or, with another check: lab run --carry-on {result.run_id} --check COMMAND")
    if any(each.inbox for each in state.lineage()):
        lines.append("Your message is kept, and is sent once the pending calls are answered.")
    return lines
