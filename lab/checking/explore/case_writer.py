"""Writes a finding's case as soon as it is confirmed, and completes it when the search is over."""

import os
import re
from pathlib import Path

import msgspec
from msgspec.structs import replace

from lab.checking import cases
from lab.checking.cases import Bug, Case, CaseForm
from lab.checking.events import Report
from lab.checking.explore.portable import PortableAgent
from lab.checking.explore.search import Search
from lab.checking.findings import Finding
from lab.checking.runners.program import Program
from lab.checking.runners.workspace import PREFIX
from lab.plumbing.jsontext import as_object
from lab.script.model import Script


class CaseWriter:
    def __init__(
        self, source: str | None, script: Script, program: Program, search: Search
    ) -> None:
        self._source, self._script, self._program, self._search = source, script, program, search
        self._files: dict[object, tuple[Path, bool]] = {}  # with whether this search made each

    def write(self, finding: Finding, folder: Path, report: Report | None) -> None:
        """A file that another search made is never written over."""
        form, notes = self._form(folder, Bug(*finding.identity), finding.schedules)
        form.description = self._without_paths(f"After {finding.faults_in_words}, {finding.detail}")
        form.known = _others(form, report) if report else []
        path, is_ours = self._files.get((finding.identity, folder), (None, False))
        if path and is_ours:
            cases.save(path, form)
        elif not (path and cases.holds_all_of(path, form)):
            path, _ = self._files[finding.identity, folder] = cases.create(folder, finding, form)
        finding.case, finding.note = str(path), " ".join(notes)

    def update(self, case: Case, report: Report) -> None:
        """Stores the new reference run, and any schedule that now shows the bug."""
        was, found = case.form, [*report.findings, *report.warnings]
        showing = [s for each in found if case.bug.covers(each.identity) for s in each.schedules]
        written = was.schedules + [each for each in showing if each not in was.schedules]
        form, _ = self._form(case.path.parent, case.bug, written)
        if isinstance(was.script, str) and not case.is_of_format_1:
            form.script, form.agent = was.script, self._agent(case.path.parent).block
        elif isinstance(was.script, str) and self._script.function:
            form.script = os.path.relpath(was.script, case.path.parent)
        known = _others(form, report) if case.is_of_format_1 else was.known
        variables = list(dict.fromkeys(was.variables + form.variables))
        cases.save(
            case.path, replace(form, description=was.description, known=known, variables=variables)
        )

    def _agent(self, folder: Path) -> PortableAgent:
        return PortableAgent(self._program, self._script.agent, folder)

    def _form(
        self, folder: Path, bug: Bug, schedules: list[list[str]]
    ) -> tuple[CaseForm, list[str]]:
        program, agent = self._program, self._agent(folder)
        turns = {k: v for k, v in as_object(self._script.document.value).items() if k != "agent"}
        workspace = program.workspace
        form = CaseForm(
            format=2,
            rule=bug.rule,
            cause=bug.cause,
            subject=bug.subject,
            schedules=schedules,
            reference=self._search.outline if any(schedules) else None,
            vendors=list(program.vendors),
            may_call=self._search.forced,
            timeout=program.timeout,
            variables=agent.variables,
            workspace_is_empty=bool(workspace and not any(workspace.glob("*"))),
            script={"agent": msgspec.to_builtins(agent.block)} | turns,
        )
        if self._script.function:
            form.script, form.agent = os.path.relpath(self._source or ".", folder), agent.block
        return form, list(agent.notes)

    def _without_paths(self, text: str) -> str:
        text = re.sub(rf"/[^\s'\"]*/{PREFIX}\w+", "", text)
        folders = sorted({str(self._program.cwd), str(Path.cwd())} - {"/"}, key=len, reverse=True)
        for folder in folders:
            text = text.replace(f"{folder}/", "").replace(folder, ".")
        return re.sub(r"(?<![\w/.:])/(?:[\w.@-]+/)+", "", text)


def _others(form: CaseForm, report: Report) -> list[Bug]:
    own = Bug(form.rule, form.cause, form.subject)
    every = sorted({each.identity for each in (*report.findings, *report.warnings)})
    return [Bug(*each) for each in every if not own.covers(each)]
