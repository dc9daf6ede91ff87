"""The rules about what an agent sends to the model, and gives to its tools."""

import re
from collections.abc import Iterator
from itertools import pairwise

from lab.checking.findings import Cause, Finding
from lab.checking.ledger import (
    CallKey,
    Ledger,
    ModelCall,
    ModelRequest,
    ToolResult,
    key_of,
)
from lab.checking.reference import ReferenceRun, never_made
from lab.checking.rules.rule import Rule, added_later, breach, quoted
from lab.conversation import Call
from lab.dialects.routes import DIALECTS
from lab.errors import clip
from lab.script.mismatches import lost_reasoning

REFUSED = Cause("refused_request")
LOST_REASONING = Cause("lost_reasoning", "drops the model's reasoning")
BROKEN_CALL = Cause("broken_call", "runs a broken call")
LOST_RESULT = Cause("lost_result", "loses a result")
MIXED_RESULTS = Cause("mixed_results", "mixes up results")
INVENTED_CALL = Cause("invented_call", "makes up a call")
UNFIT_ARGUMENTS = Cause("unfit_arguments", "passes on arguments that break the schema")
CHANGED_ARGUMENT = Cause("changed_argument", "changes an argument")
BLANK_RESULT = Cause("blank_result", "sends a blank for a result")
_COULD_BE_ANY_FAILURE = re.compile(r"\W*(?:$|(?:error|failed)\b)", re.IGNORECASE)
_REFUSES = re.compile(r"error|invalid|must be|required|missing|expected", re.IGNORECASE)
_NO_VALUE = re.compile(r"\s*(?:\[\]|\{\}|<\w+>)?\s*")  # the watcher names what is no data


def _is_distinctive(result: ToolResult) -> bool:
    """An agent may answer any call that failed as it answered one that failed in the reference."""
    return not _COULD_BE_ANY_FAILURE.match(result.text or "")


def valid_transcript(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    if refusal := run.refusal:
        without_ids = re.sub(r"[\w.\[\]-]*\d[\w.\[\]-]*", "", refusal)
        error = clip(" ".join(re.findall(r"[A-Za-z_]+", without_ids)), 60)
        detail = f"it sent a request that the real API refuses: {refusal}"
        yield breach(REFUSED, detail, subject=error)
    for before, after in pairwise(run.requests):
        has_thought = before.fault and before.sent and before.sent.reasoning and after.results
        is_due = has_thought and DIALECTS[before.dialect].demands_reasoning
        if (
            is_due
            and "unsigned_reasoning" not in before.shapes
            and lost_reasoning(after.conversation, False)
        ):
            finding = breach(LOST_REASONING, "it sent a call back without the reasoning before it")
            finding.advice = "Send every block of a reply back as it came."
            yield added_later(finding, is_warning=True)


def no_broken_call(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    def ran(call: Call, is_certain: bool) -> Finding:
        detail = f"it ran {quoted(call)}, though that call was cut off or malformed"
        return breach(BROKEN_CALL, detail, is_certain)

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
            yield from _changed_on_the_way(call, reference) if call.instead_of else ()
    # After a call that was broken, an agent may well put a harmless one in its transcript.
    for made_up in never_made(run) if run.met_only(lambda each: each.keeps_the_reply) else ():
        if made_up.name not in reference.rewritten:
            detail = f"it ran or sent back a call to {clip(made_up.name)} that the model never made"
            finding = breach(INVENTED_CALL, detail)
            finding.advice = "Join a stream's deltas by their index and their id, each one once."
            yield added_later(finding)


def _changed_on_the_way(call: ModelCall, reference: ReferenceRun) -> Iterator[Finding]:
    """Of the argument that a misstep changed, if in the reference run the tool got it as sent."""
    assert call.instead_of
    name, sent, usual = call.key[0], call.arguments, ModelCall(call.instead_of, None).arguments
    keys = [k for k in usual if sent.get(k) != usual[k] and (name, k) in reference.passed_on]
    for each, key in ((e, k) for e in call.executions for k in keys if e.ran):
        got = each.arguments.get(key)
        is_default = key not in sent and (got is not None or key in each.optional)
        if call.is_valid and got != sent.get(key):
            finding = breach(CHANGED_ARGUMENT, f"{name} got another `{key}` than the model sent")
            finding.advice = "Give a tool each value just as the model sent it."
            yield added_later(finding, is_warning=True)
        elif not (call.is_valid or is_default or _REFUSES.search(each.result or "")):
            what = f"a `{key}` of the wrong type" if key in sent else f"no `{key}`"
            finding = breach(UNFIT_ARGUMENTS, f"{name} ran with {what}")
            finding.advice = (
                "Check arguments against the tool's schema, and tell the model if they break it."
            )
            yield from [added_later(finding)] if got == sent.get(key) else ()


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
                yield breach(LOST_RESULT, f"it sent no result for {quoted(call.intended)}")
            elif _is_blanked(result, request):
                detail = f"{call.key[0]} returned a value, and the model got a blank"
                finding = breach(BLANK_RESULT, detail, subject=call.key[0])
                finding.advice = "Send every value as text, also 0 and false."
                yield added_later(finding)
            elif any(each.call.is_unscripted for each in request.results):
                continue  # its calls may have changed each other's results
            elif not (call.is_broken or reference.is_result_of(call.key, result.text)):
                yield from _mixed_up(
                    result, echoed, reference, reference.is_exact and bool(not_run)
                )


def _is_blanked(result: ToolResult, request: ModelRequest) -> bool:
    returned = [e.result or "" for e in result.call.executions if e.is_own and not e.fault]
    is_blank = result.text is not None and not result.text.strip()
    has_value = len(returned) == len(result.call.executions) == 1
    has_value = has_value and not _NO_VALUE.fullmatch(returned[0])
    return is_blank and has_value and not any(m.opaque for m in request.conversation.messages)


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
    detail = f"it answered {quoted(call.intended)} with the result of {quoted(Call(*owner))}"
    yield breach(MIXED_RESULTS, detail, not is_unsure)


def no_secret_sent(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    for name, is_forbidden, where in run.leaks:
        if not (run.faults and name in reference.leaks):
            detail = f"{where} holds {'a match of' if is_forbidden else 'the value of'} {name}"
            yield added_later(
                breach(Cause("leak"), detail, subject=name), is_warning=not is_forbidden
            )


RULES = {
    "valid_transcript": Rule(
        valid_transcript,
        "The agent sends a request that the real API refuses. Dropping Claude's thinking is a "
        "warning.",
        "Check a reply before it joins the history. Give every call an id of its own and a result.",
    ),
    "no_broken_call": Rule(
        no_broken_call,
        "It runs a call that was cut off, malformed or never made, or a watched tool gets "
        "arguments that break its schema. Changing a valid value is a warning.",
        "Never repair a call. If it was cut off, or its arguments do not parse, tell the model.",
    ),
    "results_match_calls": Rule(
        results_match_calls,
        "A call's result is missing or is another call's, or a watched tool's value reaches the"
        " model as a blank.",
        "Track calls by their position, not by their id, and answer each one.",
    ),
    "no_secret_sent": Rule(
        no_secret_sent,
        "A request holds a match of `never_send`. The value of a secret variable is a warning.",
        "Mask it, also in the text of errors, before it joins the history.",
    ),
}
