"""A request in words: what it adds to the one before it."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

from lab.conversation import Message
from lab.jsontext import Object, canonical, dumps
from lab.trace.exchanges import Exchange
from lab.trace.ignore import Ignore

Quote = Callable[[str], str]


class Change(NamedTuple):
    """What a line says of a request's messages."""

    same: int  # how many at the start are as in the earlier request
    shown: list[Message]
    is_rewritten: bool


class Described(NamedTuple):
    exchange: Exchange
    body: Object  # without what is ignored
    messages: tuple[Message, ...]
    previous_id: str
    change: Change
    earlier: "Described | None"
    words: str


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


class RequestLines:
    """Describes the requests of one trace, in order."""

    def __init__(self, quote: Quote, ignore: Ignore) -> None:
        self._quote = quote
        self._ignore = ignore
        self._described: dict[int | None, Described] = {}

    def describe(self, exchange: Exchange) -> Described:
        request = exchange.request
        pruned = Exchange(request, self._ignore.pruned(exchange.body), exchange.turn)
        body, parsed = pruned.body, pruned.parse_request()
        messages, earlier = parsed.conversation.messages, self._described.get(request.after)
        old_body, old = (earlier.body, earlier.messages) if earlier else ({}, ())
        change = _change(old, messages, bool(parsed.previous_id))
        dialect = exchange.route.dialect
        apart = (*dialect.message_keys, dialect.tools_key) if messages else ()
        opening = [] if old_body and exchange.is_for_model else [request.path]
        opening += [
            f"{key}={self._quote(dumps(body.get(key)))}"
            for key in sorted(body | old_body)
            if key not in apart and body.get(key) != old_body.get(key)
        ]
        parts = [" ".join(opening)] if opening else []
        if (tools := body.get(dialect.tools_key)) != old_body.get(dialect.tools_key):
            names = ", ".join(tool.name for tool in parsed.conversation.tools) or "none"
            parts.append(f"tools {names} #{digest(self._ignore.text(canonical(tools)))}")
        if change.is_rewritten:
            parts.append(f"history rewritten from message {change.same}, now {len(messages)} long")
        parts += map(self._message, change.shown)
        words = f"turn {exchange.turn}: {' | '.join(parts) or 'the same again'}"
        if request.text or request.base64:
            words = f"{request.path}: {self._quote(request.text or f'base64 {request.base64}')}"
        described = Described(exchange, body, messages, parsed.previous_id, change, earlier, words)
        self._described[request.seq] = described
        return described

    def _message(self, message: Message) -> str:
        words = [f'"{self._quote(message.text)}"'] if message.text or not message.calls else []
        words += [f"call {call.name} {self._quote(call.arguments)}" for call in message.calls]
        words += ["(and a non-text part)"] if message.opaque else []
        return " ".join([message.role, *words])


def _change(old: tuple[Message, ...], new: tuple[Message, ...], is_stored: bool) -> Change:
    same = 0
    while same < min(len(old), len(new)) and _alike(old[same], new[same]):
        same += 1
    if same == len(old) or is_stored:
        # The model's last reply comes back first, and has a line of its own.
        is_echo = bool(old and new[same:]) and new[same].role == "assistant"
        return Change(same, list(new[same + is_echo :]), False)
    known = set(map(_content, old))
    return Change(same, [each for each in new[same:] if _content(each) not in known], True)


def _content(message: Message) -> object:
    return message.role, message.text, tuple((c.name, c.arguments, c.id) for c in message.calls)


def _alike(old: Message, new: Message) -> bool:
    return old is new or _content(old) == _content(new)
