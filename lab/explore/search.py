"""Chooses the schedules, has them run and judged, and shrinks each failure to its least one."""

import itertools
import math
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lab.errors import clip_start
from lab.explore import clean_runs, injections
from lab.explore.injections import Injection, Schedule
from lab.explore.model import Clean, Model
from lab.observe import rules
from lab.observe.observation import Asked, Observation, key_of
from lab.observe.rules import KILL, Breach
from lab.report.exploration import Exploration, Finding, Run
from lab.script.model import Script

_MOST_ATTEMPTS_TO_CONFIRM = 3
_MOST_LISTED = 200_000  # combinations of classes that are worth holding at once


@dataclass(frozen=True)
class Trial:
    """One run that is wanted, in a form that can be sent to another machine."""

    script: Script
    clean: Clean | None = None
    schedule: Schedule = ()
    strict: bool = False
    repeats_calls: bool = True
    keeps_trace: bool = False

    def model(self) -> Model:
        return Model(self.script, self.clean, self.schedule, self.strict, self.repeats_calls)


Perform = Callable[[Sequence[Trial]], Iterable[Observation]]  # in the order of the trials


@dataclass(frozen=True)
class Options:
    depth: int = 1
    runs: int = 500  # of combinations
    seed: int = 0
    only: Sequence[str] = ()
    can_resume: bool = False
    strict: bool = False


class Outcome(NamedTuple):
    seen: Observation
    breaches: list[Breach]

    def of(self, rule: str) -> Breach | None:
        return next((each for each in self.breaches if each.rule == rule and each.is_certain), None)

    @property
    def broken(self) -> list[Breach]:
        return [each for each in self.breaches if each.is_certain]

    @property
    def doubt(self) -> str:
        return next(
            iter([*self.seen.errors, *(b.detail for b in self.breaches if not b.is_certain)]), ""
        )


@dataclass
class Search:
    script: Script
    perform: Perform
    options: Options
    hint: str = ""  # for an agent that sends no request
    outcomes: dict[Schedule, Outcome] = field(default_factory=dict)
    known: Mapping[str, Collection[str]] = field(default_factory=dict)  # sorts, by the finding

    def run_clean(self) -> None:
        runs: list[Observation] = []
        for which in ("first", "second"):
            runs += self.perform([Trial(self.script, strict=self.options.strict)])
            clean_runs.check_passed(runs[-1], which, self.hint)
        self.clean, self.warnings = clean_runs.learn(*runs), runs[0].warnings
        self.steps = injections.places(runs[0].steps, runs[1].steps)
        self._usual = _behaviour(runs[0])

    def explore(self, also: Sequence[Schedule] = ()) -> None:
        options = self.options
        singles = list(injections.singles(self.steps, options.only, options.can_resume))
        if not singles:
            raise clean_runs.CannotExplore(
                "no step of this run can meet the faults that were named"
            )
        self.try_all([(each,) for each in singles])
        self._doubt_kills([(each,) for each in singles if each.kind == KILL])
        self.try_all([*self._combinations(singles), *also])

    def _doubt_kills(self, kills: list[Schedule]) -> None:
        """To stop aloud after a kill is sound. But a resume that never works was not tested."""
        outcomes = [self.outcomes[each] for each in kills]
        if not any(o.seen.claims_success or _went_on_after_a_kill(o.seen) for o in outcomes):
            for seen, breaches in outcomes:
                breaches.append(Breach("", "", f"--resume never carried on: {_end(seen)}", False))

    def try_case(self, schedule: Schedule) -> None:
        """One schedule, which proves nothing unless it still fits the agent."""
        for each in schedule:
            if each.place not in self.steps:
                raise clean_runs.CannotExplore(
                    f"the fault {each} never fired: the agent's steps are {', '.join(self.steps)}"
                )
        self.try_all([schedule])
        outcome = self.outcomes[schedule]
        if not any(step.fault == each.kind for step in outcome.seen.steps for each in schedule):
            why = f": {outcome.doubt}" if outcome.doubt else ""
            raise clean_runs.CannotExplore(f"the fault {schedule[0]} never fired{why}")
        if any(each.kind == KILL for each in schedule) and outcome.seen.exit.code in (126, 127):
            raise clean_runs.CannotExplore(f"--resume could not be run: {_end(outcome.seen)}")

    def try_all(self, schedules: Sequence[Schedule]) -> None:
        new = [each for each in dict.fromkeys(schedules) if each not in self.outcomes]
        self.outcomes.update(zip(new, self._judged(new), strict=True))

    def _judged(self, schedules: Sequence[Schedule], keeps_trace: bool = False) -> list[Outcome]:
        trials = [
            Trial(self.script, self.clean, each, keeps_trace=keeps_trace) for each in schedules
        ]
        outcomes = [
            Outcome(seen, rules.judge(seen, self.clean.expected)) for seen in self.perform(trials)
        ]
        for trial, outcome in zip(trials, outcomes, strict=True):
            if (breach := outcome.of("check")) and self._is_the_models_doing(trial, outcome.seen):
                doubt = f"{breach.detail}, but the model's second call may be the cause"
                outcome.breaches[outcome.breaches.index(breach)] = breach._replace(
                    detail=doubt, is_certain=False
                )
        return outcomes

    def _is_the_models_doing(self, trial: Trial, seen: Observation) -> bool:
        """The wire cannot always show that an agent's own tool ran before it was called again."""
        repeated = {
            key_of(call)
            for step in seen.asked
            for call in (step.reply.calls if step.is_repeat else ())
            if call.name not in self.script.tools
        }
        if not repeated:
            return False
        whole = {
            key_of(call) for step in seen.asked if not step.is_repeat for call in step.intact_calls
        }
        if any(len(self.clean.expected.results.get(key, ())) != 1 for key in repeated & whole):
            return True
        (without,) = self.perform(
            [Trial(self.script, self.clean, trial.schedule, repeats_calls=False)]
        )
        return not rules.judge(without, self.clean.expected, "check")

    def _combinations(self, singles: list[Injection]) -> list[Schedule]:
        """All of them if they fit, or else a sample that is spread over what each did alone."""
        sizes, most = range(2, self.options.depth + 1), self.options.runs
        if sum(math.comb(len(singles) + size - 1, size) for size in sizes) <= most:
            every = (each for size in sizes for each in itertools.product(singles, repeat=size))
            fitting = [each for each in every if self._is_in_order(each)]
            if len(fitting) <= most:
                return fitting
        dice = random.Random(self.options.seed)
        classes: defaultdict[object, list[Injection]] = defaultdict(list)
        for each in singles:
            outcome = self.outcomes[each,]
            if not outcome.broken:  # whatever is added to such a fault shrinks back to it
                behaviour = _behaviour(outcome.seen)
                classes[each.place, behaviour == self._usual, behaviour].append(each)
        chosen: dict[Schedule, None] = {}
        drawn = self._drawn(list(classes.values()), sizes, dice)
        for schedule in itertools.islice(drawn, 100 * most):
            chosen[schedule] = None
            if len(chosen) == most:
                break
        return list(chosen)

    def _drawn(
        self, classes: list[list[Injection]], sizes: range, dice: random.Random
    ) -> Iterator[Schedule]:
        """Round after round, a schedule for each sequence of classes that can come about."""
        sequences = []
        for size in sizes:
            every: Iterable[Sequence[list[Injection]]] = itertools.product(classes, repeat=size)
            if len(classes) ** size > _MOST_LISTED:
                drawn = (dice.choices(classes, k=size) for _ in range(_MOST_LISTED // len(sizes)))
                every = (sorted(each, key=lambda kinds: self._position(kinds[0])) for each in drawn)
            sequences += [each for each in every if self._can_happen([kinds[0] for kinds in each])]
        while sequences:
            dice.shuffle(sequences)
            yield from (tuple(map(dice.choice, each)) for each in sequences)

    def _position(self, injection: Injection) -> int:
        return list(self.steps).index(injection.place)

    def _is_in_order(self, schedule: Sequence[Injection]) -> bool:
        """Faults at one step meet its attempts in turn, so only there does their order count."""
        return all(
            self._position(a) < self._position(b) or (a.place == b.place and not a.lasts)
            for a, b in itertools.pairwise(schedule)
        )

    def _can_happen(self, schedule: Sequence[Injection]) -> bool:
        """Whether the agent, after each fault alone, came to the step of the next."""

        def comes_to(a: Injection, b: Injection) -> bool:
            visits = [
                s for s in self.outcomes[a,].seen.steps if s.place == b.place.partition("@")[0]
            ]
            return len(visits) > (a.place == b.place)

        return self._is_in_order(schedule) and all(
            comes_to(*pair) for pair in itertools.pairwise(schedule)
        )

    def _shrunk(self, schedule: Schedule, rule: str) -> Schedule:
        for at, injection in enumerate(schedule):
            before, after = schedule[:at], schedule[at + 1 :]
            once = (*before, injection._replace(for_good=False, after=None), *after)
            for simpler in (before + after, once):
                if simpler and simpler != schedule:
                    self.try_all([simpler])
                    if self.outcomes[simpler].of(rule):
                        return self._shrunk(simpler, rule)
        return schedule

    def report(self, shrinks: bool = True) -> Exploration:
        """One finding for each rule and cause, with the first least schedule that fails again."""
        groups: defaultdict[tuple[str, str], dict[Schedule, None]] = defaultdict(dict)
        for schedule, outcome in list(self.outcomes.items()):
            for breach in outcome.broken:
                least = self._shrunk(schedule, breach.rule) if shrinks else schedule
                shrunk = self.outcomes[least].of(breach.rule) or breach
                groups[shrunk.rule, shrunk.cause][least] = None
        findings, unconfirmed = [], set()
        for (rule, cause), schedules in groups.items():
            ranked = sorted(schedules, key=self._rank)
            sorts = self.known.get(f"{rule}: {cause}")
            new = [
                s for s in ranked if sorts is not None and len(s) == 1 and s[0].sort not in sorts
            ]
            finding = self._confirmed(rule, cause, new)
            is_new = bool(finding)
            old = [each for each in ranked if each not in new]
            if finding := finding or self._confirmed(rule, cause, old):
                shown = ranked if is_new else old
                finding.schedules, finding.is_wider = len(shown), is_new
                finding.sorts = sorted({each[0].sort for each in shown if len(each) == 1})
                findings.append(finding)
            else:
                unconfirmed |= {(each, rule) for each in ranked}
        runs = []
        for schedule, outcome in self.outcomes.items():
            broken = [
                each.rule for each in outcome.broken if (schedule, each.rule) not in unconfirmed
            ]
            doubt = "it broke a rule once, but not again" if outcome.broken else outcome.doubt
            runs.append(Run(list(map(str, schedule)), broken, "" if broken else doubt))
        return Exploration(
            len(runs), sum(bool(each.doubt) for each in runs), findings, list(self.steps), runs
        )

    def _rank(self, schedule: Schedule) -> tuple[int, int, list[tuple[int, int, str]]]:
        """The simplest first, and then by the script: which caller came first is up to timing."""
        steps = [(self.steps.get(each.place), each.place) for each in schedule]
        return (
            len(schedule),
            sum(each.lasts or each.has_options for each in schedule),
            [
                (s.turn, s.branch, place) if isinstance(s, Asked) else (sys.maxsize, 0, place)
                for s, place in steps
            ],
        )

    def _confirmed(self, rule: str, cause: str, schedules: Sequence[Schedule]) -> Finding | None:
        for schedule in schedules[:_MOST_ATTEMPTS_TO_CONFIRM]:
            (outcome,) = self._judged([schedule], keeps_trace=True)
            if breach := outcome.of(rule):
                return Finding(
                    rule,
                    list(map(str, schedule)),
                    breach.detail,
                    cause=cause,
                    done="; then ".join(each.in_words for each in schedule),
                    advice=rules.RULES[rule].advice,
                    output=outcome.seen.output,
                    events=outcome.seen.events,
                )
        return None


def _went_on_after_a_kill(seen: Observation) -> bool:
    return any(step.fault == KILL for step in seen.steps[:-1])


def _end(seen: Observation) -> str:
    last = clip_start(seen.output.rpartition("\n")[2], 300)
    return f"it {seen.ending}" + (f", and printed: {last}" if last else "")


def _behaviour(seen: Observation) -> object:
    """Which steps a run took, whatever their order, and how it ended."""
    steps = sorted(
        (s.place, isinstance(s, Asked) and s.is_repeat, not isinstance(s, Asked) and s.ran)
        for s in seen.steps
    )
    return seen.claims_success, tuple(steps)
