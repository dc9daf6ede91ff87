"""A case file: one bug, with the script, the agent and the schedules that show it."""

import dataclasses
import hashlib
import os
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from lab.checking.findings import Finding, Identity
from lab.checking.outline import Outline
from lab.checking.rules import RULES
from lab.errors import LabError, unknown
from lab.plumbing import documents
from lab.plumbing.documents import Document, Place
from lab.plumbing.jsontext import Object, as_object, canonical
from lab.script import load
from lab.script.agent import AgentForm
from lab.script.model import Script
from lab.script.schedule import Schedule
from lab.trace.format import files

SUFFIXES = (".yaml", ".yml", ".json")


class _Format1(Struct, forbid_unknown_fields=True):
    format: Literal[1]
    rule: str
    faults: Annotated[list[str], Meta(min_length=1)]
    script: Object | str
    description: str = ""
    vendors: list[str] = []


class Bug(Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    rule: str
    cause: str | None = None  # with none, any way of breaking the rule
    subject: str = ""

    def covers(self, identity: Identity) -> bool:
        is_any = self.cause is None and self.rule == identity.rule
        return is_any or (self.rule, self.cause, self.subject) == identity


class CaseForm(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    format: Literal[2]
    description: str = ""
    rule: str
    cause: str | None = None
    subject: str = ""
    schedules: Annotated[list[list[str]], Meta(min_length=1)]
    known: list[Bug] = []  # other bugs that were found beside it
    reference: Outline | None = None  # none if the bug needs no fault
    vendors: list[str] = []
    may_call: list[str] = []  # from --call: tools that a request forces, and the script lacks
    timeout: Annotated[float, Meta(ge=0, le=1e9)] = 0
    variables: list[str] = []  # that its commands take their keys from
    workspace_is_empty: bool = False  # so git does not keep it
    script: Object | str  # a function is named, as it cannot be held
    agent: AgentForm | None = None  # of a function; a script holds its own


@dataclass
class Case:
    path: Path
    form: CaseForm
    script: Script
    schedules: list[Schedule]
    is_of_format_1: bool

    @property
    def bug(self) -> Bug:
        return Bug(self.form.rule, self.form.cause, self.form.subject)


def paths_in(given: Path) -> list[Path]:
    if not given.is_dir():
        return [given]
    found = sorted(each for each in given.rglob("*") if is_case_file(each))
    if not found:
        raise LabError(f"{given}: the folder holds no case file ({', '.join(SUFFIXES)})")
    return found


def is_case_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and not path.is_dir()


def read(path: Path) -> Case:
    document = documents.read(path)
    given = as_object(document.value)
    if "format" not in given:
        raise document.error(
            (), "this is no case file, as it has no `format`. For a script, leave out --case."
        )
    if isinstance(given["format"], int) and given["format"] > 2:
        raise document.error(("format",), "it was written by a later looplab: upgrade to run it")
    if is_old := given["format"] in (1, "1"):
        old = document.convert(_Format1)
        form = CaseForm(format=2, rule=old.rule, schedules=[old.faults], script=old.script)
        form.description, form.vendors = old.description, old.vendors
    else:
        form = document.convert(CaseForm)
        if form.reference is None and any(form.schedules):
            raise document.error(
                (), "`reference` is missing, so the case could not tell if it is stale"
            )
    if form.rule not in RULES:
        raise document.error(("rule",), unknown("rule", form.rule, RULES))
    schedules = [
        _schedule(document, each, ("faults",) if is_old else ("schedules", index))
        for index, each in enumerate(form.schedules)
    ]
    return Case(
        path, form, _script(document, form, Path() if is_old else path.parent), schedules, is_old
    )


def _schedule(document: Document, faults: list[str], place: Place) -> Schedule:
    try:
        schedule = load.schedule(faults, source="the fault")
    except LabError as error:
        raise document.error(place, str(error)) from None
    if any(each.fault.name == "status" for each in schedule.injections):
        raise document.error(place, "`status` is no fault that the explorer tries")
    return schedule


def _script(document: Document, form: CaseForm, folder: Path) -> Script:
    if not isinstance(form.script, str):
        return load.from_document(document.part("script"), "script")
    try:
        script = load.load(load.anchored(form.script, folder))
    except LabError as error:
        raise document.error(("script",), str(error)) from None
    return (
        dataclasses.replace(script, agent=form.agent, document=document) if form.agent else script
    )


def save(path: Path, form: CaseForm) -> None:
    files.write(path, documents.dump(msgspec.to_builtins(form, builtin_types=[Decimal])).encode())


def create(folder: Path, finding: Finding, form: CaseForm) -> tuple[Path, bool]:
    """Its name follows from what it holds. Also says whether the file is new, and so ours."""
    held = msgspec.to_builtins(msgspec.structs.replace(form, description=""))
    words = re.sub(r"[\W_]+", "-", finding.title.lower(), flags=re.ASCII)[:60].strip("-")
    path = folder / f"{words}-{hashlib.sha256(canonical(held).encode()).hexdigest()[:6]}.yaml"
    with files.writing(path):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o666))
        except FileExistsError:
            return path, False
    try:
        save(path, form)
    except LabError:
        path.unlink()
        raise
    return path, True


def holds_all_of(path: Path, form: CaseForm) -> bool:
    """Whether a file of an earlier search already has every schedule of this one."""
    try:
        held = read(path).form
    except LabError:
        return False
    return held.reference == form.reference and all(e in held.schedules for e in form.schedules)
