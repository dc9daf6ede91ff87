"""What rules are made of."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from lab.checking.findings import Cause, Finding
from lab.checking.ledger import Ledger
from lab.checking.reference import ReferenceRun
from lab.conversation import Call
from lab.errors import clip


class Rule(NamedTuple):
    judge: Callable[[Ledger, ReferenceRun], Iterator[Finding]]
    is_broken_when: str
    advice: str


def breach(cause: Cause, detail: str, is_certain: bool = True, subject: str = "") -> Finding:
    return Finding("fail" if is_certain else "inconclusive", detail, cause, subject)


def quoted(call: Call) -> str:
    return f"{call.name} {clip(call.arguments, 80)}"


def added_later(finding: Finding, is_warning: bool = False) -> Finding:
    """No release that wrote a baseline of format 1 could have found it."""
    finding.added_later, finding.verdict = True, "warn" if is_warning else finding.verdict
    return finding
