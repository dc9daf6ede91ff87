"""Self-contained web pages. Jinja escapes all text, and the page's policy forbids every request."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

import jinja2
import msgspec

from lab.billing.prices import dollars
from lab.errors import clip
from lab.jsontext import encode
from lab.report import charts
from lab.report.scorecard import Finding, tally
from lab.report.table import Table
from lab.trace import capture, events, files, summary
from lab.trace.exchanges import Exchange, Trace

_TEMPLATES = Path(__file__).with_name("templates")
_NOTABLE = {
    events.Retry: "retry",
    events.ApprovalRequired: "approval",
    events.ToolFailure: "tool error",
    events.Compaction: "compaction",
    events.Check: "checks",
    events.Cancel: "cancelled",
    events.Resume: "resumed",
}


def _render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: summary.printable(value) if type(value) is str else value,
    )
    environment.filters |= {"dollars": dollars, "thousands": "{:,}".format}
    script = (_TEMPLATES / "trace.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template(template).render(script=script, script_digest=digest, **values)


@dataclass
class _Turn:
    number: int
    child: str  # empty for the run itself
    gist: str = "no reply"
    tokens: int = 0
    cost: Decimal = Decimal(0)
    is_guess: bool = False
    badges: dict[str, None] = field(default_factory=dict)
    entries: list[tuple[str, str, int | None]] = field(default_factory=list)  # kind, text, request


def _said(exchange: Exchange) -> str:
    reply = exchange.parsed.reply
    return "\n".join(filter(None, [reply.text, *(f"{c.name} {c.arguments}" for c in reply.calls)]))


def _turns(trace: Trace) -> list[_Turn]:
    turns: dict[tuple[str, int], _Turn] = {}
    latest: dict[str, _Turn] = {}
    root, guesses = trace.header.run_id, trace.guesses()
    for event, words in summary.lines(trace, lambda text: clip(text, 400)):
        if isinstance(event, events.Request | events.Response):
            exchange = trace.exchanges[
                event.request if isinstance(event, events.Response) else event.seq
            ]
            child = "" if event.run_id == root else event.run_id.replace(root, "r0", 1)
            key = (event.run_id, exchange.turn)
            turn = latest[event.run_id] = turns.setdefault(key, _Turn(exchange.turn, child))
            words = words.partition(": ")[2]
            if isinstance(event, events.Request):
                turn.entries.append(("request", words, event.seq))
            else:
                _add_response(turn, exchange, event, words)
                if why := guesses.get(event.request):
                    turn.is_guess = True
                    turn.entries.append(("price", why, None))
        elif event.run_id in latest and not isinstance(event, events.Turn):
            turn = latest[event.run_id]
            turn.entries.append((event.type.replace("_", " "), summary.describe(event, str), None))
            if type(event) in _NOTABLE:
                turn.badges[_NOTABLE[type(event)]] = None
    return list(turns.values())


def _add_response(turn: _Turn, exchange: Exchange, event: events.Response, words: str) -> None:
    is_plain = exchange.is_reply and exchange.parsed.reply.finish == "stop"
    text = (is_plain and _said(exchange)) or words
    turn.entries.append(("reply", text, None))
    notes = [
        *event.notes,
        *([f"the cached prefix broke in {event.cache_break}"] if event.cache_break else []),
    ]
    turn.entries += [("note", note, None) for note in notes]
    turn.gist = clip(" ".join(text.split()), 140)
    turn.tokens += event.usage.input + event.usage.output if event.usage else 0
    turn.cost += event.cost_usd or 0
    if exchange.fault or not (exchange.is_reply or exchange.is_negotiation):
        turn.badges[event.headers.get(capture.FAULT_HEADER) or f"error {event.status}"] = None


def _requests(trace: Trace) -> dict[str, object]:
    """Every request as slices of one pool of JSON texts, so that a page grows as its trace."""
    pool: list[str] = []
    places: dict[int, int] = {}

    def place(value: object) -> int:
        if id(value) not in places:
            places[id(value)] = len(pool)
            pool.append(msgspec.json.format(encode(value)).decode())
        return places[id(value)]

    def slices(items: list[object]) -> list[list[int]]:
        runs: list[list[int]] = []
        for index in map(place, items):
            if runs and runs[-1][1] == index:
                runs[-1][1] += 1
            else:
                runs.append([index, index + 1])
        return runs

    bodies = {
        seq: [
            [
                key,
                slices(value)
                if key in each.request.lists and isinstance(value, list)
                else place(value),
            ]
            for key, value in each.body.items()
        ]
        for seq, each in trace.exchanges.items()
    }
    return {"pool": pool, "bodies": bodies}


def trace_page(trace: Trace) -> str:
    turns = _turns(trace)
    stops = [
        e
        for e in trace.events
        if isinstance(e, events.RunStopped) and e.run_id == trace.header.run_id
    ]
    started = next((e for e in trace.events if isinstance(e, events.RunStarted)), None)
    stopped = stops[-1] if stops and stops[-1] is trace.events[-1] else None
    bill = trace.bill()
    so_far, costs = Decimal(0), []
    for index, turn in enumerate(turns):
        so_far += turn.cost
        costs.append((float(index), float(so_far)))
    tokens = [(float(index), float(turn.tokens)) for index, turn in enumerate(turns)]
    return _render(
        "trace.html",
        name=Path(trace.name).name,
        header=trace.header,
        started=started,
        stopped=stopped,
        bill=bill,
        turns=turns,
        requests=_requests(trace),
        charts=[
            charts.chart("Tokens per turn", "turn", tokens, "{:,.0f}", bars=True),
            charts.chart(
                "Cost so far, a guess" if bill.guessed else "Cost so far", "turn", costs, "${:g}"
            ),
        ],
    )


def tables_page(tables: Sequence[Table]) -> str:
    return _render("tables.html", tables=tables)


def audit_page(findings: Sequence[Finding], command: str) -> str:
    evidence = {}
    for each in findings:
        if each.trace:
            lines = list(summary.lines(files.read(Path(each.trace)), lambda text: clip(text, 300)))
            shown = [f"{line.event.type}: {line.text}" for line in lines[:12]]
            evidence[each.name] = shown + (
                [f"and {len(lines) - 12} more events"] if lines[12:] else []
            )
    return _render(
        "audit.html",
        findings=findings,
        command=command,
        tally=tally(findings),
        evidence=evidence,
    )
