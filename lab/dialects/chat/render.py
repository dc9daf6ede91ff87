"""Renders a reply as a chat completion, or as its chunks."""

from msgspec.structs import replace

from lab.conversation import Call, Reply, Usage
from lab.dialects import openai, signing, sse, wire
from lab.dialects.wire import ApiError, Request, StampedReply
from lab.errors import ScriptError
from lab.plumbing import jsontext
from lab.plumbing.jsontext import Object, as_object, loads
from lab.plumbing.memo import Memo


def _finish(request: Request, stamped: StampedReply) -> str:
    reply = stamped.reply
    if reply.finish in ("length", "content_filter"):
        return reply.finish
    by_calls = "function_call" if request.echo else "tool_calls"
    return by_calls if bool(reply.calls) != (stamped.quirk == "wrong_finish_reason") else "stop"


def _usage(usage: Usage, reasoning_tokens: int) -> Object:
    return {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }


def _envelope(request: Request, stamped: StampedReply, kind: str) -> Object:
    if request.echo and len(stamped.reply.calls) > 1:
        cause = "the request has legacy `functions`, and such a reply can hold only one call"
        raise ScriptError("lab_cannot_express", f"turn {request.conversation.turn}: {cause}")
    return {
        "id": f"chatcmpl-{stamped.stamp}",
        "object": kind,
        "created": wire.CREATED,
        "model": request.conversation.model,
    }


def _keys(call: Call) -> tuple[str, str]:
    return ("custom", "input") if call.kind == "custom" else ("function", "arguments")


def _holding(is_legacy: bool, entries: list[Object]) -> Object:
    """Calls as a message or delta holds them. A request with `functions` gets the legacy form."""
    return {"function_call": entries[0]["function"]} if is_legacy else {"tool_calls": entries}


def render_call(call: Call) -> Object:
    kind, key = _keys(call)
    sent: Object = {"id": call.id, "type": kind, kind: {"name": call.name, key: call.arguments}}
    return as_object(loads(call.extra)) | sent if call.extra else sent


def _call(call: Call) -> Object:
    written = render_call(call)
    if not call.id:
        del written["id"]
    return written


def _signed(request: Request, stamped: StampedReply) -> Reply:
    reply = stamped.reply
    if not (request.signs_calls and reply.calls):
        return reply
    google = {"thought_signature": signing.sign(stamped.stamp, "")}
    extra = jsontext.dumps({"extra_content": {"google": google}})
    return reply.with_calls([replace(reply.calls[0], extra=extra), *reply.calls[1:]])


def render_response(request: Request, stamped: StampedReply) -> bytes:
    reply = _signed(request, stamped)
    message: Object = {"role": "assistant", "content": None, "refusal": None, "annotations": []}
    if reply.text or not reply.calls:
        message["refusal" if reply.finish == "refusal" else "content"] = reply.text
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning.text
    if reply.calls:
        message |= _holding(bool(request.echo), [_call(call) for call in reply.calls])
    body = _envelope(request, stamped, "chat.completion")
    body["choices"] = [
        {
            "index": 0,
            "message": message,
            "logprobs": None,
            "finish_reason": _finish(request, stamped),
        }
    ]
    if stamped.usage:
        body["usage"] = _usage(stamped.usage, stamped.reasoning_tokens)
    return jsontext.encode(body)


_END = b',"logprobs":null,"finish_reason":%b}]}\n\n'


def _content_frames(content: tuple[Reply, str, bool, bytes, wire.Split]) -> list[bytes]:
    reply, quirk, is_legacy, start, split = content
    key = "refusal" if reply.finish == "refusal" else "content"
    deltas: list[Object] = [{key: ""}] if reply.text or not reply.calls else []
    if reply.reasoning:
        deltas += [{"reasoning_content": piece} for piece in split(reply.reasoning.text)]
    deltas += [{key: piece} for piece in split(reply.text)]
    for position, call in enumerate(reply.calls):
        shared = 0 if quirk == "shared_call_index" else position
        index: Object = {} if quirk == "no_call_index" else {"index": shared}
        deltas.append(_holding(is_legacy, [index | _call(replace(call, arguments=""))]))
        kind, field = _keys(call)
        deltas += [
            _holding(is_legacy, [index | {kind: {field: piece}}]) for piece in split(call.arguments)
        ]
    deltas[0] = {"role": "assistant", "content": None, "refusal": None, **deltas[0]}

    unfinished = _END % b"null"
    return [start + jsontext.encode(delta) + unfinished for delta in deltas]


# A script gives the same reply again and again, and at worst each byte of it is a frame.
_FRAMES = Memo(_content_frames, lambda key: len(jsontext.encode(key[0])) * (len(key[3]) + 150))


def render_stream(request: Request, stamped: StampedReply, split: wire.Split) -> wire.Stream:
    envelope = _envelope(request, stamped, "chat.completion.chunk")
    if request.wants_usage:
        envelope["usage"] = None
    start = b"data: " + jsontext.encode(envelope)[:-1] + b',"choices":[{"index":0,"delta":'
    reply = _signed(request, stamped)
    frames = list(_FRAMES[reply, stamped.quirk, bool(request.echo), start, split])
    if stamped.quirk == "empty_first_chunk":
        frames.insert(
            0, sse.frame({"id": "", "object": "", "created": 0, "model": "", "choices": []})
        )
    ending = [start + b"{}" + _END % jsontext.encode(_finish(request, stamped))]
    if request.wants_usage and stamped.usage:
        ending.append(
            sse.frame(
                envelope | {"choices": [], "usage": _usage(stamped.usage, stamped.reasoning_tokens)}
            )
        )
    return wire.Stream(frames, [*ending, sse.DONE_FRAME])


def render_overflow(request: Request, tokens: int, limit: int) -> wire.HttpResponse:
    cause = (
        f"This model's maximum context length is {limit} tokens. However, your messages resulted "
        f"in {tokens} tokens. Please reduce the length of the messages."
    )
    return openai.render_error(ApiError(cause, "messages", "context_length_exceeded"))


def render_error_frame(error: ApiError, position: int) -> bytes:
    return sse.frame({"error": openai.error_fields(error)})
