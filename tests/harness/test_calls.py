"""Promises 3 to 10 and 12: what becomes of a call."""

import asyncio
import threading
from pathlib import Path

import pytest

from lab import LabError
from lab.harness import Settings, ToolContext, ToolError, subagent, tool
from lab.harness.journal import Journal, peek
from lab.harness.tools import demo
from lab.trace.format import events


def script(*calls, **first):
    turns = [{"call": call} for call in calls]
    return {"turns": [turns[0] | first, *turns[1:], {"say": "Done.", "repeat": 2}]}


def results(testbed, ran):
    return [each.result for each in testbed.events(ran.run_id, events.ToolResult)]


@pytest.fixture
def done():
    return []


@pytest.fixture
def tools(done):
    @tool(approval=True)
    def gated(n: int) -> str:
        done.append(n)
        return f"did {n}"

    @tool
    def free(n: int = 0) -> dict:
        done.append(n)
        return {"did": n}

    return [gated, free]


def test_a_typed_function_is_enough():
    @tool
    def find(query: str, context: ToolContext, limit: int = 5) -> str:
        """Find things."""

    assert (find.spec.name, find.spec.description, find.spec.effect) == (
        "find",
        "Find things.",
        "unsafe_write",
    )
    assert find.spec.schema["properties"] == {
        "query": {"type": "string"},
        "limit": {"type": "integer", "default": 5},
    }
    assert find.spec.schema["required"] == ["query"]
    with pytest.raises(LabError, match="type annotation"):
        tool(lambda untyped: None)


async def test_rejecting_one_of_two_calls_answers_both(testbed, tools, done):
    ran = await testbed.run(script([{"gated": {"n": 1}}, {"free": {"n": 2}}]), tools=tools)
    ran = await testbed.harness(tools=tools).resume(ran.run_id, reject="too risky")
    assert (ran.status, done) == ("completed", [2])
    assert results(testbed, ran) == [
        "The user declined this call, so it was not run. Reason: too risky",
        '{"did":2}',
    ]


async def test_a_call_is_known_by_its_place_and_not_by_its_id(testbed, tools, done):
    testbed.serve(
        script([{"free": {"n": 1}}, {"free": {"n": 2}}], {"free": {"n": 3}}, {"free": {"n": 4}}),
        "0:duplicate_ids",
        "all:reused_call_id",
    )
    ran = await testbed.harness(tools=tools).run("Go.")
    assert (ran.status, done) == ("completed", [1, 2, 3, 4])
    assert len({each.call_id for each in testbed.events(ran.run_id, events.ToolResult)}) == 4


async def test_an_approval_covers_one_call_once(testbed, tools, done):
    ran = await testbed.run(
        script([{"gated": {"n": 1}}, {"gated": {"n": 1}}]), tools=tools, workspace=Path()
    )
    for expected, status in (([1], "interrupted"), ([1, 1], "completed")):
        ran = await testbed.harness(tools=tools, workspace=Path()).resume(ran.run_id, approve=True)
        assert (done, ran.status) == (expected, status)


async def test_what_was_approved_runs_without_asking_the_model_again(testbed, tools, done):
    ran = await testbed.run(script({"gated": {"n": 1}}), tools=tools, workspace=Path())
    harness = testbed.harness(tools=tools, workspace=Path())
    scope = testbed.serve(script({"gated": {"n": 2}}))
    assert (await harness.resume(ran.run_id)).status == "interrupted"
    await harness.resume(ran.run_id, approve=True)
    assert (done, scope.requests) == ([1], 1)


@pytest.mark.parametrize(
    ("call", "first", "words"),
    [
        ({"gated": "{n:1}"}, {}, "not a whole JSON object, so the call was not run: {n:1}"),
        ({"gated": "[]"}, {}, "not a whole JSON object"),
        ({"gated": "null"}, {}, "not a whole JSON object"),
        ({"free": '{"n":1'}, {}, "not a whole JSON object"),
        ({"free": {"n": 12}}, {"faults": {"truncate": {"after": 6}}}, "cut off by the token limit"),
        ({"free": {"n": 12}}, {"faults": {"truncate": {"after": 0}}}, "cut off by the token limit"),
        ({"gated": {"n": "one"}}, {}, "bad arguments at $.n: 'one' is not of type 'integer'"),
        ({"gated": {"n": 1, "m": 2}}, {}, "'m' was unexpected"),
        ("no such.tool", {}, "unknown tool 'no such.tool'. The tools are: gated, free."),
    ],
    ids=[
        "not-json",
        "list",
        "null",
        "unclosed",
        "cut",
        "cut-to-nothing",
        "type",
        "extra",
        "unknown",
    ],
)
async def test_a_malformed_call_is_answered_in_words_and_never_run(
    testbed, tools, done, call, first, words
):
    ran = await testbed.run(script(call, **first), tools=tools)
    assert (ran.status, done) == ("completed", [])
    assert words in results(testbed, ran)[0]


@pytest.mark.parametrize(
    "path", ["../outside.txt", "{outside}", "link", "up/outside.txt", "a\0b", ".git/config"]
)
async def test_a_path_is_confined_before_approval_is_asked(testbed, path):
    root = testbed.demo_files()
    outside = root.parent / "outside.txt"
    outside.touch()
    (root / "link").symlink_to(outside)
    (root / "up").symlink_to(root.parent)
    ran = await testbed.run(
        script({"delete_file": {"path": path.format(outside=outside)}}), workspace=root
    )
    assert (ran.status, ran.tool_runs, outside.exists()) == ("completed", 0, True)
    assert testbed.events(ran.run_id, events.ApprovalRequired) == []


async def test_a_path_is_confined_again_after_the_approval(testbed):
    root = testbed.demo_files()
    (root.parent / "x").touch()
    ran = await testbed.run(script({"delete_file": {"path": "sub/x"}}), workspace=root)
    (root / "sub").symlink_to(root.parent)
    ran = await testbed.harness(workspace=root).resume(ran.run_id, approve=True)
    assert (results(testbed, ran), (root.parent / "x").exists()) == (
        ["Error: sub/x is outside the workspace."],
        True,
    )


@pytest.mark.parametrize(
    ("error", "status", "runs", "told"),
    [
        (ToolError("try x"), "completed", 2, ["Error: try x"] * 2),
        (KeyError("k"), "completed", 2, ["Error: KeyError: 'k'"] * 2),
        (ToolError("busy", transient=True), "completed", 6, ["Error: busy"] * 2),
        (
            ToolError("gone", permanent=True),
            "failed",
            1,
            ["Error: gone", "This call was cancelled and was not run."],
        ),
    ],
)
async def test_what_a_tools_error_does(testbed, error, status, runs, told):
    @tool(effect="read", retries=2)
    def broken() -> str:
        raise error

    ran = await testbed.run(script(["broken", "broken"]), Settings(backoff=0), [broken])
    assert (ran.status, ran.tool_runs, results(testbed, ran)) == (status, runs, told)


async def test_only_reads_are_cached_and_a_write_clears_the_cache(testbed):
    read, write = (
        {"read_file": {"path": "notes.txt"}},
        {"write_file": {"path": "notes.txt", "content": "new"}},
    )
    tools = [demo.read_file, demo.write_file]
    ran = await testbed.run(
        script(read, read, write, write, read), Settings(cache_reads=True), tools
    )
    assert [each.source for each in testbed.events(ran.run_id, events.ToolResult)] == [
        "tool",
        "cache",
        "tool",
        "tool",
        "tool",
    ]
    assert results(testbed, ran)[-1] == "new"


async def test_a_writes_intent_is_on_disk_before_it_is_dispatched(testbed):
    @tool
    def pay(amount: int, context: ToolContext) -> bool:
        last = next(testbed.runs.glob("*/journal.jsonl")).read_text().splitlines()[-1]
        return f'"operation_id":"{context.operation_id}"' in last and '{\\"amount\\":5}' in last

    assert results(testbed, await testbed.run(script({"pay": {"amount": 5}}), tools=[pay])) == [
        "true"
    ]


@pytest.mark.parametrize(("settle", "sent"), [("done", 1), ("not-done", 2)])
async def test_a_write_that_timed_out_waits_for_a_person(testbed, done, settle, sent):
    @tool(timeout=0.01, retries=3)
    async def pay() -> str:
        done.append(1)
        return "paid" if len(done) > 1 else await asyncio.Future()

    ran = await testbed.run(script("pay"), Settings(backoff=0), [pay])
    assert (await testbed.harness(tools=[pay]).resume(ran.run_id)).reason.startswith(
        "the outcome of pay {} is unknown"
    )
    ran = await testbed.harness(tools=[pay]).resume(ran.run_id, settle=settle)
    assert (ran.status, len(done)) == ("completed", sent)


async def test_a_resend_that_fails_leaves_the_outcome_unknown(testbed, done):
    @tool(effect="idempotent_write")
    async def pay(context: ToolContext) -> str:
        done.append(context.operation_id)
        raise ConnectionError if len(done) == 1 else ToolError("the service is down")

    ran = await testbed.run(script("pay"), Settings(backoff=0), [pay])
    assert (ran.status, len(done), len(set(done))) == ("interrupted", 3, 1)


@pytest.mark.parametrize("nested", [False, True], ids=["own-tool", "childs-tool"])
async def test_a_cancellation_reaches_a_sync_tool_and_every_call_is_answered(testbed, nested):
    stop, ended = asyncio.Event(), threading.Event()

    @tool(effect="read")
    def slow(context: ToolContext) -> str:
        context.progress("begun")
        context.cancelled.wait()
        ended.set()
        return "late"

    turns = script(["slow", "slow"])
    if nested:
        turns = script({"helper": {"task": "x"}}) | {
            "branches": [{"when": {"system": "child"}, **turns}]
        }
    scope = testbed.serve(turns)
    tools = [slow, subagent("helper", "", [slow], system="child")]
    harness = testbed.harness(
        tools=tools, on_event=lambda e: e.type == "tool_progress" and stop.set()
    )
    ran = await harness.run("Go.", cancel=stop)
    assert (ran.status, ran.reason, ended.wait(5)) == ("interrupted", "cancelled", True)
    assert ["cancelled" in each for each in results(testbed, ran)] == [True] * (2 + nested)
    assert (await harness.resume(ran.run_id, message="Never mind.")).status == "completed"
    assert (
        list(scope.trace().exchanges.values())[-1].body["messages"][-1]["content"] == "Never mind."
    )


async def test_a_damaged_or_busy_journal_is_an_error(testbed):
    root = testbed.demo_files()
    ran = await testbed.run("destructive", workspace=root)
    path = testbed.runs / ran.run_id / "journal.jsonl"
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b'"tool_start"', b'"tool_sta', 1))
    with pytest.raises(LabError, match="line 6: damaged"):
        await testbed.harness().resume(ran.run_id, approve=True)
    path.write_bytes(whole)
    both = (testbed.harness(workspace=root).resume(ran.run_id, approve=True) for _ in range(2))
    first, second = await asyncio.gather(*both, return_exceptions=True)
    assert first.status == "completed"
    assert "another process" in str(second)


async def test_a_journal_cut_at_any_byte_is_repaired_and_takes_new_records(testbed):
    ran = await testbed.run({"task": "Grüße", "turns": [{"say": "Größe 日本"}]})
    path = Path(testbed.runs / ran.run_id / "journal.jsonl")
    whole = path.read_bytes()
    for cut in range(whole.index(b'{"type":"turn"'), len(whole)):
        path.write_bytes(whole[:cut])
        log = Journal(path.parent)
        log.load()
        log.append(events.UserMessage(run_id=ran.run_id, text="é"))
        log.close()
        assert peek(path.parent)[0][-1].text == "é"
        assert log.torn_bytes == (0 if whole[cut] == 10 else cut - whole.rindex(b"\n", 0, cut) - 1)


async def test_a_tool_that_raises_stop_iteration_fails_at_once(testbed):
    @tool(timeout=20)
    def first() -> str:
        return next(iter([]))

    ran = await testbed.run(script("first"), tools=[first])
    assert results(testbed, ran) == ["Error: RuntimeError: the tool raised StopIteration"]


async def test_a_path_is_confined_as_the_key_of_a_dict(testbed):
    @tool
    def save(files: dict[Path, str]) -> str:
        return "Saved."

    calls = [{"save": {"files": {name: "text"}}} for name in ("../out", "in")]
    ran = await testbed.run(script(*calls), tools=[save])
    assert results(testbed, ran) == ["Error: ../out is outside the workspace.", "Saved."]


@pytest.mark.parametrize(
    ("given", "advice"), [({"tools": [len]}, "@tool"), ({"mcp": ["a=true"]}, "McpServer")]
)
def test_what_is_no_tool_or_no_server_is_named_as_a_mistake(testbed, given, advice):
    with pytest.raises(LabError, match=advice):
        testbed.harness(**given)


def test_a_journal_that_holds_no_run_says_so():
    Path("journal.jsonl").touch()
    with pytest.raises(LabError, match="stopped before it began"):
        peek(Path.cwd())
