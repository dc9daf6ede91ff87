"""A schedule: the value that says which fault meets which request."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lab.script.faults import KINDS, Fault, FaultOptions
from lab.script.model import Script
from lab.script.respond import ScriptedTurn


class Placement(NamedTuple):
    """Faults for the first attempts at one turn of the main branch, or with None, at every turn."""

    turn: int | None
    faults: tuple[Fault, ...]

    def is_at(self, branch: int, turn: int) -> bool:
        return self.turn is None or (branch, turn) == (0, self.turn)

    def meets(self, fault: Fault, turn: ScriptedTurn) -> bool:
        if self.turn is None and KINDS[fault.name].needs_call and not turn.reply.calls:
            return False
        return self.is_at(turn.branch, turn.turn)

    def __str__(self) -> str:
        return "all" if self.turn is None else str(self.turn)


@dataclass(frozen=True)
class Schedule:
    """Faults laid over any script. They come before the script's own, and chaos comes last."""

    placements: tuple[Placement, ...] = ()
    chaos: float = 0  # the share of attempts that get a transient fault
    seed: int = 0

    def fault_for(self, turn: ScriptedTurn, attempt: int) -> Fault | None:
        if not (self.placements or turn.faults or self.chaos):
            return None
        laid = [f for each in self.placements for f in each.faults if each.meets(f, turn)]
        fault = for_attempt([*laid, *turn.faults], attempt)
        return fault or _drawn(self.chaos, self.seed, turn.turn, attempt)

    def may_cut(self, script: Script, branch: int, turn: int) -> bool:
        """Whether some attempt at this turn gets less than the script's reply, or another."""
        step = script.branches[branch].step_at(turn)
        faults = [fault for arm in (step.arms() if step else ()) for fault in arm.faults]
        faults += [f for each in self.placements if each.is_at(branch, turn) for f in each.faults]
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
