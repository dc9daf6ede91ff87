"""The explorer's page: which fault at which step broke which rule."""

import re
from typing import NamedTuple

from lab.report import pages
from lab.report.entries import Tone
from lab.report.exploration import Exploration, Run


class _Row(NamedTuple):
    kind: str
    runs: dict[str, Run]  # by step

    @property
    def rank(self) -> tuple[bool, bool]:
        runs = self.runs.values()
        return not any(each.broken for each in runs), not any(each.doubt for each in runs)

    @property
    def tone(self) -> Tone:
        """Of the fault's name, which stays in view when its worst cell is scrolled out of it."""
        holds, is_certain = self.rank
        if not holds:
            return "bad"
        return "" if is_certain else "care"


def page(found: Exploration, command: str) -> str:
    rows: dict[str, _Row] = {}
    for run in found.tried:
        if len(run.faults) == 1:
            step = max(
                (s for s in found.steps if run.faults[0].startswith(f"{s}:")), key=len, default=""
            )
            kind = run.faults[0].removeprefix(f"{step}:")
            kind = re.sub(r"\{(\w+): \{(times|after).*", _with_option, kind)
            rows.setdefault(kind, _Row(kind, {})).runs[step] = run
    combined = [run for run in found.tried if len(run.faults) > 1]
    return pages.render(
        "explore.html",
        found=found,
        command=command,
        headings={step: f"turn {step}" if step.isdigit() else step for step in found.steps},
        rows=sorted(rows.values(), key=lambda row: row.rank),
        combined=len(combined),
        notable=sorted((run for run in combined if run.broken), key=lambda run: len(run.faults)),
        doubts=[run for run in found.tried if run.doubt],
    )


def _with_option(written: re.Match[str]) -> str:
    return f"{written[1]}, {'for good' if written[2] == 'times' else 'at the very end'}"
