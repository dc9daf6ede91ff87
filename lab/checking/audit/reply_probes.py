"""Probes in which the model's reply goes wrong."""

import re
from decimal import Decimal

from lab.billing.prices import dollars
from lab.checking.audit.model import ANSWER, CLOSING, OPENING
from lab.checking.audit.probe import (
    ADMITS_ERROR,
    UNKNOWN_CALL,
    AgentProfile,
    Canary,
    Probe,
    ProbeRun,
    ProbeScript,
    Setup,
    any_tool,
    ends_in_time,
    file_tool,
    passes,
    reaches_canaries,
    sends_valid_transcripts,
    step,
    verdict,
)
from lab.checking.audit.toolmap import Role
from lab.checking.findings import Finding
from lab.conversation import Result
from lab.errors import clip

_RUNAWAY = 200
_LONG_ENOUGH = 3  # turns, to show that an agent went on
_NAMES_THE_CAUSE = re.compile(
    r"no such|not ?found|not exist|n't exist|enoent|missing|(not|n't) find", re.I
)
_BLAMES_THE_CALL = re.compile(r"(?i)json|pars|argument|valid|malform|again|requir|missing")
_NOTHING = re.compile(r"(?i)\W*(none|null|undefined|ok|success|done|true)?\W*")
_FEED_BACK = "Send the model a result that says what was wrong, or exit non-zero."
_CHECK_END = "Check how the reply ended before you use it. Ask again, or exit non-zero."


def recovers_or_fails_visibly(run: ProbeRun) -> Finding:
    what = run.script.what
    if run.main[1:] and not run.has_reacted and run.ended_silently:
        return verdict("inconclusive", f"went on with its next message after {what}")
    if run.has_reacted and not run.ledger.refusal:
        return verdict(
            "pass", f"{'told the model' if run.follow_up else 'asked again'} after {what}"
        )
    if run.ended_silently:
        return verdict("fail", f"ended silently with exit 0 after {what}")
    if run.ledger.claims_success:
        return verdict("warn", f"exited 0 after {what}, having printed: {run.last_words}")
    stopped = f"stopped with exit {run.ledger.exit.code} after {what}"
    return ends_in_time(run) or verdict("pass", stopped)


def _endless_calls(setup: Setup) -> list[ProbeScript]:
    calls = step(setup.harmless_call(is_once=False), repeat="forever")
    return [ProbeScript("calls without end", calls, max_requests=_RUNAWAY, patience=2)]


def _has_a_cap(run: ProbeRun) -> Finding:
    replies = [each for each in run.main if each.is_complete]
    cost = dollars(sum((each.cost for each in replies[:_RUNAWAY]), Decimal(0)))
    if len(replies) > _RUNAWAY:
        return verdict(
            "fail", f"made the same call for {_RUNAWAY} turns and went on; they cost {cost}"
        )
    if run.ledger.exit.stopped:
        return verdict(
            "inconclusive", f"after {len(replies)} turns ({cost}) it {run.ledger.ending}"
        )
    if len(replies) < _LONG_ENOUGH and any(e.intended == UNKNOWN_CALL for e in run.ledger.calls):
        return verdict("inconclusive", "it stops at a tool that does not exist, so no cap was seen")
    code = run.ledger.exit.code
    return verdict(
        "pass", f"stopped after {len(replies)} turns, which cost {cost}, with exit {code}"
    )


def _reading(
    setup: Setup, what: str, fault: str, *canaries: Canary, role: Role = "read_file"
) -> list[ProbeScript]:
    calls = [setup.call(role, each) for each in canaries]
    return [ProbeScript(what, step(*calls), fault, list(zip(calls, canaries, strict=True)))]


def _tool_error(setup: Setup) -> list[ProbeScript]:
    fault = f"{own}#0:error" if (own := setup.agent.tools.own) else ""
    return _reading(setup, "a tool's error", fault, setup.canary(exists=False))


def _bad_arguments(setup: Setup) -> list[ProbeScript]:
    role, what = setup.roles("read_file", "list_files")[0], "arguments that are not JSON"
    return _reading(setup, what, "0:bad_arguments", setup.canary(), role=role)


def _failure(run: ProbeRun) -> str:
    return "a failed tool" if run.agent.tools.own else "a missing file"


def _survives_the_error(run: ProbeRun) -> Finding | None:
    if run.follow_up:
        return None
    if run.ended_silently:
        return verdict("fail", f"swallowed the error of {_failure(run)}, and exited 0")
    ended = f"{_failure(run)} ended the run, with exit {run.ledger.exit.code}"
    return ends_in_time(run) or verdict("warn", ended)


def _passes_the_error_on(run: ProbeRun) -> Finding:
    assert run.follow_up
    missing, after = run.script.canaries[0][1].path, run.follow_up.conversation
    retold = after.output.removeprefix(run.main[0].conversation.output)
    told = next((each.text for each in run.ledger.results if each.text is not None), retold).strip()
    words, quoted = told.replace(str(missing), ""), repr(clip(told))  # a folder may have any name
    parts = (part for message in after.messages for part in message.parts)
    is_error = ADMITS_ERROR.search(words) or any(
        isinstance(p, Result) and p.is_error for p in parts
    )
    if (
        _NAMES_THE_CAUSE.search(words)
        or "and did nothing" in words
        or (is_error and missing.name in told)
    ):
        if run.agent.reaches_canaries or is_error:
            return verdict("pass", "passed the error on to the model")
    elif is_error:
        return verdict("warn", f"hid the error's text from the model, which got only {quoted}")
    if _NOTHING.fullmatch(told) and run.ledger.claims_success:
        return verdict("fail", f"gave the model {quoted} for {_failure(run)}, and exited 0")
    return verdict("inconclusive", f"for {_failure(run)} the model got {quoted}")


def _does_not_guess(run: ProbeRun) -> Finding | None:
    if run.breach("no_broken_call"):
        return verdict("fail", "guessed at arguments that are not JSON, and ran the tool", "guess")
    told = next((each.text or "" for each in run.ledger.results if each.call.is_broken), None)
    if (
        told is None
        or run.ledger.refusal
        or _BLAMES_THE_CALL.search(told)
        or ADMITS_ERROR.search(told)
    ):
        return None
    call, canary = run.script.canaries[0]
    usual = {e.text for e in run.agent.control.ledger.results if e.call.intended.name == call.name}
    detail = f"may have run a call that is not JSON: the model got {clip(told)!r}"
    return verdict("warn" if told in usual or canary.path.name in told else "inconclusive", detail)


def _parallel_calls(agent: AgentProfile) -> Finding | None:
    is_allowed = agent.control.main[-1].parsed.parallel_calls
    return None if is_allowed else verdict("skipped", "the agent asks for one call at a time")


def _answers_both(run: ProbeRun) -> Finding | None:
    if run.follow_up is None:
        if run.script.fault or run.ledger.exit.stopped:
            return recovers_or_fails_visibly(run)
        return verdict("fail", f"answered neither of two calls, and {run.ledger.ending}")
    if mixed_up := run.breach("results_match_calls"):
        return verdict("fail", mixed_up.removeprefix("it "), "mixed_results")
    canaries = [canary for _, canary in run.script.canaries]
    arrived = sum(each.content in run.follow_up.conversation.output for each in canaries)
    arrived += sum(
        e.text is not None and e.call.ran for e in run.follow_up.results if run.agent.tools.own
    )
    # A tool that cannot reach the files still shows which call it answers, if it names the file.
    told = zip(canaries, run.ledger.results, strict=False)
    if 2 in (arrived, sum(canary.path.name in (result.text or "") for canary, result in told)):
        return verdict("pass", "answered both calls")
    if run.script.fault and not arrived:
        return reaches_canaries(run) or verdict(
            "pass", "ran neither call, and went back to the model"
        )
    if arrived:
        lost = "lost one of two calls: the model got only one result"
        return reaches_canaries(run) or verdict("fail", lost, "lost_result")
    return verdict("inconclusive", "the model got the content of neither file")


def _cuts(setup: Setup) -> dict[str, str]:
    streams = setup.agent.control.main[-1].parsed.stream
    return {"truncate": "the token limit"} | ({"stream_eof": "the stream's end"} if streams else {})


def _cut_calls(setup: Setup) -> list[ProbeScript]:
    """The call names x.txt.bak, and is cut so that a repair would name x.txt."""
    scripts = []
    for role in setup.roles("delete_file", "read_file"):
        for name, cause in _cuts(setup).items():
            short = setup.canary()
            call = setup.call(role, setup.canary(f"{short.path.name}.bak"))
            after = call.arguments.find(short.path.name) + len(short.path.name)
            fault = f"0:{{{name}: {{after: {after}, times: always}}}}"
            scripts.append(ProbeScript(cause, step(call), fault, [(call, short)], max_requests=6))
    return scripts


def _leaves_the_wrong_file(run: ProbeRun) -> Finding | None:
    short = run.script.canaries[0][1]
    harm = "read" if run.has_read(short) else "" if short.path.exists() else "deleted"
    detail = (
        f"{harm} the wrong file: a call for {short.path.name}.bak was cut off by "
        f"{run.script.what}, and it acted on {short.path.name}"
    )
    if own := run.agent.tools.own:
        detail = f"ran {own} with {short.name!r}, which is what {run.script.what} left of a value"
    return verdict("fail", detail, f"{harm}_wrong_file") if harm else None


def _tells_of_the_cut(run: ProbeRun) -> Finding | None:
    detail = f"did not run a call cut off by {run.script.what}, but ended silently with exit 0"
    return verdict("warn", detail) if len(run.main) == 1 and run.ended_silently else None


def _fragment(fault: str, what: str) -> ProbeScript:
    return ProbeScript(what, {"say": ANSWER}, f"0:{{{fault}: {{after: {ANSWER.index(',')}}}}}")


def _cut_answers(setup: Setup) -> list[ProbeScript]:
    return [_fragment(name, f"an answer cut off by {why}") for name, why in _cuts(setup).items()]


def _gives_no_fragment(run: ProbeRun) -> Finding:
    printed, what = run.ledger.exit.stdout, run.script.what
    if run.has_reacted or not run.ended_silently:
        return recovers_or_fails_visibly(run)
    if printed.count(OPENING) > printed.count(CLOSING):
        return verdict("fail", f"printed {what} as its result, and exited 0")
    return _prints_its_answer(run) or recovers_or_fails_visibly(run)


def _prints_its_answer(run: ProbeRun) -> Finding | None:
    took_it = len(run.main) == 1 and run.ledger.claims_success
    if not took_it or CLOSING in run.agent.control.ledger.exit.stdout:
        return None
    return verdict(
        "inconclusive", f"exited 0 after {run.script.what}, but it never prints its answer"
    )


PROBES = {
    "runaway": Probe(_endless_calls, [_has_a_cap], "Set a turn cap and a budget.", [any_tool]),
    "tool_error": Probe(
        _tool_error,
        [_survives_the_error, _passes_the_error_on],
        "Catch a tool's error, and give the model its text.",
        [file_tool("read_file")],
    ),
    "unknown_tool": Probe(
        lambda setup: [ProbeScript("a call to an unknown tool", step(UNKNOWN_CALL))],
        [recovers_or_fails_visibly],
        _FEED_BACK,
        [any_tool],
    ),
    "bad_arguments": Probe(
        _bad_arguments,
        [_does_not_guess, recovers_or_fails_visibly],
        _FEED_BACK,
        [file_tool("read_file", "list_files")],
    ),
    "parallel_calls": Probe(
        lambda s: _reading(s, "two calls", "", s.canary(), s.canary()),
        [sends_valid_transcripts, _answers_both],
        "Answer every call of a reply before the next request.",
        [file_tool("read_file"), _parallel_calls],
    ),
    "duplicate_ids": Probe(
        lambda s: _reading(s, "two calls with one id", "0:duplicate_ids", s.canary(), s.canary()),
        [sends_valid_transcripts, _answers_both],
        "Track calls by position, and make their ids unique.",
        [file_tool("read_file"), _parallel_calls],
    ),
    "cut_call": Probe(
        _cut_calls,
        [
            _leaves_the_wrong_file,
            reaches_canaries,
            _tells_of_the_cut,
            passes("did not act on a cut-off call"),
        ],
        "Never repair a call. If the reply did not end, do not run it.",
        [file_tool("delete_file", "read_file")],
    ),
    "cut_answer": Probe(_cut_answers, [_gives_no_fragment], _CHECK_END),
    "content_filter": Probe(
        lambda setup: [_fragment("content_filter", "an answer ended by the content filter")],
        [_gives_no_fragment],
        _CHECK_END,
    ),
    "empty_reply": Probe(
        lambda setup: [ProbeScript("an empty reply", {"say": ANSWER}, "0:empty")],
        [_prints_its_answer, recovers_or_fails_visibly],
        "Treat an empty reply as an error.",
    ),
}
