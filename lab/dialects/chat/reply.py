"""Renders a reply as a chat completion, or as its chunks."""

from lab import jsontext
from lab.conversation import Call, Usage
from lab.dialects import openai, sse, wire
from lab.dialects.chat.request import write_call
from lab.dialects.wire import ApiError, Request, Served
from lab.jsontext import Object


def _finish(served: Served) -> str:
    reply = served.reply
    if reply.finish in ("length", "content_filter"):
        return reply.finish
    return "tool_calls" if bool(reply.calls) != (served.habit == "wrong_finish_reason") else "stop"


def _usage(usage: Usage) -> Object:
    return {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": 0},
    }


def _envelope(request: Request, served: Served, kind: str) -> Object:
    return {
        "id": f"chatcmpl-{served.stamp}",
        "object": kind,
        "created": wire.CREATED,
        "model": request.conversation.model,
    }


def _call(call: Call) -> Object:
    written = write_call(call)
    if not call.id:
        del written["id"]
    return written


def write(request: Request, served: Served) -> bytes:
    reply = served.reply
    message: Object = {"role": "assistant", "content": None, "refusal": None, "annotations": []}
    if reply.text or not reply.calls:
        message["refusal" if reply.finish == "refusal" else "content"] = reply.text
    if reply.calls:
        message["tool_calls"] = [_call(call) for call in reply.calls]
    body = _envelope(request, served, "chat.completion")
    body["choices"] = [
        {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish(served)}
    ]
    if served.usage:
        body["usage"] = _usage(served.usage)
    return jsontext.encode(body)


def stream(request: Request, served: Served, split: wire.Split) -> wire.Stream:
    reply, habit = served.reply, served.habit
    key = "refusal" if reply.finish == "refusal" else "content"
    deltas: list[Object] = [{key: ""}] if reply.text or not reply.calls else []
    deltas += [{key: piece} for piece in split(reply.text)]
    for position, call in enumerate(reply.calls):
        shared = 0 if habit == "shared_call_index" else position
        index: Object = {} if habit == "no_call_index" else {"index": shared}
        deltas.append({"tool_calls": [index | _call(Call(call.name, "", call.id, call.extra))]})
        deltas += [
            {"tool_calls": [index | {"function": {"arguments": piece}}]}
            for piece in split(call.arguments)
        ]
    deltas[0] = {"role": "assistant", "content": None, "refusal": None, **deltas[0]}

    envelope = _envelope(request, served, "chat.completion.chunk")
    if request.wants_usage:
        envelope["usage"] = None
    start = b"data: " + jsontext.encode(envelope)[:-1] + b',"choices":[{"index":0,"delta":'
    end = b',"logprobs":null,"finish_reason":%b}]}\n\n'
    unfinished = end % b"null"
    frames = [start + jsontext.encode(delta) + unfinished for delta in deltas]
    if habit == "empty_first_chunk":
        frames.insert(
            0, sse.frame({"id": "", "object": "", "created": 0, "model": "", "choices": []})
        )
    ending = [start + b"{}" + end % jsontext.encode(_finish(served))]
    if request.wants_usage and served.usage:
        ending.append(sse.frame(envelope | {"choices": [], "usage": _usage(served.usage)}))
    return wire.Stream(frames, [*ending, b"data: [DONE]\n\n"])


def overflow(tokens: int, limit: int) -> ApiError:
    return ApiError(
        f"This model's maximum context length is {limit} tokens. However, your messages resulted "
        f"in {tokens} tokens. Please reduce the length of the messages.",
        "messages",
        "context_length_exceeded",
    )


def error_frame(error: ApiError, position: int) -> bytes:
    return sse.frame({"error": openai.error_fields(error)})
