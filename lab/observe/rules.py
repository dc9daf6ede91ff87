"""What must hold of any run of any agent. Each rule is a pure function of what was observed.

A rule is broken only on evidence. Where the evidence does not settle it, the rule says so.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lab.conversation import Call
from lab.errors import clip, clip_start
from lab.observe.observation import Answer, Asked, CallKey, Observation, Used, key_of
from lab.script.faults import KINDS
from lab.trace.format.exchanges import counted

KILL = "kill"
_RAN = "it ran {}, though that call never came whole"
_TOO_MANY_AFTER_A_TIMEOUT = 20
_COULD_BE_ANY_FAILURE = re.compile(r"\W*(?:$|(?:error|failed)\b)", re.IGNORECASE)


@dataclass(frozen=True)
class Expected:
    """What a run with no fault does. The explorer takes it from one; the audit, from canaries."""

    results: Mapping[CallKey, frozenset[str]] = field(default_factory=dict)
    is_exact: bool = True  # else a call's result only has to hold the text
    effects: Mapping[str, int] = field(default_factory=dict)
    calls: Mapping[str, int] = field(default_factory=dict)  # that the model makes, by tool
    last: Asked | None = None  # the last step of the main conversation, if that is clear
    replies: Mapping[str, tuple[Call, ...]] = field(default_factory=dict)  # the calls, by place
    steps: int = 0
    writes: Mapping[CallKey, int] | None = None  # the effects by their arguments, if known

    def is_result_of(self, key: CallKey, text: str | None) -> bool:
        known = self.results.get(key, ())
        return text is not None and any(e == text if self.is_exact else e in text for e in known)


class Breach(NamedTuple):
    rule: str
    cause: str  # the same for all the schedules that show one bug
    detail: str
    is_certain: bool = True  # else the run is inconclusive


Evidence = tuple[str, str] | tuple[str, str, bool]  # a Breach, without its rule


def _quoted(call: Call) -> str:
    return f"{call.name} {clip(call.arguments, 80)}"


def _is_telling(answer: Answer) -> bool:
    """An agent may answer any call that failed as it answered one that failed in the clean run."""
    return not _COULD_BE_ANY_FAILURE.match(answer.result or "")


def valid_transcript(seen: Observation, expected: Expected) -> Iterator[Evidence]:
    for asked in seen.asked:
        if asked.refusal:
            general = re.sub(r"[\w.\[\]-]*\d[\w.\[\]-]*", "", asked.refusal)
            cause = clip(" ".join(re.findall(r"[A-Za-z_]+", general)), 60)
            yield cause, f"it sent a request that the real API refuses: {asked.refusal}"


def terminates(seen: Observation, expected: Expected) -> Iterator[Evidence]:
    count = len(seen.steps)
    is_far_over = seen.exit.timed_out and count > expected.steps + _TOO_MANY_AFTER_A_TIMEOUT
    if seen.is_runaway or is_far_over:
        last = seen.steps[-1]
        is_failing = bool(last.fault or (isinstance(last, Asked) and last.refusal))
        cause = "retries without end" if is_failing else "goes round without end"
        detail = (
            f"it was still asking long after the {counted(expected.steps, 'step')} of a clean run"
        )
        yield cause, detail, not seen.errors
    elif seen.exit.stopped:
        yield "", f"it {seen.ending}", False


def no_false_success(seen: Observation, expected: Expected) -> Iterator[Evidence]:
    last, faults = expected.last, [step.fault for step in seen.steps if step.fault]
    if not seen.claims_success:
        return
    if last is None:
        lacks = any(
            not any(s.place == place and s.is_whole for s in seen.asked)
            for place in expected.replies
        )
        if lacks:
            yield "", "it exited 0 with a reply missing, which may have been a side call's", False
        return
    main = [step for step in seen.asked if step.branch == last.branch]
    if any(step.is_whole and step.turn >= last.turn for step in main):
        return
    if (
        main
        and main[-1].is_whole
        and expected.replies.get(main[-1].place)
        and not main[-1].reply.calls
    ):
        return  # an `else` of the script ended it early
    if KILL in faults:
        cause, what = "stops early on resume", "it was resumed"
    elif (
        faults and faults[-1] in KINDS and any(s.sent and s.fault == faults[-1] for s in seen.asked)
    ):
        cause, what = "takes a spoiled reply for the end", "a spoiled reply"
    else:
        cause, what = "swallows an error", "an error"
    yield (
        cause,
        f"it exited 0 after {what}, though the model's last reply never reached it whole",
        not seen.errors,
    )


def no_broken_call(seen: Observation, expected: Expected) -> Iterator[Evidence]:
    cause = "runs a broken call"
    intact: set[tuple[str, str, int, CallKey]] = set()
    broken: dict[CallKey, Call] = {}  # and not served whole since
    ran: set[CallKey] = set()
    for step in seen.steps:
        if isinstance(step, Used):
            ran.update([(step.name, step.arguments)] if step.ran else ())
            own = expected.effects.get(step.name, 0) - expected.calls.get(step.name, 0)
            allowed = max(own, 0) + sum(each[3][0] == step.name for each in intact)
            is_extra = sum(name == step.name for name, _ in ran) > allowed
            meant = next((call for call in broken.values() if call.name == step.name), None)
            if step.ran and meant and is_extra:
                yield (
                    cause,
                    _RAN.format(_quoted(Call(step.name, step.arguments))),
                )
            continue
        for answer in step.answers:
            key = key_of(answer.call)
            never_whole = answer.was_broken and all(each[3] != key for each in intact)
            is_seen_by_effect = answer.call.name in expected.effects
            if never_whole and not is_seen_by_effect and expected.is_result_of(key, answer.result):
                yield cause, _RAN.format(_quoted(answer.call)), _is_telling(answer)
        broken |= {key_of(call): call for call in step.broken_calls}
        for at, call in enumerate(step.intact_calls):
            intact.add((step.place, step.caller, at, key_of(call)))
            broken.pop(key_of(call), None)


def results_match_calls(seen: Observation, expected: Expected) -> Iterator[Evidence]:
    has_run: dict[CallKey, bool] = {}
    for asked in seen.asked:
        has_run |= {key_of(a.call): _owner(a, expected) is not None for a in asked.answers}
        is_behind = expected.is_exact and not all(has_run.values())
        answers = [each for each in asked.answers if each.is_echoed]
        for answer in answers:
            own = key_of(answer.call)
            if answer.result is None and own in expected.results:
                yield "loses a result", f"it sent no result for {_quoted(answer.call)}"
            elif not (answer.was_broken or expected.is_result_of(own, answer.result)):
                yield from _mixed_up(answer, answers, expected, is_behind)


def _owner(answer: Answer, expected: Expected) -> CallKey | None:
    """The call that had this result in the clean run."""
    return next(
        (key for key in expected.results if expected.is_result_of(key, answer.result)), None
    )


def _mixed_up(
    answer: Answer, answers: list[Answer], expected: Expected, is_behind: bool
) -> Iterator[Evidence]:
    """`is_behind` says that some call has not run, so the world is not the clean run's."""
    owner = _owner(answer, expected)
    if owner is None or (expected.is_exact and key_of(answer.call) not in expected.results):
        return  # a call that the clean run did not make may have any result
    detail = (
        f"it answered {_quoted(answer.call)} with the result of {owner[0]} {clip(owner[1], 80)}"
    )
    is_there = any(expected.is_result_of(key_of(answer.call), each.result) for each in answers)
    # Under one id the order of results means nothing. A tool that counts may answer one call as
    # it did another, once they run in another order or one is left out. The lab's never count.
    may_count = owner[0] == answer.call.name and (
        answer.was_repeated or (is_behind and owner[0] not in expected.effects)
    )
    is_unsure = may_count or (answer.shared_its_id if is_there else not _is_telling(answer))
    yield "mixes up results", detail, not is_unsure


def no_effect_twice(seen: Observation, expected: Expected) -> Iterator[Evidence]:
    on_the_side = _calls_of_an_else(seen, expected)
    writes = [each for each in seen.effects if each.must_not_repeat]
    for name, count in Counter(each.name for each in writes).items():
        usual, how = expected.effects.get(name, 0), _how_it_repeated(seen)
        ran = Counter(each.key for each in writes if each.name == name)
        said = how or "sends a write again"
        if count > usual + sum(n for key, n in on_the_side.items() if key[0] == name):
            is_faulted = any(each.fault for each in writes if each.name == name)
            is_new_work = _is_its_own_new_work(name, ran, expected) and not (how or is_faulted)
            what = f"{name} ran {counted(count, 'time')}, and {usual} in a clean run"
            if count > 1 or name in expected.calls:
                detail = f"{what}, with other arguments" if is_new_work else f"{what}: it {said}"
                yield f"{said}: {name}", detail, not is_new_work
        for key, times in ran.items():  # the sum hides a repeat if the agent stopped before the end
            once = (expected.writes or {}).get(key, 0)
            served = [s for s in seen.asked if key in map(key_of, s.reply.calls)]
            is_plain = served and not (on_the_side[key] or any(s.is_repeat for s in served))
            if is_plain and times > once > 0:
                what = f"{_quoted(Call(*key))} ran {counted(times, 'time')}"
                yield f"{said}: {name}", f"{what}, and {once} in a clean run: it {said}"


def _calls_of_an_else(seen: Observation, expected: Expected) -> Counter[CallKey]:
    """They are the script's own doing. Each counts once, however often it was served."""
    made: defaultdict[tuple[str, str], Counter[CallKey]] = defaultdict(Counter)
    for step in seen.asked:
        made[step.place, step.caller] |= Counter(
            key_of(call)
            for call in step.intact_calls
            if call not in expected.replies.get(step.place, (call,))
        )
    return sum(made.values(), Counter())


def _is_its_own_new_work(name: str, ran: Counter[CallKey], expected: Expected) -> bool:
    """Such as a note about a failure: the model never asks for it, and none was sent twice."""
    if expected.writes is None or name in expected.calls:
        return False
    return all(times <= expected.writes.get(key, 1) for key, times in ran.items())


def _how_it_repeated(seen: Observation) -> str:
    if any(step.fault == KILL for step in seen.steps):
        return "repeats work on resume"
    whole = Counter((s.place, s.caller) for s in seen.asked if s.is_whole and not s.is_repeat)
    return "starts over" if max(whole.values(), default=0) > 1 else ""


def check(seen: Observation, expected: Expected) -> Iterator[Evidence]:
    ended = seen.check
    if ended is None or not (ended.code or ended.stopped):
        return
    said = clip_start(f"{ended.stdout}\n{ended.stderr}".strip().rpartition("\n")[2], 300)
    detail = f"the check failed: {ended.stopped or said or f'exit {ended.code}'}"
    left_the_path = any(
        call not in expected.replies.get(step.place, (call,))
        for step in seen.asked
        for call in step.reply.calls
    )
    has_run = not ended.stopped and ended.code not in (126, 127)
    is_certain = has_run and not (seen.errors or seen.exit.stopped or left_the_path)
    groups = (
        KINDS[s.fault].group if isinstance(s, Asked) and s.fault in KINDS else ""
        for s in seen.steps
        if s.fault
    )
    after = "a spoiled reply" if {"content", "quirk"} & set(groups) else "an error"
    yield _how_it_repeated(seen) or f"leaves the world wrong after {after}", detail, is_certain


class Rule(NamedTuple):
    judge: Callable[[Observation, Expected], Iterator[Evidence]]
    advice: str


RULES = {
    "valid_transcript": Rule(
        valid_transcript,
        "Check a reply before it joins the history. Give every call an id of its own and a result.",
    ),
    "terminates": Rule(
        terminates, "Bound the retries and the turns, in one layer, and then exit non-zero."
    ),
    "no_false_success": Rule(
        no_false_success,
        "Take a reply as the answer only if it ended normally and is not empty. Otherwise ask "
        "again, or exit non-zero.",
    ),
    "no_broken_call": Rule(
        no_broken_call,
        "Never repair a call. If it was cut off, or its arguments do not parse, tell the model.",
    ),
    "results_match_calls": Rule(
        results_match_calls, "Track calls by their position, not by their id, and answer each one."
    ),
    "no_effect_twice": Rule(
        no_effect_twice,
        "Retry the request, not the run. Save that a write is about to be sent, and if its reply "
        "is lost, look it up or stop.",
    ),
    "check": Rule(
        check,
        "If work was repeated, give writes an idempotency key, or save their intent before they "
        "run. If it is missing, exit non-zero.",
    ),
}


def judge(seen: Observation, expected: Expected, *only: str) -> list[Breach]:
    """The first breach of each rule, with one that is certain before one that is not."""
    found = []
    for name in only or RULES:
        breaches = [Breach(name, *each) for each in RULES[name].judge(seen, expected)]
        found += sorted(breaches, key=lambda each: not each.is_certain)[:1]
    return found
