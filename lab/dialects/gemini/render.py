"""Renders a reply as a GenerateContentResponse, or as a stream of them."""

import math
import re

from lab.dialects import signing, sse, wire
from lab.dialects.wire import ApiError, Request, StampedReply
from lab.plumbing import jsontext
from lab.plumbing.jsontext import Object, loads_or

STATUSES = {
    "rate_limit": ApiError("Resource has been exhausted. Please try again later.", status=429),
    "quota": ApiError(
        "You exceeded your current quota, please check your plan and billing details.", status=429
    ),
    "auth": ApiError("API key not valid. Please pass a valid API key.", code="API_KEY_INVALID"),
    "server_error": ApiError("An internal error has occurred.", status=500),
    "overloaded": ApiError("The model is overloaded. Please try again later.", status=503),
}
_NAMES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ABORTED",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
_REASONS = {"length": "MAX_TOKENS", "content_filter": "SAFETY"}
_FAULTS_OF_IDS = ("duplicate_ids", "reused_call_id")  # otherwise a call has no id, as is usual
_CUTS = ("stall", "stream_eof", "stream_abort", "stream_error", "bad_json")  # need a first frame
_LAST = re.compile(rb'"finishReason":|"promptFeedback":|^,\r\n{"error":')
_DETAIL = "type.googleapis.com/google.rpc."


def _thought(request: Request, stamped: StampedReply) -> str:
    """The text of the reasoning is sent only if it was asked for."""
    reasoning = stamped.reply.reasoning
    return reasoning.text if reasoning and (request.echo or {}).get("shows_thoughts") else ""


def _calls(stamped: StampedReply) -> list[Object]:
    """A call comes whole or not at all."""
    calls: list[Object] = []
    for call in stamped.reply.calls:
        if isinstance(arguments := loads_or(call.arguments, None), dict):
            named = {"id": call.id} if stamped.quirk in _FAULTS_OF_IDS else {}
            calls.append({"functionCall": {"name": call.name, "args": arguments, **named}})
    if calls:
        calls[0]["thoughtSignature"] = signing.sign(stamped.stamp, "")
    return calls


def _signed_text(stamped: StampedReply, text: str) -> list[Object]:
    if not stamped.reply.text:
        return []
    return [{"text": text, "thoughtSignature": signing.sign(stamped.stamp, "")}]


def _finish(stamped: StampedReply, calls: list[Object]) -> Object:
    reply = stamped.reply
    if reply.finish == "stop" and len(calls) < len(reply.calls):
        written = ", ".join(f"{call.name}({call.arguments})" for call in reply.calls)
        return {
            "finishReason": "MALFORMED_FUNCTION_CALL",
            "finishMessage": f"Malformed function call: {written}",
        }
    return {"finishReason": _REASONS.get(reply.finish, "STOP")}


def _body(request: Request, stamped: StampedReply, parts: list[Object], finish: Object) -> Object:
    content = {"role": "model", "parts": parts} if parts else {"role": "model"}
    body: Object = {"candidates": [{"content": content, **finish, "index": 0}]}
    if usage := stamped.usage:
        output = usage.output if finish else 0
        thoughts = min(stamped.reasoning_tokens, output)
        counts = {
            "promptTokenCount": usage.input,
            "candidatesTokenCount": output - thoughts,
            "totalTokenCount": usage.input + output,
            "cachedContentTokenCount": usage.cached,
            "thoughtsTokenCount": thoughts,
        }
        body["usageMetadata"] = {key: count for key, count in counts.items() if count}
    return body | {"modelVersion": request.conversation.model, "responseId": stamped.stamp}


def render_response(request: Request, stamped: StampedReply) -> bytes:
    text, thought, calls = stamped.reply.text, _thought(request, stamped), _calls(stamped)
    parts: list[Object] = [{"text": thought, "thought": True}] if thought else []
    if calls:
        parts += [{"text": text}, *calls] if text else calls
    else:
        parts += _signed_text(stamped, text)
    return jsontext.encode(_body(request, stamped, parts, _finish(stamped, calls)))


def render_stream(request: Request, stamped: StampedReply, split: wire.Split) -> wire.Stream:
    thought, calls = _thought(request, stamped), _calls(stamped)
    pieces: list[list[Object]] = [[{"text": each, "thought": True}] for each in split(thought)]
    pieces += [[{"text": each}] for each in split(stamped.reply.text)]
    # google-genai drops from a chat's history any reply that had a chunk with no parts.
    if not pieces and (not calls or stamped.quirk in _CUTS):
        pieces = [[]]
    bodies = [_body(request, stamped, parts, {}) for parts in pieces]
    if stamped.quirk == "empty_first_chunk":
        bodies.insert(0, {"modelVersion": request.conversation.model})
    last = _body(request, stamped, calls or _signed_text(stamped, ""), _finish(stamped, calls))
    as_events = (request.echo or {}).get("as_events")
    return wire.Stream(list(map(frame, bodies)), [frame(last)], None if as_events else _as_array)


def frame(body: Object) -> bytes:
    return b"data: " + jsontext.encode(body) + b"\r\n\r\n"


def _as_array(frames: list[bytes]) -> list[bytes]:
    """The frames as one JSON array, which is closed only if the stream came to an end."""
    first, *rest = filter(None, map(sse.payload, frames))
    chunks = [b"[" + first, *(b",\r\n" + each for each in rest)]
    has_ended = _LAST.search(chunks[-1])
    return [*chunks, b"]"] if has_ended else chunks


def render_model(name: str) -> Object:
    methods = ["generateContent", "countTokens", "embedContent"]
    return {"name": f"models/{name}", "displayName": name, "supportedGenerationMethods": methods}


def render_overflow(request: Request, tokens: int, limit: int) -> wire.HttpResponse:
    cause = f"({tokens}) exceeds the maximum number of tokens allowed ({limit})"
    return render_error(ApiError(f"The input token count {cause}."))


def _envelope(error: ApiError) -> Object:
    name = _NAMES.get(error.status, "UNKNOWN")
    fields: Object = {"code": error.status, "message": error.message, "status": name}
    details = [{"@type": f"{_DETAIL}ErrorInfo", "reason": error.code}] if error.code else []
    if (wait := error.retry_after) is not None:
        seconds = f"{wait:.3f}" if wait % 1 else math.ceil(wait)
        details.append({"@type": f"{_DETAIL}RetryInfo", "retryDelay": f"{seconds}s"})
    return {"error": fields | {"details": details} if details else fields}


def render_error(error: ApiError) -> wire.HttpResponse:
    """The wait is in the body alone, as it is in Google's own errors."""
    return wire.json_response(jsontext.encode(_envelope(error)), error.status)


def render_error_frame(error: ApiError, position: int) -> bytes:
    return frame(_envelope(error))
