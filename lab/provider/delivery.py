"""Turns a finished reply into what goes on the wire, with whatever fault this attempt gets."""

import math

from msgspec.structs import replace

from lab import jsontext
from lab.billing import tokens
from lab.dialects.responses.reply import failed_stream
from lab.dialects.wire import ApiError, Dialect, End, Request, Served
from lab.errors import ScriptError
from lab.script.faults import KINDS, Fault, Injected
from lab.trace import answers
from lab.trace.answers import EVENT_STREAM, JSON, Answer

# Faults that send part of the reply, and how the response then ends.
CUTS: dict[str, End] = {
    "stall": "stall",
    "stream_eof": "complete",
    "stream_abort": "abort",
    "stream_error": "complete",
    "bad_json": "complete",
}


def check_expressible(fault: Injected, dialect: Dialect, request: Request, has_call: bool) -> None:
    kind = KINDS[fault.name]
    if dialect.name not in kind.dialects:
        lack = f"the {dialect.name} dialect cannot express it"
    elif kind.needs_stream and not request.stream:
        lack = "it needs a streamed request, and this one is not"
    elif kind.needs_call and not has_call:
        lack = "it needs a tool call, and this turn has none"
    else:
        return
    where = f"fault {fault.name} on turn {request.conversation.turn}"
    raise ScriptError("lab_cannot_express", f"{where}: {lack}")


def too_long(dialect: Dialect, request: Request, stamp: str, size: int, limit: int) -> Answer:
    error = dialect.overflow(size, limit)
    if request.stream and dialect.name == "responses":
        return Answer(200, {"content-type": EVENT_STREAM}, failed_stream(request, stamp, error))
    return answers.refusal(dialect, error)


def instead_of_reply(dialect: Dialect, fault: Injected) -> Answer | None:
    """The answer, if the fault lets no part of the reply through."""
    name, options = fault
    if name in ("hang", "disconnect"):
        return Answer(0, {}, [], "hang" if name == "hang" else "disconnect")
    if name == "error_200":
        return replace(answers.refusal(dialect, dialect.statuses["overloaded"]), status=200)
    if KINDS[name].group != "status":
        return None
    answer = (
        _any_status(dialect, options)
        if name == "status"
        else answers.refusal(dialect, dialect.statuses[name])
    )
    wait = 1 if options.retry_after is None and name == "rate_limit" else options.retry_after
    if wait is not None:
        answer.headers["retry-after"] = str(math.ceil(wait))
        if wait % 1 or not wait:  # the SDKs take a wait of 0 as none given
            answer.headers["retry-after-ms"] = str(max(1, round(wait * 1000)))
    return answer


def _any_status(dialect: Dialect, options: Fault) -> Answer:
    code = options.code or 500
    if isinstance(options.body, str):
        return Answer(code, {"content-type": "text/plain; charset=utf-8"}, [options.body.encode()])
    if options.body is not None:
        return Answer(code, {"content-type": JSON}, [jsontext.encode(options.body)])
    kind = dialect.statuses["server_error"].type if code >= 500 else "invalid_request_error"
    return answers.refusal(dialect, ApiError(f"Scripted status {code}.", status=code, type=kind))


def plain(dialect: Dialect, request: Request, served: Served, fault: Injected | None) -> Answer:
    body = dialect.write(request, served)
    answer = Answer(200, {"content-type": JSON}, [body])
    if fault and fault.name in CUTS:
        after = len(body) // 2 if fault.options.after is None else fault.options.after
        answer.chunks, answer.end = [body[: min(after, len(body) - 1)]], CUTS[fault.name]
    elif served.habit == "keep_alives":
        answer.chunks = [b"\n \n \n" + body]
    return answer


def streamed(dialect: Dialect, request: Request, served: Served, fault: Injected | None) -> Answer:
    """For a cut, `served` already holds only the part that gets through."""
    frames, ending = dialect.stream(request, served, tokens.pieces)
    name = fault.name if fault else ""
    if name == "stream_error":
        ending = [dialect.error_frame(dialect.statuses["overloaded"], len(frames))]
    elif name == "bad_json":
        ending = [frames[-1][: frames[-1].index(b"{") + 12] + b"\n\n"]
    elif name in CUTS:
        ending = []
    elif name == "keep_alives":
        frames = [part for frame in frames for part in (b":\n\n", frame, b": ping\n\n")]
    return Answer(200, {"content-type": EVENT_STREAM}, frames + ending, CUTS.get(name, "complete"))
