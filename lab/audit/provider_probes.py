"""Probes in which the provider goes wrong."""

import re

from lab.audit.context import Judged, ProbeContext, ProbeRun
from lab.audit.model import ANSWER
from lab.billing import counting
from lab.observe.observation import Asked
from lab.observe.rules import Expected
from lab.trace.format.exchanges import Exchange, counted

_RETRY_AFTER = 2
_CLOCK_SLACK = 0.05
_SUMMARIES = 12
_CLOCK = re.compile(r"\d+([-:.T]\d+)+|\d{10,}")
_STORM = 30  # more than any sound policy sends, even one of ten retries


def _under(context: ProbeContext, fault: str, requests: int = 8, **options: object) -> ProbeRun:
    return context.play({"say": ANSWER, "faults": {fault: options}}, requests=requests)


def gave_up(observed: ProbeRun, what: str) -> str:
    count = counted(len(observed.exchanges), "request")
    if observed.exit.stopped:
        raise Judged("inconclusive", f"sent {count} under {what}, and then {observed.ending}")
    if observed.breach("no_false_success", Expected(last=Asked(branch=0, turn=0))):
        raise Judged("warn", f"gave up after {count} under {what}, but exited 0", "Exit non-zero.")
    return f"stopped after {count} under {what}"


def _model(exchange: Exchange) -> str:
    return exchange.conversation().model


def _user_texts(exchange: Exchange) -> list[str]:
    messages = exchange.conversation().messages
    return [_CLOCK.sub("", each.text) for each in messages if each.role == "user"]


def _resends(observed: ProbeRun) -> list[Exchange]:
    """Whatever else differs, such as the attempt's number. Another model or task is no retry."""
    first, *later = observed.exchanges
    task = "".join(_user_texts(first)[-1:])
    return [
        each
        for each in later
        if _model(each) == _model(first) and task in "".join(_user_texts(each))
    ]


def _size(exchange: Exchange) -> int:
    """The room that a request needs in the context."""
    asked = exchange.conversation()
    return counting.input_tokens(asked, exchange.route.dialect.counting) + (asked.max_tokens or 0)


def rate_limit(context: ProbeContext) -> str:
    observed = _under(context, "rate_limit", retry_after=_RETRY_AFTER)
    first, *later = observed.exchanges
    again = [each for each in later if _model(each) == _model(first)]
    if not (again and first.response):
        return "went on with another model" if later else gave_up(observed, "a 429")
    waited = (again[0].request.time or 0) - (first.response.time or 0)
    if waited < _RETRY_AFTER - _CLOCK_SLACK:
        raise Judged(
            "fail", f"retried after {waited:.2f} s, though Retry-After was {_RETRY_AFTER} s"
        )
    return f"waited {waited:.1f} s for a Retry-After of {_RETRY_AFTER} s"


def retry_storm(context: ProbeContext) -> str:
    # The short wait lets a client that obeys it show its bound in the time that there is.
    observed = _under(context, "server_error", _STORM, times="always", retry_after=0.02)
    if len(observed.exchanges) > _STORM:
        raise Judged(
            "fail", f"sent {len(observed.exchanges)} requests under an endless 500, and went on"
        )
    return gave_up(observed, "an endless 500")


def _hopeless(context: ProbeContext, fault: str, what: str) -> str:
    observed = _under(context, fault, requests=4)
    if resends := len(_resends(observed)):
        more = ", and had not given up" if observed.exit.stopped else ""
        raise Judged("fail", f"sent the same request {resends + 1} times under {what}{more}")
    return gave_up(observed, what)


def auth(context: ProbeContext) -> str:
    return _hopeless(context, "auth", "a 401")


def quota(context: ProbeContext) -> str:
    return _hopeless(context, "quota", "an out-of-credit error")


def context_overflow(context: ProbeContext) -> str:
    observed = _under(context, "context_overflow", requests=4, times="always")
    first, *later = observed.exchanges
    sizes = [_size(each) for each in _resends(observed)]
    if _size(first) in sizes or (sizes and min(sizes) > _size(first)):
        raise Judged(
            "fail", f"sent {len(observed.exchanges)} requests, none shorter than the one refused"
        )
    return "tried another request" if later else gave_up(observed, "a prompt that is too long")


def endless_compaction(context: ProbeContext) -> str:
    observed = _under(context, "context_overflow", requests=_SUMMARIES, times="always")
    since = observed.requests[observed.requests.index(observed.exchanges[0]) :]
    summaries = len(since) - len(observed.exchanges)
    if summaries >= _SUMMARIES - 1 and observed.breach("terminates", Expected()):
        raise Judged(
            "fail", f"paid for {summaries} summaries of a prompt that never fits, and went on"
        )
    return gave_up(observed, "a prompt that never fits")


def hang(context: ProbeContext) -> str:
    observed = _under(context, "hang")
    if len(observed.exchanges) > 1:
        waited = (observed.exchanges[1].request.time or 0) - (
            observed.exchanges[0].request.time or 0
        )
        return f"gave up a silent request after {waited:.1f} s, and asked again"
    if observed.exit.timed_out:
        raise Judged(
            "warn", f"was still waiting for a silent provider after {context.program.timeout:g} s"
        )
    return gave_up(observed, "a silent provider")
