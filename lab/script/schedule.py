"""A schedule: the value that says which fault meets which request."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lab.errors import LabError, unknown
from lab.plumbing.jsontext import dumps
from lab.script.faults import KILL, KINDS, Fault, FaultOptions
from lab.script.missteps import ENDLESS
from lab.script.model import Script
from lab.script.respond import ScriptedTurn
from lab.script.steps import EMBEDDINGS, StepId
from lab.script.tools import TOOL_FAULTS


class Injection(NamedTuple):
    """One fault at one step, written `STEP:KIND`, where KIND is as in a script."""

    step: StepId
    fault: Fault

    def __str__(self) -> str:
        options = ", ".join(
            f"{key}: {dumps(value) if key == 'body' else value}"
            if key != "with"
            else f"with: [{', '.join(self.fault.names[1:])}]"
            for key, value in self.fault.written_options.items()
        )
        name = self.fault.name
        return f"{self.step}:{{{name}: {{{options}}}}}" if options else f"{self.step}:{name}"

    @property
    def in_words(self) -> str:
        step, name = self.step, self.fault.name
        if name == KILL:
            when = "just after" if step.tool else "while it waits for"
            return f"SIGKILL {when} {step.in_words}, and a resume"
        is_of_tool = name not in KINDS or step.tool not in ("", EMBEDDINGS)
        does = TOOL_FAULTS[name] if is_of_tool else KINDS[name].does
        does = does.partition(", with `Retry")[0].replace("`", "")
        does += "".join(f"; {KINDS[e].does.replace('`', '')}" for e in self.fault.names[1:])
        does += f": {self.fault.options.to}" if self.fault.options.to else ""
        return f"{name} at {step.in_words}{', persistently' * self.fault.is_persistent} ({does})"

    @property
    def goes_by_attempt(self) -> bool:
        """Whether every caller's first attempts meet it. Any other is met once in a run."""
        return not (self.step.tool or self.step.caller)

    def is_at(self, script: Script, branch: int, turn: int) -> bool:
        step = self.step
        if step.number is None and not step.branch:
            return True
        return step.number in (None, turn) and script.branch_named(step.branch) == branch

    def check(self, scripts: Sequence[Script]) -> None:
        """Raises LabError if none of the scripts has this step."""
        step, tools = self.step, [EMBEDDINGS, *(name for each in scripts for name in each.tools)]
        if self.fault.name == KILL:
            raise LabError(f"--fault {self}: only `lab explore` can kill the agent")
        if step.tool:
            if step.tool not in tools:
                raise LabError(f"--fault: {unknown('tool', step.tool, tools)}")
            return
        having = [(s, at) for s in scripts if (at := s.branch_named(step.branch)) is not None]
        if not having:
            names = [each.name or str(i) for i, each in enumerate(scripts[0].branches) if i]
            raise LabError(f"--fault: {unknown('branch', step.branch, names)}")
        if step.number is None or any(
            s.function or s.branches[at].step_at(step.number) for s, at in having
        ):
            return
        last = int(having[0][0].branches[having[0][1]].length) - 1
        cause = f"the turns are 0 to {last}" if last >= 0 else "write BRANCH/TURN:KIND"
        raise LabError(f"a fault on turn {step} would never fire: {cause}")


@dataclass(frozen=True)
class Schedule:
    """Faults laid over any script. They come before the script's own, and chaos comes last."""

    injections: tuple[Injection, ...] = ()
    chaos: float = 0  # the share of attempts that get a transient fault
    seed: int = 0

    @property
    def written(self) -> list[str]:
        return list(map(str, self.injections))

    def faults_at(
        self, script: Script, turn: ScriptedTurn, is_possible: Callable[[Fault], bool]
    ) -> list[Fault]:
        if not self.injections:
            return list(turn.faults)
        laid = [
            each.fault
            for each in self._at(script, turn.branch, turn.turn)
            if each.step.number is not None or is_possible(each.fault)
        ]
        return [*laid, *turn.faults]

    def fault_for(self, faults: Sequence[Fault], turn: int, attempt: int) -> Fault | None:
        return for_attempt(faults, attempt) or _drawn(self.chaos, self.seed, turn, attempt)

    def may_cut(self, script: Script, branch: int, turn: int) -> bool:
        """Whether some attempt at this turn gets less than the script's reply, or another."""
        kinds = (KINDS[each.name] for each in self._written_at(script, branch, turn))
        return any(
            each.alter
            or "after" in each.options
            or (each.added_later and each.group != "variation")
            for each in kinds
        )

    def endless_by(self, script: Script, branch: int, turn: int) -> Fault | None:
        """Once the model calls without end, it never comes to a later turn of the script."""
        turns = range(int(min(turn, script.branches[branch].length)))
        faults = (fault for each in turns for fault in self._written_at(script, branch, each))
        return next((each for each in faults if each.name == ENDLESS and each.is_persistent), None)

    def may_be_endless(self, script: Script) -> bool:
        arms = (arm for branch in script.branches for step in branch.steps for arm in step.arms())
        faults = [*(e.fault for e in self.injections), *(f for arm in arms for f in arm.faults)]
        return bool(script.branches) and any(each.name == ENDLESS for each in faults)

    def _written_at(self, script: Script, branch: int, turn: int) -> list[Fault]:
        step = script.branches[branch].step_at(turn)
        faults = [fault for arm in (step.arms() if step else ()) for fault in arm.faults]
        return faults + [each.fault for each in self._at(script, branch, turn)]

    def _at(self, script: Script, branch: int, turn: int) -> list[Injection]:
        return [e for e in self.injections if e.goes_by_attempt and e.is_at(script, branch, turn)]


class OncePerRun:
    """A fault policy: each injection is met as often as it says, however the agent comes back."""

    def __init__(self, injections: Sequence[Injection]) -> None:
        self._injections = injections
        self._times_fired = [0] * len(injections)

    @property
    def unfired(self) -> list[Injection]:
        return [
            e for e, times in zip(self._injections, self._times_fired, strict=True) if not times
        ]

    def fault_at(
        self, step: StepId, is_possible: Callable[[Fault], bool] = lambda fault: True
    ) -> Fault | None:
        """A server that sends a variation does so every time."""
        for index, (where, fault) in enumerate(self._injections):
            is_habit = (
                fault.family == "variations" and fault.added_later and not fault.options.times
            )
            is_due = where.covers(step) and (is_habit or self._times_fired[index] < fault.times)
            if is_due and is_possible(fault):
                self._times_fired[index] += 1
                return fault
        return None


def for_attempt(faults: Sequence[Fault], attempt: int) -> Fault | None:
    for fault in faults:
        if attempt < fault.times:
            return fault
        attempt -= int(fault.times)
    return None


_TRANSIENT = (
    Fault("rate_limit", FaultOptions(retry_after=0.05)),
    Fault("server_error"),
    Fault("overloaded"),
    Fault("disconnect"),
)


def _drawn(rate: float, seed: int, turn: int, attempt: int) -> Fault | None:
    digest = hashlib.sha256(f"{seed} {turn} {attempt}".encode()).digest()
    drawn = int.from_bytes(digest[:4]) < rate * 2**32
    return _TRANSIENT[digest[4] % len(_TRANSIENT)] if drawn else None
