"""One `lab explore`: the search on a program, and the files that it reads and leaves."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lab import as_script
from lab.checking import cases
from lab.checking.baseline import Baseline, Known
from lab.checking.events import FindingConfirmed, Notice, Report, SearchEvent, SearchOver
from lab.checking.explore.schedules import kind_of
from lab.checking.explore.search import CannotExplore, Search, SearchOptions
from lab.checking.findings import Finding
from lab.checking.runners import process
from lab.checking.runners.process import Program
from lab.dialects import vendors
from lab.errors import LabError
from lab.harness.runs import new_folder
from lab.redaction.credentials import masked_command
from lab.script import load
from lab.script.faults import KILL
from lab.script.model import Script
from lab.script.schedule import Schedule
from lab.trace.format import files

_TRACES = Path(".lab/explore")


@dataclass
class Session:
    program: Program
    options: SearchOptions
    jobs: int
    scheduler: str | None
    _traces: Path | None = None

    def explore(self, source: str, folder: Path, baseline: Baseline) -> Iterator[SearchEvent]:
        script, warnings = as_script.script_from(source)
        stored = [load.schedule(e.faults, source=f"{baseline.path}:") for e in baseline.known]
        yield from map(Notice, warnings)
        files.check_writable(folder / "case" if folder.exists() else folder.with_suffix(".case"))
        known = zip(baseline.known, stored, strict=True)
        also = [schedule for each, schedule in known if not self._lacks(each.rule, schedule)]

        def is_known(finding: Finding, schedule: Schedule) -> bool:
            entry, (first, *more) = baseline.entry_for(finding), schedule.injections
            return bool(entry and (more or entry.kinds is None or kind_of(first) in entry.kinds))

        def keep(finding: Finding) -> None:
            held = source if script.written is None else script.written
            finding.case = str(cases.write(folder, finding, held, self.program.vendors))
            finding.reproduce = self._again(finding.case)
            if baseline.entry_for(finding) and not finding.is_known:
                finding.note = (
                    "The baseline knows this only for other faults: it may be another bug."
                )

        self.options = dataclasses.replace(self.options, is_known=is_known)
        for event in self._search(script, lambda search: search.explore(also), keep):
            if isinstance(event, SearchOver):
                _settle(baseline, event.report)
            yield event

    def run_case(self, path: Path) -> Iterator[SearchEvent]:
        case, script, schedule = cases.read(path)
        if lacking := self._lacks(case.rule, schedule):
            raise LabError(f"{path} needs {lacking}")
        asked = vendors.checked([*self.program.vendors, *case.vendors])
        self.program = dataclasses.replace(self.program, vendors=asked)

        def keep(finding: Finding) -> None:
            finding.case = str(path)

        for event in self._search(script, lambda search: search.try_one(schedule), keep):
            if isinstance(event, FindingConfirmed) and (other := event.finding).rule != case.rule:
                event = Notice(f"these faults also break {other.rule}: {other.detail}")
            elif isinstance(event, SearchOver):
                report, (run,) = event.report, event.report.tried
                report.findings = [each for each in report.findings if each.rule == case.rule]
                # Another rule that is broken says nothing of this one.
                unsure = [each.detail for each in run.findings if each.rule == case.rule]
                if reason := report.first_doubt or ("" if report.findings else "".join(unsure[:1])):
                    raise CannotExplore(f"the run is inconclusive: {reason}")
            yield event

    def _lacks(self, rule: str, schedule: Schedule) -> str:
        if rule == "check" and not self.program.check:
            return "--check COMMAND"
        is_killed = any(each.fault.name == KILL for each in schedule.injections)
        return "--resume COMMAND" if is_killed and not self.program.resume else ""

    def _search(
        self,
        script: Script,
        work: Callable[[Search], Iterator[SearchEvent]],
        keep: Callable[[Finding], None],
    ) -> Iterator[SearchEvent]:
        hint = vendors.hint(self.program.command, self.program.vendors, False)
        with process.runner(self.program, self.jobs, self.scheduler) as runner:
            for event in work(Search(script, runner, dataclasses.replace(self.options, hint=hint))):
                found = event.report.findings if isinstance(event, SearchOver) else []
                for each in [event.finding] if isinstance(event, FindingConfirmed) else found:
                    if not each.trace:
                        self._write_trace(each)
                        keep(each)
                yield event

    def _write_trace(self, finding: Finding) -> None:
        self._traces = self._traces or new_folder(_TRACES)
        path = self._traces / f"{len(list(self._traces.iterdir())) + 1}-{finding.rule}.jsonl"
        files.write(path, b"".join(map(files.line, finding.events)))
        finding.trace = str(path)

    def _again(self, case: str) -> str:
        program, words = self.program, ["lab", "explore", "--case", case]
        given = {"workspace": program.workspace, "check": program.check, "resume": program.resume}
        given["timeout"] = f"{program.timeout:g}" if program.timeout else ""
        words += [
            word for flag, value in given.items() if value for word in (f"--{flag}", str(value))
        ]
        return masked_command([*words, "--", *program.command])


def _settle(baseline: Baseline, report: Report) -> None:
    """Says which known findings are fixed, and keeps what this search did not settle."""
    alone = [run for run in report.tried if len(run.faults) == 1]
    unsure = {kind_of(run.schedule.injections[0]) for run in alone if run.inconclusive_reason}
    settled = {kind_of(run.schedule.injections[0]) for run in alone} - unsure
    cleared = [run.faults for run in report.tried if not run.inconclusive_reason]
    known = []
    for finding in report.findings:
        entry = baseline.entry_for(finding)
        kinds = set(map(kind_of, load.schedule(finding.shown_by).injections))
        kinds |= set(entry.kinds or ()) - settled if entry else set()
        known.append(Known.of(finding, sorted(kinds)))
    for entry in baseline.known:
        if not any(map(entry.is_about, report.findings)):
            if entry.faults in cleared and settled.issuperset(entry.kinds or ()):
                report.fixed.append(entry.name)
            else:
                known.append(entry)
    baseline.save(known)
