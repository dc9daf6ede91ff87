"""Which attempt at a turn a request is, when several callers ask at once."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from lab.conversation import Message
from lab.plumbing import limits
from lab.script.faults import Fault


class Attempt(Struct, frozen=True):
    branch: int
    turn: int
    body: bytes
    messages: tuple[Message, ...]
    retries: int = 0  # as the SDK's header counts them


@dataclass(slots=True)
class Progress:
    """Where a branch stands: its latest turn, the faulted attempts at it, and the whole replies."""

    turn: int
    faulted: int = 0
    served: int = 0  # in a row, to requests that began with `opening`
    opening: tuple[Message, ...] = ()


class _Owed(Struct, frozen=True):
    """A request that met a fault, and whose retry has not been served."""

    turn: int
    fault: Fault
    next_attempt: int
    length: int
    digest: int  # of its messages


def _opening(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """What a caller sent before any reply. It tells one worker from another."""
    for index, message in enumerate(messages):
        if message.role not in ("system", "user"):
            return messages[:index]
    return messages


def _begins_with(messages: tuple[Message, ...], opening: tuple[Message, ...]) -> bool:
    """An agent may add to its last message, where most add messages."""
    start = messages[: len(opening)]
    if start == opening:
        return True
    if len(start) < len(opening) or start[:-1] != opening[:-1]:
        return False
    was, now = opening[-1].text, start[-1].text
    is_within_a_word = now[len(was) - 1 : len(was) + 1].isalnum()  # as in task 1 and task 10
    return now.startswith(was) and not is_within_a_word


class Attempts:
    """Each branch counts its attempts. A retry that can be recognised never falls behind that."""

    def __init__(self) -> None:
        self.progress: dict[int, Progress] = {}  # by branch
        self._owed: dict[tuple[int, int], _Owed] = {}  # by branch and body

    def number(self, attempt: Attempt, faults: Sequence[Fault]) -> int:
        """Counted from 0. `faults` are those of the turn."""
        progress = self.progress.get(attempt.branch)
        if progress is None or progress.turn != attempt.turn:
            progress = self.progress[attempt.branch] = Progress(attempt.turn)
            self._forget_kept_replies(attempt)
        owed = self._owed.get((attempt.branch, hash(attempt.body))) if self._owed else None
        if owed is None:
            return max(progress.faulted, attempt.retries)
        # Where turns go by arrival, a retry may come to a later turn, with faults of its own.
        is_same = owed.turn == attempt.turn or any(owed.fault is each for each in faults)
        if not is_same:
            return progress.faulted
        return max(progress.faulted, owed.next_attempt, attempt.retries)

    def met(self, attempt: Attempt, number: int, fault: Fault | None) -> None:
        progress = self.progress[attempt.branch]
        if fault:
            progress.faulted = number + 1
            owed = _Owed(
                attempt.turn, fault, number + 1, len(attempt.messages), hash(attempt.messages)
            )
            self._owed[attempt.branch, hash(attempt.body)] = owed
            if len(self._owed) > limits.RETRIES_AWAITED:
                del self._owed[next(iter(self._owed))]
        else:
            if not (progress.served and _begins_with(attempt.messages, progress.opening)):
                progress.served, progress.opening = 0, _opening(attempt.messages)
            progress.faulted, progress.served = 0, progress.served + 1
            if self._owed:
                self._owed.pop((attempt.branch, hash(attempt.body)), None)

    def _forget_kept_replies(self, attempt: Attempt) -> None:
        """A caller that goes on from a corrupted reply has kept it, and will not retry."""
        for key, owed in list(self._owed.items()):
            is_earlier = owed.turn < attempt.turn and owed.length < len(attempt.messages)
            if is_earlier and hash(attempt.messages[: owed.length]) == owed.digest:
                del self._owed[key]
