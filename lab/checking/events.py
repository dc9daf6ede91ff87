"""What a search yields as it goes. The terminal, the files and every report consume these."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lab.checking.findings import Finding
from lab.script.schedule import Schedule
from lab.trace.format.exchanges import counted


@dataclass
class JudgedRun:
    schedule: Schedule
    findings: list[Finding]  # with those that are inconclusive
    lab_error: str = ""
    unfired: list[str] = field(default_factory=list)
    failed_resume: str = ""  # how it ended, if it neither took a step nor finished

    @property
    def faults(self) -> list[str]:
        return self.schedule.written

    @property
    def broken(self) -> list[Finding]:
        return [each for each in self.findings if each.verdict in ("fail", "warn")]

    @property
    def is_settled(self) -> bool:
        return bool(self.broken) or not self.inconclusive_reason

    @property
    def inconclusive_reason(self) -> str:
        unsure = (each.detail for each in self.findings if each.verdict == "inconclusive")
        has_failed = any(each.verdict == "fail" for each in self.findings)
        return "" if has_failed else self.lab_error or next(unsure, "")


class CaseVerdict(NamedTuple):
    file: str
    exit: int  # 0, 1 or 3
    reason: str


@dataclass
class Report:
    """What a search found. `llm.explore` gives one."""

    findings: list[Finding]
    steps: list[str] = field(default_factory=list, repr=False)  # of the reference run
    tried: list[JudgedRun] = field(default_factory=list, repr=False)
    fixed: list[str] = field(default_factory=list)  # in the baseline, and no longer found
    warnings: list[Finding] = field(default_factory=list)
    not_tried: list[str] = field(default_factory=list, repr=False)  # if it was stopped early
    tools: dict[str, str] = field(default_factory=dict, repr=False)  # why each is not watched
    cases: list[CaseVerdict] = field(default_factory=list, repr=False)

    @property
    def runs(self) -> int:
        return len(self.tried)

    @property
    def watched(self) -> list[str]:
        return [name for name, reason in self.tools.items() if not reason]

    @property
    def not_watched(self) -> dict[str, str]:
        return {name: reason for name, reason in self.tools.items() if reason}

    @property
    def watch_lines(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.not_watched.items():
            by_reason.setdefault(reason, []).append(name)
        lines = [f"Not watched: {', '.join(names)} ({why})" for why, names in by_reason.items()]
        return [f"Watched: {', '.join(self.watched)}", *lines] if self.watched else lines

    @property
    def inconclusive_runs(self) -> list[JudgedRun]:
        return [each for each in self.tried if each.inconclusive_reason]

    @property
    def inconclusive(self) -> int:
        return len(self.inconclusive_runs)

    @property
    def first_doubt(self) -> str:
        first = self.inconclusive_runs[:1]
        return "".join(f"{' '.join(each.faults)}: {each.inconclusive_reason}" for each in first)

    @property
    def tally(self) -> str:
        known = sum(each.is_known for each in self.findings)
        found = counted(len(self.findings), "finding") + (f" ({known} known)" if known else "")
        tried = counted(self.runs, "run") + f" over {counted(len(self.steps), 'step')}" * bool(
            self.steps
        )
        found += f", {counted(len(self.warnings), 'warning')}" if self.warnings else ""
        left = f", {len(self.not_tried):,} not tried" if self.not_tried else ""
        return f"{tried}: {found}, {self.inconclusive:,} inconclusive{left}"


class Notice(NamedTuple):
    """Something that the user should know, and that is no finding."""

    text: str


class RunEnded(NamedTuple):
    done: int
    planned: int


class FindingConfirmed(NamedTuple):
    finding: Finding


class SearchOver(NamedTuple):
    report: Report


SearchEvent = CaseVerdict | Notice | RunEnded | FindingConfirmed | SearchOver
