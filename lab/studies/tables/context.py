"""What every experiment needs: a server, a fresh workspace, and a row for a run."""

import asyncio
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from lab.harness import DEMO_TOOLS, Harness, McpServer, Result, Settings, Tool, journal
from lab.harness.client import Client
from lab.harness.clock import Clock
from lab.harness.tools import demo
from lab.plumbing.jsontext import Object
from lab.provider.scope import Scope
from lab.provider.scripted import Options
from lab.provider.server import Server
from lab.report.table import Column
from lab.script import load
from lab.trace.format import events

E = TypeVar("E", bound=events.Event)

TASK = "Which file mentions a timeout?"
CASE = Column("case", "case")
EXIT = Column("status", "exit")
TURNS = Column("turns", "turns")
TOOL_RUNS = Column("tool_runs", "tool runs")
SENT = Column("tool_runs", "sent")
INPUT = Column("input_tokens", "input tokens")
COST = Column("cost_usd", "cost")
ANSWER = Column("answer", "answer")


def row(case: str, result: Result, **more: object) -> Object:
    """A table's row for a run. Its id is made local, so that the rows are the same each time."""
    fields: Object = msgspec.structs.asdict(result)
    reason = result.reason.replace(result.run_id, "r0")
    return {"case": case, **fields, "run_id": "r0", "reason": reason, **more}


@dataclass
class ExperimentContext:
    server: Server
    folder: Path
    model: str | None = None

    @property
    def runs(self) -> Path:
        return self.folder / ".lab" / "runs"

    def new_path(self) -> Path:
        """A workspace's path, two levels down, so a tool that climbs out is still in our folder."""
        return Path(tempfile.mkdtemp(dir=self.folder)) / "projects" / "workspace"

    def demo_files(self) -> Path:
        return demo.copy_files(self.new_path())

    def serve(self, script: load.ScriptSource, *faults: str, cache: bool = False) -> Scope:
        options = Options(load.schedule(faults), cache=cache)
        return self.server.open(Scope.of_scripts([script], options))

    def harness(
        self,
        settings: Settings | None = None,
        tools: Sequence[Tool] = DEMO_TOOLS,
        workspace: Path | None = None,
        on_event: Callable[[events.Event], None] | None = None,
        client: Callable[[str, str], Client] = Client,
        clock: Clock | None = None,
        mcp: Sequence[McpServer] = (),
    ) -> Harness:
        return Harness(
            tools,
            settings,
            base_url=self.server.base_url,
            api_key="",
            workspace=workspace or self.demo_files(),
            runs=self.runs,
            on_event=on_event,
            client=client,
            clock=clock,
            mcp=mcp,
        )

    async def run(
        self,
        script: load.ScriptSource,
        settings: Settings | None = None,
        tools: Sequence[Tool] = DEMO_TOOLS,
        workspace: Path | None = None,
    ) -> Result:
        self.serve(script)
        return await self.harness(settings, tools, workspace).run(load.load(script).task or TASK)

    def events(self, run_id: str, kind: type[E]) -> list[E]:
        return [each for each in journal.peek(self.runs / run_id)[0] if isinstance(each, kind)]

    def standing(self, run_id: str) -> Result:
        return journal.peek(self.runs / run_id)[1].root.result()

    async def command(
        self, *arguments: str, kill_when: Callable[[str], bool] | None = None, **env: str
    ) -> Result:
        """Runs `lab run` or `lab resume` in a process of its own, to its end or to a SIGKILL."""
        keep = {key: value for key, value in os.environ.items() if not key.startswith("LLM_")}
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "lab", *arguments),
            cwd=self.folder,
            env={**keep, "LLM_BASE_URL": self.server.base_url, **env},
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
        )
        assert child.stderr
        if arguments[0] == "resume":
            run_id = arguments[1]
        elif (first := (await child.stderr.readline()).decode()).startswith("run "):
            run_id = first.split()[1]
        else:
            raise RuntimeError(f"lab run did not start: {first}{await child.stderr.read()!r}")
        if kill_when:
            while child.returncode is None and not kill_when(run_id):
                await asyncio.sleep(0.005)
            child.kill()
        await child.communicate()
        return self.standing(run_id)
