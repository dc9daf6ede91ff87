"""What `lab run` stores beside the journal, so that a run is set up alike on each resume."""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from lab.errors import LabError, unknown
from lab.harness import Settings, handoff, journal, runs
from lab.harness.acceptance import starting_files
from lab.trace.format import files

_FILE = "launch.json"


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

    def workspace_of(self, folder: Path) -> Path:
        return Path(self.workspace) if self.workspace else folder / "workspace"


def read(folder: Path) -> RunConfig:
    try:
        return msgspec.json.decode((folder / _FILE).read_bytes(), type=RunConfig)
    except FileNotFoundError:
        raise LabError(f"run {folder.name} was started from Python; use Harness.resume") from None
    except ValueError as error:
        raise LabError(f"{folder / _FILE} is damaged: {error}") from None


def write(folder: Path, config: RunConfig) -> None:
    files.write(folder / _FILE, msgspec.json.encode(config))


def named_servers(given: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, _, target in (each.partition("=") for each in given):
        if not (re.fullmatch(r"[\w-]+", name) and target.strip()):
            raise LabError("--mcp takes NAME=COMMAND or NAME=URL, as in: files='python server.py'")
        if name in found:
            raise LabError(f"two MCP servers are named {name!r}")
        found[name] = target
    return found


def inherited(
    earlier: Path, config: RunConfig, task: str | None, settings: Settings
) -> tuple[RunConfig, str, Settings]:
    """A run that carries on has the earlier one's job, unless it is given another."""
    was, state = read(earlier), journal.peek(earlier)[1].root
    if not config.workspace:
        _check_is_no_copy(was, earlier)
    workspace = config.workspace or str(was.workspace_of(earlier))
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


def resumed(folder: Path, workspace: Path | None, mcp: dict[str, str]) -> RunConfig:
    """The stored configuration. A new workspace or server is stored too, for later resumes."""
    config = stored = read(folder)
    if others := mcp.keys() - stored.mcp.keys():
        raise LabError(f"--mcp: {unknown('server', min(others), stored.mcp)}")
    if workspace and not workspace.is_dir():
        raise LabError(f"the workspace {workspace} is not a folder")
    if workspace or mcp:
        config = replace(_moved(stored, folder, workspace), mcp=stored.mcp | mcp)
        was = starting_files.read(folder)
        if not was.place:  # the first release kept the place only here
            place = starting_files.place_of(stored.workspace_of(folder).resolve(), folder)
            starting_files.write(folder, replace(was, place=place))
        write(folder, config)
    _check_is_no_copy(config, folder)
    return config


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
