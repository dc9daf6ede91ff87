"""An exploration in the terminal, and as JSON, JUnit and a page."""

from collections.abc import Iterable
from typing import NamedTuple

from lab.checking.events import FindingConfirmed, JudgedRun, Report, SearchEvent, SearchOver
from lab.plumbing.jsontext import Object
from lab.report import junit, pages, terminal
from lab.report.entries import Tone
from lab.report.junit import TestCase
from lab.trace.format.exchanges import counted


def print_event(event: SearchEvent) -> None:
    if isinstance(event, FindingConfirmed):
        finding = event.finding
        title = finding.title + " (known)" * finding.is_known
        terminal.print_block(title, "yellow" if finding.is_known else "red", finding.lines())
    elif isinstance(event, SearchOver):
        for name in event.report.fixed:
            terminal.print_line(f"fixed: {name}", "green")
        if event.report.inconclusive:
            terminal.print_line(f"The first inconclusive run is {event.report.first_doubt}")
        terminal.print_line(event.report.tally, "bold")


def as_json(report: Report) -> Object:
    keys = ("rule", "faults", "detail", "case", "cause", "trace")
    findings = [
        {key: getattr(each, key) for key in keys} | {"known": each.is_known}
        for each in report.findings
    ]
    counts: Object = {"runs": report.runs, "inconclusive": report.inconclusive}
    return counts | {"findings": findings, "fixed": report.fixed}


def as_junit(report: Report, rules: Iterable[str]) -> bytes:
    """A test for each finding, for each rule that has none, and for each inconclusive run."""
    cases = [
        TestCase(
            e.name, "warn" if e.is_known else "fail", f"{e.faults_in_words}: {e.detail}", str(e)
        )
        for e in report.findings
    ]
    held = [rule for rule in rules if all(each.rule != rule for each in report.findings)]
    cases += [
        TestCase(rule, "pass", f"not broken in {counted(report.runs, 'run')}") for rule in held
    ]
    cases += [
        TestCase(" ".join(each.faults), "inconclusive", each.inconclusive_reason)
        for each in report.inconclusive_runs
    ]
    return junit.document("explore", cases)


class _Row(NamedTuple):
    """One kind of fault, at each step."""

    kind: str
    runs: dict[str, JudgedRun]

    @property
    def tone(self) -> Tone:
        """Of the fault's name, which stays in view when its worst cell is scrolled out of it."""
        if any(each.broken for each in self.runs.values()):
            return "bad"
        return "care" if any(each.inconclusive_reason for each in self.runs.values()) else ""


def as_page(report: Report, command: str) -> str:
    rows: dict[str, _Row] = {}
    for run in (each for each in report.tried if len(each.faults) == 1):
        ((step, (name, options)),) = run.schedule.injections
        kind = name + ", persistently" * bool(options.times)
        kind += ", at the very end" * (options.after is not None)
        rows.setdefault(kind, _Row(kind, {})).runs[str(step)] = run
    return pages.render(
        "explore.html",
        found=report,
        command=command,
        headings={step: f"turn {step}" if step.isdigit() else step for step in report.steps},
        rows=sorted(rows.values(), key=lambda row: ("bad", "care", "").index(row.tone)),
        combined=sorted((e for e in report.tried if e.faults[1:]), key=lambda e: len(e.faults)),
    )
