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
LOST_SIDE_CALL = Cause("lost_side_call", "goes on without a side call's reply")
BROKEN_CALL = Cause("broken_call", "runs a broken call")
LOST_RESULT = Cause("lost_result", "loses a result")
MIXED_RESULTS = Cause("mixed_results", "mixes up results")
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
_BEGAN_AGAIN = "the agent went on in words that the script does not know, so the script began again"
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
    if KILL in run.faults:
        cause, what = EARLY_RESUME, "it was resumed"
    elif any(each.sent and each.fault in run.faults[-1:] for each in run.requests):
        cause, what = CORRUPTED_END, "a corrupted reply"
    else:
        cause, what = SWALLOWED_ERROR, "an error"
    lost = {
        branch: (usual, finished)
        for branch, usual in reference.conversations.items()
        if (finished := _finished(run, reference, branch)) < usual.finished
    }
    main = next((each for each in lost.values() if each[0].role == "main"), None)
    if main:
        usual, finished = main
        whose = f" in {usual.finished - finished} of {usual.finished} conversations" * bool(
            finished
        )
        detail = (
            f"it exited 0 after {what}, though it never got the model's complete last reply{whose}"
        )
        # The user of a chat that was killed would type the last message again.
        finding = _breach(cause, detail, not (run.errors or (run.is_chat and KILL in run.faults)))
        finding.is_new = bool(finished)
        if said := [line for line in run.output.split("\n") if line not in reference.output][-1:]:
            finding.advice = (
                f"{RULES['no_false_success'].advice} If {clip(said[0], 60)!r} is how it tells of "
                "a failure, give that text as `gives_up` in the script's `agent` block."
            )
        yield finding
        return
    for branch, (usual, _) in lost.items():
        # A parent that got a sub-agent's failure as a result has told its own model.
        was_hit = any(each.fault and each.turn.branch == branch for each in run.requests)
        if was_hit and usual.role == "side":
            detail = f"it exited 0 after {what}, with no complete reply in the branch {usual.name}"
            advice = (
                "If the run needs that reply, as it does a guardrail's, ask again or exit non-zero."
            )
            yield Finding("warn", detail, LOST_SIDE_CALL, usual.name, advice=advice, is_new=True)


def _finished(run: Ledger, reference: ReferenceRun, branch: int) -> int:
    """How many conversations of the branch got their last reply, or were ended by an `else`."""
    last_turn, finished = reference.conversations[branch].last_turn, set()
    for each in run.requests:
        if each.step and each.is_complete and each.turn.branch == branch:
            usual = reference.replies.get((branch, each.turn.turn))
            if each.turn.turn >= last_turn or (usual and usual.calls and not each.calls):
                finished.add(each.step.caller)
    return len(finished)


def no_broken_call(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    def ran(call: Call, is_certain: bool) -> Finding:
        detail = f"it ran {_quoted(call)}, though that call was cut off or malformed"
        return _breach(BROKEN_CALL, detail, is_certain)

    intact: set[CallKey] = set()
    for request in run.requests:
        for result in request.results:
            call = result.call
            is_unseen = not (call.key in intact or reference.effects_of(call.key[0]))
            if call.is_broken and is_unseen and reference.is_like_result_of(call.key, result.text):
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
    if any(each.fault for each in call.executions):
        return  # it may have looked up what became of the call
    if any(
        each.is_own and each.result and each.result in (result.text or "")
        for each in call.executions
    ):
        return  # that is what its tool gave this time
    is_there = any(reference.is_result_of(call.key, each.text) for each in beside)
    # Under one id the order of results means nothing. A tool that counts may answer one call as
    # it did another, once they run in another order or one is left out. The lab's never count.
    may_count = owner[0] == call.key[0] and (
        call.is_repeat or (is_behind and owner[0] not in reference.lab_tools)
    )
    is_unsure = may_count or (call.shares_id if is_there else not _is_distinctive(result))
    detail = f"it answered {_quoted(call.intended)} with the result of {_quoted(Call(*owner))}"
    yield _breach(MIXED_RESULTS, detail, not is_unsure)


def no_effect_twice(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    scripted, copies = _effects_of_an_else(run, reference), _effects_of_copies(run)
    writes = [e for e in run.effects if e.may_be_a_write and e not in scripted and e not in copies]
    for name in dict.fromkeys(each.call.name for each in copies if each.effect == "write"):
        yield from _ran_both_copies(f"{name} ran twice", name)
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
            yield _breach(RESENT_WRITE, f"{excess}, with other arguments", False, name)
        elif _script_began_again(run, reference) and not by_itself:
            yield _breach(RESTART, f"{excess}, but {_BEGAN_AGAIN}", False, name)
        else:
            cause = cause or RESENT_WRITE
            finding = _breach(cause, f"{excess}: it {cause.words}", subject=name)
            finding.is_new = own[0].is_own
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
        return f"{name} ran {counted(count, 'time')}, and {usual} in the reference run"
    calls = Counter(call.key for call in run.calls)
    repeats = {call.key for call in run.calls if call.is_repeat}
    for key, times in Counter(key_of(each.call) for each in writes).items():
        # The sum hides a repeat if the agent stopped before the end.
        if calls[key] and key not in repeats and times > (usual := reference.effects[key]) > 0:
            return f"{_quoted(Call(*key))} ran {times} times, and {usual} in the reference run"
        if times > calls[key] > 0 and not run.faults:
            return f"{_quoted(Call(*key))} ran {times} times for {counted(calls[key], 'call')}"
    return ""


def _effects_of_copies(run: Ledger) -> set[ToolExecution]:
    """Under `duplicate_ids`, a lone call is sent twice."""
    doubled = [e.calls[0] for e in run.requests if e.sent and len(e.sent.calls) > len(e.calls) > 0]
    return {effect for call in doubled for effect in [e for e in call.executions if e.ran][1:2]}


def _ran_both_copies(what: str, subject: str = "") -> Iterator[Finding]:
    """Only the user knows whether their model would ever mean the same call twice."""
    detail = f"{what}, as the model sent one call twice under one id"
    advice = "Drop a call that has the id, the name and the arguments of another in its reply."
    yield Finding("warn", detail, COPY_OF_A_CALL, subject, advice=advice, is_new=True)
    yield Finding("inconclusive", f"{detail}, and may have meant both")


def _effects_of_an_else(run: Ledger, reference: ReferenceRun) -> set[ToolExecution]:
    """They are the script's own doing. Each call counts once, however often it was served."""
    first: dict[object, ToolExecution] = {}
    for request in run.requests:
        for position, call in enumerate(request.calls):
            if call.is_intact and call.ran and reference.is_off_the_path(request, call.key):
                effect = next(each for each in call.executions if each.ran)
                first.setdefault((request.step, position, call.key), effect)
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
    is_corrupted = any(Fault(each.fault).group in ("content", "quirk") for each in run.requests)
    after = WRONG_AFTER_CORRUPTION if is_corrupted else WRONG_AFTER_ERROR
    cause = _how_it_repeated(run, reference) or (after if run.faults else WRONG_WITH_NO_FAULT)
    if not has_run or run.errors or run.exit.stopped or left_the_path:
        yield _breach(cause, detail, False)
    elif _script_began_again(run, reference):
        yield _breach(cause, f"{detail}, but {_BEGAN_AGAIN}", False)
    elif any(each.sent and len(each.sent.calls) > len(each.calls) for each in run.requests):
        yield from _ran_both_copies(detail)
    else:
        yield _breach(cause, detail)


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
