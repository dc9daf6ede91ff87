"""Turns a finished reply into what goes on the wire, with whatever fault this attempt gets."""

from msgspec.structs import replace

from lab.billing import tokens
from lab.dialects.wire import (
    JSON,
    ApiError,
    Dialect,
    End,
    HttpResponse,
    Request,
    StampedReply,
    Variation,
    json_response,
)
from lab.errors import ScriptError
from lab.plumbing import jsontext
from lab.script.faults import KILL, KINDS, Fault, FaultOptions

# Faults that send part of the reply, and how the response then ends.
CUTS: dict[str, End] = {
    "stall": "stall",
    "stream_eof": "complete",
    "stream_abort": "abort",
    "stream_error": "complete",
    "bad_json": "complete",
}
_BROKEN_AT = 12  # bytes of its payload that the last frame of `bad_json` keeps


def check_expressible(fault: Fault, dialect: Dialect, request: Request, has_call: bool) -> None:
    kind = KINDS[fault.name]
    is_its_own = fault.name in dialect.variations.rows or kind.group == "misstep"
    if fault.name in dialect.cannot_express or (kind.added_later and not is_its_own):
        lack = f"the {dialect.name} dialect cannot express it"
    elif kind.needs_stream and not request.stream:
        lack = "it needs a streamed request, and this one is not"
    elif kind.needs_call and not has_call:
        lack = "it needs a tool call, and this turn has none"
    else:
        return
    where = f"fault {fault.name} on turn {request.conversation.turn}"
    raise ScriptError("lab_cannot_express", f"{where}: {lack}")


def instead_of_reply(
    dialect: Dialect, request: Request, input_tokens: int, fault: Fault
) -> HttpResponse | None:
    """The response, if the fault lets no part of the reply through."""
    name, options = fault
    if name in ("hang", "disconnect", KILL):
        return HttpResponse(0, {}, [], "disconnect" if name == "disconnect" else "hang")
    if name == "context_overflow":
        return dialect.render_overflow(request, input_tokens, max(1, input_tokens * 3 // 4))
    if name == "error_200":
        return replace(dialect.render_error(dialect.statuses["overloaded"]), status=200)
    if name == "status":
        return _any_status(dialect, options).ask_to_wait(options.retry_after)
    if KINDS[name].group != "status":
        return None
    wait = 1 if options.retry_after is None and name == "rate_limit" else options.retry_after
    return dialect.render_error(replace(dialect.statuses[name], retry_after=wait))


def _any_status(dialect: Dialect, options: FaultOptions) -> HttpResponse:
    code = options.code or 500
    if isinstance(options.body, str):
        headers = {"content-type": "text/plain; charset=utf-8"}
        return HttpResponse(code, headers, [options.body.encode()])
    if options.body is not None:
        return json_response(jsontext.encode(options.body), code)
    kind = dialect.statuses["server_error"].type if code >= 500 else "invalid_request_error"
    return dialect.render_error(ApiError(f"Scripted status {code}.", status=code, type=kind))


def rendered(
    dialect: Dialect, request: Request, stamped: StampedReply, fault: Fault | None
) -> HttpResponse:
    rows = dialect.variations.named(fault.names) if fault else []
    for row in rows:
        request = row.request(request) if row.request else request
    if request.stream:
        return _streamed(dialect, request, stamped, rows)
    body = dialect.render_response(request, stamped)
    for row in rows:
        if row.body:
            row.body(value := jsontext.as_object(jsontext.loads(body)))
            body = jsontext.encode(value)
    return plain(body, fault)


def plain(body: bytes, fault: Fault | None) -> HttpResponse:
    response = json_response(body)
    if fault and fault.name in CUTS:
        after = len(body) // 2 if fault.options.after is None else fault.options.after
        response.chunks, response.end = [body[: min(after, len(body) - 1)]], CUTS[fault.name]
    elif fault and fault.name == "keep_alives":
        response.chunks = [b"\n \n \n" + body]
    return response


def _streamed(
    dialect: Dialect, request: Request, stamped: StampedReply, rows: list[Variation]
) -> HttpResponse:
    """For a cut, `stamped` already holds only the part that gets through."""
    split = next((row.split for row in rows if row.split), tokens.pieces)
    frames, ending, as_json = dialect.render_stream(request, stamped, split)
    name, framing = stamped.quirk, dialect.framing
    if rows:
        frames, ending = _varied(dialect, frames + ending, rows), []
    if name == "stream_error":
        ending = [dialect.render_error_frame(dialect.statuses["overloaded"], len(frames))]
    elif name == "bad_json":
        ending = [framing.with_payload(frames[-1], framing.payload(frames[-1])[:_BROKEN_AT])]
    elif name in CUTS:
        ending = []
    elif name == "keep_alives":
        before, after = framing.keep_alives
        frames = [part for frame in frames for part in (before, frame, after)]
    headers = {"content-type": JSON if as_json else framing.content_type}
    chunks = as_json(frames + ending) if as_json else frames + ending
    return HttpResponse(200, headers, chunks, CUTS.get(name, "complete"))


def _varied(dialect: Dialect, frames: list[bytes], rows: list[Variation]) -> list[bytes]:
    events = dialect.framing.events(frames)[0]
    for edit in (row.events for row in rows if row.events):
        edit(events)
        events = jsontext.as_objects(jsontext.loads(jsontext.encode(events)))  # with nothing shared
    frames = dialect.variations.frames(events)
    for change in filter(None, [*(row.frame for row in rows), dialect.variations.wrap]):
        frames = list(map(change, frames))
    return frames
