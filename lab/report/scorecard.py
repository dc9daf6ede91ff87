"""What an audit found."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, get_args
from xml.etree import ElementTree

from msgspec import Struct
from msgspec.structs import replace

from lab.trace.views.summary import printable

Verdict = Literal["pass", "warn", "fail", "inconclusive", "skipped"]


class Finding(Struct, frozen=True):
    name: str
    verdict: Verdict
    detail: str  # what was seen
    trace: str | None = None
    advice: str = ""  # what to change
    reproduce: str = ""
    output: str = ""  # the end of what the agent printed

    def as_known(self) -> "Finding":
        """For a report that should not fail on what is in the baseline."""
        return replace(self, verdict="warn") if self.verdict == "fail" else self


def tally(findings: Sequence[Finding]) -> str:
    counts = Counter(each.verdict for each in findings)
    return ", ".join(
        f"{counts[verdict]} {verdict}" for verdict in get_args(Verdict) if counts[verdict]
    )


def junit(findings: Sequence[Finding], command: str = "audit") -> bytes:
    tags = {"fail": "failure", "inconclusive": "skipped", "skipped": "skipped"}
    counts = Counter(tags.get(each.verdict) for each in findings)
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites, "testsuite", name=f"lab {command}", tests=str(len(findings))
    )
    suite.attrib |= {"failures": str(counts["failure"]), "skipped": str(counts["skipped"])}
    for each in findings:
        case = ElementTree.SubElement(suite, "testcase", classname=f"lab.{command}", name=each.name)
        lines = [
            f"{each.verdict}: {each.detail}",
            each.advice,
            each.trace,
            each.reproduce,
            each.output,
        ]
        evidence = ElementTree.SubElement(case, tags.get(each.verdict, "system-out"))
        evidence.text = printable("\n".join(filter(None, lines)))
        if each.verdict in tags:
            evidence.set("message", printable(each.detail))
    document: bytes = ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True)
    return document
