"""Where a run's workspace is, and what it held at the start. Kept beside the journal."""

import json
from collections.abc import Iterable
from pathlib import Path

import msgspec

from lab.errors import LabError
from lab.harness import workspace
from lab.trace.format import files

_NAME = "workspace.json"


class StartingFiles(msgspec.Struct, frozen=True):
    place: str = ""  # not known of a run that the first release started
    contents: dict[str, str] | None = None  # only for a run with checks, as it reads every file


def place_of(root: Path, run_folder: Path) -> str:
    """The workspace's path, which is relative if it is in the run's folder and moves with it."""
    return str(root.relative_to(run_folder) if root.is_relative_to(run_folder) else root)


def write(run_folder: Path, start: StartingFiles) -> None:
    # Unlike msgspec, json can hold a file name that is not UTF-8.
    data = json.dumps(msgspec.structs.asdict(start)).encode()
    files.write(run_folder / _NAME, data, durable=True)


def read(run_folder: Path) -> StartingFiles:
    try:
        return StartingFiles(**json.loads((run_folder / _NAME).read_bytes()))
    except FileNotFoundError:
        return StartingFiles()
    except (ValueError, TypeError) as error:
        raise LabError(f"{run_folder / _NAME} is damaged: {error}") from None


def changed_files(run_folder: Path, root: Path, written: Iterable[str]) -> tuple[str, ...]:
    """The files that differ from the start. With no record of it, those that write tools named."""
    before = read(run_folder).contents
    names = written if before is None else workspace.changed(before, workspace.contents(root))
    return tuple(sorted(name.encode(errors="replace").decode() for name in names))
