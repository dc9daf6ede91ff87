"""The explorer: run the reference, list the schedules, run them, shrink, confirm, report."""

import dataclasses
import functools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lab.checking import rules
from lab.checking.events import (
    FindingConfirmed,
    JudgedRun,
    Notice,
    Report,
    RunEnded,
    SearchEvent,
    SearchOver,
)
from lab.checking.explore import schedules
from lab.checking.explore.model import RecoveringModel
from lab.checking.explore.schedules import Behaviour, Combinations
from lab.checking.findings import Finding, Identity
from lab.checking.ledger import Ledger, ModelRequest
from lab.checking.reference import ReferenceRun, reference_from
from lab.checking.runners.run import Runner, RunPlan
from lab.errors import LabError, clip_start
from lab.provider.scope import NO_REQUEST
from lab.script.faults import KILL, Fault
from lab.script.model import Script
from lab.script.schedule import Injection, Schedule

_MOST_ATTEMPTS_TO_CONFIRM = 3


class CannotExplore(LabError):
    """The agent's happy path does not work, or a case no longer fits it."""


@dataclass(frozen=True)
class SearchOptions:
    depth: int = 1
    runs: int = 500  # of combinations
    seed: int = 0
    only: Sequence[str] = ()
    can_resume: bool = False
    strict: bool = False
    hint: str = ""  # for an agent that sends no request
    is_known: Callable[[Finding, Schedule], bool] = lambda finding, schedule: False


class Search:
    def __init__(self, script: Script, runner: Runner, options: SearchOptions) -> None:
        self._script, self._runner, self._options = script, runner, options
        self._lenient_script = dataclasses.replace(script, strict=False)
        self._runs: dict[Schedule, JudgedRun] = {}
        self._behaviours: dict[Schedule, Behaviour] = {}
        self._failed_resumes: dict[Schedule, str] = {}
        # Both are by a finding's identity, and by whether the baseline knows it under that fault.
        self._showing: defaultdict[tuple[Identity, bool], dict[Schedule, None]] = defaultdict(dict)
        self._confirmed: dict[tuple[Identity, bool], tuple[Schedule, Finding]] = {}

    def explore(self, also: Sequence[Schedule] = ()) -> Iterator[SearchEvent]:
        yield from self.run_reference()
        for batch in self.list_schedules(also):
            yield from self.run_schedules(batch)
        yield SearchOver(self.report())

    def try_one(self, schedule: Schedule) -> Iterator[SearchEvent]:
        """One schedule, which proves nothing unless it still fits the agent."""
        yield from self.run_reference()
        for each in schedule.injections:
            if each.step not in self._steps:
                steps = ", ".join(map(str, self._steps))
                raise CannotExplore(f"the fault {each} never fired: the agent's steps are {steps}")
        (run,) = self._runner([self._plan(schedule)])
        if len(run.unfired) == len(schedule.injections):
            why = "".join(f": {error}" for error in run.errors[:1])
            raise CannotExplore(f"the fault {schedule.written[0]} never fired{why}")
        if KILL in run.faults and run.exit.code in (126, 127):
            raise CannotExplore(f"--resume could not be run: {_end(run)}")
        self._runs[schedule] = judged = self._judged(schedule, run)
        for finding in judged.broken:
            yield from self.confirm(finding, schedule)
        yield SearchOver(self.report())

    def run_reference(self) -> Iterator[SearchEvent]:
        is_strict = self._script.strict or self._options.strict
        script, runs = dataclasses.replace(self._script, strict=is_strict), list[Ledger]()
        for which in ("first", "second"):
            runs += self._runner([RunPlan(script)])
            _check_passed(runs[-1], which, self._options.hint)
        once, twice = (Counter(e.step.for_any_caller for e in r.steps if e.step) for r in runs)
        for step in (once - twice) + (twice - once):
            raise CannotExplore(
                f"two runs with no fault took different steps: {step} came {once[step]} and then "
                f"{twice[step]} times. Each run must start from the same state."
            )
        by_arrival = {index for index, each in enumerate(script.branches) if each.by_arrival}
        self._reference = reference_from(runs[0], runs[1], by_arrival)
        self._steps = schedules.steps_of(*runs)
        yield from map(Notice, runs[0].warnings)

    def list_schedules(self, also: Sequence[Schedule]) -> Iterator[Sequence[Schedule]]:
        """The single faults, and then combinations, which go by what each did alone."""
        options = self._options
        faults = schedules.singles(self._steps, options.only, options.can_resume)
        if not faults:
            raise CannotExplore("no step of this run can meet the faults that were named")
        singles = {each: Schedule((each,)) for each in faults}
        yield list(singles.values())
        kills = [schedule for each, schedule in singles.items() if each.fault.name == KILL]
        # To fail visibly after a kill is sound. But a resume that never works was not tested.
        if all(each in self._failed_resumes for each in kills):
            for each in kills:
                self._runs[
                    each
                ].lab_error = f"--resume never carried on: {self._failed_resumes[each]}"
        alone = {
            e: None if self._runs[s].broken else self._behaviours[s] for e, s in singles.items()
        }
        combinations = Combinations(self._steps, alone)
        yield [*combinations.chosen(options.depth, options.runs, options.seed), *also]

    def run_schedules(self, batch: Sequence[Schedule]) -> Iterator[SearchEvent]:
        new = [each for each in dict.fromkeys(batch) if each not in self._runs]
        runs = zip(new, self._runner(map(self._plan, new)), strict=True)
        for done, (schedule, run) in enumerate(runs, 1):
            self._runs[schedule] = judged = self._judged(schedule, run)
            yield RunEnded(len(self._runs), len(self._runs) + len(new) - done)
            for finding in judged.broken:
                yield from self.confirm(*self.shrink(finding, schedule))

    def shrink(self, finding: Finding, schedule: Schedule) -> tuple[Finding, Schedule]:
        """Drops faults and their options for as long as the rule is still broken."""
        faults = schedule.injections
        for at, (step, fault) in enumerate(faults):
            before, after = faults[:at], faults[at + 1 :]
            plain = Injection(step, Fault(fault.name))
            for simpler in map(Schedule, (before + after, (*before, plain, *after))):
                if simpler.injections and simpler != schedule:
                    if simpler not in self._runs:
                        self._runs[simpler] = self._run(simpler)[0]
                    if still := _like(finding, self._runs[simpler].broken):
                        return self.shrink(still, simpler)
        return finding, schedule

    def confirm(self, finding: Finding, schedule: Schedule) -> Iterator[SearchEvent]:
        """A bug is reported once, as soon as a second run of some schedule shows it too."""
        key = finding.identity, self._options.is_known(finding, schedule)
        is_new, showing = schedule not in self._showing[key], self._showing[key]
        showing[schedule] = None
        is_due = key not in self._confirmed and len(showing) <= _MOST_ATTEMPTS_TO_CONFIRM
        if is_new and is_due and (again := self._again(key, schedule)):
            self._confirmed[key] = schedule, again
            yield FindingConfirmed(again)

    def report(self) -> Report:
        """One finding for each identity, with the least schedule that shows it."""
        findings: dict[Identity, Finding] = {}
        for key, (schedule, finding) in sorted(self._confirmed.items(), key=lambda e: e[0][1]):
            least = min(self._showing[key], key=self._rank)
            finding = (least != schedule and self._again(key, least)) or finding
            showing = [*self._showing[key], *self._showing[key[0], True]]
            alone = sorted({each for each in showing if len(each.injections) == 1}, key=self._rank)
            finding.shown_by = [each.written[0] for each in alone]
            findings.setdefault(finding.identity, finding)
        for (identity, _), unconfirmed in self._showing.items():
            for run in (self._runs[each] for each in unconfirmed if identity not in findings):
                for each in (each for each in run.broken if each.identity == identity):
                    each.verdict, each.detail = (
                        "inconclusive",
                        "it broke a rule once, but not again",
                    )
        return Report(list(findings.values()), list(map(str, self._steps)), [*self._runs.values()])

    def _plan(self, schedule: Schedule, repeats_calls: bool = True) -> RunPlan:
        model = functools.partial(RecoveringModel, self._reference, repeats_calls)
        most = 3 * self._reference.steps + 100
        return RunPlan(self._lenient_script, schedules.without_waits(schedule), model, most)

    def _run(self, schedule: Schedule, keeps_trace: bool = False) -> tuple[JudgedRun, Ledger]:
        (run,) = self._runner([dataclasses.replace(self._plan(schedule), keeps_trace=keeps_trace)])
        return self._judged(schedule, run), run

    def _judged(self, schedule: Schedule, run: Ledger) -> JudgedRun:
        judged = JudgedRun(schedule, rules.judge(run, self._reference), "".join(run.errors[:1]))
        for each in judged.broken:
            if each.rule == "check" and self._is_the_models_doing(schedule, run):
                each.verdict = "inconclusive"
                each.detail += ", but the model's second call may be the cause"
        if self._options.depth > 1 or len(schedule.injections) == 1:
            self._behaviours[schedule] = Behaviour.of(run)
        if run.steps and run.steps[-1].fault == KILL and not run.claims_success:
            self._failed_resumes[schedule] = _end(run)
        return judged

    def _is_the_models_doing(self, schedule: Schedule, run: Ledger) -> bool:
        """The wire cannot always show that an agent's own tool ran before it was called again."""
        reference = self._reference
        repeated = {c.key for c in run.calls if c.is_repeat and c.key[0] not in self._script.tools}
        if not repeated:
            return False
        intact = {call.key for call in run.calls if call.is_intact and not call.is_repeat}
        if any(len(reference.results.get(key, ())) != 1 for key in repeated & intact):
            return True
        (without,) = self._runner([self._plan(schedule, repeats_calls=False)])
        return not rules.judge(without, reference, "check")

    def _again(self, key: tuple[Identity, bool], schedule: Schedule) -> Finding | None:
        judged, run = self._run(schedule, keeps_trace=True)
        finding = next((each for each in judged.broken if each.identity == key[0]), None)
        if finding:
            finding.faults, finding.is_known = schedule.written, key[1]
            finding.faults_in_words = "; then ".join(e.in_words for e in schedule.injections)
            finding.output, finding.events = run.output, run.events
        return finding

    def _rank(self, schedule: Schedule) -> tuple[int, int, list[tuple[int, int, str, int]]]:
        """The simplest first, and then by the script: which caller came first is up to timing."""

        def place(each: Injection) -> tuple[int, int, str, int]:
            step, kind = self._steps.get(each.step), schedules.NAMES.index(each.fault.name)
            if isinstance(step, ModelRequest):
                return step.turn.turn, step.turn.branch, str(each.step), kind
            return sys.maxsize, 0, str(each.step), kind

        faults = [each.fault for each in schedule.injections]
        options = sum(each.is_persistent or each != Fault(each.name) for each in faults)
        return len(faults), options, list(map(place, schedule.injections))


def _like(finding: Finding, others: list[Finding]) -> Finding | None:
    """The same bug, or else another way of breaking the same rule about the same tool."""
    alike = [e for e in others if (e.rule, e.subject) == (finding.rule, finding.subject)]
    return min(alike, key=lambda each: each.identity != finding.identity, default=None)


def _check_passed(run: Ledger, which: str, hint: str) -> None:
    output = run.output
    if not run.requests:
        cause = f"{NO_REQUEST}, and it {run.ending}. {hint}".strip()
    elif run.refusal:
        cause = f"it sent a request that the real API refuses: {run.refusal}"
    elif run.errors or not run.claims_success:
        cause = "\n".join(run.errors) or f"it {run.ending}"
    elif run.check and (failed := rules.judge(run, ReferenceRun(), "check")):
        cause, output = failed[0].detail, f"{run.check.stdout}{run.check.stderr}".strip()
    else:
        return
    printed = f"\nIt printed:\n{clip_start(output, 2000)}" if output else ""
    raise CannotExplore(f"the {which} run with no fault failed: {cause}{printed}")


def _end(run: Ledger) -> str:
    last = clip_start(run.output.rpartition("\n")[2], 300)
    return f"it {run.ending}" + (f", and printed: {last}" if last else "")
