"""The findings that a project already knows of, so that only a new one fails."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from msgspec import Struct

from lab.errors import LabError
from lab.plumbing import documents
from lab.trace.format import files

Command = Literal["audit", "explore", "shown_by"]
Known = dict[str, list[str]]  # by the finding's name, the faults that show it


class _File(Struct, forbid_unknown_fields=True):
    format: Literal[1]
    audit: Known = {}
    explore: Known = {}
    shown_by: Known = {}  # for a finding of `explore`, each sort of fault that shows it alone


def _read(path: Path) -> _File:
    return documents.read(path).convert(_File)


def read(path: Path | None, command: Command, updates: bool) -> Known:
    """Also refuses to let an update take the place of a file that is no baseline."""
    if path is None:
        if updates:
            raise LabError("--update needs --baseline FILE")
        return {}
    if updates:
        files.check_writable(path)
    if path.exists():
        known: Known = getattr(_read(path), command)
        return known
    if not updates:
        raise LabError(f"{path} does not exist. Add --update to write it.")
    return {}


def write(path: Path, command: Command, known: Mapping[str, list[str]]) -> None:
    was = _read(path) if path.exists() else _File(1)
    parts = {"audit": was.audit, "explore": was.explore, "shown_by": was.shown_by}
    parts[command] = dict(sorted(known.items()))
    content = {"format": 1} | {name: part for name, part in parts.items() if part}
    text = (
        json.dumps(content, indent=2) + "\n" if path.suffix == ".json" else documents.dump(content)
    )
    files.write(path, text.encode())
