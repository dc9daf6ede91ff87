"""How the calls to a script's tools differ between two runs. No request to the model shows that."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from lab.plumbing.jsontext import Object, as_object, canonical, loads_or
from lab.redaction.credentials import MASK
from lab.trace.format.events import McpCall
from lab.trace.format.exchanges import Trace, counted
from lab.trace.matching import advice
from lab.trace.matching.compare import ABSENT, MOST_CANDIDATES, differences, first_difference


def calls_in(trace: Trace) -> list[McpCall] | None:
    """None for a run of the built-in harness, whose trace has only the client's side of a call."""
    if trace.header.source == "harness":
        return None
    # Older traces hold no rejected calls, and the same run must not differ from them.
    return [each for each in trace.events if isinstance(each, McpCall) and not each.rejected]


@dataclass(frozen=True)
class Comparison:
    """The order of calls does not count, since parallel ones have none."""

    old_name: str
    new_name: str
    normalised: Callable[[Object], object]  # arguments, without what is ignored

    def of_effects(
        self, old: Iterable[McpCall], new: Iterable[McpCall], may_be_fewer: bool = False
    ) -> Iterator[str]:
        was, now = self._arguments(old), self._arguments(new)
        for name in sorted(was | now):
            old_count, count = len(was[name]), len(now[name])
            if count > old_count or (count < old_count and not may_be_fewer):
                yield self._how_often(name, "ran", old_count, count)
                continue
            missing, extra = _unmatched(was[name], now[name])
            for pair in zip(missing, extra, strict=False):
                found = advice.explained(list(differences(*pair)), self.old_name, self.new_name)
                yield f"a call of the tool {name} differs {found}"

    def of_failures(self, old: Iterable[McpCall], new: Iterable[McpCall]) -> Iterator[str]:
        was, now = (Counter(call.name for call in each if not call.ran) for each in (old, new))
        for name in sorted(name for name in was | now if was[name] != now[name]):
            yield self._how_often(name, "was called to no effect", was[name], now[name])

    def _how_often(self, name: str, verb: str, was: int, now: int) -> str:
        return f"the tool {name} {verb} {counted(now, 'time')}, and {was} in {self.old_name}"

    def _arguments(self, calls: Iterable[McpCall]) -> defaultdict[str, list[object]]:
        """Of each call that ran, by tool."""
        found: defaultdict[str, list[object]] = defaultdict(list)
        for call in calls:
            if call.ran:
                found[call.name].append(self.normalised(as_object(loads_or(call.arguments, None))))
        return found


def unmasks(old: Iterable[McpCall], call: McpCall) -> bool:
    """Whether a redacted call has plain text where an older call of its tool has a mask."""
    was = [loads_or(each.arguments, None) for each in old if each.name == call.name]
    now = loads_or(call.arguments, None)
    return now not in was and any(
        found.new is not ABSENT and str(found.old).count(MASK) > str(found.new).count(MASK)
        for each in was
        if MASK in str(each)
        for found in differences(each, now, word=None)
    )


def _unmatched(old: list[object], new: list[object]) -> tuple[list[object], list[object]]:
    """Equal values are paired first, so that a mask does not take another value's partner."""
    missing, extra = _without(old, new), []
    for value in _without(new, old):
        candidates = enumerate(missing[:MOST_CANDIDATES])
        at = next((at for at, each in candidates if not first_difference(each, value)), None)
        if at is None:
            extra.append(value)
        else:
            del missing[at]
    return missing, extra


def _without(values: list[object], others: list[object]) -> list[object]:
    by_text = {canonical(each): each for each in values}
    left = Counter(map(canonical, values)) - Counter(map(canonical, others))
    return [by_text[text] for text in left.elements()]
