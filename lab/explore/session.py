"""One `lab explore`: the search on a program, and the files that it reads and leaves."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lab.dialects import vendors
from lab.errors import LabError
from lab.explore import cases, injections, programs
from lab.explore.clean_runs import CannotExplore
from lab.explore.search import Options, Search
from lab.harness.runs import new_folder
from lab.observe import baseline
from lab.observe.rules import KILL, RULES
from lab.observe.runner import Program
from lab.redaction.credentials import masked_command
from lab.report.exploration import Exploration
from lab.script.model import Script
from lab.trace.format import files

_TRACES = Path(".lab/explore")


def _sorts_now(found: Exploration, shown_by: baseline.Known) -> baseline.Known:
    """What shows each finding, with what did before and was not settled this time."""
    alone = [(injections.parse(r.faults[0]).sort, r) for r in found.tried if len(r.faults) == 1]
    tried = {sort for sort, _ in alone} - {sort for sort, run in alone if run.doubt}
    return {
        each.name: sorted({*each.sorts, *(set(shown_by.get(each.name, ())) - tried)})
        for each in found.findings
    }


@dataclass
class Session:
    program: Program
    options: Options
    jobs: int
    scheduler: str | None
    progress: Callable[[int, int], None]
    report: Callable[[str], None]

    @property
    def shown_command(self) -> str:
        return masked_command(self.program.command)

    @property
    def rules(self) -> list[str]:
        """Those that were judged."""
        return [rule for rule in RULES if rule != "check" or self.program.check]

    def explore(
        self, source: str, folder: Path, known_in: Path | None, updates: bool
    ) -> Exploration:
        script, warnings = cases.script_from(source)
        known = baseline.read(known_in, "explore", updates)
        shown_by = baseline.read(known_in, "shown_by", updates)
        try:
            schedules = {name: tuple(map(injections.parse, each)) for name, each in known.items()}
        except LabError as error:
            raise LabError(f"{known_in}: {error}") from None
        for warning in warnings:
            self.report(f"warning: {warning}")
        files.check_writable(
            folder.parent / f"{folder.name}.case" if not folder.exists() else folder / "case"
        )
        can_run = {
            name: each
            for name, each in schedules.items()
            if not self._lacks(name.partition(":")[0], each)
        }

        def work(search: Search) -> None:
            search.known = {name: shown_by[name] for name in known if name in shown_by}
            search.explore(list(can_run.values()))

        found = self._searched(script, work, shrinks=True)
        for finding in found.findings:
            finding.is_known = finding.name in known and not finding.is_wider
            held = source if script.written is None else script.written
            finding.case = str(cases.write(folder, finding, held, self.program.vendors))
            finding.reproduce = self._again(finding.case)
        now = {finding.name: finding.faults for finding in found.findings}
        doubted = [run.faults for run in found.tried if run.doubt]
        found.fixed = [name for name in can_run if name not in now and known[name] not in doubted]
        if known_in and updates:
            kept = {k: v for k, v in known.items() if k not in found.fixed} | now
            baseline.write(known_in, "explore", kept)
            sorts = {name: shown_by[name] for name in kept if name in shown_by}
            baseline.write(known_in, "shown_by", sorts | _sorts_now(found, shown_by))
        return found

    def run_case(self, path: Path) -> Exploration:
        case, script, schedule = cases.read(path)
        if lacking := self._lacks(case.rule, schedule):
            raise LabError(f"{path} needs {lacking}")
        asked = vendors.checked([*self.program.vendors, *case.vendors])
        self.program = dataclasses.replace(self.program, vendors=asked)
        doubts: list[str] = []

        def work(search: Search) -> None:
            search.try_case(schedule)
            breaches = search.outcomes[schedule].breaches
            doubts.extend(each.detail for each in breaches if each.rule == case.rule)

        found = self._searched(script, work, shrinks=False)
        for other in (each for each in found.findings if each.rule != case.rule):
            self.report(f"warning: these faults also break {other.rule}: {other.detail}")
        found.findings = [each for each in found.findings if each.rule == case.rule]
        if found.inconclusive:
            raise CannotExplore(f"the run is inconclusive: {found.first_doubt}")
        if doubts and not found.findings:  # another rule is broken, which says nothing of this one
            raise CannotExplore(f"the run is inconclusive: {doubts[0]}")
        for finding in found.findings:
            finding.case = str(path)
        return found

    def _lacks(self, rule: str, schedule: injections.Schedule) -> str:
        if rule == "check" and not self.program.check:
            return "--check COMMAND"
        is_killed = any(each.kind == KILL for each in schedule)
        return "--resume COMMAND" if is_killed and not self.program.resume else ""

    def _searched(
        self, script: Script, work: Callable[[Search], None], shrinks: bool
    ) -> Exploration:
        workspace = self.program.workspace
        program = programs.anchored(
            dataclasses.replace(self.program, workspace=workspace and workspace.resolve())
        )
        hint = vendors.hint(program.command, program.vendors, False)
        with programs.performer(program, self.jobs, self.scheduler, self.progress) as perform:
            search = Search(script, perform, self.options, hint)
            search.run_clean()
            for warning in search.warnings:
                self.report(f"warning: {warning}")
            work(search)
            found = search.report(shrinks)
        folder = new_folder(_TRACES) if found.findings else _TRACES
        for number, finding in enumerate(found.findings, 1):
            finding.trace = str(folder / f"{number}-{finding.rule}.jsonl")
            files.write(Path(finding.trace), b"".join(map(files.line, finding.events)))
        return found

    def _again(self, case: str) -> str:
        program, words = self.program, ["lab", "explore", "--case", case]
        given = {"workspace": program.workspace, "check": program.check, "resume": program.resume}
        given["timeout"] = f"{program.timeout:g}" if program.timeout else ""
        words += [
            word for flag, value in given.items() if value for word in (f"--{flag}", str(value))
        ]
        return masked_command([*words, "--", *program.command])
