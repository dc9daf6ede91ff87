"""Renders a reply as a ConverseResponse, or as its events."""

from lab.conversation import Usage
from lab.dialects import signing, wire
from lab.dialects.converse.eventstream import frame
from lab.dialects.wire import ApiError, Request, StampedReply
from lab.plumbing import jsontext
from lab.plumbing.jsontext import Object

STATUSES = {
    "rate_limit": ApiError("Too many requests, please wait before trying again.", status=429),
    "quota": ApiError(
        "Your request exceeds the service quota for your account.",
        type="ServiceQuotaExceededException",
    ),
    "auth": ApiError("Authentication failed: Please make sure your API Key is valid.", status=403),
    "server_error": ApiError("The system encountered an unexpected error.", status=500),
    "overloaded": ApiError("Bedrock is unable to process your request.", status=503),
}
_EXCEPTIONS = {
    403: "AccessDenied",
    404: "ResourceNotFound",
    408: "ModelTimeout",
    424: "ModelError",
    429: "Throttling",
    503: "ServiceUnavailable",
}
_REASONS = {
    "length": "max_tokens",
    "content_filter": "content_filtered",
    "refusal": "guardrail_intervened",
}


def _stop(stamped: StampedReply) -> Object:
    uses_tool = bool(stamped.reply.calls) != (stamped.quirk == "wrong_finish_reason")
    usual = "tool_use" if uses_tool else "end_turn"
    return {"stopReason": _REASONS.get(stamped.reply.finish, usual)}


def _metadata(usage: Usage | None) -> Object:
    metadata: Object = {"metrics": {"latencyMs": 0}}
    if usage is None:
        return metadata
    counts = {
        "inputTokens": usage.input - usage.cached - usage.written,
        "outputTokens": usage.output,
        "totalTokens": usage.input + usage.output,
    }
    if usage.cached or usage.written:
        counts |= {"cacheReadInputTokens": usage.cached, "cacheWriteInputTokens": usage.written}
    return {"usage": counts} | metadata


def render_response(request: Request, stamped: StampedReply) -> bytes:
    """Arguments that are not an object end the reply as `malformed_tool_use`, with no call."""
    reply, stop = stamped.reply, _stop(stamped)
    content: list[Object] = []
    if reply.reasoning:
        text = reply.reasoning.text
        signed = {"text": text, "signature": signing.sign(stamped.stamp, text)}
        content.append({"reasoningContent": {"reasoningText": signed}})
    if reply.text:
        content.append({"text": reply.text})
    for call in reply.calls:
        arguments = jsontext.loads_or(call.arguments, None)
        if isinstance(arguments, dict) or reply.finish != "stop":
            sent = jsontext.as_object(arguments)  # a cut call arrives with no input
            content.append({"toolUse": {"toolUseId": call.id, "name": call.name, "input": sent}})
        else:
            stop = {"stopReason": "malformed_tool_use"}
    output = {"message": {"role": "assistant", "content": content}}
    return jsontext.encode({"output": output} | stop | _metadata(stamped.usage))


def render_stream(request: Request, stamped: StampedReply, split: wire.Split) -> wire.Stream:
    reply = stamped.reply
    blocks: list[tuple[Object | None, list[Object]]] = []  # only a call has a start
    if reply.reasoning:
        text = reply.reasoning.text
        thought = [{"text": piece} for piece in split(text)]
        thought.append({"signature": signing.sign(stamped.stamp, text)})
        blocks.append((None, [{"reasoningContent": each} for each in thought]))
    if reply.text:
        blocks.append((None, [{"text": piece} for piece in split(reply.text)]))
    for call in reply.calls:
        named: Object = {"toolUse": {"toolUseId": call.id, "name": call.name}}
        blocks.append((named, [{"toolUse": {"input": piece}} for piece in split(call.arguments)]))
    frames, closing = [frame("messageStart", {"role": "assistant"})], list[bytes]()
    for index, (start, deltas) in enumerate(blocks):
        place: Object = {"contentBlockIndex": index}
        frames += closing
        if start:
            frames.append(frame("contentBlockStart", place | {"start": start}))
        frames += [frame("contentBlockDelta", place | {"delta": delta}) for delta in deltas]
        closing = [frame("contentBlockStop", place)]
    closing += [frame("messageStop", _stop(stamped)), frame("metadata", _metadata(stamped.usage))]
    return wire.Stream(frames, closing)


def render_overflow(request: Request, tokens: int, limit: int) -> wire.HttpResponse:
    return render_error(ApiError("Input is too long for requested model."))


def _exception(error: ApiError) -> str:
    if error.type.endswith("Exception"):
        return error.type
    usual = "InternalServer" if error.status >= 500 else "Validation"
    return f"{_EXCEPTIONS.get(error.status, usual)}Exception"


def render_error(error: ApiError) -> wire.HttpResponse:
    own = {"code": error.code} if error.code and error.code.startswith("lab_") else {}
    response = wire.json_response(jsontext.encode({"message": error.message} | own), error.status)
    response.headers["x-amzn-errortype"] = _exception(error)
    return response.ask_to_wait(error.retry_after)


def render_error_frame(error: ApiError, position: int) -> bytes:
    name = _exception(error)
    return frame(name[0].lower() + name[1:], {"message": error.message}, "exception")
