"""Sets up the provider, tools and terminal around a run, alike each time it is taken up."""

import asyncio
import contextlib
import os
import re
import shutil
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path

import msgspec
import typer
from msgspec.structs import replace

from lab import modules
from lab.billing.prices import dollars, of_model, today
from lab.cli.flags import log, say, say_json
from lab.errors import LabError, clip, unknown
from lab.harness import (
    DEMO_TOOLS,
    Harness,
    McpServer,
    Result,
    Settings,
    Tool,
    baseline,
    demo,
    handoff,
    journal,
    runs,
    still_running,
)
from lab.harness.pending import CallState
from lab.harness.state import RESUMABLE
from lab.provider.scope import Scope, Tracing, script_header
from lab.provider.scripted import Options, Scripted
from lab.provider.server import Server
from lab.script import load
from lab.trace import capture, events, files, summary
from lab.trace.exchanges import counted
from lab.trace.redact import Redactor

_FILE = "launch.json"
_CODES = {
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
Work = Callable[[Harness, str | None, asyncio.Event], Awaitable[Result]]


class RunConfig(msgspec.Struct, frozen=True, kw_only=True):
    """What `lab resume` needs beside the journal. It holds nothing of the model's endpoint."""

    script: str | None = None
    faults: list[str] = []
    chaos: float = 0
    seed: int = 0
    cache: bool = False
    workspace: str | None = None  # None: the run's own copy of the demo files
    trace: str | None = None
    toolbox: str | None = None
    mcp: dict[str, str] = {}  # a command or URL, by name
    trust: list[str] = []


def named_servers(given: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, _, target in (each.partition("=") for each in given):
        if not (re.fullmatch(r"[\w-]+", name) and target.strip()):
            raise LabError("--mcp takes NAME=COMMAND or NAME=URL, as in: files='python server.py'")
        if name in found:
            raise LabError(f"two MCP servers are named {name!r}")
        found[name] = target
    return found


def start(
    config: RunConfig,
    task: str | None,
    settings: Settings,
    idle_timeout: float | None,
    carry_on: str | None,
    as_json: bool,
) -> None:
    root, header, tariff = Path(runs.RUNS).resolve(), None, None
    if carry_on:
        config, task, settings = _inherited(runs.folder_of(root, carry_on), config, task, settings)
    if config.script:
        script = load.load(config.script)
        header, tariff = script_header(script), script.tariff_for(settings.model)
        task = task or script.task
        # A script answers at once, so there is no reason to wait as long as for a real model.
        patience = 2 + script.latency.first_token + 2000 * script.latency.per_token
        idle_timeout = idle_timeout or (None if script.function else patience)
        settings = replace(settings, backoff=0.05)
    elif settings.model != Settings().model and (
        guess := of_model([settings.model], today()).guess
    ):
        log(f"lab warning: {guess}")
    settings = replace(settings, idle_timeout=idle_timeout or settings.idle_timeout)
    with _provider(config, []) as scope:
        folder = runs.new_folder(root)
        try:
            with files.writing(folder):
                (folder / _FILE).write_bytes(msgspec.json.encode(config))
                if config.workspace is None:
                    demo.copy_files(folder / "workspace")
            text = task or load.built_in("plan").task
            _run_and_report(
                config,
                folder,
                scope,
                settings,
                as_json,
                lambda harness, trace, cancel: harness.run(
                    text,
                    origin=runs.Origin(folder, header, tariff),
                    carry_on=carry_on,
                    trace=trace,
                    cancel=cancel,
                ),
            )
        except LabError:
            if not _has_begun(folder):
                shutil.rmtree(folder)
            raise


def _inherited(
    earlier: Path, config: RunConfig, task: str | None, settings: Settings
) -> tuple[RunConfig, str, Settings]:
    """A run that carries on has the earlier one's job, unless it is given another."""
    was, state = _read(earlier), journal.peek(earlier)[1].root
    if not config.workspace:
        _check_is_no_copy(was, earlier)
    workspace = config.workspace or str(_workspace(was, earlier))
    if not config.mcp:
        config = replace(config, mcp=was.mcp, trust=config.trust or was.trust)
    return (
        replace(config, workspace=workspace, toolbox=config.toolbox or was.toolbox),
        task or state.task.partition(handoff.OPENING)[0].strip(),
        replace(
            settings,
            checks=settings.checks or state.settings.checks,
            protect=settings.protect or state.settings.protect,
            writable=settings.writable or state.settings.writable,
            evaluator=settings.evaluator or state.settings.evaluator,
        ),
    )


def resume(
    run_id: str,
    workspace: Path | None,
    mcp: dict[str, str],
    trace: Path | None,
    as_json: bool,
    work: Work,
) -> None:
    folder = runs.folder_of(Path(runs.RUNS).resolve(), run_id)
    config = _read(folder)
    recorded, fold = journal.peek(folder)
    for name in mcp.keys() - config.mcp.keys():
        raise LabError(f"--mcp: {unknown('server', name, config.mcp)}")
    if workspace and not workspace.is_dir():
        raise LabError(f"the workspace {workspace} is not a folder")
    if workspace or mcp:
        config = replace(_moved(config, folder, workspace), mcp=config.mcp | mcp)
        was = baseline.read(folder)
        if not was.place:  # the first release kept the place only here
            place = baseline.place_of(_workspace(_read(folder), folder).resolve(), folder)
            baseline.write(folder, replace(was, place=place))
        files.write(folder / _FILE, msgspec.json.encode(config))
    _check_is_no_copy(config, folder)
    with _provider(config, recorded) as scope:
        config = replace(config, trace=str(trace)) if trace else config
        _run_and_report(config, folder, scope, fold.root.settings, as_json, work)


def _original(path: str | None, folder: Path) -> Path | None:
    """The other project that holds both this path and this run, if the run is a copy."""
    for project in (Path(path), *Path(path).parents) if path else ():
        run = project / runs.RUNS / folder.name
        if run.is_dir():
            return None if run.samefile(folder) else project
    return None


def _check_is_no_copy(config: RunConfig, folder: Path) -> None:
    if project := _original(config.workspace, folder) or _original(config.toolbox, folder):
        raise LabError(
            f"this is a copy of a run in {project}, and would act on the files there. "
            "Go on with it there, or say with --workspace DIR where it is to work here."
        )


def _moved(config: RunConfig, folder: Path, workspace: Path | None) -> RunConfig:
    if workspace is None:
        return config
    if config.toolbox and (project := _original(config.toolbox, folder)):
        config = replace(config, toolbox=str(Path(config.toolbox).relative_to(project).absolute()))
    return replace(config, workspace=str(workspace.absolute()))


def _read(folder: Path) -> RunConfig:
    try:
        return msgspec.json.decode((folder / _FILE).read_bytes(), type=RunConfig)
    except FileNotFoundError:
        raise LabError(f"run {folder.name} was started from Python; use Harness.resume") from None
    except ValueError as error:
        raise LabError(f"{folder / _FILE} is damaged: {error}") from None


def _workspace(config: RunConfig, folder: Path) -> Path:
    return Path(config.workspace) if config.workspace else folder / "workspace"


def _tools(config: RunConfig, settings: Settings) -> list[Tool]:
    tools = (
        [*DEMO_TOOLS, demo.write_file] if settings.checks or settings.writable else list(DEMO_TOOLS)
    )
    if config.toolbox:
        with contextlib.redirect_stdout(sys.stderr):
            names = modules.names_in(Path(config.toolbox))
        own = [value for value in names.values() if isinstance(value, Tool)]
        if not own:
            raise LabError(f"{config.toolbox} defines no tool; decorate a function with @tool")
        tools += own
    return list({each.spec.name: each for each in tools}.values())


def _servers(config: RunConfig, scope: Scope | None) -> list[McpServer]:
    """A script's own tools come from a server named `script`."""
    targets = ({"script": scope.mcp_url} if scope and scope.has_tools else {}) | config.mcp
    for name in set(config.trust) - targets.keys():
        raise LabError(f"--trust: {unknown('MCP server', name, targets)}")
    return [McpServer(name, each, trust=name in config.trust) for name, each in targets.items()]


def _has_begun(folder: Path) -> bool:
    """Whether the journal holds the run's start, however little of the rest can be read."""
    with contextlib.suppress(FileNotFoundError), (folder / journal.NAME).open("rb") as file:
        return bool(file.readline()) and file.readline().endswith(b"\n")
    return False


@contextlib.contextmanager
def _provider(config: RunConfig, recorded: list[events.Event]) -> Iterator[Scope | None]:
    if not config.script:
        yield None
        return
    options = Options(load.schedule(config.faults, config.chaos, config.seed), cache=config.cache)
    with Server() as server:
        scope = server.open(Scope.of_scripts([config.script], options, Tracing(max_requests=None)))
        last = next((e for e in reversed(recorded) if isinstance(e, events.Response)), None)
        source = scope.router.source
        if last and capture.ATTEMPT_HEADER in last.headers and isinstance(source, Scripted):
            source.carry_on_after(last.headers[capture.ATTEMPT_HEADER])
        if isinstance(source, Scripted) and source.tools:
            source.tools.toolbox.carry_on_after(_scripted_calls(recorded))
        yield scope


def _scripted_calls(recorded: list[events.Event]) -> Iterator[str]:
    """The name of each call that the run has sent to its script's tools."""
    declared = (e.tools for e in recorded if isinstance(e, events.RunStarted))
    names = {t.name: t.remote_name for tools in declared for t in tools if t.server == "script"}
    return (names[e.name] for e in recorded if isinstance(e, events.ToolStart) and e.name in names)


def _is_worth_showing(event: events.Event) -> bool:
    if isinstance(event, events.ToolFailure):  # any other kind is about to be a result
        return event.kind in ("transient", "unknown")
    return event.is_error if isinstance(event, events.ToolResult) else isinstance(event, _SHOWN)


def _run_and_report(
    config: RunConfig,
    folder: Path,
    scope: Scope | None,
    settings: Settings,
    as_json: bool,
    work: Work,
) -> None:
    redactor, gave_up_on = Redactor(), []

    def show(event: events.Event) -> None:
        if isinstance(event, events.ToolFailure | events.Cancel):
            gave_up_on.append(event)
        if isinstance(event, events.RunStarted) and not event.parent:
            log(f"run {event.run_id}")
        elif isinstance(event, events.Snapshot) and event.record:
            log(f"  the record of acceptance is {event.record}")
        elif _is_worth_showing(event):
            words = summary.describe(event, lambda text: clip(redactor.text(text), 200))
            log(f"  {event.type} {words}")

    async def cancellable() -> Result:
        cancel, loop = asyncio.Event(), asyncio.get_running_loop()
        still_running.watch(loop)
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        for number in (signal.SIGINT, signal.SIGTERM, *(() if under_nohup else [signal.SIGHUP])):
            loop.add_signal_handler(number, cancel.set)
        return await work(harness, config.trace, cancel)

    harness = Harness(
        _tools(config, settings),
        settings,
        base_url=scope.base_url if scope else None,
        api_key="" if scope else None,
        workspace=_workspace(config, folder),
        runs=folder.parent,
        mcp=_servers(config, scope),
        on_event=show,
    )
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what a tool prints is no result
            result = asyncio.run(cancellable())
    except files.WriteError as error:
        if not _has_begun(folder):
            raise
        flag = " --trace FILE" if config.trace and config.trace in str(error) else ""
        raise LabError(f"{error}. Nothing is lost: lab resume {folder.name}{flag}") from None
    for warning in scope.warnings if scope else ():
        log(f"lab warning: {warning}")
    _report(replace(result, reason=redactor.text(result.reason)), folder, as_json)
    code = _CODES[str(result.status)]
    if gave_up_on and sum(not thread.daemon for thread in threading.enumerate()) > 1:
        sys.stdout.flush()
        os._exit(code)  # Python would wait for a thread of a tool that timed out
    raise typer.Exit(code)


def _report(result: Result, folder: Path, as_json: bool) -> None:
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
