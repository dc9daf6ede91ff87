"""Understands a chat response, from OpenAI or from a compatible server with habits of its own."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from lab.conversation import Call, Finish, Reply
from lab.dialects import openai, sse, wire
from lab.dialects.wire import ApiError, Heard
from lab.jsontext import Object, as_list, as_object, as_objects, as_text, dumps, loads_or

_FINISHES: dict[str, Finish] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "content_filter",
    "safety": "content_filter",
}
_MESSAGE_KEYS = {"role", "content", "refusal", "tool_calls", "annotations", "function_call"}
_CALL_KEYS = {"index", "id", "type", "function"}


@dataclass
class _Call:
    index: object
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra: Object = field(default_factory=dict)

    def add(self, delta: Object) -> None:
        function = as_object(delta.get("function"))
        self.id = self.id or as_text(delta.get("id"))
        self.name = self.name or as_text(function.get("name"))
        if (arguments := function.get("arguments")) is not None:
            self.arguments.append(arguments if isinstance(arguments, str) else dumps(arguments))
        _keep_unknown(self.extra, delta, _CALL_KEYS)

    def is_ended_by(self, delta: Object) -> bool:
        """An index cannot be trusted to tell calls apart, nor can an id."""
        name = as_text(as_object(delta.get("function")).get("name"))
        if not (name and self.name):
            return False
        other_id = delta.get("id") not in (None, "", self.id)
        if other_id or name != self.name:
            return True
        more = as_object(delta.get("function")).get("arguments")
        finished = isinstance(loads_or("".join(self.arguments), None), dict)
        return finished and (bool(more) or "type" in delta)


def _keep_unknown(kept: Object, source: Object, known: set[str]) -> None:
    for key, value in source.items():
        if key not in known and value:
            before = kept.get(key)
            if isinstance(before, str):
                value = before + as_text(value)
            elif isinstance(before, list):
                value = before + as_list(value)
            kept[key] = value


def hear(body: Object) -> Heard:
    if not any(as_object(choice.get("message")) for choice in as_objects(body.get("choices"))):
        return Heard(error=wire.error_in(body), whole=False)
    return hear_stream([body, {sse.DONE: True}])


def hear_stream(chunks: Iterable[Object]) -> Heard:
    text, refusal = [], []
    calls: list[_Call] = []
    extra: Object = {}
    model, reason, usage, error, done = "", "", None, None, False
    for chunk in chunks:
        done = done or sse.DONE in chunk
        error = error or wire.error_in(chunk)
        model = model or as_text(chunk.get("model"))
        usage = (
            openai.heard_usage(chunk.get("usage"), "prompt_tokens", "completion_tokens") or usage
        )
        for choice in as_objects(chunk.get("choices")):
            if choice.get("index"):
                continue
            reason = as_text(choice.get("finish_reason")).lower() or reason
            delta = as_object(choice.get("delta") or choice.get("message"))
            content = delta.get("content")
            text.append(as_text(content) or wire.text_of(as_objects(content))[0])
            refusal.append(as_text(delta.get("refusal")))
            _keep_unknown(extra, delta, _MESSAGE_KEYS)
            for part in as_objects(delta.get("tool_calls")):
                _call_for(part, calls, is_whole=not choice.get("delta")).add(part)
    if reason == "error":
        error = error or ApiError("the reply ended with an error", status=200, type="server_error")
    reply = Reply(
        "".join(refusal) or "".join(text),
        tuple(Call(c.name, "".join(c.arguments), c.id, _json(c.extra)) for c in calls),
        "refusal" if any(refusal) else _FINISHES.get(reason, "stop"),
        usage,
        _json(extra) if calls else "",
    )
    return Heard(reply, model, error, whole=done or bool(reason))


def _call_for(delta: Object, calls: list[_Call], is_whole: bool) -> _Call:
    index = delta.get("index")
    call = next((c for c in reversed(calls) if index is None or c.index == index), None)
    if is_whole or call is None or call.is_ended_by(delta):
        call = _Call(index)
        calls.append(call)
    return call


def _json(extra: Object) -> str:
    return dumps(extra) if extra else ""
