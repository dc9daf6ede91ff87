"""Renders a reply as a Response, or as its events."""

import zlib
from collections.abc import Iterator

from lab.conversation import Call, Message, Reasoning, Reply, Usage
from lab.dialects import openai, signing, sse, wire
from lab.dialects.responses.parts import ARGUMENT_KEYS
from lab.dialects.wire import ApiError, Request, StampedReply
from lab.plumbing import jsontext
from lab.plumbing.jsontext import Object, as_object, as_objects, as_text

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


def _response_id(request: Request, stamped: StampedReply) -> str:
    return f"resp_{stamped.stamp}_{as_object(request.echo)['id']}"


def _digest(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def _messages(stamped: StampedReply) -> Iterator[Message]:
    """One for each output item. Its id holds the stamp and a digest of the content."""
    reply, stamp, led_by = stamped.reply, stamped.stamp, ""
    if reply.reasoning:
        led_by = f"_{_digest(reply.reasoning.text)}"
        yield Message.of("assistant", (reply.reasoning,), id=f"rs_{stamp}{led_by}")
    if reply.text or not reply.calls:
        yield Message("assistant", reply.text, id=f"msg_{stamp}_{_digest(reply.text)}{led_by}")
        led_by = ""
    for position, call in enumerate(reply.calls):
        kind = "ctc" if call.kind == "custom" else "fc"
        digest = _digest(f"{call.name}{call.arguments}{call.id}")
        yield Message("assistant", calls=(call,), id=f"{kind}_{stamp}p{position}_{digest}{led_by}")
        led_by = ""


def to_store(request: Request, stamped: StampedReply) -> wire.Stored:
    """What later requests may refer to, by id. Instructions are not inherited."""
    echo = as_object(request.echo)
    if echo["store"]:
        items = list(_messages(stamped))
        whole = Message.of("assistant", stamped.reply.parts, id=items[-1].id)
        history = (*request.conversation.messages[1 if echo["instructions"] else 0 :], whole)
        yield from ((item.id, (item,)) for item in items)
        yield _response_id(request, stamped), history
        if "conversation" in echo:
            yield as_text(as_object(echo["conversation"])["id"]), history


def _item(stamped: StampedReply, message: Message) -> Object:
    item: Object = {"id": message.id, "status": "completed"}
    match message.parts:
        case [Reasoning(text=text)]:
            summary = [{"type": "summary_text", "text": text}]
            item = {"id": message.id, "type": "reasoning", "summary": summary}
            return item | {"encrypted_content": signing.sign(stamped.stamp, text)}
        case [Call() as call]:
            kind = "custom_tool_call" if call.kind == "custom" else "function_call"
            key = ARGUMENT_KEYS[kind]
            item |= {"type": kind, "call_id": call.id, "name": call.name, key: call.arguments}
            return item | as_object(jsontext.loads_or(call.extra, None))
    content: Object = (
        {"type": "refusal", "refusal": message.text}
        if stamped.reply.finish == "refusal"
        else {"type": "output_text", "text": message.text, "annotations": [], "logprobs": []}
    )
    return item | {"type": "message", "role": "assistant", "content": [content]}


def _usage(usage: Usage, reasoning_tokens: int) -> Object:
    return {
        "input_tokens": usage.input,
        "input_tokens_details": {
            "cached_tokens": usage.cached,
            "cache_write_tokens": usage.written,
        },
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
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
    items = [_item(stamped, message) for message in _messages(stamped)]
    response = _begun(request, stamped) | {"status": "completed", "output": items}
    if reason := _INCOMPLETE.get(stamped.reply.finish):
        items[-1]["status"] = "incomplete"
        response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
    if stamped.usage:
        response["usage"] = _usage(stamped.usage, stamped.reasoning_tokens)
    return response


def render_response(request: Request, stamped: StampedReply) -> bytes:
    return jsontext.encode(_finished(request, stamped))


def _item_events(item: Object, index: int, split: wire.Split) -> tuple[list[Object], list[Object]]:
    """The events that fill an item, and those that close it."""
    at: Object = {"item_id": item["id"], "output_index": index}
    added: Object = {"type": "output_item.added", "output_index": index}
    done: Object = {"type": "output_item.done", "output_index": index, "item": item}
    if key := ARGUMENT_KEYS.get(as_text(item["type"])):
        kind, text = f"{item['type']}_{key}", as_text(item[key])
        named = {"name": item["name"]} if item["type"] == "function_call" else {}
        opening = [added | {"item": item | {"status": "in_progress", key: ""}}]
        closing = [{"type": f"{kind}.done", **at, **named, key: text}]
    elif item["type"] == "reasoning":
        part = as_objects(item["summary"])[0]
        kind, text = "reasoning_summary_text", as_text(part["text"])
        at["summary_index"] = 0
        opening = [
            added | {"item": item | {"summary": []}},
            {"type": "reasoning_summary_part.added", **at, "part": part | {"text": ""}},
        ]
        closing = [
            {"type": f"{kind}.done", **at, "text": text},
            {"type": "reasoning_summary_part.done", **at, "part": part},
        ]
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
