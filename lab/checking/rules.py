"""What must hold of any run of any agent. A rule is a pure function of a ledger and a reference.

A rule is broken only on evidence. Where the evidence does not settle it, the run is inconclusive.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from lab.checking.findings import Cause, Finding
from lab.checking.ledger import CallKey, Ledger, ModelRequest, ToolExecution, ToolResult, key_of
from lab.checking.reference import ReferenceRun
from lab.conversation import Call
from lab.errors import clip, clip_start
from lab.script.faults import KILL, Fault
from lab.trace.format.exchanges import counted

REFUSED = Cause("refused_request")
ENDLESS_RETRIES = Cause("endless_retries", "retries without end")
ENDLESS_LOOP = Cause("endless_loop", "loops without end", "goes round without end")
EARLY_RESUME = Cause("early_resume", "stops early on resume")
CORRUPTED_END = Cause(
    "corrupted_end", "takes a corrupted reply for the end", "takes a spoiled reply for the end"
)
SWALLOWED_ERROR = Cause("swallowed_error", "swallows an error")
BROKEN_CALL = Cause("broken_call", "runs a broken call")
LOST_RESULT = Cause("lost_result", "loses a result")
MIXED_RESULTS = Cause("mixed_results", "mixes up results")
RESENT_WRITE = Cause("resent_write", "sends a write again")
RESTART = Cause("restart", "starts over")
REPEAT_ON_RESUME = Cause("repeat_on_resume", "repeats work on resume")
WRONG_AFTER_ERROR = Cause("wrong_after_error", "leaves the world wrong after an error")
WRONG_AFTER_CORRUPTION = Cause(
    "wrong_after_corruption",
    "leaves the world wrong after a corrupted reply",
    "leaves the world wrong after a spoiled reply",
)
_TOO_MANY_AFTER_A_TIMEOUT = 20
_COULD_BE_ANY_FAILURE = re.compile(r"\W*(?:$|(?:error|failed)\b)", re.IGNORECASE)


def _breach(cause: Cause, detail: str, is_certain: bool = True, subject: str = "") -> Finding:
    return Finding("fail" if is_certain else "inconclusive", detail, cause, subject)


def _quoted(call: Call) -> str:
    return f"{call.name} {clip(call.arguments, 80)}"


def _is_distinctive(result: ToolResult) -> bool:
    """An agent may answer any call that failed as it answered one that failed in the reference."""
    return not _COULD_BE_ANY_FAILURE.match(result.text or "")


def valid_transcript(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    if refusal := run.refusal:
        without_ids = re.sub(r"[\w.\[\]-]*\d[\w.\[\]-]*", "", refusal)
        error = clip(" ".join(re.findall(r"[A-Za-z_]+", without_ids)), 60)
        detail = f"it sent a request that the real API refuses: {refusal}"
        yield _breach(REFUSED, detail, subject=error)


def terminates(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    is_far_over = len(run.steps) > reference.steps + _TOO_MANY_AFTER_A_TIMEOUT
    if run.is_runaway or (run.exit.timed_out and is_far_over):
        last = run.steps[-1]
        is_failing = last.fault or (isinstance(last, ModelRequest) and last.refusal)
        usual = counted(reference.steps, "step")
        detail = f"it was still asking long after the {usual} of the reference run"
        yield _breach(ENDLESS_RETRIES if is_failing else ENDLESS_LOOP, detail, not run.errors)
    elif run.exit.stopped:
        yield Finding("inconclusive", f"it {run.ending}")


def no_false_success(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    if not run.claims_success:
        return
    if reference.last_turn is None:
        played = {
            each.step.for_any_caller for each in run.requests if each.step and each.is_complete
        }
        if reference.calls.keys() - played:
            detail = "it exited 0 with a reply missing, which may have been a side call's"
            yield Finding("inconclusive", detail)
        return
    branch, turn = reference.last_turn
    main = [each for each in run.requests if each.turn.branch == branch]
    if any(each.is_complete and each.turn.turn >= turn for each in main):
        return
    if main and main[-1].is_complete and not main[-1].calls:
        usual = reference.replies.get((branch, main[-1].turn.turn))
        if usual and usual.calls:
            return  # an `else` of the script ended it early
    if KILL in run.faults:
        cause, what = EARLY_RESUME, "it was resumed"
    elif any(each.sent and each.fault in run.faults[-1:] for each in run.requests):
        cause, what = CORRUPTED_END, "a corrupted reply"
    else:
        cause, what = SWALLOWED_ERROR, "an error"
    detail = f"it exited 0 after {what}, though it never got the model's complete last reply"
    yield _breach(cause, detail, not run.errors)


def no_broken_call(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    def ran(call: Call, is_certain: bool) -> Finding:
        detail = f"it ran {_quoted(call)}, though that call was cut off or malformed"
        return _breach(BROKEN_CALL, detail, is_certain)

    intact: set[CallKey] = set()
    for request in run.requests:
        for result in request.results:
            call = result.call
            is_unseen = not (call.key in intact or reference.effects_of(call.key[0]))
            if call.is_broken and is_unseen and reference.is_result_of(call.key, result.text):
                yield ran(call.intended, _is_distinctive(result))
        for call in request.calls:
            intact.update([call.key] if call.is_intact else ())
            for each in call.executions if call.is_broken else ():
                is_own_too = reference.effects_of(call.key[0]) > reference.calls_of(call.key[0])
                if each.ran and not (is_own_too and key_of(each.call) != call.key):
                    yield ran(each.call, True)


def results_match_calls(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    not_run: set[CallKey] = set()  # while there are any, the world is not the reference run's
    for request in run.requests:
        for result in request.results:
            has_run = _owner(result, reference) is not None
            (not_run.discard if has_run else not_run.add)(result.call.key)
        echoed = [each for each in request.results if each.is_echoed]
        for result in echoed:
            call = result.call
            if result.text is None and call.key in reference.results:
                yield _breach(LOST_RESULT, f"it sent no result for {_quoted(call.intended)}")
            elif not (call.is_broken or reference.is_result_of(call.key, result.text)):
                yield from _mixed_up(
                    result, echoed, reference, reference.is_exact and bool(not_run)
                )


def _owner(result: ToolResult, reference: ReferenceRun) -> CallKey | None:
    """The call that had this result in the reference run."""
    keys = (result.call.key, *reference.results)
    return next((key for key in keys if reference.is_result_of(key, result.text)), None)


def _mixed_up(
    result: ToolResult, beside: list[ToolResult], reference: ReferenceRun, is_behind: bool
) -> Iterator[Finding]:
    call, owner = result.call, _owner(result, reference)
    if owner is None or (reference.is_exact and call.key not in reference.results):
        return  # a call that the reference run did not make may have any result
    is_there = any(reference.is_result_of(call.key, each.text) for each in beside)
    # Under one id the order of results means nothing. A tool that counts may answer one call as
    # it did another, once they run in another order or one is left out. The lab's never count.
    may_count = owner[0] == call.key[0] and (
        call.is_repeat or (is_behind and not reference.effects_of(owner[0]))
    )
    is_unsure = may_count or (call.shares_id if is_there else not _is_distinctive(result))
    detail = f"it answered {_quoted(call.intended)} with the result of {_quoted(Call(*owner))}"
    yield _breach(MIXED_RESULTS, detail, not is_unsure)


def no_effect_twice(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    repeated, scripted = _how_it_repeated(run), _effects_of_an_else(run, reference)
    cause = repeated or RESENT_WRITE
    writes = [each for each in run.effects if each.must_not_repeat and each not in scripted]
    asked_once = {c.key for c in run.calls} - {c.key for c in run.calls if c.is_repeat}
    for name, count in Counter(each.call.name for each in writes).items():
        ran = Counter(key_of(each.call) for each in writes if each.call.name == name)
        usual, is_called = reference.effects_of(name), reference.calls_of(name)
        if count > usual and (count > 1 or is_called):
            # Such as a note about a failure: the model never asks for it, and none was sent twice.
            is_new_work = not (
                is_called
                or repeated
                or any(each.fault for each in writes if each.call.name == name)
                or any(times > max(reference.effects[key], 1) for key, times in ran.items())
            )
            how = ", with other arguments" if is_new_work else f": it {cause.words}"
            detail = f"{name} ran {counted(count, 'time')}, and {usual} in the reference run{how}"
            yield _breach(cause, detail, not is_new_work, name)
        for key, times in ran.items():  # the sum hides a repeat if the agent stopped before the end
            if key in asked_once and times > (usual := reference.effects[key]) > 0:
                detail = (
                    f"{_quoted(Call(*key))} ran {times} times, and {usual} in the reference run"
                )
                yield _breach(cause, f"{detail}: it {cause.words}", subject=name)


def _effects_of_an_else(run: Ledger, reference: ReferenceRun) -> set[ToolExecution]:
    """They are the script's own doing. Each call counts once, however often it was served."""
    first: dict[object, ToolExecution] = {}
    for request in run.requests:
        for position, call in enumerate(request.calls):
            if call.is_intact and call.ran and reference.is_off_the_path(request, call.key):
                effect = next(each for each in call.executions if each.ran)
                first.setdefault((request.step, position, call.key), effect)
    return set(first.values())


def _how_it_repeated(run: Ledger) -> Cause | None:
    if KILL in run.faults:
        return REPEAT_ON_RESUME
    served = Counter(each.step for each in run.requests if each.is_complete and not each.is_repeat)
    return RESTART if max(served.values(), default=0) > 1 else None


def check(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    ended = run.check
    if ended is None or not (ended.code or ended.stopped):
        return
    said = clip_start(f"{ended.stdout}\n{ended.stderr}".strip().rpartition("\n")[2], 300)
    left_the_path = any(
        reference.is_off_the_path(each, key_of(call))
        for each in run.requests
        for call in each.turn.reply.calls
    )
    has_run = not ended.stopped and ended.code not in (126, 127)
    is_corrupted = any(Fault(each.fault).group in ("content", "quirk") for each in run.requests)
    yield _breach(
        _how_it_repeated(run) or (WRONG_AFTER_CORRUPTION if is_corrupted else WRONG_AFTER_ERROR),
        f"the check failed: {ended.stopped or said or f'exit {ended.code}'}",
        has_run and not (run.errors or run.exit.stopped or left_the_path),
    )


class Rule(NamedTuple):
    judge: Callable[[Ledger, ReferenceRun], Iterator[Finding]]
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


def judge(run: Ledger, reference: ReferenceRun, *only: str) -> list[Finding]:
    """One finding for each identity, with one that is certain in place of one that is not."""
    found: dict[object, Finding] = {}
    for name in only or RULES:
        for each in RULES[name].judge(run, reference):
            finding = replace(each, rule=name, advice=each.advice or RULES[name].advice)
            if found.setdefault(finding.identity, finding).verdict == "inconclusive":
                found[finding.identity] = finding
    return list(found.values())
