"""What must hold of any run of any agent. A rule is a pure function of a ledger and a reference.

A rule is broken only on evidence. Where the evidence does not settle it, the run is inconclusive.
"""

from dataclasses import replace

from lab.checking.findings import Finding
from lab.checking.ledger import Ledger
from lab.checking.reference import ReferenceRun
from lab.checking.rules import calls, effects, endings, sameness
from lab.script.missteps import ODD

RULES = calls.RULES | endings.RULES | effects.RULES | sameness.RULES


def judge(run: Ledger, reference: ReferenceRun, *only: str) -> list[Finding]:
    """One finding for each identity, with one that is certain in place of one that is not."""
    found: dict[object, Finding] = {}
    senders = next((each.senders for each in run.requests if each.senders), "")
    for name in only or (["check"] if ODD in run.faults else RULES):
        for each in RULES[name].judge(run, reference):
            finding = replace(each, rule=name, advice=each.advice or RULES[name].advice)
            if senders and finding.verdict != "inconclusive":
                finding.verdict = "warn"
                finding.detail += (
                    f". This API's own vendor does not send that form, but {senders} can"
                )
            if found.setdefault(finding.identity, finding).verdict == "inconclusive":
                found[finding.identity] = finding
    return list(found.values())
