"""A schedule: the value that says which fault meets which request."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lab.script.faults import KINDS, Fault, FaultOptions
from lab.script.respond import ScriptedTurn


class Placement(NamedTuple):
    """Faults for the first attempts at one turn of the main branch, or with None, at every turn."""

    turn: int | None
    faults: tuple[Fault, ...]

    def meets(self, fault: Fault, turn: ScriptedTurn) -> bool:
        if self.turn is None:
            return bool(turn.reply.calls) or not KINDS[fault.name].needs_call
        return (turn.branch, turn.turn) == (0, self.turn)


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
        fault = _for_attempt([*laid, *turn.faults], attempt)
        return fault or _drawn(self.chaos, self.seed, turn.turn, attempt)


def _for_attempt(faults: Sequence[Fault], attempt: int) -> Fault | None:
    for fault in faults:
        times = fault.options.times or ("always" if KINDS[fault.name].lasting else 1)
        if isinstance(times, str) or attempt < times:
            return fault
        attempt -= times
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
