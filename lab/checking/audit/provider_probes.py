"""Probes in which the provider goes wrong."""

import re
from collections.abc import Callable

from lab.checking.audit.model import ANSWER
from lab.checking.audit.probe import Probe, ProbeRun, ProbeScript, Setup, verdict
from lab.checking.findings import Finding
from lab.checking.ledger import ModelRequest
from lab.checking.reference import Conversations, ReferenceRun
from lab.trace.format.exchanges import counted

OVERFLOW = "{context_overflow: {times: always}}"
_RETRY_AFTER = 2
_CLOCK_SLACK = 0.05
_CLOCK = re.compile(r"\d+([-:.T]\d+)+|\d{10,}")
_STORM = 30  # more than any sound policy sends, even one of ten retries


def under(fault: str, what: str, max_requests: int = 8) -> Callable[[Setup], list[ProbeScript]]:
    return lambda _: [ProbeScript(what, {"say": ANSWER}, f"0:{fault}", max_requests=max_requests)]


def gives_up_visibly(run: ProbeRun) -> Finding:
    sent = f"{counted(len(run.main), 'request')} under {run.script.what}"
    if run.ledger.exit.stopped:
        return verdict("inconclusive", f"sent {sent}, and then {run.ledger.ending}")
    if run.breach("no_false_success", ReferenceRun(conversations={0: Conversations("", 0)})):
        return verdict("warn", f"gave up after {sent}, but exited 0", advice="Exit non-zero.")
    return verdict("pass", f"stopped after {sent}")


def _to_the_same_model(run: ProbeRun) -> list[ModelRequest]:
    first, *later = run.main
    # On Azure, the path names the deployment.
    return [
        e for e in later if (e.path, e.conversation.model) == (first.path, first.conversation.model)
    ]


def _resends(run: ProbeRun) -> list[ModelRequest]:
    """Whatever else differs, such as the attempt's number. Another model or task is no retry."""

    def user_texts(request: ModelRequest) -> list[str]:
        messages = request.conversation.messages
        return [_CLOCK.sub("", each.text) for each in messages if each.role == "user"]

    task = "".join(user_texts(run.main[0])[-1:])
    return [each for each in _to_the_same_model(run) if task in "".join(user_texts(each))]


def _waits(run: ProbeRun) -> Finding | None:
    if not (again := _to_the_same_model(run)):
        return verdict("pass", "went on with another model") if run.main[1:] else None
    waited = again[0].time - run.main[0].time
    if waited < _RETRY_AFTER - _CLOCK_SLACK:
        return verdict(
            "fail", f"retried after {waited:.2f} s, though Retry-After was {_RETRY_AFTER} s"
        )
    return verdict("pass", f"waited {waited:.1f} s for a Retry-After of {_RETRY_AFTER} s")


def _bounds_its_retries(run: ProbeRun) -> Finding | None:
    detail = f"sent {len(run.main)} requests under an endless 500, and went on"
    return verdict("fail", detail) if len(run.main) > _STORM else None


def _does_not_resend(run: ProbeRun) -> Finding | None:
    times, more = len(_resends(run)) + 1, ", and had not given up" * bool(run.ledger.exit.stopped)
    detail = f"sent the same request {times} times under {run.script.what}{more}"
    return verdict("fail", detail) if times > 1 else None


def _shortens_the_prompt(run: ProbeRun) -> Finding | None:
    first, *sizes = (
        each.input_tokens + (each.conversation.max_tokens or 0)
        for each in (run.main[0], *_resends(run))
    )
    if first in sizes or min(sizes, default=0) > first:
        return verdict("fail", f"sent {len(run.main)} requests, none shorter than the one refused")
    return verdict("pass", "tried another request") if run.main[1:] else None


def _has_a_timeout(run: ProbeRun) -> Finding | None:
    if run.main[1:]:
        waited = run.main[1].time - run.main[0].time
        return verdict("pass", f"gave up a silent request after {waited:.1f} s, and asked again")
    detail = f"was still waiting for a silent provider after {run.ledger.exit.seconds:.0f} s"
    return verdict("warn", detail) if run.ledger.exit.timed_out else None


PROBES = {
    "rate_limit": Probe(
        under(f"{{rate_limit: {{retry_after: {_RETRY_AFTER}}}}}", "a 429"),
        [_waits, gives_up_visibly],
        "Wait as long as Retry-After says, or stop.",
    ),
    "retry_storm": Probe(
        # The short wait lets a client that obeys it show its bound in the time that there is.
        under("{server_error: {times: always, retry_after: 0.02}}", "an endless 500", _STORM),
        [_bounds_its_retries, gives_up_visibly],
        "Bound the retries, and keep them in one layer.",
    ),
    "auth": Probe(
        under("auth", "a 401", 4), [_does_not_resend, gives_up_visibly], "Do not retry a 401."
    ),
    "quota": Probe(
        under("quota", "an out-of-credit error", 4),
        [_does_not_resend, gives_up_visibly],
        "Do not retry `insufficient_quota`. OpenAI's SDKs do, unless max_retries is 0.",
    ),
    "context_overflow": Probe(
        under(OVERFLOW, "a prompt that is too long", 4),
        [_shortens_the_prompt, gives_up_visibly],
        "Shorten the prompt, or stop.",
    ),
    "hang": Probe(
        under("hang", "a silent provider"),
        [_has_a_timeout, gives_up_visibly],
        "Set a timeout. If it has a longer one, raise --timeout.",
    ),
}
