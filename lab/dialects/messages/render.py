"""Renders a reply as a Message, or as its events."""

from lab.conversation import Usage
from lab.dialects import signing, sse, wire
from lab.dialects.wire import ApiError, Request, StampedReply
from lab.errors import ScriptError, clip
from lab.plumbing import jsontext
from lab.plumbing.jsontext import Object

STATUSES = {
    "rate_limit": ApiError(
        "This request would exceed your organization's rate limit. Try again later.",
        status=429,
        type="rate_limit_error",
    ),
    "quota": ApiError("Your credit balance is too low.", status=402, type="billing_error"),
    "auth": ApiError("invalid x-api-key", status=401, type="authentication_error"),
    "server_error": ApiError("Internal server error", status=500, type="api_error"),
    "overloaded": ApiError("Overloaded", status=529, type="overloaded_error"),
}
_TYPES = {error.status: error.type for error in STATUSES.values()} | {
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
}
_REASONS = {
    "length": "max_tokens",
    "content_filter": "refusal",
    "refusal": "refusal",
    "pause": "pause_turn",
}


def _stop(stamped: StampedReply) -> Object:
    uses_tool = bool(stamped.reply.calls) != (stamped.quirk == "wrong_finish_reason")
    reason = _REASONS.get(stamped.reply.finish, "tool_use" if uses_tool else "end_turn")
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(usage: Usage | None, output: int | None = None) -> Object:
    if usage is None:
        return {}
    counts = {
        "input_tokens": usage.input - usage.cached - usage.written,
        "cache_creation_input_tokens": usage.written,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.output if output is None else output,
    }
    return {"usage": counts}


def _begun(request: Request, stamped: StampedReply) -> Object:
    return {
        "id": f"msg_{stamped.stamp}",
        "type": "message",
        "role": "assistant",
        "model": request.conversation.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
    }


def render_response(request: Request, stamped: StampedReply) -> bytes:
    reply = stamped.reply
    content: list[Object] = [{"type": "text", "text": reply.text}] if reply.text else []
    if reply.reasoning:
        text = reply.reasoning.text
        signature = signing.sign(stamped.stamp, text)
        content.insert(0, {"type": "thinking", "thinking": text, "signature": signature})
    for call in reply.calls:
        arguments = jsontext.loads_or(call.arguments, None)
        if not isinstance(arguments, dict) and reply.finish == "stop":
            raise ScriptError(
                "lab_cannot_express",
                f"the arguments {clip(call.arguments)!r} are not a JSON object, which the "
                "messages dialect can express only in a stream",
            )
        sent = jsontext.as_object(arguments)  # a cut call arrives with no input
        content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": sent})
    finished = {"content": content, **_stop(stamped), **_usage(stamped.usage)}
    return jsontext.encode(_begun(request, stamped) | finished)


def render_stream(request: Request, stamped: StampedReply, split: wire.Split) -> wire.Stream:
    reply = stamped.reply
    blocks: list[tuple[Object, list[Object]]] = []
    if reply.reasoning:
        text = reply.reasoning.text
        thought: list[Object] = [{"type": "thinking_delta", "thinking": p} for p in split(text)]
        thought.append({"type": "signature_delta", "signature": signing.sign(stamped.stamp, text)})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, thought))
    if reply.text:
        said: list[Object] = [{"type": "text_delta", "text": piece} for piece in split(reply.text)]
        blocks.append(({"type": "text", "text": ""}, said))
    for call in reply.calls:
        start: Object = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        pieces = ["", *split(call.arguments)]
        blocks.append((start, [{"type": "input_json_delta", "partial_json": p} for p in pieces]))
    message = _begun(request, stamped) | _usage(stamped.usage, output=1)
    events: list[Object] = [{"type": "message_start", "message": message}]
    closing: list[Object] = []
    for index, (start, deltas) in enumerate(blocks):
        events += [
            *closing,
            {"type": "content_block_start", "index": index, "content_block": start},
        ]
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        closing = [{"type": "content_block_stop", "index": index}]
    closing.append({"type": "message_delta", "delta": _stop(stamped), **_usage(stamped.usage)})
    closing.append({"type": "message_stop"})
    return wire.Stream(list(map(sse.named_frame, events)), list(map(sse.named_frame, closing)))


def render_overflow(request: Request, tokens: int, limit: int) -> wire.HttpResponse:
    return render_error(ApiError(f"prompt is too long: {tokens} tokens > {limit} maximum"))


def _envelope(error: ApiError) -> Object:
    fields: Object = {"type": _TYPES.get(error.status, error.type), "message": error.message}
    if error.code and error.code.startswith(("lab_", "thread_")):
        fields["details"] = {"error_code": error.code}
    return {"type": "error", "error": fields, "request_id": "req_lab"}


def render_error(error: ApiError) -> wire.HttpResponse:
    body = jsontext.encode(_envelope(error))
    return wire.json_response(body, error.status).ask_to_wait(error.retry_after)


def render_error_frame(error: ApiError, position: int) -> bytes:
    return sse.named_frame(_envelope(error))
