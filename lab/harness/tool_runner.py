"""Performs the driver's actions on a call: starting it, polling its task and looking it up."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lab.errors import LabError, clip
from lab.harness import workspace
from lab.harness.acceptance import protection
from lab.harness.clock import Clock
from lab.harness.journal import Journal
from lab.harness.loop import clipping, unknown_outcomes
from lab.harness.loop.actions import StartTool
from lab.harness.loop.pending import Pending
from lab.harness.loop.state import State
from lab.harness.tools import execution, failures, still_running
from lab.harness.tools.declaration import Function, Tool, ToolContext
from lab.plumbing import limits, threads
from lab.trace.format import events

if TYPE_CHECKING:
    from lab.harness.mcp.connection import Connection
    from lab.harness.mcp.remote_call import RemoteCall

_SHORTEST_GRACE = 2  # seconds that a write gets to end, after its timeout


@dataclass
class ToolRunner:
    journal: Journal
    clock: Clock
    tools: Mapping[str, Tool]
    servers: Mapping[str, "Connection"]
    workspace: Path
    record: Callable[[str, events.Event], None]

    async def start(self, state: State, action: StartTool) -> events.Event:
        pending = action.pending
        spec = state.tools[pending.call.name]
        writes = spec.effect != "read"
        settings, runs = self.journal.fold.root.settings, self.journal.folder.parent
        for path in self.tools[spec.name].paths_in(pending.arguments):
            if denial := protection.denial(self.workspace, path, writes, settings, runs):
                return self._not_sent(pending, denial)
        if spec.agent or isinstance(action.event, events.ApprovalRequired):
            return action.event
        if pending.tries:
            await self.clock.sleep(state.backoff(pending.tries - 1))
        if spec.server:
            try:
                await self.servers[spec.server].open()
            except LabError as error:
                return self._not_sent(pending, str(error))
        self.record(state.run_id, action.event)
        if writes:
            self.journal.sync()
        if spec.server:
            outcome = await self._remote(state, pending).send()
        else:
            outcome = await self._local(state, pending, writes)
        if pending.is_resend and isinstance(outcome, events.ToolFailure):
            outcome.kind = "unknown"  # a resend that fails says nothing about the first send
        return self._finished(state, pending, outcome)

    def _not_sent(self, pending: Pending, why: str) -> events.ToolFailure:
        return pending.failure("unknown" if pending.is_unknown else "refused", why)

    async def _local(self, state: State, pending: Pending, writes: bool) -> events.CallEvent:
        tool, context = self.tools[pending.call.name], self._context(state, pending)
        assert tool.function
        tracking = still_running.tracked(self.journal.folder, context.operation_id)
        busy_before = threads.busy() if tool.lookup else None
        with tracking if writes else contextlib.nullcontext():
            try:
                value = await execution.call(tool, tool.function, pending.arguments, context)
            except BaseException as error:
                if busy_before:
                    still_running.follow_threads_since(busy_before)
                if not isinstance(error, Exception | SystemExit):
                    raise
                return pending.failure(*failures.classify(error, writes))
        return pending.result(execution.as_text(value), source="tool")

    async def poll(self, state: State, pending: Pending) -> events.Event:
        self.journal.sync()  # no server can be asked for a handle that was lost
        return self._finished(state, pending, await self._remote(state, pending).poll())

    def _remote(self, state: State, pending: Pending) -> "RemoteCall":
        from lab.harness.mcp.remote_call import RemoteCall

        spec = state.tools[pending.call.name]
        report = self._context(state, pending).progress
        return RemoteCall(self.servers[spec.server], spec, pending, report)

    def _context(self, state: State, pending: Pending) -> ToolContext:
        loop, over = asyncio.get_running_loop(), threading.Event()
        loop_thread = threading.get_ident()

        def note(message: str) -> None:
            if (pending.is_running or pending.task_id) and not over.is_set():
                with contextlib.suppress(LabError):  # the next write meets the same full disk
                    text = clip(message, clipping.LEAST)
                    self.record(state.run_id, events.ToolProgress(**pending.about, message=text))

        def report(message: str) -> None:
            if threading.get_ident() == loop_thread:
                note(execution.as_text(message))
            else:
                loop.call_soon_threadsafe(note, execution.as_text(message))

        return ToolContext(self.workspace, state.operation_id(pending), over, report)

    def _finished(self, state: State, pending: Pending, event: events.CallEvent) -> events.Event:
        """Makes an outcome fit the journal, and notes the files that a write named."""
        earlier = state.messages[len(state.messages) - pending.position :]
        room = max(limits.RESULT_CHARACTERS - sum(len(m.text) for m in earlier), clipping.LEAST)
        if isinstance(event, events.ToolFailure):
            event.message = clipping.shorten(event.message, room)
        elif isinstance(event, events.ToolResult):
            event.result = clipping.shorten(event.result, room)
            if state.tools[pending.call.name].effect != "read":
                given = self.tools[pending.call.name].paths_in(pending.arguments)
                event.files = {
                    str(path.relative_to(self.workspace)): workspace.file_digest(path)
                    for path in (workspace.located(self.workspace, each) for each in given)
                    if path.is_relative_to(self.workspace)
                }
                event.branch = workspace.branch(self.workspace)
        return event

    async def reconcile(self, state: State, pending: Pending) -> events.Event:
        if unknown_outcomes.is_key_valid(state, pending, self.clock.now()):
            return events.Reconciled(**pending.about, finding="key_alive")
        found: events.CallEvent = events.Reconciled(**pending.about, finding="no_way_to_tell")
        if lookup := self.tools[pending.call.name].lookup:
            with contextlib.suppress(Exception):  # a look-up that fails tells nothing
                found = await self._look_up(state, pending, lookup)
        return self._finished(state, pending, found)

    async def _look_up(self, state: State, pending: Pending, lookup: Function) -> events.CallEvent:
        """Finding nothing is proof only if the write had ended before the look-up began."""
        tool, operation = self.tools[pending.call.name], state.operation_id(pending)
        timeout = state.tools[pending.call.name].timeout
        grace = min(max(timeout or 0, _SHORTEST_GRACE), state.settings.max_wait)
        for wait in (0, grace):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    while still_running.is_running(self.journal.folder, operation):
                        await asyncio.sleep(0.01)
            has_ended = not still_running.is_running(self.journal.folder, operation)
            context = self._context(state, pending)
            found = await execution.call(tool, lookup, pending.arguments, context)
            if found is not None:
                return pending.result(execution.as_text(found), source="lookup")
            if has_ended:
                return events.Reconciled(**pending.about, finding="not_done")
        detail = "it has not happened yet, but it is still running"
        return events.Reconciled(**pending.about, finding="no_way_to_tell", detail=detail)
