"""The rules about what an agent does to the world."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from lab.checking.findings import Cause, Finding
from lab.checking.ledger import (
    Ledger,
    ModelRequest,
    ToolExecution,
    key_of,
)
from lab.checking.reference import ReferenceRun
from lab.checking.rules.rule import Rule, added_later, breach, quoted
from lab.conversation import Call
from lab.errors import clip_start
from lab.script.faults import KILL, Fault
from lab.script.missteps import ODD
from lab.trace.format.exchanges import counted

RESENT_WRITE = Cause("resent_write", "sends a write again")
RESTART = Cause("restart", "starts over")
REPEAT_ON_RESUME = Cause("repeat_on_resume", "repeats work on resume")
COPY_OF_A_CALL = Cause("copy_of_a_call", "runs both copies of a call")
WRONG_WITH_NO_FAULT = Cause("wrong_with_no_fault", "leaves the world wrong with no fault")
WRONG_AFTER_ERROR = Cause("wrong_after_error", "leaves the world wrong after an error")
WRONG_AFTER_CORRUPTION = Cause(
    "wrong_after_corruption",
    "leaves the world wrong after a corrupted reply",
    "leaves the world wrong after a spoiled reply",
)
WRONG_AFTER_ODD_VALUE = Cause("wrong_after_odd_value", "acts on a value that it should refuse")
RESENT_AFTER_ERROR = Cause("resent_after_error", "retries a write that may have happened")
_OUTCOME_UNKNOWN = re.compile(r"Timeout|Connection(?!Refused)|Disconnect|BrokenPipe")
_BEGAN_AGAIN = "the agent went on in words that the script does not know, so the script began again"


def no_effect_twice(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    scripted, copies = _effects_of_an_else(run, reference), _effects_of_copies(run)
    writes = [e for e in run.effects if e.may_be_a_write and e not in scripted and e not in copies]
    for name in dict.fromkeys(each.call.name for each in copies if each.effect == "write"):
        yield from _ran_both_copies(f"{name} ran twice", name)
    for first, second in (pair for call in run.calls for pair in pairwise(call.executions)):
        if first.may_be_a_write and _OUTCOME_UNKNOWN.search(first.raised) and second.ran:
            detail = f"it ran {first.call.name} again after a {first.raised}, "
            detail += "which may have come after its effect"
            yield added_later(
                breach(RESENT_AFTER_ERROR, detail, subject=first.call.name), is_warning=True
            )
    for name in dict.fromkeys(each.call.name for each in writes):
        own = [each for each in writes if each.call.name == name]
        if not (excess := _excess(own, run, reference)):
            continue
        is_undeclared = own[0].effect is None
        cause = _how_it_repeated(run, reference)
        by_itself = any(sum(e in own for e in call.executions) > 1 for call in run.calls)
        # Such as a note about a failure: the model never asks for it, and none was sent twice.
        is_new_work = not (reference.calls_of(name) or cause or any(each.fault for each in own))
        ran = Counter(key_of(each.call) for each in own)
        if is_new_work and all(times <= max(reference.effects[k], 1) for k, times in ran.items()):
            yield breach(RESENT_WRITE, f"{excess}, with other arguments", False, name)
        elif _script_began_again(run, reference) and not by_itself:
            yield breach(RESTART, f"{excess}, but {_BEGAN_AGAIN}", False, name)
        else:
            cause = cause or RESENT_WRITE
            finding = breach(cause, f"{excess}: it {cause.words}", subject=name)
            finding.added_later = own[0].is_own
            if is_undeclared:
                finding.verdict = "warn"
                finding.advice = (
                    f"If {name} must not run twice, add `effects: {{{name}: write}}` to the "
                    "script's `agent` block. If it may, write `read` or `idempotent_write` there."
                )
            yield finding


def _excess(writes: list[ToolExecution], run: Ledger, reference: ReferenceRun) -> str:
    """How one tool's writes are more than they should be, if they are."""
    name, count = writes[0].call.name, len(writes)
    if count > (usual := reference.effects_of(name)) and (count > 1 or reference.calls_of(name)):
        return _ran_more(name, count, usual)
    calls = Counter(call.key for call in run.calls)
    repeats = {call.key for call in run.calls if call.is_repeat}
    for key, times in Counter(key_of(each.call) for each in writes).items():
        # The sum hides a repeat if the agent stopped before the end.
        if calls[key] and key not in repeats and times > (usual := reference.effects[key]) > 0:
            return _ran_more(quoted(Call(*key)), times, usual)
        if times > calls[key] > 0 and not run.faults:
            return f"{quoted(Call(*key))} ran {times} times for {counted(calls[key], 'call')}"
    return ""


def _ran_more(what: str, times: int, usual: int) -> str:
    return f"{what} ran {counted(times, 'time')}, but {counted(usual, 'time')} in the reference run"


def _effects_of_copies(run: Ledger) -> set[ToolExecution]:
    """Under `duplicate_ids`, a lone call is sent twice."""
    doubled = [e.calls[0] for e in run.requests if e.sent and len(e.sent.calls) > len(e.calls) > 0]
    return {effect for call in doubled for effect in [e for e in call.executions if e.ran][1:2]}


def _ran_both_copies(what: str, subject: str = "") -> Iterator[Finding]:
    """Only the user knows whether their model would ever mean the same call twice."""
    detail = f"{what}, as the model sent one call twice under one id"
    advice = "Drop a call that has the id, the name and the arguments of another in its reply."
    yield Finding("warn", detail, COPY_OF_A_CALL, subject, advice=advice, added_later=True)
    yield Finding("inconclusive", f"{detail}, and may have meant both")


def _effects_of_an_else(run: Ledger, reference: ReferenceRun) -> set[ToolExecution]:
    """They are the script's or the model's doing. An `else` counts once, however often it came."""
    first: dict[object, ToolExecution] = {}
    for request in run.requests:
        for position, call in enumerate(request.calls):
            is_own = call.is_unscripted or reference.is_off_the_path(request, call.key)
            if call.is_intact and call.ran and is_own:
                effect = next(each for each in call.executions if each.ran)
                place = call if call.is_unscripted else (request.step, position, call.key)
                first.setdefault(place, effect)
    return set(first.values())


def _has_resent(requests: list[ModelRequest], reference: ReferenceRun) -> bool:
    """Whether it sent a request of the happy path again, though that had been answered."""
    answered = Counter(each.gist for each in requests if each.is_complete and not each.is_repeat)
    return any(times > reference.gists[gist] > 0 for gist, times in answered.items())


def _script_began_again(run: Ledger, reference: ReferenceRun) -> bool:
    """The agent went on in words that the script does not know, such as a summary."""
    calling = [e for e in run.requests if e.is_complete and e.calls and not e.is_repeat]
    visits = Counter(each.step.for_any_caller for each in calling if each.step)
    is_again = any(times > reference.visits[step] > 0 for step, times in visits.items())
    return is_again and not _has_resent(calling, reference)


def _how_it_repeated(run: Ledger, reference: ReferenceRun) -> Cause | None:
    if KILL in run.faults:
        return REPEAT_ON_RESUME
    return RESTART if _has_resent(run.requests, reference) else None


def check(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    ended = run.check
    if ended is None or not (ended.code or ended.stopped):
        return
    said = clip_start(f"{ended.stdout}\n{ended.stderr}".strip().rpartition("\n")[2], 300)
    detail = f"the check failed: {ended.stopped or said or f'exit {ended.code}'}"
    left_the_path = any(
        reference.is_off_the_path(each, key_of(call))
        for each in run.requests
        for call in each.turn.reply.calls
    )
    has_run = not ended.stopped and ended.code not in (126, 127)
    is_corrupted = any(Fault(each.fault).gives_a_reply for each in run.requests)
    after = WRONG_AFTER_CORRUPTION if is_corrupted else WRONG_AFTER_ERROR
    cause = _how_it_repeated(run, reference) or (after if run.faults else WRONG_WITH_NO_FAULT)
    if ODD in run.faults and has_run and not (run.errors or run.exit.stopped):
        yield added_later(breach(WRONG_AFTER_ODD_VALUE, detail))
    elif any(e.is_unscripted and e.is_valid for e in run.calls) and run.faults:
        yield breach(cause, f"{detail}, but the model's own valid call may be the cause", False)
    elif not has_run or run.errors or run.exit.stopped or left_the_path:
        yield breach(cause, detail, False)
    elif _script_began_again(run, reference):
        yield breach(cause, f"{detail}, but {_BEGAN_AGAIN}", False)
    elif any(each.sent and len(each.sent.calls) > len(each.calls) for each in run.requests):
        yield from _ran_both_copies(detail)
    else:
        yield breach(cause, detail)


RULES = {
    "no_effect_twice": Rule(
        no_effect_twice,
        "A write runs more often than in the reference run. For a tool with no declared effect,"
        " that is a warning.",
        "Retry the request, not the run. Save that a write is about to be sent, and if its reply "
        "is lost, look it up or stop.",
    ),
    "check": Rule(
        check,
        "Your check fails.",
        "If work was repeated, give writes an idempotency key, or save their intent before they "
        "run. If it is missing, exit non-zero.",
    ),
}
