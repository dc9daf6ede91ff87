"""Performs what the step decides, through the model, the tools, the journal and the clock."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lab.dialects.client import ROUTE
from lab.harness import handoff, workspace
from lab.harness.acceptance import checks, starting_files
from lab.harness.client import Client
from lab.harness.clock import Clock
from lab.harness.journal import Journal
from lab.harness.loop.actions import (
    Action,
    CallModel,
    ConfirmSnapshot,
    PollTask,
    Reconcile,
    RunChecks,
    StartTool,
    WriteHandoff,
)
from lab.harness.loop.state import State
from lab.harness.loop.step import StopCondition, step
from lab.harness.tool_runner import ToolRunner
from lab.plumbing import jsontext
from lab.trace.format import capture, events
from lab.trace.format.delta import Differ


@dataclass
class Driver:
    journal: Journal
    client: Client
    clock: Clock
    runner: ToolRunner
    workspace: Path
    stop_when: Sequence[StopCondition]
    record: Callable[[str, events.Event], None]
    differ: Differ = field(default_factory=Differ)

    async def drive(self) -> None:
        """The loop. Resuming is no separate path: the state is whatever the journal says."""
        root = self.journal.fold.root
        while not root.stopped:
            await self._perform(*step(root, self.stop_when))

    async def _perform(self, state: State, action: Action) -> None:
        match action:
            case CallModel():
                event: events.Event = await self._call_model(state, action.body)
            case StartTool():
                event = await self.runner.start(state, action)
            case PollTask():
                event = await self.runner.poll(state, action.pending)
            case Reconcile():
                event = await self.runner.reconcile(state, action.pending)
            case WriteHandoff():
                event = action.event
                event.summary = f"{event.summary}\n\n{handoff.write(state, self.workspace)}".strip()
            case RunChecks():
                event = await self._run_checks(state)
            case ConfirmSnapshot():
                event = self._confirm_snapshot(state)
            case _:
                event = action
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

    async def _run_checks(self, state: State) -> events.Check:
        cancelled, at_start = threading.Event(), starting_files.read(self.journal.folder).contents

        def is_work(name: str) -> bool:
            return at_start is None or name in at_start or name in state.changed

        running = asyncio.ensure_future(
            asyncio.to_thread(checks.run, self.workspace, state.settings, cancelled, is_work)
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
            folder = self.journal.folder
            changed = starting_files.changed_files(folder, self.workspace, state.changed)
            snapshot.record = str(checks.keep_record(state.check, self.workspace, folder, changed))
        return snapshot
