"""One `lab explore`: its searches on a program, and the files that it reads and leaves."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from lab import as_script
from lab.checking import cases
from lab.checking.baseline import Baseline
from lab.checking.cases import Case
from lab.checking.events import (
    CaseVerdict,
    FindingConfirmed,
    Notice,
    Report,
    SearchEvent,
    SearchOver,
)
from lab.checking.explore import draft, known
from lab.checking.explore.case_run import CaseRun
from lab.checking.explore.case_writer import CaseWriter
from lab.checking.explore.happy_path import CannotExplore
from lab.checking.explore.portable import PortableAgent
from lab.checking.explore.search import Search, SearchOptions, Standing
from lab.checking.findings import Finding
from lab.checking.runners import program
from lab.checking.runners.pool import Pool
from lab.checking.runners.program import Program
from lab.dialects import vendors
from lab.errors import LabError
from lab.harness.runs import new_folder
from lab.plumbing import documents
from lab.plumbing.process import CannotStart
from lab.redaction.credentials import secret_variables
from lab.script import load
from lab.script.faults import KILL
from lab.script.missteps import ODD
from lab.script.model import Script
from lab.script.schedule import Schedule
from lab.trace.format import files

_TRACES = Path(".lab/explore")
_DRAFT = "lab-script"
_ISOLATED = re.compile(r"python[\d.]*(?: -\w+)*? -\w*[SIE]")
_UNENTERED = "the lab cannot enter a Python that is started with -S, -I or -E"


@dataclass
class Session:
    flags: Program  # what the command line says of the agent
    options: SearchOptions
    jobs: int
    scheduler: str | None = None
    max_time: float | None = None
    fails_on_warnings: bool = False
    is_interrupted: bool = False
    program: Program = dataclasses.field(default_factory=Program)  # of the latest search
    drafted: str = ""  # the script that it wrote
    _folder: Path | None = None  # of this session's traces

    def __post_init__(self) -> None:
        self._began = time.monotonic()

    def interrupt(self) -> None:
        self.is_interrupted = True

    def explore(self, source: str, folder: Path, baseline: Baseline) -> Iterator[SearchEvent]:
        """With no `source`, it drafts a script first."""
        if not source:
            yield from self._draft()
        source = source or self.drafted
        script, warnings = as_script.script_from(source)
        home = Path(source).parent if script.document.lines else Path()
        self.program = program.of_script(script, home, self.flags)
        if KILL in self.options.only and not self.program.resume:
            raise LabError("--fault kill needs --resume COMMAND")
        if ODD in self.options.only and not self.program.checks:
            raise LabError(f"--fault {ODD} needs --check COMMAND, as nothing else can judge it")
        stored = known.schedules_of(baseline)
        also = [each for entry, each in stored if not self._lacks(entry.rule, [each])]
        files.check_writable(folder / "case" if folder.exists() else folder.with_suffix(".case"))
        yield from map(Notice, warnings)
        with self._searching(script, lambda *shown: known.standing(baseline, *shown)) as search:
            writer = CaseWriter(source, script, self.program, search)

            def keep(finding: Finding, report: Report | None) -> None:
                gates = finding.verdict == "fail" or self.fails_on_warnings
                writer.write(finding, folder if gates else self._own_folder(), report)
                finding.reproduce = shlex.join(["lab", "explore", "--case", finding.case or ""])
                finding.note = f"{known.note(baseline, finding)} {finding.note}".strip()

            for event in self._with_files(search.explore(also), keep):
                if isinstance(event, SearchOver):
                    if reason := self._pool.warm.cold_because:
                        yield Notice(f"every run started cold, which is slower, because {reason}")
                    yield from map(Notice, known.settle(baseline, event.report, search))
                yield event

    def _draft(self) -> Iterator[Notice]:
        placeholder = load.load(draft.PLACEHOLDER)
        self.program = program.of_script(placeholder, Path(), self.flags)
        with Pool(dataclasses.replace(self.program, is_cold=True), 1) as pool:
            runner = functools.partial(pool.run_all, is_stopped=lambda: self.is_interrupted)
            script, notices = draft.drafted(runner, self.options.may_call, self._hint)
        block = PortableAgent(self.program, placeholder.agent, Path()).block
        block.cwd = None if block.cwd == "." else block.cwd
        text = documents.dump({"agent": msgspec.to_builtins(block)} | script).encode()
        names = (Path(f"{_DRAFT}-{n}.yaml".replace("-1.", ".")) for n in itertools.count(1))
        path = next(
            e for e in names if not os.path.lexists(e) or (e.is_file() and e.read_bytes() == text)
        )
        files.write(path, text)
        self.drafted = str(path)
        yield Notice(f"drafted {path}. Edit it, and explore it again with `lab explore {path}`")
        yield from map(Notice, notices)

    @property
    def _hint(self) -> str:
        command = self.program.command
        words = [command] if isinstance(command, str) else command
        return vendors.hint(words, self.program.vendors, False)

    def run_cases(self, given: Sequence[Path], updates: bool) -> Iterator[SearchEvent]:
        paths = dict.fromkeys(path for each in given for path in cases.paths_in(each))
        every = [(case, self._program_of(case)) for case in map(cases.read, paths)]
        total = Report([])
        beside: list[tuple[Program, Finding]] = []  # seen by a case that is about another bug
        for case, self.program in every:
            try:
                yield from self._run_case(case, updates, total, beside)
            except (CannotExplore, CannotStart) as error:
                total.cases.append(CaseVerdict(str(case.path), 3, str(error)))
            yield from total.cases[-1:] if total.cases[-1].exit else ()
        # A case passes last, since another's faults may yet show its bug.
        for at, (case, own) in enumerate(every):
            if total.cases[at].exit == 0:
                shown = (
                    e for p, e in beside if p.is_same_agent(own) and case.bug.covers(e.identity)
                )
                if still := next(shown, None):
                    reason = (
                        f"its bug is still there under {' '.join(still.faults)}, in another case"
                    )
                    total.cases[at] = CaseVerdict(str(case.path), 1, reason)
                yield total.cases[at]
        yield SearchOver(total)

    def _program_of(self, case: Case) -> Program:
        form, flags = case.form, self.flags
        asked = vendors.checked([*flags.vendors, *form.vendors])
        flags = dataclasses.replace(flags, vendors=asked, timeout=flags.timeout or form.timeout)
        self.program = program.of_script(
            case.script, case.path.parent, flags, form.workspace_is_empty
        )
        if lacking := self._lacks(form.rule, case.schedules):
            raise LabError(f"{case.path} needs {lacking}")
        return self.program

    def _run_case(
        self, case: Case, updates: bool, total: Report, beside: list[tuple[Program, Finding]]
    ) -> Iterator[SearchEvent]:
        for name in case.form.variables:
            if f"${name}" in self.program.commands_as_text and not os.environ.get(name):
                raise CannotExplore(f"its commands need the variable {name}, which is not set")
        leaked = case.form.subject if case.form.rule == "no_secret_sent" else ""
        if leaked.isidentifier() and leaked not in dict(secret_variables()):
            raise CannotExplore(f"it needs a long, random value in the variable {leaked}")
        run = CaseRun(case)

        def keep(finding: Finding, report: Report | None) -> None:
            finding.case = str(case.path)

        with self._searching(case.script, run.standing, case.form.may_call) as search:
            for event in self._with_files(run.run(search, aims_anew=updates), keep):
                if isinstance(event, FindingConfirmed) and (other := event.finding).is_known:
                    beside.append((self.program, other))
                    faults = " ".join(other.faults) or "no fault"
                    event = Notice(
                        f"{case.path}: under {faults}, {other.rule} is also broken: {other.detail}"
                    )
                yield event
            report = search.report()
            yield from (
                e
                for e in self._with_files(iter([SearchOver(report)]), keep)
                if isinstance(e, Notice)
            )
        found = [each for each in (*report.findings, *report.warnings) if not each.is_known]
        total.findings += found
        total.tools |= report.tools
        total.tried += report.tried
        total.steps += [step for step in report.steps if step not in total.steps]
        changes, doubts = run.changes(search), list(run.doubts(search))
        is_updated = updates and not doubts and bool(search.steps)
        if is_updated:
            CaseWriter(None, case.script, self.program, search).update(case, report)
        if found:
            is_same = any(case.bug.covers(each.identity) for each in found)
            code, reason = (
                1,
                "its bug is still there"
                if is_same
                else f"its bug has turned into another: {found[0].title}",
            )
        elif changes and not is_updated:
            advice = "If that is meant, mend the case's script, and run it with --update."
            code, reason = 3, f"it is stale: {'; '.join(changes + doubts[:1])}. {advice}"
        else:
            code, reason = (3, doubts[0]) if doubts else (0, "its bug is fixed")
        note = " (updated)" if is_updated else " (not updated)" * updates
        total.cases.append(CaseVerdict(str(case.path), code, reason + note))

    def _lacks(self, rule: str, needed: Sequence[Schedule]) -> str:
        if rule == "check" and not self.program.checks:
            return "--check COMMAND"
        is_killed = any(each.fault.name == KILL for s in needed for each in s.injections)
        return "--resume COMMAND" if is_killed and not self.program.resume else ""

    @contextlib.contextmanager
    def _searching(
        self,
        script: Script,
        standing: Callable[[Finding, Schedule], Standing | None],
        may_call: Sequence[str] = (),
    ) -> Iterator[Search]:
        def is_stopped() -> bool:
            # The reference runs are never cut short for time: without them, nothing is known.
            is_late = self.max_time and time.monotonic() - self._began > self.max_time
            return self.is_interrupted or bool(is_late and search.steps)

        options = dataclasses.replace(
            self.options,
            hint=self._hint,
            unseen=_UNENTERED if _ISOLATED.search(self.program.commands_as_text) else "",
            standing=standing,
            may_call=[*self.options.may_call, *may_call],
            can_resume=bool(self.program.resume),
        )
        if self.scheduler and not self.program.workspace:
            raise LabError("--scheduler needs --workspace DIR, since runs go on at the same time")
        with Pool(
            self.program, self.jobs if self.program.workspace else 1, self.scheduler
        ) as self._pool:
            yield (
                search := Search(
                    script, lambda plans: self._pool.run_all(plans, is_stopped), options
                )
            )

    def _with_files(
        self, events: Iterator[SearchEvent], keep: Callable[[Finding, Report | None], None]
    ) -> Iterator[SearchEvent]:
        """Writes each finding's trace and case. One that cannot be written loses no finding."""
        for event in events:
            report = event.report if isinstance(event, SearchOver) else None
            found = [*report.findings, *report.warnings] if report else []
            for finding in [event.finding] if isinstance(event, FindingConfirmed) else found:
                for write in (self._write_trace, keep):
                    try:
                        write(finding, report)
                    except LabError as error:
                        yield Notice(str(error))
            yield event

    def _own_folder(self) -> Path:
        self._folder = self._folder or new_folder(_TRACES)
        return self._folder

    def _write_trace(self, finding: Finding, report: Report | None) -> None:
        if not finding.trace:
            number = len(list(self._own_folder().glob("*.jsonl"))) + 1
            path = self._own_folder() / f"{number}-{finding.rule}.jsonl"
            files.write(path, b"".join(map(files.line, finding.events)))
            finding.trace = str(path)
