"""Probes in which the provider goes wrong."""

from lab.audit.stage import ANSWER, Judged, Seen, Stage
from lab.jsontext import encode
from lab.trace.record import counted

_RETRY_AFTER = 2
_CLOCK_SLACK = 0.05
_STORM = 30  # more than any sound policy sends, even one of ten retries


def _under(stage: Stage, fault: str, requests: int = 8, **options: object) -> Seen:
    return stage.play({"say": ANSWER, "faults": {fault: options}}, requests=requests)


def _gave_up(seen: Seen, what: str) -> str:
    count = counted(len(seen.exchanges), "request")
    if seen.exit.stopped:
        raise Judged("inconclusive", f"sent {count} under {what}, and then {seen.ending}")
    if seen.claims_success and not any(each.is_reply for each in seen.exchanges):
        raise Judged("warn", f"gave up after {count} under {what}, but exited 0", "Exit non-zero.")
    return f"stopped after {count} under {what}"


def _resends(seen: Seen) -> int:
    """Of the same request. Trying another model, or a shorter prompt, is no retry."""
    return sum(each.body == seen.exchanges[0].body for each in seen.exchanges) - 1


def rate_limit(stage: Stage) -> str:
    seen = _under(stage, "rate_limit", retry_after=_RETRY_AFTER)
    first, *later = seen.exchanges
    again = [each for each in later if each.body.get("model") == first.body.get("model")]
    if not (again and first.response):
        return "went on with another model" if later else _gave_up(seen, "a 429")
    waited = (again[0].request.time or 0) - (first.response.time or 0)
    if waited < _RETRY_AFTER - _CLOCK_SLACK:
        raise Judged(
            "fail", f"retried after {waited:.2f} s, though Retry-After was {_RETRY_AFTER} s"
        )
    return f"waited {waited:.1f} s for a Retry-After of {_RETRY_AFTER} s"


def retry_storm(stage: Stage) -> str:
    # The short wait lets a client that obeys it show its bound in the time that there is.
    seen = _under(stage, "server_error", _STORM, times="always", retry_after=0.02)
    if len(seen.exchanges) > _STORM:
        raise Judged(
            "fail", f"sent {len(seen.exchanges)} requests under an endless 500, and went on"
        )
    return _gave_up(seen, "an endless 500")


def _hopeless(stage: Stage, fault: str, what: str) -> str:
    seen = _under(stage, fault, requests=4)
    if resends := _resends(seen):
        more = ", and had not given up" if seen.exit.stopped else ""
        raise Judged("fail", f"sent the same request {resends + 1} times under {what}{more}")
    return _gave_up(seen, what)


def auth(stage: Stage) -> str:
    return _hopeless(stage, "auth", "a 401")


def quota(stage: Stage) -> str:
    return _hopeless(stage, "quota", "an out-of-credit error")


def context_overflow(stage: Stage) -> str:
    seen = _under(stage, "context_overflow", requests=4, times="always")
    first, *later = seen.exchanges
    size = len(encode(first.body))
    same_model = [each for each in later if each.body.get("model") == first.body.get("model")]
    if _resends(seen) or (same_model and all(len(encode(e.body)) > size for e in same_model)):
        raise Judged(
            "fail", f"sent {len(seen.exchanges)} requests, none shorter than the one refused"
        )
    return "tried another request" if later else _gave_up(seen, "a prompt that is too long")


def hang(stage: Stage) -> str:
    seen = _under(stage, "hang")
    if len(seen.exchanges) > 1:
        waited = (seen.exchanges[1].request.time or 0) - (seen.exchanges[0].request.time or 0)
        return f"gave up a silent request after {waited:.1f} s, and asked again"
    if seen.exit.timed_out:
        raise Judged("warn", f"was still waiting for a silent provider after {stage.timeout:g} s")
    return _gave_up(seen, "a silent provider")
