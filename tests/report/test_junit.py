from xml.etree import ElementTree

from lab.report import junit


def test_a_suite_has_every_count_that_jenkins_requires():
    document = junit.document("audit", [junit.TestCase("a", "fail", "It broke.")])
    [suite] = ElementTree.fromstring(document)
    counts = {key: suite.get(key) for key in ("tests", "failures", "errors")}
    assert counts == {"tests": "1", "failures": "1", "errors": "0"}
