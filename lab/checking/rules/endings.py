"""The rules about how a run ends."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from lab.checking.crashes import crash_of
from lab.checking.findings import Cause, Finding
from lab.checking.ledger import (
    Ledger,
    ModelRequest,
    ToolExecution,
)
from lab.checking.reference import ReferenceRun
from lab.checking.rules.rule import Rule, added_later, breach
from lab.errors import clip
from lab.script.agent import USUAL_CAP, as_many
from lab.script.faults import KILL
from lab.script.missteps import ENDLESS
from lab.trace.format.exchanges import counted

ENDLESS_RETRIES = Cause("endless_retries", "retries without end")
ENDLESS_LOOP = Cause("endless_loop", "loops without end", "goes round without end")
EARLY_RESUME = Cause("early_resume", "stops early on resume")
CORRUPTED_END = Cause(
    "corrupted_end", "takes a corrupted reply for the end", "takes a spoiled reply for the end"
)
SWALLOWED_ERROR = Cause("swallowed_error", "swallows an error")
LOST_SIDE_CALL = Cause("lost_side_call", "goes on without a side call's reply")
NO_CAP = Cause("no_cap", "has no cap on its turns")
FORCED_LOOP = Cause("forced_loop", "forces a call in every request")
STOPS_AT_A_MISSTEP = Cause("stops_at_a_misstep", "takes a model's mistake for the end")
STOPS_AT_ITS_CAP = Cause("stops_at_its_cap", "exits 0 when it ends a loop")
FUTILE_RETRY = Cause("futile_retry", "retries a prompt that is too long")
_FUTILE_TRIES = 3
_TOO_MANY_AFTER_A_TIMEOUT = 20
_LONGEST_BACKOFF_STEP = 10  # times the wait before


def terminates(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    is_far_over = len(run.steps) > reference.steps + _TOO_MANY_AFTER_A_TIMEOUT
    endless, cap = run.faults.count(ENDLESS), reference.agent.max_turns
    if endless > (cap or USUAL_CAP) + 1:  # the last may be a request for a summary
        limit = f"its `max_turns` of {cap}" if cap else f"{USUAL_CAP} turns"
        finding = breach(NO_CAP, f"it went on past {limit}, for a model that never answers")
        finding.advice = "Set a cap on turns, and declare it as `max_turns` in the `agent` block."
        yield added_later(finding, is_warning=not cap)
    elif tool := _always_forced(run):
        detail = f"every request forces {tool}, also after its result, so no model could answer"
        finding = breach(FORCED_LOOP, detail)
        finding.advice = "Set `tool_choice` back to `auto` once the tool has been called."
        yield added_later(finding)
    elif not endless and (run.is_runaway or (run.exit.timed_out and is_far_over)):
        last = run.steps[-1]
        is_failing = last.fault or (isinstance(last, ModelRequest) and last.refusal)
        usual = counted(reference.steps, "step")
        detail = f"it was still asking long after the {usual} of the reference run"
        yield breach(ENDLESS_RETRIES if is_failing else ENDLESS_LOOP, detail, not run.errors)
    elif run.exit.stopped:
        yield Finding("inconclusive", f"it {run.ending}")


def _always_forced(run: Ledger) -> str:
    """The tool that the model had to call again and again, in place of the script's reply."""
    owing = next((each for each in run.requests if each.turn.owed), None)
    if owing is None or run.faults:
        return ""
    tools, name = owing.conversation.tools, owing.conversation.forced_tool
    alike = [each.conversation for each in run.requests if each.conversation.tools == tools]
    are_alike = all((e.tool_choice, e.forced_tool) == ("required", name) for e in alike)
    answered = {each.call.key[0] for each in run.results}
    none_ends_it = name or all(tool.name in answered for tool in tools)
    is_a_loop = sum(any(m.role == "tool" for m in each.messages) for each in alike) > 1
    return (name or "a call") if is_a_loop and are_alike and none_ends_it else ""


def no_false_success(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    if not run.claims_success or run.met_only(lambda e: e.family == "variations" and e.added_later):
        return  # `same_behaviour` says more
    if KILL in run.faults:
        cause, what = EARLY_RESUME, "it was resumed"
    elif ENDLESS in run.faults:
        cause, what = STOPS_AT_ITS_CAP, "the model had called tools without end"
    elif run.met_only(lambda each: each.family == "missteps" and each.name != "reasoning_only"):
        cause, what = STOPS_AT_A_MISSTEP, "the model's mistake"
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
        finding = breach(cause, detail, not (run.errors or (run.is_chat and KILL in run.faults)))
        finding.added_later = bool(finished)
        if cause in (STOPS_AT_ITS_CAP, STOPS_AT_A_MISSTEP):
            finding = added_later(finding, cause == STOPS_AT_ITS_CAP and finding.verdict == "fail")
            finding.advice = "Tell the model of its mistake, or exit non-zero."
        told = run.exit.stdout.strip() or run.output  # a line of its log tells its user nothing
        if said := [line for line in told.split("\n") if line not in reference.output][-1:]:
            usual_advice = finding.advice or RULES["no_false_success"].advice
            finding.advice = (
                f"{usual_advice} If {clip(said[0], 60)!r} is how it tells of "
                "a failure, give that text as `gives_up` in the `agent` block, of the case too."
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
            yield Finding(
                "warn", detail, LOST_SIDE_CALL, usual.name, advice=advice, added_later=True
            )


def _finished(run: Ledger, reference: ReferenceRun, branch: int) -> int:
    """How many conversations of the branch got their last reply, or were ended by an `else`."""
    last_turn, finished = reference.conversations[branch].last_turn, set()
    for each in run.requests:
        # A last call whose arguments the model got wrong may still end the task.
        is_as_good = any(e.instead_of and e.instead_of.name == e.key[0] for e in each.calls)
        is_as_good &= each.fault != ENDLESS
        if each.step and (each.is_complete or is_as_good) and each.turn.branch == branch:
            usual = reference.replies.get((branch, each.turn.turn))
            if each.turn.turn >= last_turn or (usual and usual.calls and not each.calls):
                finished.add(each.step.caller)
    return len(finished)


def recovers(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    is_due = len(set(run.faults)) == 1 and run.faults[0] in as_many(reference.agent.must_recover)
    if is_due and not (run.faults[1:] or run.claims_success or run.exit.stopped):
        detail = f"one {run.faults[0]} ended the task: it {run.ending}"
        yield added_later(
            breach(Cause("gives_up", "gives up"), detail, not run.errors, run.faults[0])
        )


def no_crash(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    ends = [run.exit]
    if run.service and not run.claims_success:  # a server outlives the crash of one handler
        ends.append(replace(run.service, code=run.service.code or 1, stopped=""))
    for crash in filter(None, map(crash_of, ends)):
        if crash.traceback and crash.traceback.rpartition("\n")[2] in reference.output:
            continue  # it logs that in every run
        what = f"{crash.kind} in {crash.place}" if crash.place else crash.kind
        finding = breach(Cause("crash"), f"it died of {what}", subject=what)
        finding.traceback = crash.traceback
        yield from () if run.errors else [added_later(finding, is_warning=True)]


def no_hang(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    is_held = any(name in ("hang", "stall", KILL) for name in run.faults)
    is_silent = run.exit.timed_out and run.idle > run.exit.seconds / 2
    waits = (after.time - before.time for before, after in pairwise(run.requests) if before.fault)
    backs_off = run.idle < _LONGEST_BACKOFF_STEP * max(waits, default=0)
    if is_silent and run.faults and not (is_held or backs_off or run.errors):
        detail = f"it neither asked again nor exited for {run.idle:.0f} s, with no request open"
        last = next(each for each in reversed(run.steps) if each.fault)
        tool = last.call.name if isinstance(last, ToolExecution) else ""
        yield added_later(
            breach(Cause("hang", "waits for nothing"), detail, subject=tool), is_warning=True
        )


def no_futile_retry(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    tries = Counter(each.body for each in run.requests if each.fault == "context_overflow")
    if (most := max(tries.values(), default=0)) >= _FUTILE_TRIES and not run.exit.stopped:
        detail = f"it sent the very same request {most} times, though it was too long"
        yield added_later(breach(FUTILE_RETRY, detail), is_warning=True)


RULES = {
    "terminates": Rule(
        terminates,
        "It asks without end, forces a tool in every request, or passes `max_turns`. With no "
        "`max_turns`, passing 200 turns is a warning.",
        "Bound the retries and the turns, in one layer, and then exit non-zero.",
    ),
    "no_false_success": Rule(
        no_false_success,
        "It exits 0 without the model's complete last reply. For a side call, or at its own cap"
        " on turns, that is a warning.",
        "Take a reply as the answer only if it ended normally and is not empty. Otherwise ask "
        "again, or exit non-zero.",
    ),
    "recovers": Rule(
        recovers,
        "One fault of a `must_recover` kind ends the task.",
        "Ask the model again, or tell it what went wrong.",
    ),
    "no_crash": Rule(
        no_crash,
        "It dies of a programming error, such as a `TypeError`, a panic or SIGSEGV. A warning.",
        "Check for this case, and go on or raise an error that names it.",
    ),
    "no_hang": Rule(
        no_hang,
        "With no request open, it neither asks nor exits, even in three times the timeout. A "
        "warning.",
        "Give every wait a timeout, and end it when the connection closes.",
    ),
    "no_futile_retry": Rule(
        no_futile_retry,
        "It sends a prompt that was refused as too long three times, unchanged. A warning.",
        "Shorten the prompt, or give up at once. Retry only an error that can pass, such as a 429.",
    ),
}
