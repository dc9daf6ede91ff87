"""An exploration in the terminal, and as JSON, JUnit and a page."""

from collections import Counter
from collections.abc import Iterable
from difflib import SequenceMatcher
from typing import NamedTuple

from lab.checking.events import (
    CaseVerdict,
    FindingConfirmed,
    JudgedRun,
    Report,
    SearchEvent,
    SearchOver,
)
from lab.checking.explore import schedules
from lab.checking.findings import Finding
from lab.checking.ledger import Line
from lab.errors import clip
from lab.plumbing.jsontext import Object
from lab.report import junit, pages, terminal
from lab.report.junit import TestCase
from lab.script.faults import Fault
from lab.trace.format.exchanges import counted


def print_event(event: SearchEvent) -> None:
    if isinstance(event, FindingConfirmed):
        finding = event.finding
        label = " (known)" if finding.is_known else " (warning)" * (finding.verdict == "warn")
        terminal.print_block(finding.title + label, "yellow" if label else "red", finding.lines())
    elif isinstance(event, CaseVerdict) and event.exit != 3:
        terminal.print_line(f"{event.file}: {event.reason}", "red" if event.exit else "green")
    elif isinstance(event, SearchOver) and event.report.cases:
        for line in event.report.watch_lines:
            terminal.print_line(line)
        counts = Counter(each.exit for each in event.report.cases)
        tally = f"{counts[0]} fixed, {counts[1]} failing, {counts[3]} stale or inconclusive"
        terminal.print_line(f"{counted(len(event.report.cases), 'case')}: {tally}", "bold")
    elif isinstance(event, SearchOver):
        _print_summary(event.report)


def _print_summary(report: Report) -> None:
    for each in report.findings:
        if each.case and not each.is_known:
            shown = f" (shown by {counted(len(each.shown_by), 'fault')})" * bool(each.shown_by)
            terminal.print_line(f"Commit {each.case}{shown}")
    for name in report.fixed:
        terminal.print_line(f"fixed: {name}", "green")
    for line in report.watch_lines:
        terminal.print_line(line)
    if report.inconclusive:
        terminal.print_line(f"The first inconclusive run is {report.first_doubt}")
    if report.not_tried:
        terminal.print_line(
            f"It was stopped early. Not tried: {clip(', '.join(report.not_tried), 200)}"
        )
    terminal.print_line(report.tally, "bold")


def as_json(report: Report) -> Object:
    def entry(finding: Finding) -> Object:
        keys = ("rule", "faults", "detail", "case", "cause", "trace", "shown_by")
        return {key: getattr(finding, key) for key in keys} | {"known": finding.is_known}

    document: Object = {
        "runs": report.runs,
        "inconclusive": report.inconclusive,
        "findings": list(map(entry, report.findings)),
        "warnings": list(map(entry, report.warnings)),
        "fixed": report.fixed,
        "not_tried": report.not_tried,
        "watched": report.watched,
        "not_watched": report.not_watched,
    }
    return document | {"cases": [e._asdict() for e in report.cases]} if report.cases else document


def as_junit(report: Report, rules: Iterable[str], fails_on_warnings: bool) -> bytes:
    """A test for each finding, for each rule that has none, and for each inconclusive run."""
    if report.cases:
        details = {each.case: str(each) for each in report.findings}
        tests = [
            TestCase(e.file, "fail" if e.exit else "pass", e.reason, details.get(e.file, ""))
            for e in report.cases
        ]
        return junit.document("explore", tests)
    cases = [
        TestCase(
            each.name,
            "warn" if each.is_known else "fail" if fails_on_warnings else each.verdict,
            f"{each.faults_in_words}: {each.detail}",
            str(each),
        )
        for each in (*report.findings, *report.warnings)
    ]
    cases += [
        TestCase(each, "skipped", "the search was stopped early") for each in report.not_tried
    ]
    cases += [
        TestCase(f"watch {name}", "skipped" if why else "pass", why or "it was watched")
        for name, why in report.tools.items()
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


class _Block(NamedTuple):
    """Lines of the two runs that stand side by side. Each has its number in its own run."""

    is_same: bool
    now: list[tuple[int, Line]]
    usual: list[tuple[int, Line]]


def _blocks(finding: Finding) -> list[_Block]:
    """The first is what the runs share before they part, so the second is the first difference."""
    at, runs = finding.parts_at, (finding.story, finding.usual_story)
    now, usual = (list(enumerate(each, 1)) for each in runs)
    rest = SequenceMatcher(None, runs[0][at:], runs[1][at:], autojunk=False).get_opcodes()
    return [_Block(True, now[:at], usual[:at])] + [
        _Block(change == "equal", now[at + a : at + b], usual[at + c : at + d])
        for change, a, b, c, d in rest
    ]


def as_page(report: Report, command: str) -> str:
    families: dict[str, dict[str, list[JudgedRun]]] = {each: {} for each in schedules.FAMILIES}
    order = {step: index for index, step in enumerate(report.steps)}
    singles = (each for each in report.tried if len(each.faults) == 1)
    for run in sorted(singles, key=lambda e: order.get(str(e.schedule.injections[0].step), -1)):
        fault = run.schedule.injections[0].fault
        kind = " with ".join(fault.names) + f" {fault.options.to or ''}".rstrip()
        kind += ", persistently" * (fault.options.times == "always")
        kind += ", at the very end" * (fault.options.after is not None)
        families[fault.family].setdefault(kind, []).append(run)
    met = {name for run in report.tried for e in run.schedule.injections for name in e.fault.names}
    return pages.render(
        "explore.html",
        found=report,
        command=command,
        blocks_of=_blocks,
        families=families,
        combined=sorted((e for e in report.tried if e.faults[1:]), key=lambda e: len(e.faults)),
        never_met=[Fault(name) for name in schedules.NAMES if name not in met],
    )
