"""The findings that a project already knows of, so that only a new one fails."""

import json
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from lab.checking.findings import Finding
from lab.errors import LabError
from lab.plumbing import documents
from lab.trace.format import files

Command = Literal["audit", "explore"]


class Known(Struct, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    rule: str
    cause: str | None = None  # its code. Format 1 has none, and knows a finding by its name.
    subject: str = ""
    faults: list[str] = []
    kinds: list[str] | None = None  # of the faults that show it alone. None stands for any.
    reference: str = ""  # a digest of what the reference run did

    @classmethod
    def of(cls, finding: Finding, kinds: list[str] | None = None, reference: str = "") -> "Known":
        return cls(finding.name, *finding.identity, finding.faults, kinds, reference)

    def is_about(self, finding: Finding) -> bool:
        if self.cause is None:
            return self.name == finding.name
        return (self.rule, self.cause, self.subject) == finding.identity


_ByName = dict[str, list[str]]  # format 1. A part stays so until its own command updates it.


class _File(Struct, forbid_unknown_fields=True, omit_defaults=True):
    format: Literal[1, 2]
    audit: list[Known] | _ByName = {}
    explore: list[Known] | _ByName = {}
    shown_by: _ByName = {}  # the kinds of format 1's `explore`


class Baseline:
    """One command's part of the file. With no file, it knows nothing."""

    def __init__(self, path: Path | None, command: Command, updates: bool) -> None:
        self.path, self._command, self.updates = path, command, updates
        if path is None and updates:
            raise LabError("--update needs --baseline FILE")
        if path and updates:
            files.check_writable(path)
        elif path and not path.exists():
            raise LabError(f"{path} does not exist. Add --update to write it.")
        held = self._read()  # so an update never takes the place of a file that is no baseline
        part: list[Known] | _ByName = getattr(held, command)
        # What its release could not have found only warns, until the file is updated.
        self.is_of_format_1 = (
            bool(path)
            and not updates
            and (held.format == 1 or (isinstance(part, dict) and bool(part)))
        )
        if isinstance(part, dict):
            part = [
                Known(name, name.partition(":")[0], faults=faults, kinds=held.shown_by.get(name))
                for name, faults in part.items()
            ]
        self.known = part

    def _read(self) -> _File:
        is_there = self.path and self.path.exists()
        return documents.read(self.path).convert(_File) if self.path and is_there else _File(2)

    def entry_for(self, finding: Finding) -> Known | None:
        return next((each for each in self.known if each.is_about(finding)), None)

    def save(self, known: list[Known]) -> None:
        """Writes this command's part, if an update was asked for."""
        if not (self.path and self.updates):
            return
        held = self._read()
        held.format = 2
        setattr(held, self._command, sorted(known, key=lambda each: each.name))
        held.shown_by = held.shown_by if isinstance(held.explore, dict) else {}
        content = msgspec.to_builtins(held)
        is_json = self.path.suffix == ".json"
        text = json.dumps(content, indent=2) + "\n" if is_json else documents.dump(content)
        files.write(self.path, text.encode())
