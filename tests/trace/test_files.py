import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lab import LabError
from lab.as_script import as_script
from lab.harness import Settings, replay, tool
from lab.plumbing import limits
from lab.report import pages
from lab.script import load
from lab.trace.format import delta, files
from lab.trace.matching import diff
from lab.trace.matching.ignore import Ignore
from lab.trace.views.snapshot import snapshot
from tests.kit import lines_of
from tests.programs import goldens
from tests.programs.mutation import mutated, values

PLAN = (goldens.TRACES / "plan.jsonl").read_bytes()
LINES = PLAN.splitlines(keepends=True)


def read(data):
    Path("t.jsonl").write_bytes(data)
    return files.read(Path("t.jsonl"))


@pytest.mark.parametrize("name", goldens.RUNS)
async def test_a_golden_is_what_a_run_writes_today_and_it_replays(testbed, name):
    path = await goldens.record(testbed, name, testbed.folder)
    assert path.read_text() == (goldens.TRACES / path.name).read_text(), "run `make goldens`"
    assert replay.divergence(files.read(path), Ignore()) == ""


def test_the_goldens_cover_every_script_and_every_exit():
    traces = [lines_of(path) for path in goldens.TRACES.glob("*.jsonl")]
    assert {each[0].get("script") for each in traces} >= set(load.built_in_names())
    assert len({each[-1]["status"] for each in traces}) == 5


@pytest.mark.parametrize(
    "data",
    [
        PLAN.replace(b"\n", b"\r\n"),
        b"\xef\xbb\xbf" + PLAN,
        b"\n" + PLAN.replace(b"\n", b"\n \n"),
        PLAN.rstrip(),
    ],
    ids=["crlf", "bom", "blank-lines", "no-final-newline"],
)
def test_a_trace_reads_the_same_however_it_was_saved(data):
    assert read(data).events == read(PLAN).events


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PLAN.replace(b'"format":1', b'"format":9'), "line 1: format 9 is newer"),
        (PLAN[:-20], f"line {len(LINES)}: damaged event"),
        (b"".join(LINES[:3] + LINES[4:]), "line 4: expected seq 3, found 4"),
        (b"".join([*LINES[:2], b"<<<<<<< HEAD\n", *LINES[2:]]), "line 3: damaged event"),
        (PLAN.replace(b"[0,2]", b"[0,99]"), "has no items [0, 99]"),
        (b"".join(LINES[1:]), "line 1: not a looplab trace"),
        (PLAN.decode().encode("utf-16"), "save it as UTF-8"),
        (b"", "it is empty"),
    ],
    ids=["newer", "torn", "lost-line", "conflict", "bad-slice", "no-header", "utf-16", "empty"],
)
def test_a_damaged_trace_is_refused_by_line_and_cause(data, message):
    with pytest.raises(LabError) as raised:
        read(data)
    assert message in str(raised.value)


def test_a_line_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "TRACE_LINE_BYTES", 500)
    with pytest.raises(LabError, match="line 2: over the limit"):
        read(PLAN)


@given(data=st.data())
def test_any_trace_is_usable_or_a_named_error(data):
    events = lines_of(
        goldens.TRACES
        / data.draw(st.sampled_from(["plan-streamed-retry.jsonl", "destructive-rejected.jsonl"]))
    )
    at = data.draw(st.integers(0, len(events) - 1))
    events[at] = mutated(data, events[at])
    try:
        trace = read("\n".join(map(json.dumps, events)).encode())
        assert isinstance(snapshot(trace, []) + "".join(diff.divergences(trace, read(PLAN))), str)
        assert pages.trace_page(trace) and as_script(trace)
        assert isinstance(replay.divergence(trace, Ignore()), str)
    except LabError as error:
        assert str(error).startswith("t.jsonl")


@given(
    st.lists(
        st.fixed_dictionaries(
            {},
            optional={
                "messages": st.lists(st.sampled_from([1, True, 1.0, "a", {"b": 2}])) | values,
                "x": values,
                "model": values,
            },
        ),
        max_size=6,
    )
)
def test_a_request_is_rebuilt_exactly_from_its_changes(bodies):
    differ, rebuilt = delta.Differ(), {None: {}}
    for seq, body in enumerate(bodies):
        event = differ.request("p", json.dumps(body).encode(), seq)
        if event.text is None:
            rebuilt[seq] = delta.expand(event, rebuilt[event.after])
            assert json.dumps(rebuilt[seq]) == json.dumps(body)


@pytest.mark.long
async def test_four_hundred_turns_with_large_results_stay_under_3_mb(testbed):
    counter = iter(range(400))

    @tool(effect="read")
    async def list_files() -> str:
        return (f"line {next(counter)} " * 300)[:2048]

    testbed.serve("runaway")
    await testbed.harness(Settings(max_turns=400), [list_files]).run("Go.", trace="t.jsonl")
    assert Path("t.jsonl").stat().st_size < 3_000_000
    assert len(list(files.read(Path("t.jsonl")).exchanges.values())[-1].body["messages"]) == 800


@pytest.mark.parametrize(
    ("old", "new", "count", "words"),
    [
        (
            b"careful",
            b"careless",
            -1,
            "turn 0, seq 2: the request differs at $.messages[0].content",
        ),
        (b"Read a text", b"Read any text", -1, "at $.tools[1].function.description"),
        (
            b"worker 3",
            b"worker 4",
            1,
            "turn 2, seq 12: the request differs at $.messages[5].content",
        ),
        (b'"max_turns":20', b'"max_turns":2', -1, "now decides on: run_stopped max_turns_exceeded"),
        (LINES[-1], b"", 1, "before the run has stopped"),
    ],
    ids=["system-prompt", "description", "result", "decision", "cut-short"],
)
def test_replaying_the_harness_finds_one_changed_word(old, new, count, words):
    assert words in replay.divergence(read(PLAN.replace(old, new, count)), Ignore())
