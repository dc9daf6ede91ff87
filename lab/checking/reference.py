"""The reference run: what an agent does when no fault is injected."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

from lab.checking.conduct import Conduct
from lab.checking.ledger import CallKey, Ledger, ModelRequest, key_of, without_numbers
from lab.conversation import Call, Reply
from lab.script.agent import AgentForm
from lab.script.model import Script
from lab.script.steps import StepId, digest_of


class Conversations(NamedTuple):
    """Those of one branch of the script."""

    name: str
    last_turn: int
    finished: int = 1  # how many of them came to it
    # The run's result comes from `main` ones. A `nested` one answers another's tool call.
    role: Literal["main", "nested", "side"] = "main"


@dataclass(frozen=True)
class ReferenceRun:
    """The explorer takes it from two runs. The audit makes one up from its canary files."""

    results: Mapping[CallKey, frozenset[str]] = field(default_factory=dict)
    is_exact: bool = True  # else a call's result only has to hold the text
    effects: Counter[CallKey] = field(default_factory=Counter)
    calls: Mapping[StepId, Counter[CallKey]] = field(default_factory=dict)  # that the model makes
    conversations: Mapping[int, Conversations] = field(default_factory=dict)  # by branch
    gists: Counter[int] = field(default_factory=Counter)  # of the requests that were answered
    visits: Counter[StepId] = field(default_factory=Counter)  # complete replies, by turn
    output: str = ""
    lab_tools: frozenset[str] = frozenset()  # those that ran
    steps: int = 0
    replies: Mapping[tuple[int, int], Reply] = field(default_factory=dict)  # by branch and turn
    # For a branch that goes by arrival, the turn that each body got, unless it got several.
    arrivals: Mapping[str, int | None] = field(default_factory=dict)
    agent: AgentForm = field(default_factory=AgentForm)  # what the script expects of it
    conducts: tuple[Conduct, ...] = ()  # of both runs
    rewritten: frozenset[str] = frozenset()  # tools whose calls it makes up or rewrites anyway
    passed_on: frozenset[tuple[str, str]] = (
        frozenset()
    )  # a tool, and an argument that it got as sent
    leaks: frozenset[str] = frozenset()

    def is_result_of(self, key: CallKey, text: str | None) -> bool:
        known = self.results.get(key, ())
        return text is not None and any(e == text if self.is_exact else e in text for e in known)

    def is_like_result_of(self, key: CallKey, text: str | None) -> bool:
        """Also where it differs in a time, a counter or an id."""
        known = map(without_numbers, self.results.get(key, ()))
        is_alike = text is not None and without_numbers(text) in known
        return is_alike or self.is_result_of(key, text)

    def effects_of(self, tool: str) -> int:
        return sum(times for key, times in self.effects.items() if key[0] == tool)

    def calls_of(self, tool: str) -> int:
        return sum(n for made in self.calls.values() for key, n in made.items() if key[0] == tool)

    def is_off_the_path(self, request: ModelRequest, key: CallKey) -> bool:
        """Whether an `else` of the script made this call, where the reference run had others."""
        usual = self.calls.get(request.step.for_any_caller) if request.step else None
        return usual is not None and key not in usual


def reference_from(first: Ledger, second: Ledger, script: Script) -> ReferenceRun:
    by_arrival = {index for index, each in enumerate(script.branches) if each.by_arrival}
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
        conversations=_conversations(complete),
        gists=Counter(each.gist for each in complete),
        visits=Counter(each.step.for_any_caller for each in complete if each.step),
        output=first.output,
        lab_tools=frozenset(each.call.name for each in first.effects if not each.is_own),
        steps=len(first.steps),
        replies={(each.turn.branch, each.turn.turn): each.turn.reply for each in complete},
        arrivals=arrivals,
        agent=script.agent,
        conducts=(Conduct.of(first), Conduct.of(second)),
        rewritten=frozenset(call.name for run in (first, second) for call in never_made(run)),
        passed_on=_passed_on(first),
        leaks=frozenset(each.name for each in first.leaks),
    )


def never_made(run: Ledger) -> Iterator[Call]:
    """The calls that the agent ran, or last sent back, and that the model did not make."""
    made: Counter[CallKey] = Counter()  # the most that one reply had
    for each in run.requests:
        replies = (m for m in reversed(each.conversation.messages) if m.role == "assistant")
        sent_back = Counter(key_of(call) for last in islice(replies, 1) for call in last.calls)
        yield from (Call(*key) for key in sent_back - made)
        made |= Counter(map(key_of, each.sent.calls if each.sent else ()))
    yield from (each.call for each in run.effects if key_of(each.call) not in made)


def _passed_on(run: Ledger) -> frozenset[tuple[str, str]]:
    fates = {
        ((call.key[0], key), key in each.arguments and each.arguments[key] == value)
        for call in run.calls
        for each in call.executions
        for key, value in call.arguments.items()
        if each.source in ("python", "report")
    }
    return frozenset(which for which, _ in fates if (which, False) not in fates)


def _conversations(complete: list[ModelRequest]) -> dict[int, Conversations]:
    """The main branch is the script's `turns`, or else the longest, but never a nested one."""
    by_branch: defaultdict[int, list[ModelRequest]] = defaultdict(list)
    for each in complete:
        by_branch[each.turn.branch].append(each)
    lengths = {
        branch: len({each.turn.turn for each in requests if each.results or not each.turn.turn})
        for branch, requests in by_branch.items()
        if not _is_nested(requests, complete)
    }
    longest = [branch for branch in lengths if lengths[branch] == max(lengths.values())]
    main = 0 if 0 in lengths else longest[0] if len(longest) == 1 else None
    found = {}
    for branch, requests in by_branch.items():
        last = max(each.turn.turn for each in requests)
        callers = {each.step for each in requests if each.turn.turn == last}
        name = requests[0].step.branch if requests[0].step else ""
        found[branch] = Conversations(
            name,
            last,
            len(callers),
            "main" if branch == main else "side" if branch in lengths else "nested",
        )
    return found


def _is_nested(requests: list[ModelRequest], every: list[ModelRequest]) -> bool:
    """Whether they all came between a call of another branch and that call's result."""
    before, after = every[: every.index(requests[0])], every[every.index(requests[-1]) + 1 :]
    waiting = {call for each in before for call in each.calls}
    return any(result.call in waiting for each in after for result in each.results)
