"""Performs what the step decides, through the model, the tools, the journal and the clock."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lab import jsontext
from lab.dialects.client import ROUTE
from lab.errors import LabError
from lab.harness import calls, checks, execution, handoff, workspace
from lab.harness.actions import (
    Action,
    CallModel,
    ConfirmSnapshot,
    Reconcile,
    RunChecks,
    StartTool,
    WriteHandoff,
)
from lab.harness.client import Client
from lab.harness.journal import Journal
from lab.harness.pending import Pending
from lab.harness.state import State
from lab.harness.step import StopCondition, step
from lab.harness.tools import Tool, ToolContext
from lab.jsontext import as_object, as_text
from lab.trace import capture, events
from lab.trace.delta import Differ


class Clock:
    def now(self) -> float:
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


@dataclass
class Driver:
    journal: Journal
    client: Client
    clock: Clock
    tools: Mapping[str, Tool]
    workspace: Path
    stop_when: Sequence[StopCondition]
    before_recording: Callable[[events.Event], None]
    differ: Differ = field(default_factory=Differ)

    async def drive(self) -> None:
        """The loop. Resuming is no separate path: the state is whatever the journal says."""
        root = self.journal.fold.root
        while not root.stopped:
            await self._perform(*step(root, self.stop_when))

    def record(self, run_id: str, event: events.Event) -> None:
        event.run_id = event.run_id or run_id
        event.time = round(self.clock.now(), 6)
        event.seq = len(self.journal.events)
        self.before_recording(event)
        self.journal.append(event)

    async def _perform(self, state: State, action: Action) -> None:
        match action:
            case CallModel():
                event: events.Event | None = await self._call_model(state, action.body)
            case StartTool():
                event = await self._start_tool(state, action)
            case Reconcile():
                event = await self._reconcile(state, action.pending)
            case WriteHandoff():
                event = action.event
                event.summary = f"{event.summary}\n\n{handoff.write(state, self.workspace)}".strip()
            case RunChecks():
                event = await self._run_checks(state)
            case ConfirmSnapshot():
                event = self._confirm_snapshot(state)
            case _:
                event = action
        if event:
            self.record(state.run_id, event)

    async def _call_model(self, state: State, body: jsontext.Object) -> events.Response:
        if (wait := state.not_before - self.clock.now()) > 0.001:
            await self.clock.sleep(wait + 0.001)
        data = jsontext.encode(body)
        request = self.differ.request(ROUTE.path, data, len(self.journal.events))
        self.record(state.run_id, request)
        received = await self.client.send(data, state.settings.idle_timeout)
        response = capture.to_event(received, request.seq, exact=False)
        capture.charge(ROUTE, data, response, state.tariff)
        return response

    def _paths(self, state: State, pending: Pending) -> list[str]:
        given = as_object(pending.arguments)
        return [
            as_text(given[name]) for name in state.tools[pending.call.name].paths if name in given
        ]

    async def _start_tool(self, state: State, action: StartTool) -> events.Event | None:
        pending = action.pending
        spec = state.tools[pending.call.name]
        writes = spec.effect != "read"
        settings, runs = self.journal.fold.root.settings, self.journal.folder.parent
        for path in self._paths(state, pending):
            if denial := workspace.denial(self.workspace, path, writes, settings, runs):
                return events.ToolFailure(**calls.about(pending), kind="refused", message=denial)
        if spec.agent or isinstance(action.event, events.ApprovalRequired):
            return action.event
        if pending.tries:
            await self.clock.sleep(
                min(settings.backoff * 2 ** (pending.tries - 1), settings.max_wait)
            )
        self.record(state.run_id, action.event)
        if writes:
            self.journal.sync()
        tool = self.tools[spec.name]
        assert tool.function
        try:
            value = await execution.call(
                tool, tool.function, pending.arguments, self._context(state, pending)
            )
            return self._result(state, pending, execution.as_text(value), looked_up=False)
        except (Exception, SystemExit) as error:
            kind, message = execution.failure(tool, error)
            # A resend that fails says nothing about the first send.
            kind = "unknown" if pending.is_resend else kind
            return events.ToolFailure(**calls.about(pending), kind=kind, message=message)

    def _context(self, state: State, pending: Pending) -> ToolContext:
        loop, over = asyncio.get_running_loop(), threading.Event()

        def note(message: str) -> None:
            if pending.is_running and not over.is_set():
                with contextlib.suppress(LabError):  # the next write meets the same full disk
                    event = events.ToolProgress(**calls.about(pending), message=message)
                    self.record(state.run_id, event)

        def report(message: str, home: int = threading.get_ident()) -> None:
            if threading.get_ident() == home:
                note(execution.as_text(message))
            else:
                loop.call_soon_threadsafe(note, execution.as_text(message))

        return ToolContext(self.workspace, calls.operation_id(state, pending), over, report)

    def _result(self, state: State, pending: Pending, text: str, looked_up: bool) -> events.Event:
        source: events.ResultSource = "lookup" if looked_up else "tool"
        result = events.ToolResult(**calls.about(pending), result=text, source=source)
        if state.tools[pending.call.name].effect != "read":
            paths = [
                workspace.located(self.workspace, path) for path in self._paths(state, pending)
            ]
            result.files = {
                str(p.relative_to(self.workspace)): workspace.file_digest(p) for p in paths
            }
            result.branch = workspace.branch(self.workspace)
        return result

    async def _reconcile(self, state: State, pending: Pending) -> events.Event:
        spec, tool = state.tools[pending.call.name], self.tools[pending.call.name]
        # The key must outlive the resend too, and the wait before it.
        wait = min(state.settings.backoff * 2**pending.tries, state.settings.max_wait)
        age = self.clock.now() - (pending.first_sent or 0) + wait + (spec.timeout or 0)
        is_alive = spec.key_lifetime is None or age < spec.key_lifetime
        if spec.effect == "idempotent_write" and is_alive:
            return events.Reconciled(**calls.about(pending), finding="key_alive")
        if tool.lookup:
            with contextlib.suppress(Exception):  # a look-up that fails tells nothing
                context = self._context(state, pending)
                found = await execution.call(tool, tool.lookup, pending.arguments, context)
                if found is None:
                    return events.Reconciled(**calls.about(pending), finding="not_done")
                return self._result(state, pending, execution.as_text(found), looked_up=True)
        return events.Reconciled(**calls.about(pending), finding="no_way_to_tell")

    async def _run_checks(self, state: State) -> events.Check:
        cancelled = threading.Event()
        running = asyncio.ensure_future(
            asyncio.to_thread(checks.run, self.workspace, state.settings, cancelled)
        )
        try:
            return await asyncio.shield(running)
        finally:
            cancelled.set()
            await running  # its processes are gone before the run says that it stopped

    def _confirm_snapshot(self, state: State) -> events.Snapshot:
        assert state.check
        snapshot = events.Snapshot(digest=workspace.digest(self.workspace))
        if snapshot.digest == state.check.digest:
            snapshot.record = str(
                checks.keep_record(state.check, self.workspace, self.journal.folder)
            )
        return snapshot
