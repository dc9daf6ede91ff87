"""JUnit XML, for the test view of a CI service."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from lab.trace.views.summary import printable

_TAGS = {"fail": "failure", "inconclusive": "skipped", "skipped": "skipped"}


class TestCase(NamedTuple):
    name: str
    verdict: str
    message: str
    evidence: str = ""


def document(command: str, cases: Sequence[TestCase]) -> bytes:
    counts = Counter(_TAGS.get(each.verdict) for each in cases)
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites, "testsuite", name=f"lab {command}", tests=str(len(cases))
    )
    suite.attrib |= {"failures": str(counts["failure"]), "skipped": str(counts["skipped"])}
    suite.set("errors", "0")  # Jenkins's xUnit plugin requires it
    for each in cases:
        name = printable(each.name)
        case = ElementTree.SubElement(suite, "testcase", classname=f"lab.{command}", name=name)
        evidence = ElementTree.SubElement(case, _TAGS.get(each.verdict, "system-out"))
        evidence.text = printable(f"{each.verdict}: {each.message}\n{each.evidence}".strip())
        if each.verdict in _TAGS:
            evidence.set("message", printable(each.message))
    written: bytes = ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True)
    return written
