"""A finding: what a rule or a probe says of an agent. Its identity is data, and words follow."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lab.checking import story
from lab.checking.ledger import Line
from lab.trace.format.events import Event

Verdict = Literal["pass", "warn", "fail", "inconclusive", "skipped"]


class Cause(NamedTuple):
    """One way of breaking a rule. Files hold its code, so the words can change."""

    code: str
    words: str = ""
    released_words: str = ""  # if others were released: format 1 baselines and `--json` hold them


class Identity(NamedTuple):
    """The same for all the schedules that show one bug."""

    rule: str
    code: str
    subject: str


@dataclass
class Finding:
    verdict: Verdict
    detail: str  # what the agent did
    kind: Cause = Cause("")
    subject: str = ""  # the tool, or the API's error
    rule: str = ""  # or the probe
    advice: str = ""
    faults: list[str] = field(default_factory=list)  # the least schedule that shows it
    faults_in_words: str = ""
    shown_by: list[str] = field(default_factory=list)  # every single fault that does
    schedules: list[list[str]] = field(default_factory=list, repr=False)  # one for each kind
    case: str | None = None  # the file that keeps it
    trace: str | None = None
    reproduce: str = ""
    is_known: bool = False  # it is in the baseline
    added_later: bool = False  # no release that wrote baselines of format 1 could find it
    note: str = ""
    output: str = field(default="", repr=False)  # what the agent printed
    traceback: str = field(default="", repr=False)
    story: list[Line] = field(default_factory=list, repr=False)  # of the run that failed
    usual_story: list[Line] = field(default_factory=list, repr=False)  # of the reference run
    events: list[Event] = field(default_factory=list, repr=False)

    @property
    def identity(self) -> Identity:
        return Identity(self.rule, self.kind.code, self.subject)

    @property
    def cause(self) -> str:
        return _joined(self.kind.released_words or self.kind.words, self.subject)

    @property
    def name(self) -> str:
        """As programs know it, from `--json` and JUnit."""
        return _joined(self.rule, self.cause)

    @property
    def title(self) -> str:
        return _joined(self.rule, self.kind.words, self.subject)

    @property
    def parts_at(self) -> int:
        return story.parting(self.usual_story, self.story)

    def lines(self) -> dict[str, str]:
        lines = {
            "Fault": self.faults_in_words,
            "Agent": f"{self.detail.rstrip('.')}. {self.note}".strip(),
            "Usual": story.excerpt(self.usual_story[self.parts_at :], 3),
            "Now": story.excerpt(self.story[self.parts_at :], 6, self.subject),
            "Crash": self.traceback,
            "Fix": self.advice,
            "See": f"lab show {self.trace}" if self.trace else "",
            "Again": self.reproduce,
        }
        return {label: text for label, text in lines.items() if text}

    def __str__(self) -> str:
        lines = (f"  {k}: {text}".replace("\n", "\n    ") for k, text in self.lines().items())
        return "\n".join([self.title, *lines])


def _joined(*parts: str) -> str:
    return ": ".join(filter(None, parts))
