"""Sets up the provider, the tools and the signals around a run, for `lab run` and `lab resume`."""

import asyncio
import contextlib
import os
import shutil
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import typer
from msgspec.structs import replace

from lab.cli import run_config, run_report
from lab.cli.flags import log
from lab.cli.run_config import RunConfig
from lab.errors import LabError, unknown
from lab.harness import DEMO_TOOLS, Harness, McpServer, Result, Settings, Tool, journal, runs
from lab.harness.tools import demo, still_running
from lab.plumbing import modules
from lab.provider.scope import Scope, Tracing, script_header
from lab.provider.scripted import Options, Scripted
from lab.provider.server import Server
from lab.script import load
from lab.trace.format import capture, events, files
from lab.trace.format.redact import Redactor

Work = Callable[[Harness, str | None, asyncio.Event], Awaitable[Result]]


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
        earlier = runs.folder_of(root, carry_on)
        config, task, settings = run_config.inherited(earlier, config, task, settings)
    if config.script:
        script = load.load(config.script)
        header, tariff = script_header(script), script.tariff_for(settings.model)
        task = task or script.task
        # A script answers at once, so there is no reason to wait as long as for a real model.
        script_timeout = 2 + script.latency.first_token + 2000 * script.latency.per_token
        idle_timeout = idle_timeout or (None if script.function else script_timeout)
        settings = replace(settings, backoff=0.05)
    elif guess := runs.tariff_of(settings, os.environ.get("LLM_BASE_URL", "")).guess:
        log(f"lab warning: {guess}")
    settings = replace(settings, idle_timeout=idle_timeout or settings.idle_timeout)
    with _provider(config, []) as scope:
        folder = runs.new_folder(root)
        try:
            run_config.write(folder, config)
            if config.workspace is None:
                with files.writing(folder):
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


def resume(
    run_id: str,
    workspace: Path | None,
    mcp: dict[str, str],
    trace: Path | None,
    as_json: bool,
    work: Work,
) -> None:
    folder = runs.folder_of(Path(runs.RUNS).resolve(), run_id)
    recorded, fold = journal.peek(folder)
    config = run_config.resumed(folder, workspace, mcp)
    with _provider(config, recorded) as scope:
        config = replace(config, trace=str(trace)) if trace else config
        _run_and_report(config, folder, scope, fold.root.settings, as_json, work)


def _tools(config: RunConfig, settings: Settings) -> list[Tool]:
    tools = list(DEMO_TOOLS)
    if settings.checks or settings.writable:
        tools.append(demo.write_file)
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
    if others := set(config.trust) - targets.keys():
        raise LabError(f"--trust: {unknown('MCP server', min(others), targets)}")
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


def _run_and_report(
    config: RunConfig,
    folder: Path,
    scope: Scope | None,
    settings: Settings,
    as_json: bool,
    work: Work,
) -> None:
    redactor, has_given_up_on_a_tool = Redactor(), False

    def show(event: events.Event) -> None:
        nonlocal has_given_up_on_a_tool
        if isinstance(event, events.ToolFailure | events.Cancel):
            has_given_up_on_a_tool = True
        run_report.show_event(event, redactor)

    async def cancellable() -> Result:
        cancel, loop = asyncio.Event(), asyncio.get_running_loop()
        still_running.watch(loop)
        loop.add_signal_handler(signal.SIGINT, cancel.set)
        loop.add_signal_handler(signal.SIGTERM, cancel.set)
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
            loop.add_signal_handler(signal.SIGHUP, cancel.set)
        return await work(harness, config.trace, cancel)

    harness = Harness(
        _tools(config, settings),
        settings,
        base_url=scope.base_url if scope else None,
        api_key="" if scope else None,
        workspace=config.workspace_of(folder),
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
    run_report.show_result(replace(result, reason=redactor.text(result.reason)), folder, as_json)
    code = run_report.EXIT_CODES[str(result.status)]
    if has_given_up_on_a_tool and sum(not thread.daemon for thread in threading.enumerate()) > 1:
        sys.stdout.flush()
        os._exit(code)  # Python would wait for a thread of a tool that timed out
    raise typer.Exit(code)
