"""What must hold of any run of any agent. Each rule is a pure function of what was observed.

A rule is broken only on evidence. Where the evidence does not settle it, the rule says so.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lab.conversation import Call
from lab.errors import clip, clip_start
from lab.observe.observation import Answer, Asked, CallKey, Observation, Used, key_of
from lab.script.faults import KINDS
from lab.trace.exchanges import counted

KILL = "kill"
_RAN = "it ran {}, though that call never came whole"
_TOO_MANY_AFTER_A_TIMEOUT = 20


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
                yield cause, _RAN.format(_quoted(answer.call))
        broken |= {key_of(call): call for call in step.broken_calls}
        for at, call in enumerate(step.intact_calls):
            intact.add((step.place, step.caller, at, key_of(call)))
            broken.pop(key_of(call), None)


def results_match_calls(seen: Observation, expected: Expected) -> Iterator[Evidence]:
    for asked in seen.asked:
        answers = [each for each in asked.answers if each.is_echoed]
        for answer in answers:
            own = key_of(answer.call)
            if answer.result is None and own in expected.results:
                yield "loses a result", f"it sent no result for {_quoted(answer.call)}"
            elif not (answer.was_broken or expected.is_result_of(own, answer.result)):
                yield from _mixed_up(answer, answers, expected)


def _mixed_up(answer: Answer, answers: list[Answer], expected: Expected) -> Iterator[Evidence]:
    owner = next(
        (key for key in expected.results if expected.is_result_of(key, answer.result)), None
    )
    if owner is None:
        return
    detail = (
        f"it answered {_quoted(answer.call)} with the result of {owner[0]} {clip(owner[1], 80)}"
    )
    is_there = any(expected.is_result_of(key_of(answer.call), each.result) for each in answers)
    # Under one id the order of results means nothing. A tool that counts may answer a later call
    # as it did an earlier one.
    is_unsure = (answer.shared_its_id and is_there) or (
        answer.was_repeated and owner[0] == answer.call.name
    )
    yield "mixes up results", detail, not is_unsure


def no_effect_twice(seen: Observation, expected: Expected) -> Iterator[Evidence]:
    made = {
        (step.place, step.caller, at): call.name
        for step in seen.asked
        for at, call in enumerate(step.intact_calls)
        if not step.is_repeat and call not in expected.replies.get(step.place, (call,))
    }
    on_the_side = Counter(made.values())  # calls of an `else`, which are the script's own doing
    for name, count in Counter(each.name for each in seen.effects if each.must_not_repeat).items():
        usual = expected.effects.get(name, 0)
        if count > usual + on_the_side[name]:
            how = _how_it_repeated(seen) or "sends a write again"
            detail = f"{name} ran {counted(count, 'time')}, and {usual} in a clean run: it {how}"
            yield f"{how}: {name}", detail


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
