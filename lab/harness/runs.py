"""Starts and resumes runs."""

import asyncio
import contextlib
import logging
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec.structs import replace

from lab.billing import prices
from lab.errors import LabError, clip
from lab.harness import handoff, journal, resuming, workspace
from lab.harness.acceptance import protection, starting_files
from lab.harness.client import Client
from lab.harness.clock import Clock
from lab.harness.driver import Driver
from lab.harness.journal import Journal
from lab.harness.loop.state import Result
from lab.harness.loop.step import StopCondition
from lab.harness.mcp import servers
from lab.harness.tool_runner import ToolRunner
from lab.harness.tools.declaration import Tool
from lab.redaction import credentials
from lab.trace.format import events, files
from lab.trace.format.redact import Redactor
from lab.trace.format.settings import Settings, ToolSpec, as_stored

if TYPE_CHECKING:
    from lab.harness.mcp.connection import Connection

_LOG = logging.getLogger("lab")
RUNS = ".lab/runs"
PathLike = str | os.PathLike[str]


def new_folder(runs: Path) -> Path:
    folder = runs / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    with files.writing(folder):
        if not runs.is_dir():
            runs.mkdir(parents=True, exist_ok=True)
            (runs / ".gitignore").write_text("# Journals are not redacted.\n*\n")
        folder.mkdir(mode=0o700)
    return folder


def folder_of(runs: Path, run_id: str) -> Path:
    known = sorted(path.parent.name for path in runs.glob(f"*/{journal.NAME}"))
    if run_id not in known:
        latest = f"The latest are: {', '.join(known[-3:])}." if known else "It holds none."
        raise LabError(f"no run {clip(run_id)!r} in {os.path.relpath(runs)}. {latest}")
    return runs / run_id


class Origin(NamedTuple):
    """What `lab run` knows before a run starts: its folder, and which script answers."""

    folder: Path | None = None
    header: events.Header | None = None
    tariff: prices.Tariff | None = None


class Harness:
    """Runs tasks against a chat endpoint: `base_url`, or else `LLM_BASE_URL`.

    `client`, `journal` and `clock` are its network, disk and time, for a test to substitute.
    """

    def __init__(
        self,
        tools: Sequence[Tool] = (),
        settings: Settings | None = None,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        workspace: PathLike = ".",
        runs: PathLike = RUNS,
        mcp: Sequence[servers.McpServer] = (),
        stop_when: Sequence[StopCondition] = (),
        on_event: Callable[[events.Event], None] | None = None,
        client: Callable[[str, str], Client] = Client,
        journal: Callable[[Path], Journal] = Journal,
        clock: Clock | None = None,
    ) -> None:
        self._client, self._journal, self._clock = client, journal, clock or Clock()
        for each in tools:
            if not isinstance(each, Tool):
                raise LabError(f"{clip(repr(each))} is not a tool; decorate it with @tool")
        self._specs = tuple(each.spec for each in tools)
        self._tools: dict[str, Tool] = {}
        for each in (nested for top in tools for nested in top.with_descendants()):
            if self._tools.setdefault(each.spec.name, each) is not each:
                raise LabError(f"two tools are named {each.spec.name!r}")
        servers.check(mcp)
        self._mcp = tuple(mcp)
        self._settings = as_stored(settings or Settings(), "bad settings")
        if not all(map(str.strip, self._settings.checks)):
            raise LabError("bad settings: a check needs a command")
        self._base_url = base_url or os.environ.get("LLM_BASE_URL", "")
        if not self._base_url:
            raise LabError("there is no model to ask: set LLM_BASE_URL, or give --script")
        self._api_key = os.environ.get("LLM_API_KEY", "") if api_key is None else api_key
        self._workspace = Path(workspace).resolve()
        if not self._workspace.is_dir():
            raise LabError(f"the workspace {workspace} is not a folder")
        self._runs = Path(runs).resolve()
        self._stop_when = stop_when
        self._on_event = on_event

    async def run(
        self,
        task: str,
        *,
        carry_on: str | None = None,
        trace: PathLike | None = None,
        cancel: asyncio.Event | None = None,
        origin: Origin | None = None,
    ) -> Result:
        """Runs a task. `carry_on` names an earlier run, whose handoff this one starts from."""
        folder, header, tariff = origin or Origin()
        header = header or events.Header(format=events.FORMAT, source="harness")
        if carry_on:
            earlier = journal.peek(folder_of(self._runs, carry_on))[1].root
            task = f"{task}\n\n{handoff.write(earlier, self._workspace)}"
        tariff = tariff or tariff_of(self._settings, self._base_url)
        settings = replace(self._settings, prices=tariff.prices)
        header.format = events.FORMAT if self._mcp else events.RUN_FORMAT
        header.source, header.model, header.prices = "harness", settings.model, settings.prices
        header.limits = {
            key: getattr(settings, key) for key in ("max_turns", "budget", "hard_budget")
        }
        task = task.encode(errors="replace").decode()
        for warning in protection.unmatched(self._workspace, settings):
            _LOG.warning("lab warning: %s", warning)
        async with self._connected(cancel) as (connections, remote):
            started = events.RunStarted(task=task, settings=settings, tools=(*self._specs, *remote))
            started.tariff = tariff if tariff.tiers or tariff.guess else None
            with contextlib.closing(self._journal(folder or new_folder(self._runs))) as log:
                contents = workspace.contents(self._workspace) if settings.checks else None
                place = starting_files.place_of(self._workspace, log.folder)
                starting_files.write(log.folder, starting_files.StartingFiles(place, contents))
                return await self._drive(log, connections, remote, [header, started], trace, cancel)

    async def resume(
        self,
        run_id: str,
        *,
        approve: bool = False,
        reject: str | None = None,
        settle: Literal["done", "not-done"] | None = None,
        answer: Mapping[str, object] | None = None,
        message: str = "",
        max_turns: int | Literal["none"] | None = None,
        budget: Decimal | None = None,
        trace: PathLike | None = None,
        cancel: asyncio.Event | None = None,
    ) -> Result:
        """Carries on a stopped or killed run. `max_turns` and `budget` are totals for the run."""
        decision = resuming.Decision(approve, reject, settle, answer)
        with contextlib.closing(self._journal(folder_of(self._runs, run_id))) as log:
            log.load()
            root, was = log.fold.root, starting_files.read(log.folder)
            resuming.check_resumable(root, self._clock.now())
            async with self._connected(cancel, root.tools.values()) as (connections, remote):
                declared = [*(each.spec for each in self._tools.values()), *remote]
                place = starting_files.place_of(self._workspace, log.folder)
                cap = root.settings.max_turns if max_turns is None else max_turns
                resume = events.Resume(
                    max_turns=None if isinstance(cap, str) else cap,
                    budget=root.settings.budget if budget is None else Decimal(str(budget)),
                    message=message.encode(errors="replace").decode(),
                    torn_bytes=log.torn_bytes,
                    tools=resuming.redeclared(root, {spec.name: spec for spec in declared}),
                    moved=was.place not in ("", place),
                )
                resume = as_stored(resume, "bad limits")
                verdicts = resuming.verdicts(root, decision, resume, log.folder, was.place)
                return await self._drive(
                    log, connections, remote, [resume, *verdicts], trace, cancel
                )

    @contextlib.asynccontextmanager
    async def _connected(
        self, cancel: asyncio.Event | None, earlier: Iterable[ToolSpec] = ()
    ) -> AsyncIterator[tuple[dict[str, "Connection"], list[ToolSpec]]]:
        async with contextlib.AsyncExitStack() as stack:
            connections = {}
            for server in self._mcp:
                from lab.harness.mcp.connection import Connection

                connection = connections[server.name] = Connection(server)
                stack.push_async_callback(connection.close)
                await connection.open(cancel)
            offers = [(each.server, each.tools) for each in connections.values()]
            yield connections, servers.specs_of(offers, self._tools, earlier)

    async def _drive(
        self,
        log: Journal,
        connections: Mapping[str, "Connection"],
        remote: list[ToolSpec],
        opening: list[events.Event],
        trace: PathLike | None,
        cancel: asyncio.Event | None,
    ) -> Result:
        if trace:
            files.check_trace_target(Path(trace))
        run_id, redactor = log.folder.name, Redactor(secrets=[self._api_key])

        def export(recorded: list[events.Event]) -> None:
            masked = [redactor.event(journal.without_handles(event)) for event in recorded]
            files.write(log.folder / "trace.jsonl", b"".join(map(files.line, masked)))
            if trace:
                files.write(Path(trace), journal.as_golden(masked))

        def record(of_run: str, event: events.Event) -> None:
            event.run_id = event.run_id or of_run
            event.time = round(self._clock.now(), 6)
            event.seq = len(log.events)
            # The traces come first: if one cannot be written, the run can still be resumed.
            if isinstance(event, events.RunStopped) and event.run_id == run_id:
                export([*log.events, event])
            if self._on_event:
                self._on_event(event)
            log.append(event)

        async with self._client(self._base_url, self._api_key) as client:
            client.teach(redactor.secrets)
            for server in self._mcp:
                server.teach(redactor.secrets)
            tools = self._tools | {spec.name: Tool(spec) for spec in remote}
            runner = ToolRunner(log, self._clock, tools, connections, self._workspace, record)
            driver = Driver(
                log, client, self._clock, runner, self._workspace, self._stop_when, record
            )
            for event in opening:
                record(run_id, event)
            was = starting_files.read(log.folder)
            place = starting_files.place_of(self._workspace, log.folder)
            if was.place != place:
                log.sync()  # the journal knows of the move first, so that no approval outlives it
                starting_files.write(log.folder, replace(was, place=place))
            if trace:
                files.check_writable(Path(trace))
            token = credentials.in_force.set(lambda: redactor.secrets)
            try:
                await _until_stopped(driver, cancel or asyncio.Event())
            finally:
                credentials.in_force.reset(token)
        root = log.fold.root
        changed = starting_files.changed_files(log.folder, self._workspace, root.changed)
        return replace(root.result(), changed=changed)


async def _until_stopped(driver: Driver, cancel: asyncio.Event) -> None:
    """Cancelling the caller's task is a cancellation too, and is recorded before it goes on."""
    work = asyncio.ensure_future(driver.drive())
    watch = asyncio.ensure_future(cancel.wait())
    try:
        await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watch.cancel()
        work.cancel()
        await asyncio.wait([work])
        if work.cancelled():
            driver.record(driver.journal.folder.name, events.Cancel())
            await driver.drive()
        else:
            work.result()


def tariff_of(settings: Settings, base_url: str) -> prices.Tariff:
    if settings.prices or settings.model == Settings().model:
        return prices.Tariff(settings.prices or prices.DEFAULT_PRICES)
    return prices.of_model([settings.model], prices.today(), prices.host_at(base_url))
