"""A case file: one bug, with the script and the schedule that show it."""

import hashlib
import os
import re
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from lab import as_script
from lab.errors import LabError, unknown
from lab.explore import injections
from lab.explore.injections import Schedule
from lab.observe.rules import RULES
from lab.plumbing import documents
from lab.plumbing.jsontext import Object, canonical
from lab.report.exploration import Finding
from lab.script import load
from lab.script.model import Script
from lab.trace.format import files


class Case(Struct, forbid_unknown_fields=True):
    format: Literal[1]
    rule: str
    faults: Annotated[list[str], Meta(min_length=1)]
    script: Object | str  # a function is named, as it cannot be held
    description: str = ""
    vendors: list[str] = []


def script_from(source: load.ScriptSource) -> tuple[Script, list[str]]:
    """A script, or one that is made from a trace, with what that could not keep."""
    if not (isinstance(source, str | os.PathLike) and files.is_trace(Path(source))):
        return load.load(source), []
    written = as_script.as_script(files.read(Path(source)))
    value = documents.parse(written.text.encode(), str(source)).value
    assert isinstance(value, dict)
    return load.load(value), written.warnings


def write(folder: Path, finding: Finding, script: object, vendors: tuple[str, ...]) -> Path:
    """Its name follows from what it holds, so a file that is there already is that same case."""
    held = {"rule": finding.rule, "faults": finding.faults, "script": script}
    words = re.sub(r"[\W_]+", "-", f"{finding.rule} {finding.cause}".lower())[:60].strip("-")
    path = folder / f"{words}-{hashlib.sha256(canonical(held).encode()).hexdigest()[:6]}.yaml"
    if not path.exists():
        head: Object = {"format": 1, "description": f"After {finding.done}, {finding.detail}"}
        head |= {"vendors": list(vendors)} if vendors else {}
        files.write(path, documents.dump(head | held).encode())
    return path


def read(path: Path) -> tuple[Case, Script, Schedule]:
    document = documents.read(path)
    case = document.convert(Case)
    if case.rule not in RULES:
        raise document.error(("rule",), unknown("rule", case.rule, RULES))
    try:
        schedule = tuple(map(injections.parse, case.faults))
    except LabError as error:
        raise document.error(("faults",), str(error)) from None
    try:
        return case, load.load(case.script), schedule
    except LabError as error:
        raise document.error(("script",), str(error)) from None
