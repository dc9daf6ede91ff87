"""What happens to a write whose outcome is unknown. It is never repeated blindly.

1. An outcome becomes unknown on a timeout or an error of a transport (`failures.py`, and for MCP,
   `mcp/remote_call.py`), or on a crash or a cancellation (`calls.advance`).
2. `ToolRunner.reconcile` finds out what can be known. A look-up may give the result itself.
3. The step sends the write again if `may_resend`, and otherwise stops the run.
4. A person then settles it (`resuming.py`).
"""

from lab.errors import clip
from lab.harness.loop.pending import CallState, Pending
from lab.harness.loop.state import State
from lab.plumbing.jsontext import dumps
from lab.trace.format import events
from lab.trace.format.settings import ToolSpec

_RESENDS = 2


def is_key_valid(state: State, pending: Pending, now: float) -> bool:
    """Whether the write has an idempotency key that outlives a resend, and the wait before it."""
    spec = state.tools[pending.call.name]
    age = now - (pending.first_sent or 0) + state.backoff(pending.tries) + (spec.timeout or 0)
    is_alive = spec.key_lifetime is None or age < spec.key_lifetime
    return spec.effect == "idempotent_write" and is_alive


def may_resend(state: State, pending: Pending, spec: ToolSpec) -> bool:
    is_safe = pending.state in (CallState.KEY_VALID, CallState.NOT_DONE)
    return is_safe and not state.cancelled and pending.tries <= max(spec.retries, _RESENDS)


def stop_for_a_person(state: State, pending: Pending) -> events.RunStopped:
    reason = (
        f"the outcome of {pending.call.name} {clip(dumps(pending.arguments))} is unknown "
        f"(operation {state.operation_id(pending)}): {pending.reason}"
    )
    return events.RunStopped(status="interrupted", reason=reason)
