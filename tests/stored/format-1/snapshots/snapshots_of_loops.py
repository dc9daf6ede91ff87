from pathlib import Path

import pytest
from agent import Agent

TRACES = Path(__file__).parent.parent / "traces"
ANSWER = "errors.log does."
LIST = {"call": "list_files"}
SAY = {"say": ANSWER}
each_dialect = pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
each_delivery = pytest.mark.parametrize("delivery", ["plain", "streamed"])


def read(path):
    return {"read_file": {"path": path}}


LOOP = {"turns": [LIST, {"say": "Reading.", "call": read("errors.log")}, SAY]}


@each_dialect
@each_delivery
def test_a_tool_loop(llm, snapshot, dialect, delivery):
    llm.script(LOOP)
    assert Agent(dialect, delivery).run() == ANSWER
    assert llm.trace == snapshot


@each_dialect
@each_delivery
def test_parallel_calls(llm, snapshot, dialect, delivery):
    llm.script({"turns": [{"call": [read("errors.log"), read("notes.txt")]}, SAY]})
    assert Agent(dialect, delivery).run() == ANSWER
    assert llm.trace == snapshot


@each_dialect
def test_a_retry(llm, snapshot, dialect):
    llm.script(LOOP, faults=["1:{rate_limit: {retry_after: 0.01}}"])
    assert Agent(dialect).run() == ANSWER
    assert llm.trace == snapshot


@each_delivery
def test_previous_response_id(llm, snapshot, delivery):
    llm.script(LOOP)
    assert Agent("responses", "chained", delivery).run() == ANSWER
    assert llm.trace == snapshot


@each_dialect
def test_long_text(llm, snapshot, dialect):
    llm.script({"turns": [{"call": read("long.txt")}, {"say": "It is long. " * 30}]})
    Agent(dialect, system="Be careful. " * 30).run()
    assert llm.trace == snapshot


@each_dialect
def test_a_trimmed_history(llm, snapshot, dialect):
    llm.script({"turns": [LIST, {"call": read("notes.txt")}, {"call": read("errors.log")}, SAY]})
    assert Agent(dialect, "trimmed").run() == ANSWER
    assert llm.trace == snapshot


@each_dialect
def test_a_system_prompt_that_changes(llm, snapshot, dialect):
    llm.script(LOOP)
    assert Agent(dialect, "changing").run() == ANSWER
    assert llm.trace == snapshot


@each_dialect
def test_a_sub_agent(llm, snapshot, dialect):
    child = {"when": {"system": "researcher"}, "turns": [{"call": read("errors.log")}, {"say": "Found."}]}
    llm.script({"turns": [{"call": {"delegate": {"task": "Search."}}}, SAY], "branches": [child]})
    assert Agent(dialect).run() == ANSWER
    assert llm.trace == snapshot


def test_what_varies_is_set_aside(llm, snapshot):
    llm.script(LOOP, ignore=["$.metadata", r"job-\d+", r"ACCT-\d+"])
    assert Agent("chat", "volatile").run() == ANSWER
    assert llm.trace == snapshot


@each_dialect
@each_delivery
def test_a_replay(llm, snapshot, dialect, delivery):
    llm.replay(TRACES / f"record-{dialect}-{delivery}.jsonl")
    assert Agent(dialect, delivery).run() == ANSWER
    assert llm.trace == snapshot
