"""A trace in words: one readable line for each event."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from lab.billing.prices import dollars
from lab.conversation import Media, Reasoning, Unknown
from lab.trace.format import events
from lab.trace.format.exchanges import Exchange, Trace
from lab.trace.matching.ignore import Ignore
from lab.trace.views.request_lines import Quote, RequestLines

_CONTROLS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_EMPTY = "an empty reply"
_ENDINGS = {
    "abort": "the connection broke",
    "stall": "the reply stalled",
    "hang": "no answer came",
    "disconnect": "the connection closed with no answer",
    "complete": "the reply was incomplete",
}


class Line(NamedTuple):
    event: events.Event
    text: str


def printable(text: str) -> str:
    """The text with all that a terminal or an XML parser would act on written out."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def ending(response: events.Response) -> str:
    return _ENDINGS[response.end]


def on_one_line(text: str) -> str:
    return printable(text.replace("\n", "\\n"))


def lines(trace: Trace, quote: Quote) -> Iterator[Line]:
    requests = RequestLines(trace, quote, Ignore())
    for event in trace.events[1:]:
        if isinstance(event, events.Request):
            text = requests.describe(trace.exchanges[event.seq]).words
            if event.method not in ("", "POST") or event.query:
                text += f" [{event.method}{' ?' if event.query else ''}{event.query}]"
        else:
            text = words(trace, event, quote)
            if isinstance(event, events.Response):
                asides = _asides(trace.exchanges[event.request], quote)
                text = " | ".join([text, *asides]).replace(f"{_EMPTY} | ", "")
        yield Line(event, on_one_line(text))


def words(trace: Trace, event: events.Event, quote: Quote) -> str:
    """The words for any event but a request."""
    if isinstance(event, events.Response):
        return _response(trace.exchanges[event.request], event, quote)
    return describe(event, quote)


def _asides(exchange: Exchange, quote: Quote) -> Iterator[str]:
    """What a reply held beside its text and calls. A snapshot leaves these out."""
    reply = exchange.parsed.reply
    thoughts = [part for part in reply.parts if isinstance(part, Reasoning)]
    if text := "".join(part.text for part in thoughts):
        yield f'after reasoning "{quote(text)}"'
    elif thoughts and not (exchange.route.dialect.signs_its_ids and exchange.parsed.ids):
        yield "after hidden reasoning"
    kinds = Counter(part.kind for part in reply.parts if isinstance(part, Unknown | Media))
    kinds.update(exchange.parsed.hosted)
    for kind, times in kinds.items():
        yield f"from the provider: {kind or 'an unknown part'}{f' ×{times}' if times > 1 else ''}"
    if reply.finish == "pause":
        yield "paused"


def _response(exchange: Exchange, event: events.Response, quote: Quote) -> str:
    parsed = exchange.parsed
    reply = parsed.reply
    parts = [f'say "{quote(reply.text)}"'] if reply.text else []
    parts += [f"call {call.name} {quote(call.arguments)}" for call in reply.calls]
    if parsed.error:
        named = event.headers.get(exchange.route.dialect.error_header, "").partition(":")[0]
        kind = parsed.error.code or parsed.error.type or named or "error"
        parts.append(f"{event.status} {kind}: {quote(parsed.error.message)}")
    elif not exchange.is_for_model:
        parts.append(f"{event.status} for {exchange.request.path}")
    elif not parsed.whole:
        parts.append(ending(event))
    elif reply.finish not in ("stop", "pause"):
        parts.append(f"ended by {reply.finish}")
    branch = f" [branch: {event.branch}]" if event.branch else ""
    fault = f" [fault: {exchange.fault}]" if exchange.fault else ""
    return f"turn {exchange.turn}: {' | '.join(parts) or _EMPTY}{fault}{branch}"


def describe(event: events.Event, quote: Quote) -> str:
    """The words for an event that is neither a request nor a response."""
    match event:
        case events.McpCall():
            outcome = "ran" if event.ran else "did not run"
            outcome += f', and gave "{quote(event.result)}"' if event.result else ""
            fault = f" [fault: {event.fault}]" if event.fault else ""
            return f"{event.name} {quote(event.arguments)} {outcome}{fault}"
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
            return f"{event.name}: {event.detail or event.finding.replace('_', ' ')}"
        case events.TaskStarted():
            return f"{event.name}: the server goes on with it as a task"
        case events.Question():
            asked = (str(each.get("message", "")) for each in event.questions.values())
            return f'{event.name}: "{quote(" ".join(asked))}"'
        case events.ToolResult():
            source = "" if event.source == "tool" else f" (from the {event.source})"
            return f'{event.name}{source}: "{quote(event.result)}"'
        case events.UserMessage():
            return f'"{quote(event.text)}"'
        case events.Compaction() if event.clipped_to:
            return f"tool results were clipped to {event.clipped_to:,} characters"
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
