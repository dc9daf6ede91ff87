"""An audit in the terminal, and as JSON, JUnit and a page."""

from collections import Counter
from pathlib import Path
from typing import get_args

from lab.checking.events import Report, SearchEvent, SearchOver
from lab.checking.findings import Verdict
from lab.plumbing.jsontext import Object
from lab.report import junit, pages, terminal
from lab.report.timeline import Timeline
from lab.trace.format import files

_COLOURS = {"pass": "green", "warn": "yellow", "fail": "bold red", "inconclusive": "cyan"}
_WORST_FIRST = ("fail", "warn", "inconclusive", "pass", "skipped")
_KEYS = ("name", "verdict", "detail", "trace", "advice", "reproduce", "output")


def _tally(report: Report) -> str:
    counts = Counter(each.verdict for each in report.findings)
    return ", ".join(f"{counts[each]} {each}" for each in get_args(Verdict) if counts[each])


def _against_the_baseline(report: Report) -> dict[str, list[str]]:
    return {"known": sorted(e.name for e in report.findings if e.is_known), "fixed": report.fixed}


def print_event(event: SearchEvent) -> None:
    if not isinstance(event, SearchOver):
        return
    styled = [(each, _COLOURS.get(each.verdict, "dim")) for each in event.report.findings]
    terminal.print_columns(
        [(style, each.verdict, each.name, each.detail) for each, style in styled]
    )
    for each, style in styled:
        if each.advice:
            lines = {"Fix": each.advice, "Agent": each.output[-2000:] * (each.name == "control")}
            lines |= (
                {"See": f"lab show {each.trace}", "Again": each.reproduce} if each.trace else {}
            )
            terminal.print_block(each.name, style, {k: text for k, text in lines.items() if text})
    terminal.print_line(_tally(event.report), "bold")
    for label, names in _against_the_baseline(event.report).items():
        if names:
            terminal.print_line(f"{label}: {', '.join(names)}")


def as_json(report: Report, has_baseline: bool) -> Object:
    probes = [{key: getattr(each, key) for key in _KEYS} for each in report.findings]
    return {"probes": probes, **(_against_the_baseline(report) if has_baseline else {})}


def as_junit(report: Report) -> bytes:
    cases = [
        junit.TestCase(
            each.name,
            "warn" if each.is_known else each.verdict,
            each.detail,
            "\n".join(filter(None, [each.advice, each.trace, each.reproduce, each.output])),
        )
        for each in report.findings
    ]
    return junit.document("audit", cases)


def as_page(report: Report, command: str) -> str:
    evidence = {}
    for each in report.findings:
        if each.trace:
            sections = Timeline(files.read(Path(each.trace))).sections
            evidence[each.name] = [(section, row) for section in sections for row in section.rows]
    return pages.render(
        "audit.html",
        findings=sorted(report.findings, key=lambda e: (_WORST_FIRST.index(e.verdict), e.is_known)),
        **_against_the_baseline(report),
        command=command,
        tally=_tally(report),
        evidence=evidence,
    )
