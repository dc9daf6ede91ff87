"""A schedule: the value that says which fault meets which request."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lab.errors import LabError, unknown
from lab.script.faults import KINDS, Fault, FaultOptions
from lab.script.model import Script
from lab.script.respond import ScriptedTurn


class Placement(NamedTuple):
    """Faults for the first attempts at one turn, or with None, at every turn.

    With no `branch`, a turn is one of the main branch, and every turn is that of any branch.
    """

    turn: int | None
    faults: tuple[Fault, ...]
    branch: str = ""

    def is_at(self, script: Script, branch: int, turn: int) -> bool:
        if self.turn is None and not self.branch:
            return True
        return self.turn in (None, turn) and script.branch_named(self.branch) == branch

    def check(self, scripts: Sequence[Script]) -> None:
        """Raises LabError if none of the scripts has this place."""
        having = [(s, at) for s in scripts if (at := s.branch_named(self.branch)) is not None]
        if not having:
            names = [each.name or str(i) for i, each in enumerate(scripts[0].branches) if i]
            raise LabError(f"--fault: {unknown('branch', self.branch, names)}")
        if self.turn is None or any(
            s.function or s.branches[at].step_at(self.turn) for s, at in having
        ):
            return
        last = int(having[0][0].branches[having[0][1]].length) - 1
        cause = f"the turns are 0 to {last}" if last >= 0 else "write BRANCH/TURN:KIND"
        raise LabError(f"a fault on turn {self} would never fire: {cause}")

    def __str__(self) -> str:
        return f"{self.branch}/{'all' if self.turn is None else self.turn}".removeprefix("/")


@dataclass(frozen=True)
class Schedule:
    """Faults laid over any script. They come before the script's own, and chaos comes last."""

    placements: tuple[Placement, ...] = ()
    chaos: float = 0  # the share of attempts that get a transient fault
    seed: int = 0

    def faults_at(self, script: Script, turn: ScriptedTurn) -> list[Fault]:
        if not self.placements:
            return list(turn.faults)
        laid = [
            fault
            for each in self.placements
            if each.is_at(script, turn.branch, turn.turn)
            for fault in each.faults
            if turn.reply.calls or each.turn is not None or not KINDS[fault.name].needs_call
        ]
        return [*laid, *turn.faults]

    def fault_for(self, faults: Sequence[Fault], turn: int, attempt: int) -> Fault | None:
        return for_attempt(faults, attempt) or _drawn(self.chaos, self.seed, turn, attempt)

    def may_cut(self, script: Script, branch: int, turn: int) -> bool:
        """Whether some attempt at this turn gets less than the script's reply, or another."""
        step = script.branches[branch].step_at(turn)
        faults = [fault for arm in (step.arms() if step else ()) for fault in arm.faults]
        laid = (each.faults for each in self.placements if each.is_at(script, branch, turn))
        faults += [fault for each in laid for fault in each]
        return any(KINDS[f.name].alter or "after" in KINDS[f.name].options for f in faults)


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
