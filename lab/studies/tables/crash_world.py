"""A world that a crash can be set off in, at any journal write and at any effect.

Run as a module, it plays one life of a run and dies by SIGKILL.
"""

import asyncio
import functools
import os
import secrets
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from lab.errors import LabError
from lab.harness import (
    Harness,
    McpServer,
    Result,
    Settings,
    Tool,
    ToolContext,
    journal,
    subagent,
    tool,
)
from lab.harness.journal import Journal
from lab.plumbing.jsontext import as_object, as_text
from lab.trace.format.files import LineFile

UNWANTED = "unwanted"  # the one label that the operator rejects
_MOST_RESUMES = 20


class Crash(BaseException):
    """Stands for the end of the process: nothing in the harness catches it."""


@dataclass
class Fuse:
    """Lists the points that a life passes, and ends it at number `at`."""

    at: int | None = None
    kills: bool = False
    passed: list[str] = field(default_factory=list)
    lose_unsynced: Callable[[], None] = lambda: None

    @property
    def is_blown(self) -> bool:
        return self.at is not None and len(self.passed) > self.at

    def point(self, name: str, last_act: Callable[[], object] = lambda: None) -> None:
        self.passed.append(name)
        if len(self.passed) - 1 == self.at:
            last_act()
            if self.kills:
                os.kill(os.getpid(), signal.SIGKILL)
            raise Crash


class _FusedFile(LineFile):
    """A journal's file, with points around each write. A loss of power takes what is unsynced."""

    def __init__(self, path: Path, mode: str, fuse: Fuse) -> None:
        super().__init__(path, mode)
        self._path, self._fuse = path, fuse
        self._synced_bytes = path.stat().st_size
        fuse.lose_unsynced = lambda: os.truncate(path, self._synced_bytes)

    def append(self, data: bytes) -> None:
        write = super().append
        self._fuse.point("before a journal write")
        self._fuse.point("during a journal write", lambda: write(data[: len(data) // 2]))
        write(data)
        self._fuse.point("after a journal write")

    def sync(self) -> None:
        super().sync()
        self._synced_bytes = self._path.stat().st_size


class World:
    """Each effect is a file, or known to the MCP server, so what happened needs no asking."""

    def __init__(
        self, folder: Path, mcp_url: str = "", remote: Callable[[], list[str]] = list
    ) -> None:
        self.folder, self.mcp_url, self._remote_effects = folder, mcp_url, remote
        self.runs = folder / "runs"
        for name in ("effects", "approvals"):
            (folder / name).mkdir(parents=True, exist_ok=True)

    def effects(self) -> list[str]:
        own = (path.stem for path in (self.folder / "effects").iterdir())
        return sorted([*own, *self._remote_effects()])

    def approved(self) -> set[str]:
        return {path.name for path in (self.folder / "approvals").iterdir()}

    def _commit(self, label: str, context: ToolContext, fuse: Fuse) -> str:
        fuse.point("before an effect")
        draft = self.folder / f"draft.{secrets.token_hex(4)}"
        draft.write_text(context.operation_id)
        fuse.point("during an effect")
        draft.rename(self.folder / "effects" / f"{label}{draft.suffix}")
        fuse.point("after an effect")
        fuse.point("power lost after an effect", lambda: fuse.lose_unsynced())
        return f"Did {label}."

    def tools(self, fuse: Fuse) -> list[Tool]:
        commit = functools.partial(self._commit, fuse=fuse)

        async def find(label: str, context: ToolContext) -> str | None:
            keys = (path.read_text() for path in (self.folder / "effects").iterdir())
            return f"Did {label}." if context.operation_id in keys else None

        @tool(effect="read")
        async def look() -> str:
            return "Nothing new. " * 20

        @tool(effect="idempotent_write")
        async def keyed(label: str, context: ToolContext) -> str:
            return await find(label, context) or commit(label, context)

        @tool(approval=True, lookup=find)
        async def gated(label: str, context: ToolContext) -> str:
            return commit(label, context)

        @tool
        async def blind(label: str, context: ToolContext) -> str:
            return commit(label, context)

        looked_up, begun = threading.Event(), set[str]()

        async def find_late(label: str, context: ToolContext) -> str | None:
            found = await find(label, context)
            if context.operation_id in begun:
                looked_up.set()
            return found

        @tool(timeout=0.005, lookup=find_late)
        def late(label: str, context: ToolContext) -> str:
            """Outlives its timeout, and takes effect just after a look-up has found nothing."""
            begun.add(context.operation_id)
            while not (looked_up.wait(0.001) or fuse.is_blown):
                pass
            if not fuse.is_blown:  # else its process is gone
                self._commit(label, context, Fuse())
            return f"Did {label}."

        helper = subagent("helper", "", [gated, keyed], system="helper")
        return [look, keyed, gated, blind, late, helper]

    async def live(
        self, base_url: str, settings: Settings, fuse: Fuse, kind: type[Journal] = Journal
    ) -> Result:
        """Starts or resumes the run, and answers it as an operator would, until it ends."""
        harness = Harness(
            self.tools(fuse),
            settings,
            base_url=base_url,
            api_key="",
            workspace=self.folder,
            runs=self.runs,
            mcp=[McpServer("shop", self.mcp_url, trust=True)] if self.mcp_url else [],
            journal=lambda folder: kind(folder, functools.partial(_FusedFile, fuse=fuse)),
        )
        result = self._earlier_run() or await harness.run("Do the work.")
        for _ in range(_MOST_RESUMES):
            if result.status not in (None, "interrupted"):
                break
            result = await self._operate(harness, result)
        return result

    def _earlier_run(self) -> Result | None:
        for folder in self.runs.glob("*/"):
            try:
                return journal.peek(folder)[1].root.result()
            except LabError as error:
                if "before it began" not in str(error):
                    raise
        return None

    async def _operate(self, harness: Harness, result: Result) -> Result:
        *_, state = journal.peek(self.runs / result.run_id)[1].root.active()
        if not (result.status and state.pending):
            return await harness.resume(result.run_id)
        pending = state.pending[0]
        label = as_text(as_object(pending.arguments).get("label"))
        if pending.is_unknown:
            happened = label in self.effects()
            return await harness.resume(result.run_id, settle="done" if happened else "not-done")
        if label == UNWANTED:
            return await harness.resume(result.run_id, reject="not wanted")
        (self.folder / "approvals" / label).touch()
        return await harness.resume(result.run_id, approve=True)


if __name__ == "__main__":
    folder, mcp_url, base_url, at = sys.argv[1:]
    asyncio.run(World(Path(folder), mcp_url).live(base_url, Settings(), Fuse(int(at), True)))
