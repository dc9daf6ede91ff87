"""A script's own tools, over MCP, with the official SDK's client as the referee."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import mcp
import pytest
from mcp.shared.exceptions import MCPError

import lab as looplab
from lab import LabError, ToolCall
from lab.plumbing import network
from lab.provider.mcp.bridge import bridge
from lab.provider.replayed import ReplayOptions
from lab.provider.scope import Scope, Tracing
from lab.provider.server import Server
from lab.script import load
from lab.trace.format import files
from lab.trace.matching import diff
from tests.kit import LAB, chat, lab, lines_of, post, script_of

ORDER = {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
TOOLS = {
    "lookup_order": {
        "effect": "read",
        "description": "Find one.",
        "parameters": ORDER,
        "result": "Order ${order_id}: $42",
    },
    "refund": {"result": {"refunded": True}, "task": True},
}
MODES = pytest.mark.parametrize(
    ("mode", "version"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")]
)


def rpc(url, method, headers=None, **params):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return post(url.removesuffix("/mcp"), body, "mcp", headers)


def bridged(url):
    return mcp.StdioServerParameters(command=sys.executable, args=[*LAB[1:], "mcp", url])


@MODES
@pytest.mark.parametrize("way", [str, bridged], ids=["http", "stdio"])
async def test_the_official_client_lists_and_calls_the_tools(llm, mode, version, way):
    llm.script({"tools": TOOLS})
    async with mcp.Client(way(llm.mcp_url), mode=mode) as client:
        assert client.protocol_version == version
        tools = (await client.list_tools()).tools
        found = await client.call_tool("lookup_order", {"order_id": "A1"})
        paid = await client.call_tool("refund", {"any": [1]})
        wrong = await client.call_tool("lookup_order", {})
        with pytest.raises(MCPError, match="Did you mean 'refund'"):
            await client.call_tool("refunds")
    assert [(each.name, each.annotations.read_only_hint) for each in tools] == [
        ("lookup_order", True),
        ("refund", False),
    ]
    assert (tools[0].description, tools[0].input_schema) == ("Find one.", ORDER)
    assert (found.content[0].text, paid.structured_content, wrong.is_error) == (
        "Order A1: $42",
        {"refunded": True},
        True,
    )
    assert llm.effects == [
        ToolCall("lookup_order", {"order_id": "A1"}, "Order A1: $42"),
        ToolCall("refund", {"any": [1]}, '{"refunded":true}'),
    ]
    assert (
        llm.trace.splitlines()[0]
        == 'mcp_call lookup_order {"order_id":"A1"} ran, and gave "Order A1: $42"'
    )


@MODES
@pytest.mark.parametrize(
    ("fault", "ran"), [("error", 0), ("hang", 0), ("disconnect", 0), ("lost_reply", 1), ("huge", 1)]
)
async def test_a_fault_meets_the_first_call_alone(llm, mode, version, fault, ran):
    llm.script({"strict": True, "tools": {"pay": {"faults": [fault]}}})
    async with mcp.Client(llm.mcp_url, mode=mode, keep_open_on_network_error=True) as client:
        if fault in ("error", "huge"):
            first = await client.call_tool("pay")
            assert (first.is_error, len(first.content[0].text) == 10**6) == (not ran, bool(ran))
        else:
            with pytest.raises(MCPError):
                await client.call_tool("pay", read_timeout_seconds=0.3 if fault == "hang" else 30)
        assert len(llm.effects) == ran
        assert (await client.call_tool("pay")).content[0].text == "Done."
    assert len(llm.effects) == ran + 1


async def test_a_lost_reply_ends_the_bridge_as_the_death_of_a_server_would(llm):
    llm.script({"tools": {"pay": {"faults": "lost_reply"}}})
    async with mcp.Client(bridged(llm.mcp_url)) as client:
        with pytest.raises(MCPError, match="closed"):
            await client.call_tool("pay")
    assert len(llm.effects) == 1


@pytest.mark.parametrize("closing", ["<&-", ">&-"])
def test_the_bridge_says_so_if_it_has_no_stdio(llm, closing):
    command = ["sh", "-c", f'exec "$@" {closing}', "sh", *LAB, "mcp", llm.mcp_url]
    ran = subprocess.run(command, input="", capture_output=True, text=True)
    assert ran.returncode == 2
    assert ran.stderr.startswith("lab: stdin or stdout is closed")


async def test_the_bridge_goes_through_the_users_proxy(llm, monkeypatch):
    asked = []

    async def proxy(reader, writer):
        asked.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(b"HTTP/1.1 202 Accepted\r\ncontent-length: 0\r\n\r\n")
        await reader.read()
        writer.close()

    Path("input").write_text('{"jsonrpc": "2.0", "method": "notifications/initialized"}\n')
    async with await asyncio.start_server(proxy, "127.0.0.1", 0) as server:
        address = network.http_url(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        monkeypatch.setattr(network, "_proxy_for", lambda url: address)  # else loopback has none
        with Path("input").open() as lines:
            monkeypatch.setattr(sys, "stdin", lines)
            await bridge(llm.mcp_url)
    assert [each.split()[:2] for each in asked] == [["POST", llm.mcp_url]]


def test_a_tools_fault_that_never_fired_fails_a_strict_script():
    script = {"strict": True, "tools": {"pay": {"faults": [{"error": {"times": 2}}, "hang"]}}}
    with (
        pytest.raises(LabError, match="tool 'pay': the fault hang never fired"),
        looplab.serve(script) as llm,
    ):
        for _ in range(2):
            assert rpc(llm.mcp_url, "tools/call", name="pay").json["result"]["isError"]


def test_each_scope_of_a_script_has_its_own_tools(testbed):
    scope = testbed.serve({"tools": {"pay": {"faults": "error"}}})
    failed = [
        rpc(f"{scope.root}/script/{name}", "tools/call", name="pay").json["result"]["isError"]
        for name in "aab"
    ]
    assert failed == [True, False, True]


def test_what_is_not_mcp_is_refused_and_has_no_effect(llm):
    llm.script({"tools": TOOLS})
    modern = {"io.modelcontextprotocol/protocolVersion": "2026-07-28"}
    later = {"io.modelcontextprotocol/protocolVersion": "2099-01-01"}
    assert (
        rpc(llm.mcp_url, "tools/call", {"origin": "https://example.com"}, name="refund").status
        == 403
    )
    assert rpc(llm.mcp_url, "tools/call", name="refund", _meta=modern).error["code"] == -32020
    assert "2026-07-28" in rpc(llm.mcp_url, "tools/list", _meta=later).error["data"]["supported"]
    assert rpc(llm.mcp_url, "tools/call", name="refund", arguments=[]).error["code"] == -32602
    assert post(llm.mcp_url.removesuffix("/mcp"), b"{", "mcp").error["code"] == -32700
    assert llm.effects == []


def test_a_client_of_a_script_with_no_tools_is_a_lab_error(llm):
    llm.script({"turns": [{"say": "Unused.", "optional": True}]})
    assert rpc(llm.mcp_url, "tools/list").status == 400
    assert llm.errors.pop() == "an MCP client came, but the script has no `tools`"


@pytest.mark.parametrize(
    ("tool", "words"),
    [
        ({"faults": ["lost"]}, "lost"),
        ({"parameters": {"type": "string"}}, "must be `object`"),
        ({"parameters": {"required": "id"}}, "not a JSON Schema"),
        ({"annotations": {"readOnlyHint": "yes"}}, "true or false"),
        ({"results": "x"}, "results"),
    ],
)
def test_a_mistake_in_a_tool_is_named(tool, words):
    with pytest.raises(LabError, match=words), looplab.serve({"tools": {"pay": tool}}):
        pass


@pytest.mark.long
def test_the_harness_uses_a_scripts_tools_and_polls_its_task():
    tools = TOOLS | {"refund": TOOLS["refund"] | {"annotations": {"destructiveHint": False}}}
    Path("s.json").write_text(json.dumps(script_of("refund") | {"tools": tools}))
    assert "approval needed for refund" in lab("run", "--script", "s.json").stderr
    ran = lab("run", "--script", "s.json", "--trust", "script", "--trace", "t.jsonl")
    assert ran.returncode == 0, ran.stderr
    kinds = [each["type"] for each in lines_of("t.jsonl")]
    assert kinds[kinds.index("tool_start") :][:3] == ["tool_start", "task_started", "tool_result"]


def test_a_replay_serves_the_tools_and_fails_if_one_runs_more_often():
    def agent(llm, times):
        chat(llm.base_url)
        for _ in range(times):
            rpc(llm.mcp_url, "tools/call", name="pay")

    twice = pytest.raises(
        LabError, match=r"^t.jsonl: the tool pay ran 2 times, and 1 in the recording$"
    )
    with (
        twice,
        looplab.serve({"turns": [{"say": "Hi."}], "tools": {"pay": {}}}, trace="t.jsonl") as llm,
    ):
        agent(llm, 1)
        llm.replay("t.jsonl")
        agent(llm, 1)
        llm.replay("t.jsonl")
        agent(llm, 2)
    assert "pay: {}" in lab("script", "t.jsonl").stdout


A1, B2 = {"order": "A1"}, {"order": "B2"}


def pay(base_url, *payments):
    chat(base_url)
    for arguments in payments:
        rpc(base_url.removesuffix("/v1") + "/mcp", "tools/call", name="pay", arguments=arguments)


def record(path, *payments, **tool):
    with looplab.serve({"turns": [{"say": "Hi."}], "tools": {"pay": tool}}, trace=path) as llm:
        pay(llm.base_url, *payments)


def replay(*payments, ignore=(), redact=(), **options):
    """What fails a replay of t.jsonl, and its warnings."""
    file = "t.jsonl" if options.get("updates") else None
    tracing = Tracing(file=file, ignore=ignore, redact=redact)
    with Server() as server:
        scope = server.open(Scope.of_recording("t.jsonl", tracing, ReplayOptions(**options)))
        pay(scope.base_url, *payments)
        return scope.close().problems, scope.warnings


def test_a_replay_fails_if_a_tool_runs_with_other_arguments():
    record("t.jsonl", A1, A1, B2)
    assert replay(B2, A1, A1) == ([], [])
    [problem], _ = replay(A1, B2, B2)
    assert problem.startswith("t.jsonl: a call of the tool pay differs at $.order")
    assert "- A1\n  + B2" in problem


def test_ignore_rules_and_masks_hold_for_a_tools_arguments():
    record("t.jsonl", {"key": "a", "job": "job-1", "token": "sk-" + "a1B2" * 12})
    changed = {"key": "b", "job": "job-2", "token": "another"}
    assert "--ignore '$.key'" in replay(changed)[0][0]
    assert replay(changed, ignore=["$.key", r"job-\d"]) == ([], [])


@pytest.mark.parametrize("fault", ["no_usage", "truncate"])
def test_a_fault_over_a_replay_does_not_excuse_a_second_write(fault):
    record("t.jsonl", A1)
    problems, _ = replay(A1, A1, schedule=load.schedule([f"0:{fault}"]))
    assert problems == ["t.jsonl: the tool pay ran 2 times, and 1 in the recording"]


@pytest.mark.parametrize(("fault", "may_stop"), [("no_usage", False), ("truncate", True)])
def test_only_a_spoiled_reply_excuses_a_write_that_never_came(fault, may_stop):
    record("t.jsonl", A1)
    problems, _ = replay(schedule=load.schedule([f"0:{fault}"]))
    assert bool(problems) != may_stop


@pytest.mark.parametrize(("payments", "words"), [((A1, A1), "ran 2 times"), ((B2,), "+ B2")])
def test_an_update_says_which_effects_it_accepts_and_keeps_them(payments, words):
    record("t.jsonl", A1)
    problems, [warning] = replay(*payments, updates=True, strict=True)
    assert not problems
    assert warning.startswith("accepted: t.jsonl: ")
    assert words in warning
    assert replay(*payments) == ([], [])


@pytest.mark.parametrize(
    ("payments", "tool", "words"),
    [
        ((A1, A1, B2), {}, "the tool pay ran 3 times, and 2 in a.jsonl"),
        ((B2, B2), {}, "a call of the tool pay differs at $.order (- a.jsonl, + b.jsonl)"),
        ((A1, A1, B2), {"faults": "error"}, "pay was called to no effect 1 time, and 0 in a.jsonl"),
    ],
)
def test_a_diff_names_what_the_tools_did_otherwise(payments, tool, words):
    record("a.jsonl", A1, B2)
    record("b.jsonl", *payments, **tool)
    old, new = (files.read(Path(name)) for name in ("a.jsonl", "b.jsonl"))
    [found] = diff.divergences(old, new)
    assert words in found
    assert diff.divergences(new, new) == []


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("task: True", "line 7: task: Expected `bool`"),
        ("faults: [{hang: {times: 1}, error: {times: 0}}]", "line 7: times: Expected `int` >= 1"),
    ],
)
def test_a_mistake_in_a_tool_is_placed_on_its_line(line, words):
    tools = f"tools:\n  a: {{}}\n  b.c:\n    result: Done.\n\n    {line}\n  d: {{{line}}}\n"
    Path("s.yaml").write_text("task: Pay.\n" + tools)
    with pytest.raises(LabError, match=words):
        load.load("s.yaml")


def test_an_update_never_writes_an_argument_that_was_masked():
    secret = {"order": "hunter2"}
    record("t.jsonl", secret, A1)
    replay(secret, A1, A1, updates=True, redact=["hunter2"])
    masked = Path("t.jsonl").read_text()
    assert "hunter2" not in masked
    [problem], warnings = replay(secret, A1, updates=True)
    assert "pay was recorded with a secret masked that is not masked now" in problem
    assert "hunter2" not in str(warnings)
    assert [each.read_text() for each in Path().glob("t.jsonl*")] == [masked]


@pytest.mark.long
def test_a_trace_of_the_harness_with_a_scripts_tools_replays_to_a_program():
    script = script_of("pay") | {"tools": {"pay": {"effect": "read"}}}
    Path("s.json").write_text(json.dumps(script))
    lab("run", "Pay.", "--script", "s.json", "--trust", "script", "--trace", "t.jsonl")
    again = 'exec "$@" run Pay. --mcp "script=$LAB_MCP_URL" --trust script'
    replayed = lab("replay", "t.jsonl", "--", "sh", "-c", again, "sh", *LAB)
    assert replayed.returncode == 0, replayed.stderr
    assert "tool_start pay" in replayed.stderr


@pytest.mark.parametrize(
    ("turns", "calls", "passes"),
    [(True, False, False), (True, True, True), (False, True, True), (False, False, True)],
)
def test_a_handshake_alone_does_not_pass_for_a_script_with_turns(turns, calls, passes):
    scope = Scope.of_scripts([{"tools": TOOLS} | (script_of() if turns else {})])
    with Server() as server:
        url = server.open(scope).mcp_url
        rpc(url, "initialize")
        rpc(url, "tools/list")
        if calls:
            rpc(url, "tools/call", name="refund")
    expected = [] if passes else ["Nothing came. An MCP client came, but called no tool."]
    assert scope.problems_of_test("Nothing came.") == expected


@pytest.mark.parametrize(("name", "arguments"), [("refunds", {"id": 1}), ("refund", [1])])
def test_a_rejected_call_is_traced_and_still_matches_a_trace_that_lacks_it(name, arguments):
    def run(scope, errs):
        with Server() as server:
            url = server.open(scope).mcp_url
            rpc(url, "tools/call", name="refund")
            if errs:
                assert (
                    rpc(url, "tools/call", name=name, arguments=arguments).error["code"] == -32602
                )
        return scope.close().problems

    for file, errs in (("old.jsonl", False), ("new.jsonl", True)):
        run(Scope.of_scripts([{"tools": TOOLS}], tracing=Tracing(file=file)), errs)
    event = lines_of("new.jsonl")[-1]
    assert (event["name"], json.loads(event["arguments"])) == (name, arguments)
    assert event["rejected"] and not event["ran"]
    assert run(Scope.of_recording("old.jsonl"), errs=True) == []
    assert lab("diff", "old.jsonl", "new.jsonl").returncode == 0
    assert lab("show", "new.jsonl", "--html", "new.html").returncode == 0
