"""The reference run: what an agent does when no fault is injected."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from lab.checking.ledger import CallKey, Ledger, ModelRequest, key_of
from lab.conversation import Reply
from lab.script.steps import StepId, digest_of


@dataclass(frozen=True)
class ReferenceRun:
    """The explorer takes it from two runs. The audit makes one up from its canary files."""

    results: Mapping[CallKey, frozenset[str]] = field(default_factory=dict)
    is_exact: bool = True  # else a call's result only has to hold the text
    effects: Counter[CallKey] = field(default_factory=Counter)
    calls: Mapping[StepId, Counter[CallKey]] = field(default_factory=dict)  # that the model makes
    last_turn: tuple[int, int] | None = None  # of the main conversation, with its branch
    steps: int = 0
    replies: Mapping[tuple[int, int], Reply] = field(default_factory=dict)  # by branch and turn
    # For a branch that goes by arrival, the turn that each body got, unless it got several.
    arrivals: Mapping[str, int | None] = field(default_factory=dict)

    def is_result_of(self, key: CallKey, text: str | None) -> bool:
        known = self.results.get(key, ())
        return text is not None and any(e == text if self.is_exact else e in text for e in known)

    def effects_of(self, tool: str) -> int:
        return sum(times for key, times in self.effects.items() if key[0] == tool)

    def calls_of(self, tool: str) -> int:
        return sum(n for made in self.calls.values() for key, n in made.items() if key[0] == tool)

    def is_off_the_path(self, request: ModelRequest, key: CallKey) -> bool:
        """Whether an `else` of the script made this call, where the reference run had others."""
        usual = self.calls.get(request.step.for_any_caller) if request.step else None
        return usual is not None and key not in usual


def reference_from(first: Ledger, second: Ledger, by_arrival: set[int]) -> ReferenceRun:
    results: defaultdict[CallKey, set[str]] = defaultdict(set)
    for call, text, _ in (*first.results, *second.results):
        if text is not None and not call.is_broken:
            results[call.key].add(text)
    complete = [each for each in first.requests if each.is_complete]
    calls: defaultdict[StepId, Counter[CallKey]] = defaultdict(Counter)
    arrivals: dict[str, int | None] = {}
    for each in complete:
        assert each.step
        calls[each.step.for_any_caller].update(call.key for call in each.calls)
        if each.turn.branch in by_arrival:
            digest, turn = digest_of(each.conversation.messages), each.turn.turn
            arrivals[digest] = turn if arrivals.get(digest, turn) == turn else None
    return ReferenceRun(
        {key: frozenset(texts) for key, texts in results.items()},
        effects=Counter(key_of(each.call) for each in first.effects),
        calls=dict(calls),
        last_turn=_last_turn_of_main(complete),
        steps=len(first.steps),
        replies={(each.turn.branch, each.turn.turn): each.turn.reply for each in complete},
        arrivals=arrivals,
    )


def _last_turn_of_main(complete: list[ModelRequest]) -> tuple[int, int] | None:
    """The main conversation is the script's `turns`, or else the one branch that is longest."""
    played = {(e.turn.branch, e.turn.turn) for e in complete if e.results or not e.turn.turn}
    lengths = Counter(branch for branch, _ in played)
    longest = [branch for branch in lengths if lengths[branch] == max(lengths.values())]
    main = 0 if 0 in lengths else longest[0] if len(longest) == 1 else None
    return max(((main, e.turn.turn) for e in complete if e.turn.branch == main), default=None)
