"""Self-contained web pages. Jinja escapes all text, and the page's policy forbids every request."""

import base64
import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import msgspec

from lab.billing.prices import DEFAULT_PRICES, dollars
from lab.plumbing.jsontext import encode
from lab.report import charts
from lab.report.table import Table
from lab.report.timeline import Section, Timeline
from lab.trace.format import events
from lab.trace.format.exchanges import Trace, counted
from lab.trace.views import summary, tool_calls

_TEMPLATES = Path(__file__).with_name("templates")
_KEPT_CHARACTERS, _KEPT_LINES = 500, 8  # at each end of a long text
_LEAST_CHARTED = 3  # turns


class _Folded(NamedTuple):
    start: str
    middle: str  # shown only when asked for
    end: str


def _folded(text: str) -> _Folded:
    text = text.replace("\r\n", "\n").removesuffix("\n")
    if len(text) <= 3 * _KEPT_CHARACTERS and text.count("\n") <= 3 * _KEPT_LINES:
        return _Folded(text, "", "")
    start = "".join(text[:_KEPT_CHARACTERS].splitlines(keepends=True)[:_KEPT_LINES])
    end = "".join(text[-_KEPT_CHARACTERS:].splitlines(keepends=True)[-_KEPT_LINES:])
    # Part of a line reads as all of it, so fold between lines unless that leaves little to see.
    if (cut := start.rfind("\n") + 1) > len(start) // 2:
        start = start[:cut]
    if text[-len(end) - 1] != "\n" and (cut := end.find("\n") + 1) < len(end) // 2:
        end = end[cut:]
    return _Folded(start, text[len(start) : -len(end)], end)


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: summary.printable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "counted": counted,
        "dollars": dollars,
        "folded": _folded,
        "thousands": "{:,}".format,
    }
    script = (_TEMPLATES / "page.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template(template).render(script=script, script_digest=digest, **values)


def _requests(trace: Trace) -> dict[int, object]:
    """Each request as the trace has it, as changes to an earlier one. page.js applies them.

    Values are JSON text, since JavaScript would round a large number and reorder keys.
    """

    def text(value: object) -> str:
        return msgspec.json.format(encode(value)).decode()

    def changes(request: events.Request) -> object:
        lists = [
            (key, [text(each.new) if isinstance(each, events.New) else each for each in pieces])
            for key, pieces in request.lists.items()
        ]
        fields = [(key, text(value)) for key, value in request.body.items()]
        return request.after, request.keys, fields, lists

    return {seq: changes(each.request) for seq, each in trace.exchanges.items()}


def _charts(section: Section) -> list[charts.Chart]:
    rows = [row for row in section.rows if row.number is not None]
    if len(rows) < _LEAST_CHARTED:
        return []
    numbers = [row.number or 0 for row in rows]
    tokens = list(zip(numbers, (row.tokens for row in rows), strict=True))
    so_far = map(float, itertools.accumulate(row.cost for row in rows))
    title = "Cost so far, roughly" if section.is_rough else "Cost so far"
    return [
        charts.chart("Tokens per turn", "turn", tokens, "{:,.0f}", bars=True),
        charts.chart(title, "turn", list(zip(numbers, so_far, strict=True)), "${:f}"),
    ]


def trace_page(trace: Trace) -> str:
    timeline, last = Timeline(trace), trace.events[-1]
    has_stopped = isinstance(last, events.RunStopped) and last.run_id == trace.header.run_id
    return render(
        "trace.html",
        name=Path(trace.name).name,
        header=trace.header,
        started=next((e for e in trace.events if isinstance(e, events.RunStarted)), None),
        stopped=last if has_stopped else None,
        bill=trace.bill(),
        guesses=list(dict.fromkeys(trace.guesses().values())),
        default_prices=DEFAULT_PRICES if timeline.has_default_prices else None,
        tools=tool_calls.outcomes(trace),
        sections=timeline.sections,
        notable=[
            (section, row, badges)
            for section in timeline.sections
            for row in section.rows
            if (badges := [each for each in row.badges if each[1] in ("bad", "care")])
        ],
        charts_of=_charts,
        requests=_requests(trace),
    )


def tables_page(tables: Sequence[Table]) -> str:
    return render("tables.html", tables=tables, prices=DEFAULT_PRICES)
