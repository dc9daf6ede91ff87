"""The faults that can be laid on each step of a clean run, and how they are written."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from lab.conversation import Reply
from lab.errors import LabError, unknown
from lab.observe.observation import Asked, Step
from lab.observe.rules import KILL
from lab.script.faults import KINDS
from lab.script.tools import TOOL_FAULTS

NAMES = tuple(name for name in {**KINDS, **TOOL_FAULTS, KILL: ""} if name != "status")
_SLOW = ("hang", "stall")  # each costs a whole timeout
_CUT_LATE_TOO = ("truncate", "stream_eof")
_NUMBER = re.compile(r"[/#]?\d+(?:@\w+)?$")
_WRITTEN = re.compile(r"(.+?):\s*(?:(\w+)|\{(\w+): \{(?:(times: always)|after: (\d{1,9}))\}\})")


class Injection(NamedTuple):
    """One fault at one step. For a request to the model it is written as `--fault` takes it."""

    place: str
    kind: str
    for_good: bool = False
    after: int | None = None  # characters of the reply that get through, if not half

    def __str__(self) -> str:
        if not self.has_options:
            return f"{self.place}:{self.kind}"
        option = "times: always" if self.for_good else f"after: {self.after}"
        return f"{self.place}:{{{self.kind}: {{{option}}}}}"

    @property
    def has_options(self) -> bool:
        return self.for_good or self.after is not None

    @property
    def lasts(self) -> bool:
        return self.for_good or (self.kind in KINDS and KINDS[self.kind].lasting)

    @property
    def sort(self) -> str:
        """Its kind, and the branch or tool that it meets: what outlasts a change to the turns."""
        return f"{_NUMBER.sub('', self.place)}:{self.kind}".removeprefix(":")

    @property
    def in_words(self) -> str:
        tool, is_call, number = self.place.rpartition("#")
        branch, _, turn = self.place.partition("@")[0].rpartition("/")
        where = (
            f"call {number} of {tool}"
            if is_call
            else f"turn {turn}{f' of {branch}' if branch else ''}"
        )
        if self.kind == KILL:
            return (
                f"SIGKILL {'just after' if is_call else 'while it waits for'} {where}, and a resume"
            )
        is_tools = is_call and tool != "embeddings"
        does = (
            TOOL_FAULTS[self.kind] if is_tools or self.kind not in KINDS else KINDS[self.kind].does
        )
        does = does.partition(", with `Retry")[0].replace("`", "")
        return f"{self.kind} at {where}{', for good' if self.lasts else ''} ({does})"


Schedule = tuple[Injection, ...]


def parse(text: str) -> Injection:
    found = _WRITTEN.fullmatch(text)
    if not found:
        raise LabError(f"{text!r} is no fault; they look like 1:truncate or refund#0:lost_reply")
    check_names([found[2] or found[3]])
    return Injection(
        found[1], found[2] or found[3], bool(found[4]), int(found[5]) if found[5] else None
    )


def check_names(names: Collection[str]) -> None:
    for name in names:
        if name not in NAMES:
            raise LabError(unknown("fault", name, NAMES))


def places(first: Sequence[Step], second: Sequence[Step]) -> dict[str, Step]:
    """The steps of two clean runs, in the first one's order, with parallel callers told apart."""

    def callers(steps: Sequence[Step]) -> set[tuple[str, str]]:
        return {(step.place, step.caller) for step in steps if isinstance(step, Asked)}

    unsteady = {place for place, _ in callers(first) ^ callers(second)}
    sharing = Counter(place for place, _ in callers(first) if place not in unsteady)
    found: dict[str, Step] = {}
    for step in first:
        is_shared = isinstance(step, Asked) and sharing[step.place] > 1
        found.setdefault(
            f"{step.place}@{step.caller}" if isinstance(step, Asked) and is_shared else step.place,
            step,
        )
    found.pop("", None)
    return found


def singles(steps: dict[str, Step], only: Collection[str], can_resume: bool) -> Iterator[Injection]:
    for place, step in steps.items():
        is_killable = can_resume and (isinstance(step, Asked) or step.ran)
        for kind in (*step.faults_possible, *[KILL] * is_killable):
            if kind in only or not (only or kind in _SLOW):
                yield Injection(place, kind)
                is_status = kind in KINDS and KINDS[kind].group == "status"
                if is_status and not KINDS[kind].lasting:
                    yield Injection(place, kind, for_good=True)
                if kind in _CUT_LATE_TOO and isinstance(step, Asked) and step.reply.calls:
                    yield Injection(place, kind, after=_all_but_the_closing(step.reply))


def _all_but_the_closing(reply: Reply) -> int:
    """A cut that leaves every value whole, so that a repair succeeds and can be seen."""
    written = reply.text + "".join(call.arguments for call in reply.calls)
    return max(len(written) - (2 if written.endswith('"}') else 1), 0)
