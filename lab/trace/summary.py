"""A trace in words: one readable line for each event."""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from lab.billing.prices import dollars
from lab.conversation import Message
from lab.errors import clip
from lab.jsontext import Object, dumps
from lab.trace import events
from lab.trace.compare import PRESETS, Ignore
from lab.trace.exchanges import Exchange, Trace

_CONTROLS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_ENDINGS = {
    "abort": "the connection broke",
    "stall": "the reply stalled",
    "hang": "no answer came",
    "disconnect": "the connection closed with no answer",
    "complete": "the reply was incomplete",
}
Quote = Callable[[str], str]


class Line(NamedTuple):
    event: events.Event
    text: str


def printable(text: str) -> str:
    """The text with all that a terminal or an XML parser would act on written out."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def ending(response: events.Response) -> str:
    return _ENDINGS[response.end]


def snapshot(trace: Trace, ignore: list[str]) -> str:
    """The lines without figures and times. Long text ends in a digest, so any change shows."""
    rules = Ignore([*PRESETS, *ignore])

    def quote(text: str) -> str:
        text = rules.text(text)
        digest = f" #{_digest(text)}" if len(text) > 200 else ""
        return clip(text, 200).replace("\n", "\\n") + digest

    return "\n".join(f"{line.event.type:<8} {line.text}" for line in lines(trace, quote, rules))


def lines(trace: Trace, quote: Quote, ignore: Ignore | None = None) -> Iterator[Line]:
    describer = _RequestDescriber(quote, ignore or Ignore())
    for event in trace.events[1:]:
        if isinstance(event, events.Request):
            text = describer.describe(trace.exchanges[event.seq])
        elif isinstance(event, events.Response):
            text = _response(trace.exchanges[event.request], event, quote)
        else:
            text = describe(event, quote)
        yield Line(event, printable(text.replace("\n", "\\n")))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


class _RequestDescriber:
    """Says what each request adds to the one before it."""

    def __init__(self, quote: Quote, ignore: Ignore) -> None:
        self.quote = quote
        self.ignore = ignore
        self.told: dict[int | None, tuple[Object, tuple[Message, ...]]] = {}

    def describe(self, exchange: Exchange) -> str:
        request = exchange.request
        if request.text is not None:
            return f"{request.path}: {self.quote(request.text)}"
        pruned = Exchange(request, self.ignore.pruned(exchange.body), exchange.turn)
        body, parsed = pruned.body, pruned.parse_request()
        conversation = parsed.conversation
        messages = conversation.messages
        old_body, old = self.told.get(request.after, ({}, ()))
        self.told[request.seq] = body, messages
        parts = [] if old_body and exchange.is_for_model else [request.path]
        dialect = exchange.route.dialect
        tools_key = dialect.tools_key
        apart = (*dialect.message_keys, tools_key) if messages else ()
        changed = {
            key: body.get(key)
            for key in sorted(body | old_body)
            if key not in apart and body.get(key) != old_body.get(key)
        }
        parts += [f"{key}={self.quote(dumps(value))}" for key, value in changed.items()]
        parts = [" ".join(parts)] if parts else []
        if body.get(tools_key) != old_body.get(tools_key):
            names = ", ".join(tool.name for tool in conversation.tools) or "none"
            tools = msgspec.json.encode(body.get(tools_key), order="sorted").decode()
            parts.append(f"tools {names} #{_digest(self.ignore.text(tools))}")
        parts += self._news(old, messages, bool(parsed.previous_id))
        return f"turn {exchange.turn}: {' | '.join(parts) or 'the same again'}"

    def _news(self, old: tuple[Message, ...], new: tuple[Message, ...], stored: bool) -> list[str]:
        same = 0
        while same < min(len(old), len(new)) and _alike(old[same], new[same]):
            same += 1
        if same == len(old) or stored:
            # The model's last reply comes back first, and has a line of its own.
            fresh = list(new[same:])
            if old and fresh and fresh[0].role == "assistant":
                del fresh[0]
            lead = []
        else:
            known = {_content(message) for message in old}
            fresh = [message for message in new[same:] if _content(message) not in known]
            lead = [f"history rewritten from message {same}, now {len(new)} long"]
        return lead + [self._message(message) for message in fresh]

    def _message(self, message: Message) -> str:
        words = [f'"{self.quote(message.text)}"'] if message.text or not message.calls else []
        words += [f"call {call.name} {self.quote(call.arguments)}" for call in message.calls]
        return " ".join(
            [message.role, *words, *(["(and a non-text part)"] if message.opaque else [])]
        )


def _content(message: Message) -> object:
    return message.role, message.text, tuple((c.name, c.arguments, c.id) for c in message.calls)


def _alike(old: Message, new: Message) -> bool:
    return old is new or _content(old) == _content(new)


def _response(exchange: Exchange, event: events.Response, quote: Quote) -> str:
    parsed = exchange.parsed
    reply = parsed.reply
    parts = [f'say "{quote(reply.text)}"'] if reply.text else []
    parts += [f"call {call.name} {quote(call.arguments)}" for call in reply.calls]
    if parsed.error:
        kind = parsed.error.code or parsed.error.type or "error"
        parts.append(f"{event.status} {kind}: {quote(parsed.error.message)}")
    elif not exchange.is_for_model:
        parts.append(f"{event.status} for {exchange.request.path}")
    elif not parsed.whole:
        parts.append(ending(event))
    elif reply.finish != "stop":
        parts.append(f"ended by {reply.finish}")
    fault = f" [fault: {exchange.fault}]" if exchange.fault else ""
    return f"turn {exchange.turn}: {' | '.join(parts) or 'an empty reply'}{fault}"


def describe(event: events.Event, quote: Quote) -> str:
    """An event of the harness."""
    match event:
        case events.RunStarted():
            return (f"for {event.parent}: " if event.parent else "") + f'"{quote(event.task)}"'
        case events.Turn():
            discarded = f"; discarded: {event.discarded}" if event.discarded else ""
            return f"{event.turn}: {dollars(event.cost_usd)} so far{discarded}"
        case events.Retry():
            return f"attempt {event.attempt} in {event.wait:g} s, after {quote(event.reason)}"
        case events.ApprovalRequired() | events.ToolStart():
            return f"{event.name} {quote(event.arguments)}"
        case events.Verdict():
            return f"{event.name}: {event.verdict} {quote(event.reason)}".rstrip()
        case events.ToolProgress():
            return f"{event.name}: {quote(event.message)}"
        case events.ToolFailure():
            return f"{event.name} ({event.kind}): {quote(event.message)}"
        case events.Reconciled():
            return f"{event.name}: {event.finding.replace('_', ' ')}"
        case events.ToolResult():
            source = "" if event.source == "tool" else f" (from the {event.source})"
            return f'{event.name}{source}: "{quote(event.result)}"'
        case events.UserMessage():
            return f'"{quote(event.text)}"'
        case events.Compaction():
            return f'{event.dropped} messages became "{quote(event.summary)}"'
        case events.Check():
            results = "; ".join(f"{quote(each.command)}: {each.outcome}" for each in event.results)
            return f"on {event.digest[:12]}: {results}"
        case events.Snapshot():
            return event.digest[:12]
        case events.Resume():
            torn = (
                f"; a torn line of {event.torn_bytes} bytes was dropped" if event.torn_bytes else ""
            )
            return f"max turns {event.max_turns or 'none'}, budget {event.budget or 'none'}{torn}"
        case events.RunStopped():
            return f"{event.status}: {quote(event.reason)}"
    return "by the user"
