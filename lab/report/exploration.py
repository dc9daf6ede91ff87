"""What an exploration found."""

from dataclasses import dataclass, field

from lab.plumbing.jsontext import Object
from lab.report import scorecard
from lab.trace.format.events import Event
from lab.trace.format.exchanges import counted


@dataclass
class Finding:
    """One bug, with the least schedule that shows it."""

    rule: str
    faults: list[str]
    detail: str  # what the agent did
    case: str | None = None  # the file that keeps it
    cause: str = ""
    done: str = ""  # what was done to the agent
    advice: str = ""
    schedules: int = 1  # least ones that show it
    reproduce: str = ""
    trace: str | None = None
    is_known: bool = False  # it is in the baseline
    is_wider: bool = False  # the baseline has it, but not for this sort of fault
    sorts: list[str] = field(default_factory=list, repr=False)  # of the faults that show it alone
    output: str = field(default="", repr=False)
    events: list[Event] = field(default_factory=list, repr=False)

    @property
    def name(self) -> str:
        return f"{self.rule}: {self.cause}"

    def lines(self) -> dict[str, str]:
        more = (
            f" {counted(self.schedules - 1, 'other schedule')} did so too."
            if self.schedules > 1
            else ""
        )
        if self.is_wider:
            more += " The baseline knows this only for other faults, so it may be another bug."
        lines = {
            "Fault": self.done,
            "Agent": f"{self.detail.removesuffix('.')}.{more}",
            "Fix": self.advice,
            "See": f"lab show {self.trace}" if self.trace else "",
            "Again": self.reproduce,
        }
        return {label: text for label, text in lines.items() if text}

    def __str__(self) -> str:
        return "\n".join(
            [self.name, *(f"  {label}: {text}" for label, text in self.lines().items())]
        )


@dataclass(frozen=True)
class Run:
    faults: list[str]
    broken: list[str]  # rules
    doubt: str  # why it is inconclusive


@dataclass
class Exploration:
    runs: int
    inconclusive: int
    findings: list[Finding]
    steps: list[str] = field(repr=False)
    tried: list[Run] = field(repr=False)
    fixed: list[str] = field(default_factory=list)  # in the baseline, and not found

    @property
    def tally(self) -> str:
        known = sum(each.is_known for each in self.findings)
        found = counted(len(self.findings), "finding") + (f" ({known} known)" if known else "")
        tried = f"{counted(self.runs, 'run')} over {counted(len(self.steps), 'step')}"
        return f"{tried}: {found}, {self.inconclusive:,} inconclusive"

    @property
    def first_doubt(self) -> str:
        return next(
            (f"{' '.join(each.faults)}: {each.doubt}" for each in self.tried if each.doubt), ""
        )

    def as_json(self) -> Object:
        findings = [
            {
                key: getattr(each, key)
                for key in ("rule", "faults", "detail", "case", "cause", "trace")
            }
            | {"known": each.is_known}
            for each in self.findings
        ]
        return {
            "runs": self.runs,
            "inconclusive": self.inconclusive,
            "findings": findings,
            "fixed": self.fixed,
        }

    def junit(self, rules: list[str]) -> bytes:
        """A test for each finding, one for each rule that has none, and one for the doubts."""
        cases = [
            scorecard.Finding(
                each.name,
                "warn" if each.is_known else "fail",
                f"{each.done}: {each.detail}",
                each.trace,
                each.advice,
                each.reproduce,
            )
            for each in self.findings
        ]
        held = [rule for rule in rules if all(each.rule != rule for each in self.findings)]
        cases += [
            scorecard.Finding(rule, "pass", f"not broken in {counted(self.runs, 'run')}")
            for rule in held
        ]
        cases += [
            scorecard.Finding(" ".join(each.faults), "inconclusive", each.doubt)
            for each in self.tried
            if each.doubt
        ]
        return scorecard.junit(cases, "explore")
