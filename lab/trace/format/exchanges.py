"""A trace in memory: its events, its requests paired with their responses, and its bill."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

from msgspec.structs import replace

from lab.billing.prices import dollars
from lab.conversation import Conversation, Reply, Usage
from lab.dialects import routes, wire
from lab.plumbing import jsontext, limits
from lab.plumbing.jsontext import Object
from lab.trace.format import bodies, capture, reading
from lab.trace.format.events import Event, Header, Request, Response


@dataclass(eq=False)
class Exchange:
    """A request and its response."""

    request: Request
    turn: int  # replies that this run had received before it
    _reader: reading.Reader
    response: Response | None = None

    @property
    def body(self) -> Object:
        """The request's whole body. It shares its parts with others, so it must not be changed."""
        return self._reader.body(self.request.seq)

    @cached_property
    def route(self) -> wire.Route:
        return routes.stored(self.request.method, self.request.path, self.request.query)

    @property
    def is_for_model(self) -> bool:
        return self.route.operation == "reply"

    @cached_property
    def parsed(self) -> wire.ParsedResponse:
        if self.response is None:
            return wire.ParsedResponse(whole=False)
        parsed = capture.parse_response(self.route.dialect, self.response)
        return parsed if self.is_for_model else replace(parsed, reply=Reply())

    @property
    def is_stream(self) -> bool:
        """Whether the response came in frames."""
        headers = self.response.headers if self.response else {}
        return routes.framing_of(headers.get("content-type", "")) is not None

    @property
    def is_reply(self) -> bool:
        return self.is_for_model and self.parsed.whole and not self.parsed.error

    @property
    def is_sound(self) -> bool:
        """Whether it is a reply that an agent has no reason to ask for again."""
        reply = self.parsed.reply
        is_finished = self.is_reply and reply.finish in ("stop", "pause")
        return is_finished and bool(reply.text or reply.calls) and not self.fault

    @property
    def is_negotiation(self) -> bool:
        return bool(self.parsed.error and self.parsed.error.is_negotiation)

    @property
    def fault(self) -> str:
        return self.response.headers.get(capture.FAULT_HEADER, "") if self.response else ""

    @property
    def method(self) -> str:
        """The built-in harness records none, since it only posts."""
        return self.request.method or "POST"

    def parse_request(self) -> wire.Request:
        return self._reader.request(self.request.seq, self.route)

    def conversation(self) -> Conversation:
        return self.parse_request().conversation


@dataclass(frozen=True)
class Bill:
    requests: int
    turns: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    usd: Decimal
    estimated: bool
    cache_breaks: tuple[str, ...]
    guessed: bool = False  # some price in `usd` is not known
    embeddings: int = 0  # requests for them. Their tokens and cost are in the totals.

    def __str__(self) -> str:
        cached = f" ({self.cached_tokens:,} cached)" if self.cached_tokens else ""
        embedded = f" and {self.embeddings:,} for embeddings" if self.embeddings else ""
        line = (
            f"{counted(self.turns, 'turn')} in {counted(self.requests, 'request')}{embedded}, "
            f"{self.input_tokens:,} input{cached} and {self.output_tokens:,} output tokens, "
            f"{dollars(self.usd, self.guessed)}{' (partly estimated)' if self.estimated else ''}"
        )
        breaks = [f"the cached prefix broke at {place}" for place in self.cache_breaks[:3]]
        if more := len(self.cache_breaks[3:]):
            breaks.append(f"and it broke {counted(more, 'more time')}")
        return "\n".join([line, *breaks])


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Trace:
    def __init__(self, events: Iterable[Event] = (), name: str = "trace") -> None:
        self.name = name
        self.events: list[Event] = []
        self.exchanges: dict[int, Exchange] = {}  # by the number of the request
        self._turns: Counter[str] = Counter()
        self._items = 0
        self._reader = reading.Reader()
        for event in events:
            self.add(event)

    @property
    def header(self) -> Header:
        header = self.events[0]
        assert isinstance(header, Header)
        return header

    def add(self, event: Event) -> None:
        """Raises ValueError for an event that does not fit those before it."""
        if isinstance(event, Request):
            bodies.of_request(event)  # so that damage is found with its line
            if event.after is not None:
                self._at(event.after)
            body = self._reader.add(event)
            self._items += len(body) + sum(len(jsontext.as_list(body.get(k))) for k in event.lists)
            if self._items > limits.TRACE_ITEMS:
                raise ValueError(f"its requests hold over {limits.TRACE_ITEMS:,} messages in all")
            self.exchanges[event.seq] = Exchange(event, self._turns[event.run_id], self._reader)
        elif isinstance(event, Response):
            if event.status and not 200 <= event.status <= 999:
                raise ValueError(f"{event.status} is not an HTTP status")
            if not re.fullmatch(r"\d{1,20}(\.\d+)?(E-\d{1,3})?", str(event.cost_usd or 0)):
                raise ValueError(f"{event.cost_usd} is not a cost")
            if event.base64:
                bodies.of_response(event)
            exchange = self._at(event.request)
            exchange.response = event
            self._turns[event.run_id] += exchange.is_reply
        self.events.append(event)

    def _at(self, seq: int) -> Exchange:
        if seq not in self.exchanges:
            raise ValueError(f"it refers to request {seq}, and there is none with that seq")
        return self.exchanges[seq]

    def bill(self) -> Bill:
        asked = [each for each in self.exchanges.values() if each.is_for_model]
        answered = [(e.turn, e.response) for e in self.exchanges.values() if e.response]
        usage = sum((response.usage for _, response in answered if response.usage), Usage())
        return Bill(
            len(asked),
            self._turns.total(),
            usage.input,
            usage.cached,
            usage.output,
            sum((response.cost_usd or Decimal(0) for _, response in answered), Decimal(0)),
            usage.estimated,
            tuple(f"turn {turn}, in {r.cache_break}" for turn, r in answered if r.cache_break),
            bool(self.guesses()),
            sum(each.route.operation == "embed" for each in self.exchanges.values()),
        )

    def guesses(self) -> dict[int, str]:
        """Why a cost may be wrong, by the number of its request."""
        answered = [(each, each.response) for each in self.exchanges.values() if each.response]
        guessed = [(each, why) for each, event in answered if (why := capture.guess_of(event))]
        fetched = {
            each.parsed.ids[:1]
            for each, event in answered
            if event.usage and each.route.operation == "retrieve" and not each.parsed.is_pending
        }
        return {
            each.request.seq: why
            for each, why in guessed
            if not (each.parsed.is_pending and each.parsed.ids[:1] in fetched)
        }
