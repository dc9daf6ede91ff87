"""What a scope has played of its script and schedule, and so what it never did."""

from collections.abc import Iterator

from lab.script.faults import Fault
from lab.script.model import Script
from lab.script.respond import ScriptedTurn
from lab.script.schedule import Schedule

_ADVICE = "If that is meant, mark it `optional: true`."


class Coverage:
    def __init__(self, script: Script, schedule: Schedule) -> None:
        self._script = script
        self._schedule = schedule
        self._reached: dict[tuple[int, int], tuple[Fault, ...]] = {}  # with the faults of its arm
        self._played: set[tuple[int, int]] = set()
        self._fired: set[int] = set()  # by identity, since two faults may be written alike

    def add(self, turn: ScriptedTurn, fault: Fault | None) -> None:
        place = turn.branch, turn.turn
        self._reached[place] = turn.faults
        if fault:
            self._fired.add(id(fault))
        # A persistent fault is all that its step can ever give.
        if not fault or fault.gives_a_reply or fault.is_persistent:
            self._played.add(place)

    def has_reached(self, branch: int, turn: int) -> bool:
        return (branch, turn) in self._reached

    def gaps(self) -> Iterator[str]:
        script = self._script
        for index in range(len(script.branches)):
            yield from self._unplayed_steps(index)
        for (branch, turn), faults in sorted(self._reached.items()):
            step = script.branches[branch].step_at(turn) if faults else None
            if step and not (step.is_optional and (branch, turn) not in self._played):
                yield from self._unfired(faults, script.place(branch, turn))
        for each in self._schedule.injections:
            if each.goes_by_attempt:
                yield from self._unfired((each.fault,), f"{script.place(0)}, turn {each.step}")

    def _unplayed_steps(self, index: int) -> Iterator[str]:
        branch, place = self._script.branches[index], self._script.place
        is_entered = any(each == index for each, _ in self._reached)
        for step, start, end in zip(branch.steps, [0, *branch.ends], branch.ends, strict=False):
            if not step.is_required:
                if not step.is_optional and not self.has_reached(index, int(start)):
                    yield from self._unfired(step.faults, place(index, int(start)))
                continue
            turns = range(int(start), int(end))
            turn = next((turn for turn in turns if (index, turn) not in self._played), None)
            if turn is None:
                continue
            if index and not is_entered:
                yield (
                    f"{place(index)} was never played: no request met its `when`. "
                    "If that is meant, mark each of its steps `optional: true`."
                )
                return
            why = (
                "was asked for, but its reply never got through"
                if self.has_reached(index, turn)
                else "was never played"
            )
            yield f"{place(index, turn)} {why}. {_ADVICE}"

    def _unfired(self, faults: tuple[Fault, ...], place: str) -> Iterator[str]:
        for fault in faults:
            if id(fault) not in self._fired:
                yield f"{place}: the fault {fault.name} never fired"
