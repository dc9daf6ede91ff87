"""Renders a reply as a Response, or as its events."""

import zlib
from collections.abc import Iterator

from lab import jsontext
from lab.conversation import Message, Reply, Usage
from lab.dialects import openai, sse, wire
from lab.dialects.wire import ApiError, Request, StampedReply
from lab.jsontext import Object, as_object, as_objects, as_text

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


def _response_id(request: Request, stamped: StampedReply) -> str:
    return f"resp_{stamped.stamp}_{as_object(request.echo)['id']}"


def _parts(stamped: StampedReply) -> Iterator[Message]:
    """One message for each output item. Its id holds the stamp and a digest of the content."""
    reply = stamped.reply
    if reply.text or not reply.calls:
        digest = zlib.crc32(reply.text.encode())
        yield Message("assistant", reply.text, id=f"msg_{stamped.stamp}_{digest:08x}")
    for position, call in enumerate(reply.calls):
        digest = zlib.crc32(f"{call.name}{call.arguments}{call.id}".encode())
        yield Message("assistant", calls=(call,), id=f"fc_{stamped.stamp}p{position}_{digest:08x}")


def to_store(request: Request, stamped: StampedReply) -> Iterator[tuple[str, tuple[Message, ...]]]:
    """What later requests may refer to, by id. Instructions are not inherited."""
    echo = as_object(request.echo)
    if echo["store"]:
        parts = list(_parts(stamped))
        whole = Message("assistant", stamped.reply.text, stamped.reply.calls, id=parts[-1].id)
        history = request.conversation.messages[1 if echo["instructions"] else 0 :]
        yield from ((part.id, (part,)) for part in parts)
        yield _response_id(request, stamped), (*history, whole)


def _items(stamped: StampedReply) -> list[Object]:
    items: list[Object] = []
    for part in _parts(stamped):
        item: Object = {"id": part.id, "status": "completed"}
        if part.calls:
            call = part.calls[0]
            item |= {"type": "function_call", "call_id": call.id, "name": call.name}
            item["arguments"] = call.arguments
        else:
            content: Object = (
                {"type": "refusal", "refusal": part.text}
                if stamped.reply.finish == "refusal"
                else {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}
            )
            item |= {"type": "message", "role": "assistant", "content": [content]}
        items.append(item)
    if stamped.reply.finish in _INCOMPLETE:
        items[-1]["status"] = "incomplete"
    return items


def _usage(usage: Usage) -> Object:
    return {
        "input_tokens": usage.input,
        "input_tokens_details": {
            "cached_tokens": usage.cached,
            "cache_write_tokens": usage.written,
        },
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.input + usage.output,
    }


def _begun(request: Request, stamped: StampedReply) -> Object:
    return as_object(request.echo) | {
        "id": _response_id(request, stamped),
        "object": "response",
        "created_at": wire.CREATED,
        "model": request.conversation.model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
    }


def _finished(request: Request, stamped: StampedReply) -> Object:
    response = _begun(request, stamped) | {"status": "completed", "output": _items(stamped)}
    if reason := _INCOMPLETE.get(stamped.reply.finish):
        response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
    if stamped.usage:
        response["usage"] = _usage(stamped.usage)
    return response


def render_response(request: Request, stamped: StampedReply) -> bytes:
    return jsontext.encode(_finished(request, stamped))


def _item_events(item: Object, index: int, split: wire.Split) -> tuple[list[Object], list[Object]]:
    """The events that fill an item, and those that close it."""
    at: Object = {"item_id": item["id"], "output_index": index}
    added: Object = {"type": "output_item.added", "output_index": index}
    done: Object = {"type": "output_item.done", "output_index": index, "item": item}
    if item["type"] == "function_call":
        kind, text = "function_call_arguments", as_text(item["arguments"])
        opening = [added | {"item": item | {"status": "in_progress", "arguments": ""}}]
        closing = [{"type": f"{kind}.done", **at, "name": item["name"], "arguments": text}]
    else:
        part = as_objects(item["content"])[0]
        kind = as_text(part["type"])
        key = "refusal" if kind == "refusal" else "text"
        text = as_text(part[key])
        at["content_index"] = 0
        opening = [
            added | {"item": item | {"status": "in_progress", "content": []}},
            {"type": "content_part.added", **at, "part": part | {key: ""}},
        ]
        part_done = {"type": "content_part.done", **at, "part": part}
        if key == "text":
            at["logprobs"] = []
        closing = [{"type": f"{kind}.done", **at, key: text}, part_done]
    deltas = [{"type": f"{kind}.delta", **at, "delta": piece} for piece in split(text)]
    return opening + deltas, [*closing, done]


def _opening(request: Request, stamped: StampedReply) -> list[Object]:
    begun = _begun(request, stamped)
    return [{"type": "created", "response": begun}, {"type": "in_progress", "response": begun}]


def _frames(events: list[Object], start: int = 0) -> list[bytes]:
    return [
        sse.named_frame(event | {"type": f"response.{event['type']}", "sequence_number": number})
        for number, event in enumerate(events, start)
    ]


def render_stream(request: Request, stamped: StampedReply, split: wire.Split) -> wire.Stream:
    response = _finished(request, stamped)
    events = _opening(request, stamped)
    closing: list[Object] = []
    for index, item in enumerate(as_objects(response["output"])):
        events += closing
        filling, closing = _item_events(item, index, split)
        events += filling
    closing.append({"type": response["status"], "response": response})
    return wire.Stream(_frames(events), _frames(closing, len(events)))


def render_overflow(request: Request, tokens: int, limit: int) -> wire.HttpResponse:
    """A streamed request that is too long gets a 200, and its error inside the stream."""
    error = ApiError(
        "Your input exceeds the context window of this model. Please adjust your input and "
        "try again.",
        "input",
        "context_length_exceeded",
    )
    if not request.stream:
        return openai.render_error(error)
    stamped = StampedReply(Reply(), None, "lab")
    cause = {"code": error.code, "message": error.message}
    failed = _begun(request, stamped) | {"status": "failed", "error": cause}
    frames = [
        *_frames(_opening(request, stamped)),
        render_error_frame(error, 2),
        *_frames([{"type": "failed", "response": failed}], 3),
    ]
    return wire.HttpResponse(200, {"content-type": sse.FRAMING.content_type}, frames)


def render_error_frame(error: ApiError, position: int) -> bytes:
    # The specification has the fields flat, and the SDK raises only for a nested `error`.
    fields = openai.error_fields(error)
    return sse.named_frame(fields | {"type": "error", "sequence_number": position, "error": fields})
