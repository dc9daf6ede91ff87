"""A request in words: what it adds to the one before it."""

import hashlib
import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

from lab.conversation import Conversation, Message
from lab.plumbing.jsontext import Object, canonical, dumps
from lab.plumbing.prefixes import common_start
from lab.trace.format import reading
from lab.trace.format.exchanges import Exchange, Trace
from lab.trace.matching.ignore import Ignore

Quote = Callable[[str], str]


class Change(NamedTuple):
    """What a line says of a request's messages."""

    same: int  # how many at the start are as in the earlier request
    shown: list[Message]
    is_rewritten: bool


class Sent(NamedTuple):
    exchange: Exchange
    body: Object  # without what is ignored
    conversation: Conversation
    previous_id: str

    @property
    def messages(self) -> tuple[Message, ...]:
        return self.conversation.messages


class Described(NamedTuple):
    sent: Sent
    change: Change
    earlier: Sent | None
    words: str


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


class RequestLines:
    """Describes the requests of one trace, in order."""

    def __init__(self, trace: Trace, quote: Quote, ignore: Ignore) -> None:
        self._trace = trace
        self._quote = quote
        self._ignore = ignore
        self._contents = Contents()

    def _read(self, exchange: Exchange) -> Sent:
        body = self._ignore.pruned(exchange.body)
        is_unpruned = body is exchange.body
        parsed = exchange.parse_request() if is_unpruned else reading.parse(exchange.route, body)
        return Sent(exchange, body, parsed.conversation, parsed.previous_id)

    def describe(self, exchange: Exchange) -> Described:
        request = exchange.request
        earlier = (
            None if request.after is None else self._read(self._trace.exchanges[request.after])
        )
        sent = self._read(exchange)
        body, messages = sent.body, sent.messages
        old_body, old = (earlier.body, earlier.messages) if earlier else ({}, ())
        change = change_of(old, messages, bool(sent.previous_id), self._contents)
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
            names = ", ".join(tool.name for tool in sent.conversation.tools) or "none"
            parts.append(f"tools {names} #{digest(self._ignore.text(canonical(tools)))}")
        if change.is_rewritten:
            parts.append(f"history rewritten from message {change.same}, now {len(messages)} long")
        parts += map(self._message, change.shown)
        words = f"turn {exchange.turn}: {' | '.join(parts) or 'the same again'}"
        if request.text or request.base64:
            words = f"{request.path}: {self._quote(request.text or f'base64 {request.base64}')}"
        return Described(sent, change, earlier, words)

    def _message(self, message: Message) -> str:
        words = [f'"{self._quote(message.text)}"'] if message.text or not message.calls else []
        words += [f"call {call.name} {self._quote(call.arguments)}" for call in message.calls]
        words += ["(and a non-text part)"] if message.opaque else []
        return " ".join([message.role, *words])


class Contents(dict[Message, int]):
    """A number for each message, the same for those whose words are the same."""

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}

    def __missing__(self, message: Message) -> int:
        calls = tuple((call.name, call.arguments, call.id) for call in message.calls)
        self[message] = self._numbers.setdefault((message.role, message.text, calls), len(self))
        return self[message]


def change_of(
    old: tuple[Message, ...], new: tuple[Message, ...], is_stored: bool, contents: Contents
) -> Change:
    same = common_start(old, new)
    while same < min(len(old), len(new)) and contents[old[same]] == contents[new[same]]:
        same += 1
    if same == len(old) or is_stored:
        # The model's last reply comes back first, and has a line of its own.
        is_echo = bool(old and new[same:]) and new[same].role == "assistant"
        return Change(same, list(new[same + is_echo :]), False)
    is_known = set(map(contents.__getitem__, old)).__contains__
    rest = new[same:]
    is_new = map(operator.not_, map(is_known, map(contents.__getitem__, rest)))
    return Change(same, list(itertools.compress(rest, is_new)), True)
