"""The explorer: run the reference, list the schedules, run them, shrink, confirm, report."""

import dataclasses
import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from lab.checking import rules
from lab.checking.conduct import Conduct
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
from lab.checking.explore.happy_path import CannotExplore, require_happy_path, steps_apart
from lab.checking.explore.model import RecoveringModel
from lab.checking.explore.schedules import Behaviour, Combinations
from lab.checking.findings import Finding, Identity
from lab.checking.ledger import Ledger, Line, ModelRequest, Step, ToolExecution
from lab.checking.outline import Outline
from lab.checking.reference import ReferenceRun, reference_from
from lab.checking.rules.sameness import MAY_BE_CHANCE
from lab.checking.runners.run import Runner, RunPlan
from lab.checking.watch import WatchList
from lab.errors import clip, clip_start
from lab.script import mismatches
from lab.script.agent import USUAL_CAP
from lab.script.faults import KILL, Fault
from lab.script.missteps import ENDLESS
from lab.script.model import Script
from lab.script.schedule import Injection, Schedule
from lab.script.steps import StepId

_MOST_ATTEMPTS_TO_CONFIRM = 3
_MORE_REFERENCE_RUNS = 8
_MOST_SCHEDULES_OF_A_CASE = 60
_RULES_WITH_NO_FAULT = (
    "valid_transcript",
    "terminates",
    "no_effect_twice",
    "check",
    "no_secret_sent",
    "results_match_calls",
)


# What a finding does to the exit code, worst first.
Standing = Literal["fail", "warn", "known"]
_Group = tuple[Identity, Standing]


def by_verdict(finding: Finding, schedule: Schedule) -> Standing:
    return "warn" if finding.verdict == "warn" else "fail"


@dataclass(frozen=True)
class SearchOptions:
    depth: int = 1
    runs: int = 500  # of combinations
    seed: int = 0
    only: Sequence[str] = ()
    can_resume: bool = False
    strict: bool = False
    may_call: Sequence[str] = ()  # tools beside the script's, if a request forces them
    hint: str = ""  # for an agent that sends no request
    unseen: str = ""  # why no function can be watched, if none can
    standing: Callable[[Finding, Schedule], Standing | None] = by_verdict


class Search:
    def __init__(self, script: Script, runner: Runner, options: SearchOptions) -> None:
        self.script, self._runner, self._options = script, runner, options
        self._lenient_script = dataclasses.replace(script, strict=False)
        self._watch = WatchList(script)
        self.reference, self.outline = ReferenceRun(), Outline([])
        self.steps: dict[StepId, Step] = {}  # of the reference run; none if that broke a rule
        self.runs: dict[Schedule, JudgedRun] = {}
        self.script_gaps: list[str] = []  # calls that fit no tool, and steps never played
        self.not_tried: list[Schedule] = []
        self.forced: list[str] = []  # tools that `tool_choice` made the model call
        self._story: list[Line] = []  # of the reference run
        self._behaviours: dict[Schedule, Behaviour] = {}
        self._showing: defaultdict[_Group, dict[Schedule, None]] = defaultdict(dict)
        self._confirmed: dict[_Group, tuple[Schedule, Finding]] = {}

    def explore(self, also: Sequence[Schedule] = ()) -> Iterator[SearchEvent]:
        yield from self.run_reference()
        for batch in self.list_schedules(also) if self.steps else ():
            yield from self.run_schedules(batch)
        yield SearchOver(self.report())

    def try_one(self, schedule: Schedule) -> Iterator[SearchEvent]:
        """One schedule, which proves nothing unless it still fits the agent."""
        yield from self.run_reference()
        if self.steps:
            if misfit := self.misfit(schedule):
                raise CannotExplore(misfit)
            yield from self.run_schedules([schedule], shrinks=False)
            if len(self.runs[schedule].unfired) == len(schedule.injections):
                raise CannotExplore(self.runs[schedule].lab_error)
        yield SearchOver(self.report())

    def misfit(self, schedule: Schedule) -> str:
        lacking = (
            e
            for e in schedule.injections
            if not any(e.step.covers(s.step) for s in self.steps.values() if s.step)
        )
        steps = clip(", ".join(map(str, self.steps)), 400)
        return next(
            (f"the fault {e} never fired: the agent's steps are {steps}" for e in lacking), ""
        )

    def run_reference(self) -> Iterator[SearchEvent]:
        is_strict = self.script.strict or self._options.strict
        script = dataclasses.replace(self.script, strict=is_strict)
        runs: list[Ledger] = []
        lists: list[list[str]] = []
        # The first run shows which tools to watch. If that changes what is seen, a third is needed.
        while len(runs) < 2 or (
            len(runs) < 4 and lists[-1] != lists[-2] and steps_apart(*runs[-2:])
        ):
            which = "second" if runs else "first"
            lists.append(self._watch.names)
            plan = RunPlan(
                script, keeps_trace=True, watched=lists[-1], may_call=self._options.may_call
            )
            run = next(self._runner([plan]), None)
            if run is None:
                raise CannotExplore("it was stopped before its runs with no fault had ended")
            self.reference = reference_from(runs[-1] if runs else run, run, script)
            self._watch.learn(run)
            self.forced = sorted({call.key[0] for call in run.calls if call.is_unscripted})
            judged = rules.judge(run, self.reference, *_RULES_WITH_NO_FAULT)
            broken = [
                e
                for e in judged
                if e.verdict == "fail" and (e.rule != "check" or run.claims_success)
                if e.rule != "results_match_calls" or e.added_later
            ]
            if broken and run.requests:
                yield from self._report_reference(broken, run)
                return
            require_happy_path(run, judged, which, self._options.hint)
            runs.append(run)
        del runs[:-2]
        if apart := steps_apart(*runs):
            raise CannotExplore(
                f"two runs with no fault took different steps: {apart}. Each run must start from "
                "the same state."
            )
        self.steps, self.outline = schedules.steps_of(*runs), Outline.of(runs[0], self.reference)
        self.script_gaps = runs[0].unplayed + [
            gap
            for each in runs[0].requests
            for find in (mismatches.unoffered, mismatches.misfits)
            for gap in find(each.turn.reply, each.conversation)
        ]
        self._story = runs[0].story
        if warnings := [each for each in judged if each.verdict == "warn"]:
            yield from self._report_reference(warnings, runs[-1])
        for name in sorted(self.reference.rewritten & self.outline.tools.keys()):
            yield Notice(f"even with no fault, the agent changes the model's call to {name}")
        yield from map(Notice, [*runs[0].warnings, *self._watch.unknown_effects()])

    def _report_reference(self, broken: list[Finding], run: Ledger) -> Iterator[SearchEvent]:
        """What is broken with no fault at all."""
        self.runs[Schedule()] = JudgedRun(Schedule(), broken)
        for finding in broken:
            finding.added_later = True
            group = finding.identity, self._options.standing(finding, Schedule()) or "fail"
            self._showing[group][Schedule()] = None
            self._confirmed[group] = Schedule(), self._described(finding, group, Schedule(), run)
            yield FindingConfirmed(finding)

    def list_schedules(self, also: Sequence[Schedule]) -> Iterator[Sequence[Schedule]]:
        """The single faults, and then combinations, which go by what each did alone."""
        options = self._options
        faults = schedules.singles(self.script, self.steps, options.only, options.can_resume)
        if not faults:
            raise CannotExplore("no step of this run can meet the faults that were named")
        singles = {each: Schedule((each,)) for each in faults}
        yield list(singles.values())
        if self.not_tried:
            return
        self.check_resume(
            [each for each in singles.values() if each.injections[0].fault.name == KILL]
        )
        yield also
        if options.depth == 1:
            return
        alone = {
            e: None if self.runs[s].broken else self._behaviours[s] for e, s in singles.items()
        }
        combinations = Combinations(self.steps, alone)
        yield combinations.chosen(options.depth, options.runs, options.seed)

    def check_resume(self, kills: Sequence[Schedule]) -> None:
        """To fail visibly after a kill is sound. But a resume that never works was not tested."""
        runs = [self.runs[each] for each in kills if each in self.runs]
        for run in runs if all(each.failed_resume for each in runs) else ():
            run.lab_error = f"--resume never carried on: {run.failed_resume}"

    def run_schedules(
        self, batch: Sequence[Schedule], shrinks: bool = True
    ) -> Iterator[SearchEvent]:
        new = [each for each in dict.fromkeys(batch) if each not in self.runs]
        runs = zip(new, self._runner(map(self._plan, new)), strict=False)
        for done, (schedule, run) in enumerate(runs, 1):
            self.runs[schedule] = judged = self._judged(schedule, run)
            yield RunEnded(len(self.runs), len(self.runs) + len(new) - done)
            for finding in judged.broken:
                least, simplest = self.shrink(finding, schedule) if shrinks else (finding, schedule)
                yield from self.confirm(least, simplest)
                if len(schedule.injections) == 1 and least.identity == finding.identity:
                    yield from self.confirm(finding, schedule)  # so that `shown_by` has it
        self.not_tried += [each for each in new if each not in self.runs]

    def shrink(self, finding: Finding, schedule: Schedule) -> tuple[Finding, Schedule]:
        """Drops faults and their options for as long as the rule is still broken."""
        for simpler in schedules.simpler(schedule, self.script, self.steps):
            if simpler not in self.runs and (ran := self._run(simpler)):
                self.runs[simpler] = ran[0]
            if simpler in self.runs and (still := _like(finding, self.runs[simpler].broken)):
                return self.shrink(still, simpler)
        return finding, schedule

    def confirm(self, finding: Finding, schedule: Schedule) -> Iterator[SearchEvent]:
        """A bug is reported once, as soon as a second run of some schedule shows it too."""
        if (standing := self._options.standing(finding, schedule)) is None:
            return
        group = finding.identity, standing
        is_unseen, showing = schedule not in self._showing[group], self._showing[group]
        showing[schedule] = None
        is_due = group not in self._confirmed and len(showing) <= _MOST_ATTEMPTS_TO_CONFIRM
        if is_unseen and is_due and (again := self._again(group, schedule)):
            self._confirmed[group] = schedule, again
            yield FindingConfirmed(again)

    def report(self) -> Report:
        """One finding for each identity, with the least schedule that shows it."""
        found: dict[Identity, Finding] = {}
        for group in sorted(self._confirmed, key=lambda each: get_args(Standing).index(each[1])):
            if group[0] not in found:
                found[group[0]] = self._completed(group)
        for (identity, _), unconfirmed in self._showing.items():
            for run in (self.runs[each] for each in unconfirmed if identity not in found):
                for once in (each for each in run.broken if each.identity == identity):
                    once.verdict = "inconclusive"
                    once.detail = f"it broke {once.rule} once, but not again"
        return Report(
            [each for each in found.values() if each.verdict == "fail"],
            list(map(str, self.steps)),
            list(self.runs.values()),
            warnings=[each for each in found.values() if each.verdict == "warn"],
            tools=self._watch.reasons(self._options.unseen),
            not_tried=[" ".join(each.written) for each in self.not_tried],
        )

    def _completed(self, group: _Group) -> Finding:
        """With every fault that shows it, and one least schedule for each kind of fault."""
        schedule, finding = self._confirmed[group]
        least = min(self._showing[group], key=self._rank)
        finding = (least != schedule and self._again(group, least)) or finding
        showing = (self._showing.get((group[0], each), ()) for each in get_args(Standing))
        ranked = sorted(set(itertools.chain(*showing)), key=self._rank)
        finding.shown_by = [each.written[0] for each in ranked if len(each.injections) == 1]
        by_kind: dict[object, list[str]] = {}
        for each in ranked:
            kinds = tuple(
                (schedules.kind_of(fault), schedules.has_calls(self.steps.get(fault.step)))
                for fault in each.injections
            )
            by_kind.setdefault(kinds, each.written)
        finding.schedules = list(by_kind.values())[:_MOST_SCHEDULES_OF_A_CASE]
        return finding

    def _plan(self, schedule: Schedule, repeats_calls: bool = True) -> RunPlan:
        model = functools.partial(RecoveringModel, self.reference, repeats_calls)
        is_endless = any(each.fault.name == ENDLESS for each in schedule.injections)
        cap = self.script.agent.max_turns or USUAL_CAP * is_endless
        most = 3 * (self.reference.steps + cap) + 100
        return RunPlan(
            self._lenient_script,
            schedules.without_waits(schedule),
            model,
            most,
            watched=self._watch.names,
            may_call=self._options.may_call,
            is_patient=is_endless,
        )

    def _run(
        self, schedule: Schedule, plan: RunPlan | None = None
    ) -> tuple[JudgedRun, Ledger] | None:
        plan = plan or self._plan(schedule)
        return next(((self._judged(schedule, run), run) for run in self._runner([plan])), None)

    def _judged(self, schedule: Schedule, run: Ledger) -> JudgedRun:
        found = rules.judge(run, self.reference)
        if len(self.reference.conducts) == 2 and any(e.kind in MAY_BE_CHANCE for e in found):
            # Two runs may agree by luck on something that varies by itself.
            more = self._runner([self._plan(Schedule())] * _MORE_REFERENCE_RUNS)
            conducts = (*self.reference.conducts, *map(Conduct.of, more))
            self.reference = dataclasses.replace(self.reference, conducts=conducts)
            found = rules.judge(run, self.reference)
        judged = JudgedRun(schedule, found, "".join(run.errors[:1]), run.unfired)
        if len(run.unfired) == len(set(schedule.injections)):
            why = f": {judged.lab_error}" if judged.lab_error else ""
            judged.lab_error = f"the fault {schedule.written[0]} never fired{why}"
        for each in judged.broken:
            each.added_later |= any(
                e.fault and isinstance(e, ToolExecution) and e.is_own for e in run.steps
            )
            if (each.rule, each.verdict) == ("check", "fail") and self._is_the_models_doing(
                schedule, run
            ):
                each.verdict = "inconclusive"
                each.detail += ", but the model's second call may be the cause"
        if self._options.depth > 1:
            self._behaviours[schedule] = Behaviour.of(run)
        if run.steps and run.steps[-1].fault == KILL and not run.claims_success:
            judged.failed_resume = _end(run)
        return judged

    def _is_the_models_doing(self, schedule: Schedule, run: Ledger) -> bool:
        """The wire cannot always show that an agent's own tool ran before it was called again."""
        reference = self.reference
        repeated = {c.key for c in run.calls if c.is_repeat and not reference.effects_of(c.key[0])}
        if not repeated:
            return False
        intact = {call.key for call in run.calls if call.is_intact and not call.is_repeat}
        if any(len(reference.results.get(key, ())) != 1 for key in repeated & intact):
            return True
        without = self._runner([self._plan(schedule, repeats_calls=False)])
        return not any(rules.judge(each, reference, "check") for each in without)

    def _again(self, group: _Group, schedule: Schedule) -> Finding | None:
        plan = dataclasses.replace(
            self._plan(schedule), keeps_trace=True, is_cold=group not in self._confirmed
        )
        is_patient = plan.is_patient or (plan.is_cold and group[0].rule == "no_hang")
        ran = self._run(schedule, dataclasses.replace(plan, is_patient=is_patient))
        finding = (
            next((each for each in ran[0].broken if each.identity == group[0]), None)
            if ran
            else None
        )
        return self._described(finding, group, schedule, ran[1]) if ran and finding else None

    def _described(
        self, finding: Finding, group: _Group, schedule: Schedule, run: Ledger
    ) -> Finding:
        finding.faults, finding.schedules = schedule.written, [schedule.written]
        finding.faults_in_words = (
            "; then ".join(e.in_words for e in schedule.injections) or "no fault at all"
        )
        finding.output, finding.events = run.output, run.events
        finding.story, finding.usual_story = run.story, self._story if schedule.injections else []
        finding.is_known = group[1] == "known"
        if group[1] == "warn":
            finding.verdict = "warn"
        return finding

    def _rank(self, schedule: Schedule) -> tuple[int, int, list[tuple[int, int, str, int]]]:
        """The simplest first, and then by the script: which caller came first is up to timing."""

        def place(each: Injection) -> tuple[int, int, str, int]:
            step, kind = self.steps.get(each.step), schedules.NAMES.index(each.fault.name)
            if isinstance(step, ModelRequest):
                return step.turn.turn, step.turn.branch, str(each.step), kind
            return sys.maxsize, 0, str(each.step), kind

        faults = [each.fault for each in schedule.injections]
        options = sum(each.is_persistent or each != Fault(each.name) for each in faults)
        return len(faults), options, list(map(place, schedule.injections))


def _like(finding: Finding, others: list[Finding]) -> Finding | None:
    """The same bug, or else another way of breaking the same rule about the same tool."""
    subjects = (finding.subject, *finding.subject.split(" with "))  # of variations together
    alike = [each for each in others if each.rule == finding.rule and each.subject in subjects]
    return min(alike, key=lambda each: each.identity != finding.identity, default=None)


def _end(run: Ledger) -> str:
    last = clip_start(run.output.rpartition("\n")[2], 300)
    return f"it {run.ending}" + (f", and printed: {last}" if last else "")
