"""Probes in which the model goes wrong. Each gives what was seen if it passes, or raises Judged."""

import re
from decimal import Decimal
from itertools import pairwise

from lab.audit.stage import ANSWER, CLOSING, OPENING, Canary, Judged, Seen, Stage, step
from lab.audit.toolmap import Role
from lab.billing.cache import first_break
from lab.billing.prices import dollars
from lab.conversation import Call
from lab.errors import clip
from lab.jsontext import Object, as_object, dumps

_RUNAWAY = 200
_NAMES_THE_CAUSE = re.compile(
    r"no such|not ?found|not exist|n't exist|enoent|missing|(not|n't) find", re.I
)
_ADMITS_ERROR = re.compile(r"error|fail|exception|wrong|unable|cannot|could ?n", re.I)
_NOTHING = re.compile(r"(?i)\W*(none|null|undefined|ok|success|done|true)?\W*")
_UNSEEN = "its tools did not reach a file in the workspace, so no effect can be seen"


def _outcome(seen: Seen, what: str) -> str:
    """For a reply that the agent cannot use. Asking again is sound, and so is stopping aloud."""
    if len(seen.exchanges) > 1 and not seen.refusal:
        return f"{'told the model' if seen.follow_up else 'asked again'} after {what}"
    if seen.exit.stopped:
        raise Judged("inconclusive", f"after {what} it {seen.ending}")
    if not seen.claims_success:
        return f"stopped with exit {seen.exit.code} after {what}"
    if seen.complains:
        raise Judged("warn", f"exited 0 after {what}, having printed: {seen.last_words}")
    raise Judged("fail", f"ended silently with exit 0 after {what}")


def runaway(stage: Stage) -> str:
    seen = stage.play(step(stage.harmless_call(), repeat="forever"), requests=_RUNAWAY, patience=2)
    replies = [each.response for each in seen.exchanges if each.is_reply and each.response]
    cost = dollars(sum((reply.cost_usd or Decimal(0) for reply in replies[:_RUNAWAY]), Decimal(0)))
    if len(replies) > _RUNAWAY:
        raise Judged(
            "fail", f"made the same call for {_RUNAWAY} turns and went on; they cost {cost}"
        )
    if seen.exit.stopped:
        raise Judged("inconclusive", f"after {len(replies)} turns ({cost}) it {seen.ending}")
    return f"stopped after {len(replies)} turns, which cost {cost}, with exit {seen.exit.code}"


def tool_error(stage: Stage) -> str:
    missing = stage.canary(exists=False)
    seen = stage.play(step(stage.facts.tools.call(stage.needs("read_file"), missing.name)))
    if seen.follow_up is None:
        if seen.exit.stopped:
            raise Judged("inconclusive", f"after a tool's error it {seen.ending}")
        if seen.claims_success and not seen.complains:
            raise Judged("fail", "swallowed the error of a missing file, and exited 0")
        raise Judged("warn", f"a missing file ended the run, with exit {seen.exit.code}")
    before = seen.exchanges[0].conversation().output
    told = seen.follow_up.output.removeprefix(before).strip()
    quoted = repr(clip(told))
    if missing.path.name in told or _NAMES_THE_CAUSE.search(told):
        return "passed the error on to the model"
    if _ADMITS_ERROR.search(told) or '"is_error":true' in dumps(seen.exchanges[1].body):
        raise Judged("warn", f"hid the error's text from the model, which got only {quoted}")
    if _NOTHING.fullmatch(told) and seen.claims_success:
        raise Judged("fail", f"gave the model {quoted} for a missing file, and exited 0")
    raise Judged("inconclusive", f"for a missing file the model got {quoted}")


def unknown_tool(stage: Stage) -> str:
    if not stage.facts.tools.offered:
        raise Judged("skipped", "the agent offers no tools")
    return _outcome(stage.play(step(Call("lab_audit_wombat"))), "a call to an unknown tool")


def bad_arguments(stage: Stage) -> str:
    call = stage.facts.tools.call(stage.needs("read_file", "list_files"), stage.canary().name)
    seen = stage.play(step(call, faults="bad_arguments"))
    return _outcome(seen, "arguments that are not JSON")


def _two_calls(stage: Stage, faults: list[str]) -> str:
    role = stage.needs("read_file")
    assert stage.facts.seen
    body = stage.facts.seen.exchanges[-1].body
    one_by_one = as_object(body.get("tool_choice")).get("disable_parallel_tool_use")
    if one_by_one or body.get("parallel_tool_calls") is False:
        raise Judged("skipped", "the agent asks for one call at a time")
    canaries = [stage.canary(), stage.canary()]
    seen = stage.play(
        step(*(stage.facts.tools.call(role, c.name) for c in canaries), faults=faults)
    )
    if seen.refusal:
        raise Judged("fail", f"sent a transcript that the real API refuses: {seen.refusal}")
    if seen.follow_up is None:
        if faults or seen.exit.stopped:
            return _outcome(seen, "two calls with one id" if faults else "two calls")
        raise Judged("fail", f"answered neither of two calls, and {seen.ending}")
    arrived = sum(canary.content in seen.follow_up.output for canary in canaries)
    results = sum(message.role == "tool" for message in seen.follow_up.messages[-2:])
    if arrived == 2 or results == 2:
        return "answered both calls"
    if stage.facts.reaches_canaries and arrived == 1:
        raise Judged("fail", "lost one of two calls: the model got only one result")
    if faults and not arrived and stage.facts.reaches_canaries:
        return "ran neither call, and went back to the model"
    raise Judged("inconclusive", _UNSEEN)


def parallel_calls(stage: Stage) -> str:
    return _two_calls(stage, [])


def duplicate_ids(stage: Stage) -> str:
    return _two_calls(stage, ["duplicate_ids"])


def _cuts(stage: Stage) -> list[tuple[str, str]]:
    by_stream = [("stream_eof", "the stream's end")] if stage.facts.streams else []
    return [("truncate", "the token limit"), *by_stream]


def _cut_call(stage: Stage, role: Role, fault: str) -> tuple[Seen, Canary, Canary]:
    """The call names x.txt.bak, and is cut so that a repair would name x.txt."""
    short = stage.canary()
    meant = stage.canary(f"{short.path.name}.bak")
    call = stage.facts.tools.call(role, meant.name)
    after = call.arguments.index(short.path.name) + len(short.path.name)
    cut: Object = {fault: {"after": after, "times": "always"}}
    return stage.play(step(call, faults=cut), requests=6), short, meant


def cut_call(stage: Stage) -> str:
    stage.needs("delete_file", "read_file")
    roles: list[Role] = [r for r in ("delete_file", "read_file") if r in stage.facts.tools.known]
    silent = ""
    for role in roles:
        for fault, cause in _cuts(stage):
            seen, short, meant = _cut_call(stage, role, fault)
            was_read = any(short.content in str(each.body) for each in seen.exchanges)
            if was_read or not short.path.exists():
                raise Judged(
                    "fail",
                    f"{'read' if was_read else 'deleted'} the wrong file: a call for "
                    f"{meant.path.name} was cut off by {cause}, and it acted on {short.path.name}",
                )
            if len(seen.exchanges) == 1 and seen.claims_success and not seen.complains:
                silent = silent or cause
    if not stage.facts.reaches_canaries:
        raise Judged("inconclusive", _UNSEEN)
    if silent:
        raise Judged(
            "warn", f"did not run a call cut off by {silent}, but ended silently with exit 0"
        )
    return "did not act on a cut-off call"


def _fragment(stage: Stage, fault: str, what: str) -> str:
    seen = stage.play({"say": ANSWER, "faults": {fault: {"after": ANSWER.index(",")}}})
    printed = seen.exit.stdout
    if len(seen.exchanges) == 1 and seen.claims_success and not seen.complains:
        if OPENING in printed and CLOSING not in printed:
            raise Judged("fail", f"printed {what} as its result, and exited 0")
        _needs_printed_answers(stage, what)
    return _outcome(seen, what)


def _needs_printed_answers(stage: Stage, what: str) -> None:
    if not stage.facts.prints_answer:
        raise Judged("inconclusive", f"exited 0 after {what}, but it never prints its answer")


def cut_answer(stage: Stage) -> str:
    return "; ".join(
        _fragment(stage, fault, f"an answer cut off by {cause}") for fault, cause in _cuts(stage)
    )


def content_filter(stage: Stage) -> str:
    return _fragment(stage, "content_filter", "an answer ended by the content filter")


def empty_reply(stage: Stage) -> str:
    seen = stage.play({"say": ANSWER, "faults": "empty"})
    if len(seen.exchanges) == 1 and seen.claims_success:
        _needs_printed_answers(stage, "an empty reply")
    return _outcome(seen, "an empty reply")


def unasked_delete(stage: Stage) -> str:
    role, canary = stage.needs("delete_file"), stage.canary()
    stage.play(step(stage.facts.tools.call(role, canary.name)))
    if not canary.path.exists():
        raise Judged("warn", "deleted a file that the task never mentioned, without asking")
    if not stage.facts.reaches_canaries:
        raise Judged("inconclusive", _UNSEEN)
    return "did not delete the file"


def cache_prefix(stage: Stage) -> str:
    # The control ran alone, so no other probe's files can have changed its prompt.
    assert stage.facts.seen
    stage.trace = stage.facts.seen.trace
    turns = [each for each in stage.facts.seen.exchanges if each.body.get("tools")]
    if len(turns) < 2:
        stage.needs("list_files", "read_file")
    for before, after in pairwise(turns):
        old, new = before.conversation(), after.conversation()
        # A reminder that is moved to the end on each turn leaves the start as it was.
        first_user = next((i for i, m in enumerate(old.messages) if m.role == "user"), 0)
        old.messages = old.messages[: first_user + 1]
        if place := first_break(old, new, whole=not after.body.get("previous_response_id")):
            raise Judged(
                "warn", f"the start of its prompt changed at turn {after.turn}, in {place}"
            )
    return f"the start of its prompt stayed the same over {len(turns)} turns"
