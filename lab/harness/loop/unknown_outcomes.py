"""What happens to a write whose outcome is unknown. It is never repeated blindly.

1. An outcome becomes unknown on a timeout or an error of a transport (`failures.py`, and for MCP,
   `mcp/remote_call.py`), or on a crash or a cancellation (`calls.advance`).
2. The driver has `reconcile` find out what can be known. A look-up may give the result itself.
3. The step sends the write again if `may_resend`, and otherwise stops the run.
4. A person then settles it (`resuming.py`).
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from pathlib import Path

from lab.errors import clip
from lab.harness.loop.pending import CallState, Pending
from lab.harness.loop.state import State
from lab.harness.tools import execution, still_running
from lab.plumbing.jsontext import dumps
from lab.trace.format import events
from lab.trace.format.settings import ToolSpec

LookUp = Callable[[], Awaitable[object]]

_RESENDS = 2
_SHORTEST_GRACE = 2  # seconds that a write gets to end, after its timeout


async def reconcile(
    state: State, pending: Pending, now: float, folder: Path, look_up: LookUp | None
) -> events.Reconciled | events.ToolResult:
    spec = state.tools[pending.call.name]
    # The key must outlive the resend too, and the wait before it.
    wait = min(state.settings.backoff * 2**pending.tries, state.settings.max_wait)
    age = now - (pending.first_sent or 0) + wait + (spec.timeout or 0)
    is_alive = spec.key_lifetime is None or age < spec.key_lifetime
    if spec.effect == "idempotent_write" and is_alive:
        return events.Reconciled(**pending.about, finding="key_alive")
    if look_up:
        with contextlib.suppress(Exception):  # a look-up that fails tells nothing
            return await _looked_up(state, pending, folder, look_up)
    return events.Reconciled(**pending.about, finding="no_way_to_tell")


async def _looked_up(
    state: State, pending: Pending, folder: Path, look_up: LookUp
) -> events.Reconciled | events.ToolResult:
    """Finding nothing is proof only if the write had ended before the look-up began."""
    operation, timeout = state.operation_id(pending), state.tools[pending.call.name].timeout
    grace = min(max(timeout or 0, _SHORTEST_GRACE), state.settings.max_wait)
    for wait in (0, grace):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait):
                while still_running.is_running(folder, operation):
                    await asyncio.sleep(0.01)
        has_ended = not still_running.is_running(folder, operation)
        found = await look_up()
        if found is not None:
            text = execution.as_text(found)
            return events.ToolResult(**pending.about, result=text, source="lookup")
        if has_ended:
            return events.Reconciled(**pending.about, finding="not_done")
    detail = "it has not happened yet, but it is still running"
    return events.Reconciled(**pending.about, finding="no_way_to_tell", detail=detail)


def may_resend(state: State, pending: Pending, spec: ToolSpec) -> bool:
    is_safe = pending.state in (CallState.KEY_VALID, CallState.NOT_DONE)
    return is_safe and not state.cancelled and pending.tries <= max(spec.retries, _RESENDS)


def stop_for_a_person(state: State, pending: Pending) -> events.RunStopped:
    reason = (
        f"the outcome of {pending.call.name} {clip(dumps(pending.arguments))} is unknown "
        f"(operation {state.operation_id(pending)}): {pending.reason}"
    )
    return events.RunStopped(status="interrupted", reason=reason)
