"""Traces that format 2 was first written as still open and replay."""

import hashlib
import json

import pytest

from tests.kit import ROOT, lab, lines_of, post

STORED = ROOT / "tests" / "stored" / "format-2"
CASES = json.loads((STORED / "traces.json").read_bytes())
every_trace = pytest.mark.parametrize("name", CASES)


@every_trace
def test_a_trace_replays_byte_for_byte_with_the_same_bill(llm, name):
    llm.replay(STORED / f"{name}.jsonl")
    root, case = llm.base_url.removesuffix("/v1"), CASES[name]
    for sent in case["requests"]:
        body = sent["body"].encode("latin-1") or None
        got = post(root, body, sent["path"], sent["headers"], sent["method"])
        assert (got.status, hashlib.sha256(got.data).hexdigest()) == (
            sent["status"],
            sent["sha256"],
        )
    assert {key: str(getattr(llm.bill, key)) for key in case["bill"]} == case["bill"]


@every_trace
def test_a_trace_shows_its_answer(name):
    path = STORED / f"{name}.jsonl"
    ran = lab("show", path)
    assert (lines_of(path)[0]["format"], ran.returncode) == (2, 0)
    assert CASES[name]["says"] in ran.stdout
