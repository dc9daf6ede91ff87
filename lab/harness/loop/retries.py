"""What a response means for the run: a turn, a retry, a shorter prompt or a stop."""

import re
from collections.abc import Collection
from typing import Literal

from msgspec.structs import replace

from lab.conversation import Call, Reply, Usage
from lab.dialects.client import ROUTE
from lab.dialects.wire import ApiError
from lab.errors import clip
from lab.harness.loop import compaction
from lab.harness.loop.actions import Action
from lab.harness.loop.state import State, asked_wait
from lab.trace.format import capture
from lab.trace.format.events import Response, Retry, RunStopped, Turn
from lab.trace.views import summary

ErrorKind = Literal["transient", "quota", "safety", "overflow", "too_large", "refused"]

_OVERFLOW = re.compile(
    r"context_length_exceeded|maximum context length|context window|request_too_large"
    r"|exceed(s|ed)?[ _](the )?(available |model's )?(max(imum)? )?context|maximum prompt length"
    r"|context (length|limit|size) (was |has been )?exceeded|(prompt|input) is too long"
    r"|input token count.{0,30} exceeds"
)
_QUOTA = re.compile(
    r"insufficient_quota|billing_(hard_limit|not_active|error)|credit.balance|(spend|usage)_limit"
)
_SAFETY = re.compile(r"content_filter|content_policy|policy_violation")
_PERMANENT = re.compile(r"invalid_request|invalid_api_key|authentication|permission|not_found")
_ALLOWANCE = re.compile(r"limit:? (\d{1,15}), requested:? (\d{1,15})")
_LONGEST_ID = 40


def judge(state: State, response: Response) -> Action:
    parsed = capture.parse_response(ROUTE.dialect, response)
    if parsed.whole and not parsed.error:
        reply = _for_transcript(state, _merged(parsed.reply, parsed.alternatives))
        usage = response.usage or Usage()
        unusable = _why_unusable(reply)
        return Turn(
            turn=state.turns, reply=reply, usage=usage, cost_usd=state.cost, discarded=unusable
        )
    if parsed.error is None:
        return _retry(state, response, "; ".join(response.notes) or summary.ending(response))
    cause = f"{parsed.error.status} {clip(parsed.error.message, 600)}"
    if (parsed.error.code or "").startswith("lab_"):
        return RunStopped(status="failed", reason=clip(parsed.error.message, 900))
    kind = _error_kind(parsed.error, response, state.tools)
    if kind == "transient":
        return _retry(state, response, cause)
    if kind in ("overflow", "too_large") and (shrink := compaction.halve(state)):
        return shrink
    if kind in ("overflow", "refused"):
        return RunStopped(status="failed", reason=f"the provider refused the request: {cause}")
    lead = {"quota": "out of credit", "safety": "a safety stop", "too_large": "waiting cannot help"}
    return RunStopped(status="interrupted", reason=f"{lead[kind]}: {cause}")


def _merged(reply: Reply, others: tuple[Reply, ...]) -> Reply:
    """One choice was asked for, so a server that sends more has spread one reply over them."""
    for other in others:
        known = {(call.name, call.arguments) for call in reply.calls}
        if more := tuple(call for call in other.calls if (call.name, call.arguments) not in known):
            finish = other.finish if reply.finish == "stop" else reply.finish
            reply = Reply(reply.text, reply.calls + more, finish, extra=reply.extra or other.extra)
    return reply


def _for_transcript(state: State, reply: Reply) -> Reply:
    """What the transcript needs of a reply. The response event holds the rest."""
    extra = reply.extra if reply.calls else ""
    return Reply(reply.text, _with_unique_ids(state, reply.calls), reply.finish, extra=extra)


def _why_unusable(reply: Reply) -> str:
    """Why the reply can be neither acted on nor taken as an answer."""
    if reply.finish == "content_filter":
        return "a safety stop: the content filter ended the reply"
    if reply.finish == "refusal":
        return f"a safety stop: the model refused: {clip(reply.text, 300)}"
    if reply.calls:
        return ""
    if reply.finish == "length":
        return "the answer was cut off by the token limit"
    return "" if reply.text.strip() else "the model sent an empty reply"


def _with_unique_ids(state: State, calls: tuple[Call, ...]) -> tuple[Call, ...]:
    """Gives a call an id of our own if it has none, or one that was used before."""
    named: list[Call] = []
    for position, call in enumerate(calls):
        call_id, tries = call.id, 0
        while not call_id or call_id in state.call_ids or any(c.id == call_id for c in named):
            suffix = f"_{state.turns}_{position}" + "x" * tries
            call_id, tries = (call.id or "call")[: _LONGEST_ID - len(suffix)] + suffix, tries + 1
        named.append(replace(call, id=call_id))
    return tuple(named)


def _error_kind(error: ApiError, response: Response, tools: Collection[str]) -> ErrorKind:
    """The kind of an error. It goes by the body first, as errors also come under status 200."""
    labels = f"{error.type} {error.code}".lower()
    # An error may quote a tool, whose name says nothing of the cause.
    message = re.sub(r"\w+_\w+", lambda word: "" if word[0] in tools else word[0], error.message)
    words = f"{labels} {message.lower()}"
    status = error.status
    if status == 200 and (error.code or "").isdecimal():
        status = int(str(error.code)[:3])
    allowance = _ALLOWANCE.search(words)
    if status == 402 or "billing_" in labels or _QUOTA.search(words):
        return "quota"
    if allowance and int(allowance[2]) > int(allowance[1]):
        return "too_large"
    if status == 413 or _OVERFLOW.search(words):
        return "overflow"
    if _SAFETY.search(labels):
        return "safety"
    if (advice := response.headers.get("x-should-retry")) in ("true", "false"):
        if advice == "true":
            return "transient"
        return "too_large" if status == 429 else "refused"
    if status == 200:
        return "refused" if _PERMANENT.search(labels) else "transient"
    return "transient" if status in (408, 409, 429) or status >= 500 else "refused"


def _retry(state: State, response: Response, cause: str) -> Retry | RunStopped:
    settings, attempts = state.settings, state.failures + 1
    if attempts >= settings.attempts:
        return RunStopped(status="interrupted", reason=f"no reply in {attempts} attempts: {cause}")
    wait = asked_wait(response)
    if wait is None:
        wait = state.backoff(min(state.failures, 20))
    if wait > settings.max_wait:
        reason = (
            f"the provider asks for a wait of {wait:g} s, over {settings.max_wait:g} s: {cause}"
        )
        return RunStopped(status="interrupted", reason=reason)
    return Retry(attempt=attempts + 1, wait=wait, reason=cause)
