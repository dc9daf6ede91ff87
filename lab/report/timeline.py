"""A trace as the page lays it out: conversations, their turns, and what happened in each."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from decimal import Decimal

from lab.billing.prices import DEFAULT_PRICES
from lab.conversation import Message, Usage
from lab.errors import clip
from lab.plumbing.jsontext import canonical, loads_or
from lab.report import entries
from lab.report.entries import Entry, Tone
from lab.trace.format import events
from lab.trace.format.exchanges import Exchange, Trace
from lab.trace.matching import lineage
from lab.trace.views.request_lines import Contents, change_of

_GIST = 140  # characters
_SUPERSEDED = {"approved": "needs approval", "rejected": "needs approval"}


@dataclass(eq=False)
class Row:
    """A turn, with every attempt at it. Or, with no number, something outside any conversation."""

    id: str
    number: int | None
    gist: str = "no reply"
    is_code: bool = False  # the gist
    usage: Usage = field(default_factory=Usage)
    cost: Decimal = Decimal(0)
    is_rough: bool = False  # the cost
    entries: list[Entry] = field(default_factory=list)
    attempts: list[Exchange] = field(default_factory=list)
    answered_at: float = math.inf  # the number of the first request that goes on from it
    effects: Counter[tuple[str, str]] = field(default_factory=Counter)  # by tool and arguments
    started: set[int] = field(default_factory=set)  # the positions of calls that the harness sent

    @property
    def tokens(self) -> int:
        return self.usage.input + self.usage.output

    @property
    def badges(self) -> list[tuple[str, Tone]]:
        counts = Counter((each.badge, each.tone) for each in self.entries if each.badge)
        for (badge, _), times in list(counts.items()):
            counts[_SUPERSEDED.get(badge, ""), "care"] -= times
        return [
            (badge if times == 1 else f"{badge} ×{times}", tone)
            for (badge, tone), times in counts.items()
            if times > 0
        ]


@dataclass(eq=False)
class Section:
    """A conversation, or all that belongs to none."""

    id: str
    title: str
    about: str = ""  # its task, or the first words of its user
    origin: Row | None = None  # the turn that it was started by, or forks from
    rows: list[Row] = field(default_factory=list)
    sent: tuple[Message, ...] = ()  # in its latest request
    models: list[str] = field(default_factory=list)  # that it asked, with each change

    @property
    def cost(self) -> Decimal:
        return sum((row.cost for row in self.rows), Decimal(0))

    @property
    def is_rough(self) -> bool:
        return any(row.is_rough for row in self.rows)

    def turn(self, number: int) -> Row:
        if not self.rows or self.rows[-1].number != number:
            prefix = "" if self.id == "c1" else f"{self.id}-"
            self.rows.append(Row(f"{prefix}turn-{number}", number))
        return self.rows[-1]


def _gist(text: str) -> str:
    return clip(" ".join(clip(text, 10 * _GIST).split()), _GIST)


def _signature(call: Entry) -> str:
    arguments = ", ".join(f"{key}: {value}" for key, value in call.fields)
    return f"{call.name}({arguments or call.text.removeprefix('{}')})"


def _arguments(text: str) -> str:
    return canonical(loads_or(text.strip() or "{}", text))


class Timeline:
    """Reads the events once and in order, which is the cheap way to get their requests."""

    def __init__(self, trace: Trace) -> None:
        self.conversations: list[Section] = []
        self.others = Section("other", "Other requests")
        self.has_default_prices = False
        self._trace, self._guesses, self._contents = trace, trace.guesses(), Contents()
        self._places: dict[int, tuple[Section, Row]] = {}  # by the number of a request
        self._runs: dict[str, Section] = {}
        self._turns: Counter[str] = Counter()  # that each run has taken
        self._writes: set[tuple[str, str]] = set()  # a run and a tool
        self._tools: dict[tuple[str, str], str] = {}  # by conversation and the id of a call
        self._latest: dict[Section, Row] = {}  # the turn with the latest reply
        self._calls: defaultdict[str, list[tuple[str, Section, Row]]] = defaultdict(list)
        self._is_harness = any(isinstance(each, events.RunStarted) for each in trace.events[:2])
        if not self._is_harness:
            self._follow_lineage()
        for event in trace.events[1:]:
            self._add(event)

    @property
    def sections(self) -> list[Section]:
        return [each for each in (*self.conversations, self.others) if each.rows]

    def _open(self, title: str, about: str, origin: Row | None) -> Section:
        section = Section(f"c{len(self.conversations) + 1}", title, _gist(about), origin)
        self.conversations.append(section)
        return section

    def _follow_lineage(self) -> None:
        rows: dict[lineage.Node | None, Row] = {}
        _return_failures(nodes := lineage.nodes(self._trace))
        for count, thread in enumerate(lineage.threads(nodes), 1):
            first = thread[0]
            origin = rows.get(first.parent)
            about = first.last if origin else first.opening[1] or first.last
            section = self._open(f"Conversation {count}", about, origin)
            for node in thread:
                before = rows.get(node.parent)
                rows[node] = section.turn((before.number or 0) + 1 if before else 0)
                if before:
                    before.answered_at = min(before.answered_at, node.attempts[0].request.seq)
                for attempt in node.attempts:
                    self._places[attempt.request.seq] = section, rows[node]

    def _aside(self, event: events.Event, gist: str) -> Row:
        self.others.rows.append(Row(f"event-{event.seq}", None, _gist(gist), is_code=True))
        return self.others.rows[-1]

    def _add(self, event: events.Event) -> None:
        if isinstance(event, events.Request):
            self._request(self._trace.exchanges[event.seq])
        elif isinstance(event, events.Response):
            self._response(self._trace.exchanges[event.request], event)
        elif isinstance(event, events.McpCall):
            self._effect(event)
        elif isinstance(event, events.RunStarted):
            self._start(event)
        else:
            self._step(event)

    def _current(self, run_id: str) -> Row | None:
        section = self._runs.get(run_id)
        if section is None:
            return None
        return section.rows[-1] if section.rows else section.turn(0)

    def _start(self, event: events.RunStarted) -> None:
        origin = self._current(event.parent) if event.parent else None
        name = event.run_id.replace(self._trace.header.run_id, "r0", 1)
        section = self._open(f"Sub-agent {name}" if origin else "The run", event.task, origin)
        self._runs[event.run_id] = section
        self._writes |= {(event.run_id, t.name) for t in event.tools if t.effect != "read"}
        if origin:
            started = Entry("started", remark=section.title, link=section.id, badge="sub-agent")
            origin.entries.append(started)

    def _step(self, event: events.Event) -> None:
        row = self._current(event.run_id) or self._aside(event, event.type)
        self._turns[event.run_id] += isinstance(event, events.Turn)
        if not isinstance(event, events.CallEvent):
            row.entries += entries.of_run_event(event)
            return
        entry = entries.of_call_event(event, (event.run_id, event.name) in self._writes)
        if isinstance(event, events.ToolStart):
            if (event.run_id, event.name) in self._writes and event.position in row.started:
                entry = entry._replace(tone="care", badge=f"{event.name} sent again")
            row.started.add(event.position)
        elif isinstance(event, events.Question):
            row.started.discard(event.position)
        has_just_started = row.entries[-1:] == [Entry("tool", event.name, "started")]
        if isinstance(event, events.ToolResult) and has_just_started:
            row.entries.pop()  # the result says as much
        row.entries.append(entry)

    def _request(self, exchange: Exchange) -> None:
        request = exchange.request
        if run := self._runs.get(request.run_id):
            self._places[request.seq] = run, run.turn(self._turns[request.run_id])
        elif request.seq not in self._places:
            row = self._aside(request, f"{request.method} {request.path}")
            self._places[request.seq] = self.others, row
        section, row = self._places[request.seq]
        # The harness's own events say what each later request adds.
        if section is not self.others and not (self._is_harness and section.sent):
            self._messages(section, row, exchange)
        row.entries.append(entries.of_request(exchange, _attempt(row, request)))
        row.attempts.append(exchange)
        if exchange.response is None:
            remark = "the trace holds no response"
            row.entries.append(Entry("response", remark=remark, tone="care", badge="no response"))

    def _messages(self, section: Section, row: Row, exchange: Exchange) -> None:
        """Those that the conversation has not held before."""
        request = exchange.parse_request()
        old, new = section.sent, request.conversation.messages
        if not (old or self._is_harness) and section.origin and section.origin.attempts:
            old = section.origin.attempts[-1].conversation().messages
        if (request.previous_id or request.stored_in) and not row.attempts:
            old = ()
        section.sent = new
        if (model := request.conversation.model) and section.models[-1:] != [model]:
            row.entries += [Entry("model", model, badge="another model")] * bool(section.models)
            section.models.append(model)
        change = change_of(old, new, False, self._contents)
        if change.is_rewritten:
            remark = f"rewritten from message {change.same}, and now {len(new):,} long"
            row.entries.append(Entry("history", remark=remark))
        for message in change.shown:
            tool = message.name or self._tools.get((section.id, message.call_id), "")
            row.entries += entries.of_message(message, tool)

    def _response(self, exchange: Exchange, event: events.Response) -> None:
        section, row = self._places[event.request]
        added = list(entries.of_response(exchange, event))
        row.entries += added
        row.usage += event.usage or Usage()
        row.cost += event.cost_usd or 0
        why = self._guesses.get(event.request)
        if why and why not in event.notes:
            row.entries.append(Entry("price", remark=why))
        is_default = bool(
            event.cost_usd
            and event.usage
            and self._trace.header.source != "record"
            and event.cost_usd == DEFAULT_PRICES.cost(event.usage)
        )
        self.has_default_prices |= is_default
        row.is_rough |= bool(why) or is_default or row.usage.estimated
        if section is self.others:
            return
        reply = exchange.parsed.reply
        calls = " · ".join(_signature(each) for each in added if each.label == "call")
        remark = next((each.remark for each in added if each.remark), "no text")
        row.gist, row.is_code = _gist(calls or reply.text or remark), bool(calls)
        self._latest[section] = row
        for call in reply.calls:
            self._tools[section.id, call.id] = call.name if call.id else ""
            self._calls[_arguments(call.arguments)].append((call.name, section, row))

    def _effect(self, event: events.McpCall) -> None:
        """Goes in the turn whose reply has this call. A client may put a prefix before its name."""
        added, key = list(entries.of_mcp_call(event)), (event.name, _arguments(event.arguments))
        calls = self._calls[key[1]]
        calls[:] = [each for each in calls if self._latest[each[1]] is each[2]]
        rows = [row for name, _, row in reversed(calls) if name.endswith(event.name)]
        rows = [row for row in rows if row.answered_at > event.seq] or rows
        # Where several made the same call, each gets one before any gets two, and the one that
        # sends its result back first comes first.
        row = min(rows, key=lambda row: (row.effects[key], row.answered_at), default=None)
        if len(set(rows)) > 1:
            added.append(Entry("note", remark="it may be another conversation's, with this call"))
        row = row or self._aside(event, _signature(added[0]))
        row.effects[key] += not event.fault
        row.entries += added


def _is_retry(failed: Exchange, later: Exchange) -> bool:
    """Whether it can be one, by when it came and by the count of retries that some SDKs send."""
    sent, response = later.request, failed.response
    is_early = response is not None and response.status >= 400 and sent.seq < response.seq
    return not is_early and sent.headers.get("x-stainless-retry-count") != "0"


def _return_failures(nodes: list[lineage.Node]) -> None:
    """Of two conversations that open alike, one's first try looks like the other's retry."""
    later: dict[int, list[lineage.Node]] = {}  # by the digest of their messages
    for node in reversed(nodes):
        twins, attempts = later.setdefault(node.digest, []), node.attempts
        at = next((i for i in range(1, len(attempts)) if not _is_retry(*attempts[i - 1 :][:2])), 0)
        fitting = (e for e in reversed(twins) if _is_retry(attempts[at - 1], e.attempts[0]))
        if at and (twin := next(fitting, None)):
            twin.attempts[:0], node.attempts = attempts[:at], attempts[at:]
        twins.append(node)


def _attempt(row: Row, request: events.Request) -> str:
    """Which attempt this is, and how long the agent waited before it."""
    if not row.attempts:
        return ""
    words, before = f"attempt {len(row.attempts) + 1}", row.attempts[-1].response
    if row.entries[-1].label == "resumed":
        return f"{words}, the first since the resume"
    if before is None or before.seq > request.seq:
        return words
    if before.time is not None and request.time is not None:
        return f"{words}, after a wait of {request.time - before.time:.2f} s"
    if "retry-after" in before.headers and not any(e.label == "retry" for e in row.entries):
        return f"{words}; this trace holds no times, so the wait is not known"
    return words
