"""A case file: one bug, with the script and the schedule that show it."""

import hashlib
import re
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from lab.checking.findings import Finding
from lab.checking.rules import RULES
from lab.errors import LabError, unknown
from lab.plumbing import documents
from lab.plumbing.jsontext import Object, canonical
from lab.script import load
from lab.script.model import Script
from lab.script.schedule import Schedule
from lab.trace.format import files


class Case(Struct, forbid_unknown_fields=True):
    format: Literal[1]
    rule: str
    faults: Annotated[list[str], Meta(min_length=1)]
    script: Object | str  # a function is named, as it cannot be held
    description: str = ""
    vendors: list[str] = []


def write(folder: Path, finding: Finding, script: object, vendors: tuple[str, ...]) -> Path:
    """Its name follows from what it holds, so a file that is there already is that same case."""
    held = {"rule": finding.rule, "faults": finding.faults, "script": script}
    words = re.sub(r"[\W_]+", "-", finding.title.lower())[:60].strip("-")
    path = folder / f"{words}-{hashlib.sha256(canonical(held).encode()).hexdigest()[:6]}.yaml"
    if not path.exists():
        head: Object = {"format": 1}
        head["description"] = f"After {finding.faults_in_words}, {finding.detail}"
        head |= {"vendors": list(vendors)} if vendors else {}
        files.write(path, documents.dump(head | held).encode())
    return path


def read(path: Path) -> tuple[Case, Script, Schedule]:
    document = documents.read(path)
    case = document.convert(Case)
    if case.rule not in RULES:
        raise document.error(("rule",), unknown("rule", case.rule, RULES))
    try:
        schedule = load.schedule(case.faults, source="the fault")
    except LabError as error:
        raise document.error(("faults",), str(error)) from None
    try:
        return case, load.load(case.script), schedule
    except LabError as error:
        raise document.error(("script",), str(error)) from None
