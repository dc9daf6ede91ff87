import sys
from pathlib import Path

import pytest

from tests.kit import lab, lines_of
from tests.released import STORED, program, stored

TRACES = STORED / "traces"
CASES = stored("traces.json")
ANSWER = "errors.log does."
Agent = program("agent.py")["Agent"]


def each_of(names):
    """Traces of `lab exec` have the shape of recorded ones, so `make test` only replays them."""
    marks = {name: [pytest.mark.long] * name.startswith("exec") for name in names}
    return pytest.mark.parametrize("name", [pytest.param(n, marks=m) for n, m in marks.items()])


def printed(*arguments):
    ran = lab(*arguments)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


@pytest.mark.parametrize("name", CASES)
def test_a_trace_replays_against_the_same_agent_with_the_same_bill(llm, name):
    llm.replay(TRACES / f"{name}.jsonl")
    assert Agent(*CASES[name]["agent"]).run() == ANSWER
    assert {key: str(getattr(llm.bill, key)) for key in CASES[name]["bill"]} == CASES[name]["bill"]


@each_of(CASES)
def test_a_trace_shows_its_calls_results_and_answer(name):
    shown = " ".join(printed("show", TRACES / f"{name}.jsonl").split())
    assert all(words in shown for words in ("read_file", "notes.txt", "Café ☕", ANSWER))


@each_of(name for name in CASES if CASES[name]["repeatable"])
def test_a_trace_becomes_a_script_whose_run_does_not_differ_from_it(llm, name):
    Path("s.yaml").write_text(printed("script", TRACES / f"{name}.jsonl"))
    llm.script("s.yaml", trace="again.jsonl")
    assert Agent(*CASES[name]["agent"]).run() == ANSWER
    ran = lab("diff", TRACES / f"{name}.jsonl", "again.jsonl")
    # This stream held no usage, so the proxy marked its own count as an estimate.
    is_estimate = name == "record-chat-streamed" and "at $.usage.estimated" in ran.stdout
    assert ran.returncode == 0 or is_estimate, ran.stdout + ran.stderr


def test_traces_of_different_runs_differ():
    ran = lab("diff", TRACES / "record-chat-plain.jsonl", TRACES / "record-retried.jsonl")
    assert ran.returncode == 1 and "429" in ran.stdout


def test_the_command_replays_a_program_under_the_stored_rules():
    agent = [sys.executable, STORED / "programs" / "agent.py", *CASES["record-rules"]["agent"]]
    assert printed("replay", TRACES / "record-rules.jsonl", "--", *agent) == f"{ANSWER}\n"


def test_traces_of_the_harness_replay_with_no_program():
    printed("replay", STORED / "trace.jsonl", *STORED.glob("runs/*/trace.jsonl"))
    printed("replay", TRACES / "every-event.jsonl")


async def test_every_event_is_still_read_and_written_with_its_tag_and_fields(llm):
    old, source = TRACES / "every-event.jsonl", program("every_event.py")
    printed("show", old, "--html", "run.html")
    assert "Published." in Path("run.html").read_text()
    llm.script(source["SCRIPT"])
    assert (await source["run"]("new.jsonl")).answer == "Published."
    was, now = ({(e["type"], key) for e in lines_of(p) for key in e} for p in (old, "new.jsonl"))
    assert was <= now
    assert {tag for tag, _ in now} >= set(stored("surface.json")["events"])
