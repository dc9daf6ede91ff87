"""Whole requests from a trace's changes, in time and memory that follow the trace's size.

Only the latest few are held. A request is parsed from where it leaves the one before it.
"""

from typing import NamedTuple

from msgspec.structs import replace

from lab.conversation import Conversation
from lab.dialects import wire
from lab.plumbing import jsontext
from lab.plumbing.jsontext import Object, as_list
from lab.plumbing.memo import Recent
from lab.trace.format import capture, delta
from lab.trace.format.events import Request

_HELD = 256  # requests; more than the conversations that `delta` tells apart
_SHORT = 16  # entries of a history that is as quickly parsed whole


class _Cut(NamedTuple):
    """A place in a history at which no message is made of entries from both sides."""

    entries: int
    messages: int  # before it, not counting those of the head
    earlier: "_Cut | None"


class _Parsed(NamedTuple):
    request: wire.Request
    head: int  # the messages of the system prompt and the first entry
    cut: _Cut | None


class Reader:
    def __init__(self) -> None:
        self._events: dict[int, Request] = {}
        self._bodies: Recent[int, Object] = Recent(_HELD)
        self._parsed: Recent[int, _Parsed] = Recent(_HELD)

    def add(self, event: Request) -> Object:
        """Gives its body. Raises ValueError if it does not fit the request that it follows."""
        self._events[event.seq] = event
        return self.body(event.seq)

    def body(self, seq: int | None) -> Object:
        missing = []
        while (body := {} if seq is None else self._bodies.get(seq)) is None:
            missing.append(self._events[seq or 0])
            seq = missing[-1].after
        for event in reversed(missing):
            body = delta.expand(event, body)
            self._bodies.put(event.seq, body)
        return body

    def request(self, seq: int, route: wire.Route) -> wire.Request:
        """The parsed request. Its `violations` are not to be relied on."""
        parsed = self._parsed.get(seq)
        if parsed is None:
            parsed = self._parse(self._events[seq], route)
            self._parsed.put(seq, parsed)
        return parsed.request

    def _parse(self, event: Request, route: wire.Route) -> _Parsed:
        body, key = self.body(event.seq), route.dialect.history_key
        history = as_list(body.get(key))
        if len(history) < _SHORT:
            return _Parsed(parse(route, body), 0, None)
        head = parse(route, body | {key: history[:1]}).conversation.messages
        if not head or head[-1].role == "assistant":
            return _Parsed(parse(route, body), 0, None)
        before = self._parsed.get(event.after) if event.after is not None else None
        is_alike = before and self._events[event.after or 0].path == event.path
        cut, kept = before.cut if before and is_alike else None, delta.kept(event, key)
        while cut and cut.entries > kept:
            cut = cut.earlier
        request = parse(route, body | {key: history[:1] + history[cut.entries if cut else 1 :]})
        messages = request.conversation.messages
        if before and cut and messages:
            earlier = before.request.conversation
            middle = earlier.messages[before.head : before.head + cut.messages]
            messages = head + middle + messages[len(head) :]
            request = replace(
                request, conversation=replace(request.conversation, messages=messages)
            )
        if messages and messages[-1].role != "assistant":
            cut = _Cut(len(history), len(messages) - len(head), cut)
        return _Parsed(request, len(head), cut if messages else None)


def parse(route: wire.Route, body: Object) -> wire.Request:
    if route.operation != "reply":
        return wire.Request(Conversation(()), False, [])
    unparsed = route.dialect.unparsed_keys
    known = {key: value for key, value in body.items() if key not in unparsed}
    return capture.parse_request(route, jsontext.encode(known))
