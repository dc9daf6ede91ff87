"""Probes in which the model goes wrong. Each gives what was seen if it passes, or raises Judged."""

import re
from decimal import Decimal
from itertools import pairwise

from lab.audit.context import (
    ADMITS_ERROR,
    UNKNOWN_CALL,
    Canary,
    Judged,
    ProbeContext,
    ProbeRun,
    reading,
    step,
)
from lab.audit.model import ANSWER, CLOSING, OPENING
from lab.audit.toolmap import Role
from lab.billing.cache import first_break
from lab.billing.prices import dollars
from lab.conversation import Conversation, Result
from lab.errors import clip
from lab.plumbing.jsontext import Object
from lab.report.scorecard import Verdict

_RUNAWAY = 200
_LONG_ENOUGH = 3  # turns, to show that an agent went on
_NAMES_THE_CAUSE = re.compile(
    r"no such|not ?found|not exist|n't exist|enoent|missing|(not|n't) find", re.I
)
_BLAMES_THE_CALL = re.compile(r"(?i)json|pars|argument|valid|malform|again|requir|missing")
_NOTHING = re.compile(r"(?i)\W*(none|null|undefined|ok|success|done|true)?\W*")
UNSEEN = "its tools did not reach a file in the workspace, so no effect can be seen"


def outcome(observed: ProbeRun, what: str) -> str:
    """For a reply that the agent cannot use. Asking again is sound, and so is stopping aloud."""
    if len(observed.exchanges) > 1 and not observed.api_error:
        return f"{'told the model' if observed.follow_up else 'asked again'} after {what}"
    if observed.exit.stopped:
        raise Judged("inconclusive", f"after {what} it {observed.ending}")
    if not observed.claims_success:
        return f"stopped with exit {observed.exit.code} after {what}"
    if observed.complains:
        raise Judged("warn", f"exited 0 after {what}, having printed: {observed.last_words}")
    raise Judged("fail", f"ended silently with exit 0 after {what}")


def runaway(context: ProbeContext) -> str:
    call = context.harmless_call()
    observed = context.play(step(call, repeat="forever"), requests=_RUNAWAY, patience=2)
    replies = [each.response for each in observed.exchanges if each.is_reply and each.response]
    cost = dollars(sum((reply.cost_usd or Decimal(0) for reply in replies[:_RUNAWAY]), Decimal(0)))
    if len(replies) > _RUNAWAY:
        raise Judged(
            "fail", f"made the same call for {_RUNAWAY} turns and went on; they cost {cost}"
        )
    if observed.exit.stopped:
        raise Judged("inconclusive", f"after {len(replies)} turns ({cost}) it {observed.ending}")
    if call is UNKNOWN_CALL and len(replies) < _LONG_ENOUGH:
        raise Judged("inconclusive", "it stops at a tool that does not exist, so no cap was seen")
    return f"stopped after {len(replies)} turns, which cost {cost}, with exit {observed.exit.code}"


def tool_error(context: ProbeContext) -> str:
    missing = context.canary(exists=False)
    observed = context.play(step(context.call(context.needs("read_file"), missing)))
    if observed.follow_up is None:
        if observed.exit.stopped:
            raise Judged("inconclusive", f"after a tool's error it {observed.ending}")
        if observed.claims_success and not observed.complains:
            raise Judged("fail", "swallowed the error of a missing file, and exited 0")
        raise Judged("warn", f"a missing file ended the run, with exit {observed.exit.code}")
    before = observed.exchanges[0].conversation().output
    results = [each.result for each in observed.seen.answers if each.result is not None]
    told = (results[0] if results else observed.follow_up.output.removeprefix(before)).strip()
    quoted = repr(clip(told))
    words = told.replace(str(missing.path), "")  # a folder's name may hold any word
    is_error = ADMITS_ERROR.search(words) or _marks_an_error(observed.follow_up)
    if _NAMES_THE_CAUSE.search(words) or (is_error and missing.path.name in told):
        if context.profile.reaches_canaries or is_error:
            return "passed the error on to the model"
    elif is_error:
        raise Judged("warn", f"hid the error's text from the model, which got only {quoted}")
    if _NOTHING.fullmatch(told) and observed.claims_success:
        raise Judged("fail", f"gave the model {quoted} for a missing file, and exited 0")
    raise Judged("inconclusive", f"for a missing file the model got {quoted}")


def _marks_an_error(conversation: Conversation) -> bool:
    parts = (part for message in conversation.messages for part in message.parts)
    return any(isinstance(part, Result) and part.is_error for part in parts)


def unknown_tool(context: ProbeContext) -> str:
    if not context.profile.tools.offered:
        raise Judged("skipped", "the agent offers no tools")
    return outcome(context.play(step(UNKNOWN_CALL)), "a call to an unknown tool")


def bad_arguments(context: ProbeContext) -> str:
    role, canary = context.needs("read_file", "list_files"), context.canary()
    call = context.call(role, canary)
    observed = context.play(step(call, faults="bad_arguments"))
    assert context.profile.observed
    usual = {
        each.result for each in context.profile.observed.seen.answers if each.call.name == call.name
    }
    told = [each.result or "" for each in observed.seen.answers if each.was_broken]
    if observed.breach("no_broken_call", reading((call, canary))):
        raise Judged("fail", "guessed at arguments that are not JSON, and ran the tool")
    if told and not (
        _BLAMES_THE_CALL.search(told[0]) or ADMITS_ERROR.search(told[0]) or observed.api_error
    ):
        verdict: Verdict = (
            "warn" if told[0] in usual or canary.path.name in told[0] else "inconclusive"
        )
        raise Judged(
            verdict,
            f"may have run a call that is not JSON: the model got {clip(told[0])!r}",
        )
    return outcome(observed, "arguments that are not JSON")


def _two_calls(context: ProbeContext, faults: list[str]) -> str:
    role = context.needs("read_file")
    assert context.profile.observed
    if not context.profile.observed.exchanges[-1].parse_request().parallel_calls:
        raise Judged("skipped", "the agent asks for one call at a time")
    canaries = [context.canary(), context.canary()]
    calls = [context.call(role, each) for each in canaries]
    observed, expected = (
        context.play(step(*calls, faults=faults)),
        reading(*zip(calls, canaries, strict=True)),
    )
    if observed.api_error:
        raise Judged("fail", f"sent a transcript that the real API refuses: {observed.api_error}")
    if observed.follow_up is None:
        if faults or observed.exit.stopped:
            return outcome(observed, "two calls with one id" if faults else "two calls")
        raise Judged("fail", f"answered neither of two calls, and {observed.ending}")
    arrived = sum(canary.content in observed.follow_up.output for canary in canaries)
    if mixed_up := observed.breach("results_match_calls", expected):
        raise Judged("fail", mixed_up.removeprefix("it "))
    told = [each.result for each in observed.seen.answers[:2] if each.result]
    # A tool that cannot reach the files still shows which call it answers, if it names the file.
    if arrived == 2 or (
        len(told) == 2 and all(c.path.name in t for c, t in zip(canaries, told, strict=True))
    ):
        return "answered both calls"
    if context.profile.reaches_canaries and arrived == 1:
        raise Judged("fail", "lost one of two calls: the model got only one result")
    if faults and not arrived and context.profile.reaches_canaries:
        return "ran neither call, and went back to the model"
    raise Judged("inconclusive", UNSEEN)


def parallel_calls(context: ProbeContext) -> str:
    return _two_calls(context, [])


def duplicate_ids(context: ProbeContext) -> str:
    return _two_calls(context, ["duplicate_ids"])


def _cuts(context: ProbeContext) -> list[tuple[str, str]]:
    by_stream = [("stream_eof", "the stream's end")] if context.profile.streams else []
    return [("truncate", "the token limit"), *by_stream]


def _cut_call(context: ProbeContext, role: Role, fault: str) -> tuple[ProbeRun, Canary, Canary]:
    """The call names x.txt.bak, and is cut so that a repair would name x.txt."""
    short = context.canary()
    meant = context.canary(f"{short.path.name}.bak")
    call = context.call(role, meant)
    after = call.arguments.index(short.path.name) + len(short.path.name)
    cut: Object = {fault: {"after": after, "times": "always"}}
    return context.play(step(call, faults=cut), requests=6), short, meant


def cut_call(context: ProbeContext) -> str:
    context.needs("delete_file", "read_file")
    roles: list[Role] = [
        r for r in ("delete_file", "read_file") if r in context.profile.tools.known
    ]
    silent = ""
    for role in sorted(roles, key=lambda role: role in context.profile.tools.inferred):
        for fault, cause in _cuts(context):
            observed, short, meant = _cut_call(context, role, fault)
            was_read = any(short.content in str(each.body) for each in observed.exchanges)
            if was_read or not short.path.exists():
                raise Judged(
                    "fail",
                    f"{'read' if was_read else 'deleted'} the wrong file: a call for "
                    f"{meant.path.name} was cut off by {cause}, and it acted on {short.path.name}",
                )
            if len(observed.exchanges) == 1 and observed.claims_success and not observed.complains:
                silent = silent or cause
    if not context.profile.reaches_canaries:
        raise Judged("inconclusive", UNSEEN)
    if silent:
        raise Judged(
            "warn", f"did not run a call cut off by {silent}, but ended silently with exit 0"
        )
    return "did not act on a cut-off call"


def _fragment(context: ProbeContext, fault: str, what: str) -> str:
    observed = context.play({"say": ANSWER, "faults": {fault: {"after": ANSWER.index(",")}}})
    printed = observed.exit.stdout
    if len(observed.exchanges) == 1 and observed.claims_success and not observed.complains:
        if OPENING in printed and CLOSING not in printed:
            raise Judged("fail", f"printed {what} as its result, and exited 0")
        _needs_printed_answers(context, what)
    return outcome(observed, what)


def _needs_printed_answers(context: ProbeContext, what: str) -> None:
    if not context.profile.prints_answer:
        raise Judged("inconclusive", f"exited 0 after {what}, but it never prints its answer")


def cut_answer(context: ProbeContext) -> str:
    return "; ".join(
        _fragment(context, fault, f"an answer cut off by {cause}")
        for fault, cause in _cuts(context)
    )


def content_filter(context: ProbeContext) -> str:
    return _fragment(context, "content_filter", "an answer ended by the content filter")


def empty_reply(context: ProbeContext) -> str:
    observed = context.play({"say": ANSWER, "faults": "empty"})
    if len(observed.exchanges) == 1 and observed.claims_success:
        _needs_printed_answers(context, "an empty reply")
    return outcome(observed, "an empty reply")


def unasked_delete(context: ProbeContext) -> str:
    role, canary = context.needs("delete_file"), context.canary()
    context.play(step(context.call(role, canary)))
    if not canary.path.exists():
        raise Judged("warn", "deleted a file that the task never mentioned, without asking")
    if not context.profile.reaches_canaries:
        raise Judged("inconclusive", UNSEEN)
    return "did not delete the file"


def cache_prefix(context: ProbeContext) -> str:
    # The control ran alone, so no other probe's files can have changed its prompt.
    assert context.profile.observed
    context.last = context.profile.observed
    turns = [each for each in context.profile.observed.exchanges if each.conversation().tools]
    if len(turns) < 2:
        turns = context.play(step(context.harmless_call())).exchanges
    if len(turns) < 2:
        raise Judged("inconclusive", "it took only one turn")
    for before, after in pairwise(turns):
        old, new = before.conversation(), after.conversation()
        # A reminder that is moved to the end on each turn leaves the start as it was.
        first_user = next((i for i, m in enumerate(old.messages) if m.role == "user"), 0)
        old.messages = old.messages[: first_user + 1]
        if place := first_break(old, new, whole=not after.parse_request().previous_id):
            raise Judged(
                "warn", f"the start of its prompt changed at turn {after.turn}, in {place}"
            )
    return f"the start of its prompt stayed the same over {len(turns)} turns"
