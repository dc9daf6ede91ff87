"""Which schedules the explorer tries: every single fault, and combinations of them."""

import contextlib
import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from lab.checking.ledger import Ledger, ModelRequest, Step, ToolExecution
from lab.conversation import Reply
from lab.dialects.routes import DIALECTS
from lab.dialects.wire import StampedReply
from lab.errors import LabError, ScriptError, unknown
from lab.plumbing.jsontext import as_object, loads
from lab.provider import delivery, final_reply
from lab.script.faults import KILL, KINDS, OF_EMBEDDINGS, Fault, FaultOptions
from lab.script.missteps import ENDLESS, ODD
from lab.script.model import Script
from lab.script.schedule import Injection, Schedule
from lab.script.steps import EMBEDDINGS, StepId
from lab.script.tools import TOOL_FAULTS

NAMES = tuple(name for name in {**KINDS, **TOOL_FAULTS, KILL: ""} if name != "status")
FAMILIES = ("faults", "variations", "missteps")
EVERY_TURN = StepId(None)
_ONLY_BY_NAME = ("hang", "stall", ODD)  # the first two cost a whole timeout each
_MISSTEPS_THAT_CAN_RECUR = ("unknown_tool", "reasoning_only")  # as they run no tool
_CHUNK_SIZES = ("whole_call", "one_delta")
_CUT_LATE_TOO = ("truncate", "stream_eof")
_ASK_FOR_A_WAIT = ("rate_limit", "server_error", "overloaded")
_MOST_PLACES = 8  # at which a variation is tried by itself
_MOST_LISTED = 200_000  # combinations of classes that are worth holding at once


def check_names(names: Iterable[str]) -> None:
    for name in names:
        if name not in (*FAMILIES, *NAMES):
            raise LabError(unknown("fault", name, (*FAMILIES, *NAMES)))


def kind_of(injection: Injection) -> str:
    """Its name, and the branch or tool that it meets: what outlasts a change to the turns."""
    step = injection.step
    return f"{step.tool or step.branch}:{injection.fault.name}".removeprefix(":")


def without_waits(schedule: Schedule) -> Schedule:
    """Errors ask for no wait, so that a client that obeys them loses no time."""

    def hurried(name: str, options: FaultOptions) -> Fault:
        is_free = name in _ASK_FOR_A_WAIT and options.retry_after is None
        return Fault(name, replace(options, retry_after=0) if is_free else options)

    return Schedule(tuple(Injection(step, hurried(*fault)) for step, fault in schedule.injections))


def steps_of(first: Ledger, second: Ledger) -> dict[StepId, Step]:
    """The steps of two reference runs, in the first one's order, with callers told apart."""
    once, twice = ({each.step for each in run.steps if each.step} for run in (first, second))
    unsteady = {step.for_any_caller for step in once ^ twice}
    callers = Counter(step.for_any_caller for step in once if step.for_any_caller not in unsteady)
    found: dict[StepId, Step] = {}
    for each in first.steps:
        if step := each.step:
            found.setdefault(
                step if callers[step.for_any_caller] > 1 else step.for_any_caller, each
            )
    return found


def singles(
    script: Script, steps: dict[StepId, Step], only: Collection[str], can_resume: bool
) -> list[Injection]:
    """A variation is tried at every turn at once, and calls without end once in each branch."""
    wanted = [
        name
        for name in NAMES
        if name in only or (Fault(name).family in (only or FAMILIES) and name not in _ONLY_BY_NAME)
        if can_resume or name != KILL
    ]
    every: dict[object, Injection] = {}
    for (step_id, step), name in itertools.product(steps.items(), wanted):
        is_everywhere = Fault(name).family == "variations" and Fault(name).added_later
        for fault in _forms(name, step):
            key = (None if is_everywhere else step_id.branch if name == ENDLESS else step_id), fault
            if key not in every and can_meet(script, step, fault):
                every[key] = Injection(EVERY_TURN if is_everywhere else step_id, fault)
    return _unlike_first(list(every.values()), steps)


def simpler(schedule: Schedule, script: Script, steps: dict[StepId, Step]) -> Iterator[Schedule]:
    """With one fault less, with a fault's options dropped, or at one turn in place of all."""
    faults = schedule.injections
    for at, (step, fault) in enumerate(faults):
        others = [(Injection(step, Fault(name)),) for name in fault.names if name != ODD]
        if step == EVERY_TURN:
            places = (place for place, each in steps.items() if can_meet(script, each, fault))
            alone = _unlike_first([Injection(place, fault) for place in places], steps)
            others += [(each,) for each in alone[:_MOST_PLACES]]
        for other in ((), *others):
            if (changed := (*faults[:at], *other, *faults[at + 1 :])) and changed != faults:
                yield Schedule(changed)


def _unlike_first(every: list[Injection], steps: dict[StepId, Step]) -> list[Injection]:
    """One fault of each sort comes before a second of any, so a short search finds the most."""
    seen: Counter[object] = Counter()
    ranks = {}
    for each in every:
        fault, place = (
            each.fault,
            (each.step.tool, each.step.branch, has_calls(steps.get(each.step))),
        )
        sort = (fault.group, fault.is_persistent) if fault.group == "status" else fault.name
        ranks[each] = seen[sort, place], seen[fault, place]
        seen.update([(sort, place), (fault, place)])
    return sorted(every, key=lambda each: ranks[each][::-1])


def has_calls(step: Step | None) -> bool:
    return isinstance(step, ModelRequest) and bool(step.turn.reply.calls)


def is_always_tried(schedule: Schedule) -> bool:
    """Only an HTTP error is persistent in a search. Cases and baselines make others so, too."""
    faults = (each.fault for each in schedule.injections)
    return all(
        each.group == "status" or each.name == ENDLESS or not each.is_persistent for each in faults
    )


def persistent(schedule: Schedule) -> Schedule:
    """Its last fault comes at every attempt, if an agent could meet that fault by retrying."""
    *before, (step, fault) = schedule.injections
    runs_a_tool = fault.group == "misstep" and fault.name not in _MISSTEPS_THAT_CAN_RECUR
    if fault.name == KILL or fault.keeps_the_reply or fault.is_persistent or runs_a_tool:
        return schedule
    return Schedule(
        (*before, Injection(step, Fault(fault.name, replace(fault.options, times="always"))))
    )


def _forms(name: str, step: Step) -> Iterator[Fault]:
    yield Fault(name)
    if Fault(name).group == "status" and not Fault(name).is_persistent:
        yield Fault(name, FaultOptions(times="always"))
    if name in _CUT_LATE_TOO and isinstance(step, ModelRequest) and step.turn.reply.calls:
        yield Fault(name, FaultOptions(after=_all_but_the_closing(step.turn.reply)))
    if Fault(name).group == "quirk" and not Fault(name).added_later and has_calls(step):
        assert isinstance(step, ModelRequest)
        sizes = [each for each in _CHUNK_SIZES if each in DIALECTS[step.dialect].variations.rows]
        del sizes[1 + KINDS[name].needs_stream :]
        yield from (Fault(name, FaultOptions(variations=(each,))) for each in sizes)
    if name == ODD:
        yield from (Fault(name, FaultOptions(to=each)) for each in ("zero", "negative", "huge"))


def _all_but_the_closing(reply: Reply) -> int:
    """A cut that leaves every value complete, so that a repair succeeds and can be seen."""
    written = reply.text + "".join(call.arguments for call in reply.calls)
    return max(len(written) - (2 if written.endswith('"}') else 1), 0)


def can_meet(script: Script, step: Step, fault: Fault) -> bool:
    name = fault.name
    if name == KILL:
        return isinstance(step, ModelRequest) or step.ran
    if isinstance(step, ToolExecution) and step.is_own:
        sees_its_start = step.source != "report"
        return step.ran and (name == "lost_reply" or (name == "error" and sees_its_start))
    if isinstance(step, ToolExecution):
        return name in (OF_EMBEDDINGS if step.step.tool == EMBEDDINGS else TOOL_FAULTS)
    dialect, request, calls = DIALECTS[step.dialect], step.parsed, step.turn.reply.calls
    if name not in KINDS:
        return False
    if fault.added_later:
        return final_reply.is_possible(dialect, request, script, step.turn, fault)
    with contextlib.suppress(ScriptError):
        delivery.check_expressible(Fault(name), dialect, request, bool(calls))
        if not KINDS[name].alter:
            return True
        reply, usage, _ = final_reply.finish(dialect, request, step.turn, 0, Fault(name))
        stamped = StampedReply(reply, usage, step.turn.stamp, name)
        delivery.rendered(dialect, request, stamped, Fault(name))
        if name != "refusal":
            return True
        # In some dialects a refusal is text that ends normally, just as an answer is.
        body = as_object(loads(dialect.render_response(request, stamped)))
        return dialect.parse_response(body).reply.finish != "stop"
    return False


def _together(injections: Sequence[Injection]) -> Schedule:
    """Variations at every turn become one, which the turns with no other fault get."""
    faults = [each for each in injections if each.step != EVERY_TURN]
    if names := sorted({e.fault.name for e in injections if e.step == EVERY_TURN}):
        options = FaultOptions(variations=tuple(names[1:]) or None)
        faults.append(Injection(EVERY_TURN, Fault(names[0], options)))
    return Schedule(tuple(faults))


class Behaviour(NamedTuple):
    """How a run ended, and which steps it took, whatever their order."""

    claims_success: bool
    visits: frozenset[tuple[tuple[StepId, bool], int]]  # with whether each ran or was a repeat

    @classmethod
    def of(cls, run: Ledger) -> "Behaviour":
        visits = Counter(
            (
                each.step.for_any_caller,
                each.is_repeat if isinstance(each, ModelRequest) else each.ran,
            )
            for each in run.steps
            if each.step
        )
        return cls(run.claims_success, frozenset(visits.items()))

    def visits_to(self, step: StepId) -> int:
        return sum(times for (each, _), times in self.visits if each == step.for_any_caller)


class Combinations:
    """All of them if they fit, or else a sample that is spread over what each fault did alone."""

    def __init__(
        self, steps: Iterable[StepId], alone: Mapping[Injection, Behaviour | None]
    ) -> None:
        """A fault has no behaviour if it breaks a rule: whatever is added shrinks back to it."""
        self._positions = {step: index for index, step in enumerate([*steps, EVERY_TURN])}
        self._alone = {each: how for each, how in alone.items() if each.fault.name != ENDLESS}

    def chosen(self, depth: int, most: int, seed: int) -> list[Schedule]:
        sizes = range(2, depth + 1)
        if sum(math.comb(len(self._alone) + size - 1, size) for size in sizes) <= most:
            every = (each for size in sizes for each in itertools.product(self._alone, repeat=size))
            if len(fitting := list(filter(self._is_in_order, every))) <= most:
                return list(dict.fromkeys(map(_together, fitting)))
        chosen: dict[Schedule, None] = {}
        for schedule in itertools.islice(self._drawn(sizes, random.Random(seed)), 100 * most):
            chosen[schedule] = None
            if len(chosen) == most:
                break
        return list(chosen)

    def _drawn(self, sizes: range, dice: random.Random) -> Iterator[Schedule]:
        """Round after round, a schedule for each sequence of classes that can come about."""
        alike: defaultdict[object, list[Injection]] = defaultdict(list)
        for each, behaviour in self._alone.items():
            if behaviour:
                alike[each.step, behaviour, each.fault.group == "misstep"].append(each)
        classes, sequences = list(alike.values()), []
        for size in sizes:
            every: Iterable[Sequence[list[Injection]]] = itertools.product(classes, repeat=size)
            if len(classes) ** size > _MOST_LISTED:
                drawn = (dice.choices(classes, k=size) for _ in range(_MOST_LISTED // len(sizes)))
                every = (sorted(e, key=lambda kinds: self._positions[kinds[0].step]) for e in drawn)
            sequences += [each for each in every if self._can_happen([kinds[0] for kinds in each])]
        while sequences:
            dice.shuffle(sequences)
            yield from (_together(list(map(dice.choice, each))) for each in sequences)

    def _is_in_order(self, injections: Sequence[Injection]) -> bool:
        """Faults at one step meet its attempts in turn, so only there does their order count."""
        # With two missteps the model could call a write twice more than the script does.
        return sum(each.fault.group == "misstep" for each in injections) < 2 and all(
            self._positions[a.step] < self._positions[b.step]
            or (a.step == b.step and not a.fault.is_persistent)
            for a, b in itertools.pairwise(injections)
        )

    def _can_happen(self, injections: Sequence[Injection]) -> bool:
        """Whether the agent, after each fault alone, came to the step of the next."""
        return self._is_in_order(injections) and all(
            (behaviour := self._alone[a])
            and (b.step == EVERY_TURN or behaviour.visits_to(b.step) > (a.step == b.step))
            for a, b in itertools.pairwise(injections)
        )
