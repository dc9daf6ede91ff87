"""Parses a chat response, from OpenAI or from a compatible server with quirks of its own."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from lab.conversation import Call, CallKind, Finish, Part, Reply, Text, Usage
from lab.dialects import openai, parsing, sse
from lab.dialects.chat import parts
from lab.dialects.wire import ApiError, ParsedResponse
from lab.plumbing.jsontext import (
    Object,
    as_count,
    as_list,
    as_object,
    as_objects,
    as_text,
    dumps,
    loads_or,
)

_FINISHES: dict[str, Finish] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "content_filter",
    "safety": "content_filter",
}


@dataclass
class _Call:
    index: object
    kind: CallKind = "function"
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra: Object = field(default_factory=dict)

    def add(self, delta: Object) -> None:
        self.kind = "custom" if delta.get("type") == "custom" else self.kind
        function = as_object(delta.get(self.kind))
        self.id = self.id or as_text(delta.get("id"))
        self.name = self.name or as_text(function.get("name"))
        if (arguments := function.get("arguments", function.get("input"))) is not None:
            self.arguments.append(arguments if isinstance(arguments, str) else dumps(arguments))
        _keep_unknown(self.extra, delta, parts.CALL_KEYS)

    def joined_arguments(self) -> str:
        """Some servers send all that they have so far each time, or the whole again at the end."""
        *earlier, last = [each for each in self.arguments if each] or [""]
        joined, whole = "".join(self.arguments), loads_or(last, None)
        if not (earlier and isinstance(whole, dict)) or loads_or(joined, None) is not None:
            return joined
        is_growing = all(map(last.startswith, earlier))
        return last if is_growing or loads_or("".join(earlier), None) == whole else joined

    def repeats(self, earlier: "_Call") -> bool:
        if (self.index, self.name) != (earlier.index, earlier.name):
            return False
        if not earlier.id or self.id not in ("", earlier.id):
            return False
        ours, theirs = self.joined_arguments(), earlier.joined_arguments()
        return not ours or loads_or(ours, ours) == loads_or(theirs, theirs)

    def is_ended_by(self, delta: Object) -> bool:
        """An index cannot be trusted to tell calls apart, nor can an id."""
        name = as_text(as_object(delta.get("function") or delta.get("custom")).get("name"))
        if not (name and self.name):
            return False
        other_id = delta.get("id") not in (None, "", self.id)
        if other_id or name != self.name:
            return True
        more = as_object(delta.get("function")).get("arguments")
        finished = isinstance(loads_or(self.joined_arguments(), None), dict)
        return finished and (bool(more) or "type" in delta)


def _keep_unknown(kept: Object, source: Object, known: frozenset[str]) -> None:
    for key, value in source.items():
        if key not in known and value:
            before = kept.get(key)
            if isinstance(before, str):
                value = before + as_text(value)
            elif isinstance(before, list):
                value = before + as_list(value)
            kept[key] = value


def parse_response(body: Object) -> ParsedResponse:
    if not any(as_object(choice.get("message")) for choice in as_objects(body.get("choices"))):
        usage = openai.parse_usage(body.get("usage"), "prompt_tokens", "completion_tokens")
        model = as_text(body.get("model"))
        return ParsedResponse(Reply(usage=usage), model, parsing.error_in(body), whole=False)
    return parse_stream([body, {sse.DONE: True}])


@dataclass
class _Choice:
    """One choice, put together from its deltas."""

    content: list[Part] = field(default_factory=list)
    refusal: list[str] = field(default_factory=list)
    calls: list[_Call] = field(default_factory=list)
    extra: Object = field(default_factory=dict)
    reason: str = ""
    is_streamed: bool = False

    def add(self, choice: Object) -> None:
        self.reason = as_text(choice.get("finish_reason")).lower() or self.reason
        delta = as_object(choice.get("delta") or choice.get("message"))
        if choice.get("delta"):
            self.is_streamed = True
        elif self.is_streamed and parts.entries(delta):  # the whole message again, at the end
            self.calls.clear()
            self.content = [] if delta.get("content") else self.content
        content = delta.get("content")  # one server sends structured output as it is
        self.content += parts.content(dumps(content) if isinstance(content, dict) else content)
        self.refusal.append(as_text(delta.get("refusal")))
        _keep_unknown(self.extra, delta, parts.MESSAGE_KEYS)
        for entry in parts.entries(delta):
            _call_for(entry, self.calls, is_complete=not choice.get("delta")).add(entry)

    def reply(self, usage: Usage | None) -> Reply:
        refusal = "".join(self.refusal)
        content = [Text(refusal)] if refusal else parsing.joined(self.content)
        calls = [
            Call(call.name, call.joined_arguments(), call.id, _json(call.extra), call.kind)
            for at, call in enumerate(self.calls)
            if not (self.is_streamed and any(map(call.repeats, self.calls[:at])))
        ]
        finish: Finish = "refusal" if refusal else _FINISHES.get(self.reason, "stop")
        all_parts = [*parts.reasoning(self.extra), *content, *calls]
        return Reply.of(all_parts, finish, usage, _json(self.extra))


def parse_stream(chunks: Iterable[Object]) -> ParsedResponse:
    choices: defaultdict[int, _Choice] = defaultdict(_Choice)
    model, tier, usage, error, done = "", "", None, None, False
    for chunk in chunks:
        done = done or sse.DONE in chunk
        error = error or parsing.error_in(chunk)
        model = model or as_text(chunk.get("model"))
        tier = as_text(chunk.get("service_tier")) or tier
        counts = chunk.get("usage") or as_object(chunk.get("x_groq")).get("usage")
        usage = openai.parse_usage(counts, "prompt_tokens", "completion_tokens") or usage
        for choice in as_objects(chunk.get("choices")):
            choices[as_count(choice.get("index"))].add(choice)
    first = choices.pop(0, _Choice())
    if first.reason == "error":
        error = error or ApiError("the reply ended with an error", status=200, type="server_error")
    others = tuple(choice.reply(None) for choice in choices.values())
    whole = done or bool(first.reason)
    return ParsedResponse(
        first.reply(usage), model, error, whole, alternatives=others, service_tier=tier
    )


def _call_for(delta: Object, calls: list[_Call], is_complete: bool) -> _Call:
    index = delta.get("index")
    call = next((c for c in reversed(calls) if index is None or c.index == index), None)
    if is_complete or call is None or call.is_ended_by(delta):
        call = _Call(index)
        calls.append(call)
    return call


def _json(extra: Object) -> str:
    return dumps(extra) if extra else ""
