"""The harness as an MCP client."""

import asyncio
import json
import shlex
import signal
import socket
import sys
import threading
from pathlib import Path

import pytest
import uvicorn

from lab import LabError
from lab.harness import Harness, McpServer, Settings, journal
from lab.harness.tools import demo
from lab.trace.format import events
from tests import mcp_servers
from tests.kit import is_running, lab, script_of, started, until

ERAS = pytest.mark.parametrize("era", ["sdk", "old"])
COMPLETED = {"status": "completed", "result": mcp_servers.text("Built.")}


def command(*words):
    return [sys.executable, *(["-S"] if words[0] == "plain" else []), mcp_servers.__file__, *words]


def harness(url, *servers, tools=(), **more):
    return Harness(tools, Settings(backoff=0), base_url=url, mcp=servers, **more)


def plain(*names, name="shop", trust=True, **more):
    return McpServer(name, command("plain", *names), trust=trust, **more)


def calls():
    return [line for line in Path("calls").read_text().splitlines() if "start" not in line]


def recorded(ran, kind):
    return [e for e in journal.peek(Path(".lab/runs", ran.run_id))[0] if isinstance(e, kind)]


def results(ran):
    return [each.result for each in recorded(ran, events.ToolResult)]


def set_task(state):
    Path("task.new").write_text(json.dumps(state))
    Path("task.new").replace("task")


@pytest.fixture(params=["sdk", "old"])
def over_http(request):
    app = mcp_servers.sdk_server().streamable_http_app()

    async def serve(scope, receive, send):
        if request.param == "old" and (b"mcp-method", b"server/discover") in scope.get(
            "headers", ()
        ):
            await send({"type": "http.response.start", "status": 400})
            return await send({"type": "http.response.body"})
        return await app(scope, receive, send)

    server = uvicorn.Server(
        uvicorn.Config(serve, log_level="critical", timeout_graceful_shutdown=1)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        until(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        server.should_exit = True
        thread.join()


@pytest.mark.long
@ERAS
async def test_the_official_server_works_over_stdio(testbed, url, era, monkeypatch):
    monkeypatch.setenv("LLM_API_KEY", "not-for-the-server")
    monkeypatch.setenv("SHOP", "north")
    testbed.serve(script_of({"stock": {"item": "lamp"}}, "refuse"))
    ran = await harness(url, McpServer("shop", command(era), trust=True)).run("Go.")
    assert (ran.status, results(ran)[0]) == ("completed", "3 of lamp, key None, shop north")
    assert results(ran)[1].startswith("Error: ") and results(ran)[1].endswith("Out of stock.")
    assert [each.message for each in recorded(ran, events.ToolProgress)] == ["counting"]


async def test_the_official_server_works_over_http_and_learns_of_a_cancellation(
    testbed, url, over_http
):
    testbed.serve(script_of({"stock": {"item": "lamp"}}, "slow"))
    stop = asyncio.Event()
    agent = harness(
        url,
        McpServer("shop", over_http, trust=True),
        on_event=lambda e: e.type == "tool_progress" and e.name == "slow" and stop.set(),
    )
    ran = await agent.run("Go.", cancel=stop)
    assert results(ran)[0].startswith("3 of lamp")
    assert ran.reason.startswith("the outcome of slow {} is unknown")
    assert until(lambda: calls() == ["slow", "cancelled"])


async def test_a_question_pauses_the_run_and_only_a_call_that_was_cut_off_needs_settling(
    testbed, url, over_http
):
    testbed.serve(script_of("paint"))
    agent = harness(url, McpServer("shop", over_http, trust=True))
    ran = await agent.run("Go.")
    assert (ran.status, ran.reason) == ("interrupted", "paint asks: Which colour? (colour: string)")
    for wrong, words in (
        ({"color": "red"}, "Did you mean 'colour'"),
        ({"colour": 1}, "not of type"),
    ):
        with pytest.raises(LabError, match=words):
            await agent.resume(ran.run_id, answer=wrong)
    with pytest.raises(LabError, match="but for an answer"):
        await agent.resume(ran.run_id, approve=True)
    ran = await agent.resume(ran.run_id, answer={"colour": "red"})
    if recorded(ran, events.Question)[0].cut_off:
        assert "cut off at its question" in ran.reason
        ran = await agent.resume(ran.run_id, settle="not-done")
    assert (ran.status, results(ran), calls()) == ("completed", ["Painted red."], ["paint red"])
    assert lab("replay", f".lab/runs/{ran.run_id}/trace.jsonl").returncode == 0


async def test_a_question_can_be_declined(testbed, url, over_http):
    testbed.serve(script_of("paint"))
    agent = harness(url, McpServer("shop", over_http, trust=True))
    ran = await agent.resume((await agent.run("Go.")).run_id, reject="no")
    assert (ran.status, recorded(ran, events.ToolResult)[0].is_error) == ("completed", True)
    assert not Path("calls").exists()


@pytest.mark.long
@ERAS
def test_a_question_of_a_server_that_is_restarted_is_answered_from_the_command_line(era):
    Path("s.json").write_text(json.dumps(script_of("paint")))
    ran = lab(
        "run",
        "--script",
        "s.json",
        "--mcp",
        f"shop={shlex.join(command(era))}",
        "--trust",
        "shop",
        "--json",
    )
    run_id = json.loads(ran.stdout)["run_id"]
    assert f"lab resume {run_id} --answer JSON" in ran.stderr
    assert "--settle not-done" in lab("resume", run_id, "--answer", '{"colour": "red"}').stderr
    assert (lab("resume", run_id, "--settle", "not-done").returncode, calls()) == (0, ["paint red"])


@pytest.mark.parametrize(
    ("trust", "claims", "effect", "approval"),
    [
        (False, {"readOnlyHint": True}, "unsafe_write", True),
        (False, {"idempotentHint": True, "destructiveHint": False}, "unsafe_write", True),
        (True, {"readOnlyHint": True, "destructiveHint": True}, "read", False),
        (True, {}, "unsafe_write", True),
        (True, {"idempotentHint": True}, "idempotent_write", True),
        (True, {"destructiveHint": False}, "unsafe_write", False),
    ],
)
async def test_annotations_count_only_with_trust(testbed, url, trust, claims, effect, approval):
    Path("claims").write_text(json.dumps(claims))
    testbed.serve(script_of("act"))
    ran = await harness(url, plain("act", trust=trust)).run("Go.")
    assert recorded(ran, events.RunStarted)[0].tools[0].effect == effect
    assert (ran.status, calls()) == (("interrupted", []) if approval else ("completed", ["act"]))


async def test_an_approval_does_not_outlive_a_change_of_the_servers_tool(testbed, url):
    testbed.serve(script_of("act"))
    Path("claims").write_text("{}")
    ran = await harness(url, plain("act")).run("Go.")
    Path("claims").write_text('{"idempotentHint": true}')
    with pytest.raises(LabError, match="declared otherwise"):
        await harness(url, plain("act")).resume(ran.run_id, approve=True)
    with pytest.raises(LabError, match="needs the tools act"):
        await harness(url, plain("other")).resume(ran.run_id, approve=True)
    assert calls() == []


async def test_every_page_is_listed_and_names_change_only_where_they_must(testbed, url):
    long = "x" * 70
    own = ["a.b", "a_b", "read_file", "both", f"{long}1", f"{long}2", "kept"]
    servers = plain(*own), plain("both", name="depot")
    testbed.serve({"turns": [{"say": "Hello."}]})
    ran = await harness(url, *servers, tools=[demo.read_file]).run("Go.")
    names = [spec.name for spec in recorded(ran, events.RunStarted)[0].tools]
    assert {"read_file", "a_b", "shop_read_file", "shop_both", "depot_both", "kept"} < set(names)
    assert (len(set(names)), max(map(len, names))) == (9, 64)
    testbed.serve(script_of([{name: {"x": 1}} for name in names[1:]]))
    ran = await harness(url, *servers, tools=[demo.read_file]).run("Go.")
    assert (ran.status, calls()) == ("completed", [*own, "both"])


async def test_the_server_lives_as_long_as_the_run_and_its_death_is_an_unknown_outcome(
    testbed, url
):
    testbed.serve(script_of("die", "act"))
    agent = harness(url, plain("die", "act"))
    ran = await agent.run("Go.")
    assert ran.reason.startswith("the outcome of die {} is unknown")
    assert (await agent.resume(ran.run_id, settle="done")).status == "completed"
    pids = [line.split()[1] for line in Path("calls").read_text().splitlines() if "start" in line]
    assert (calls(), list(map(is_running, pids))) == (["die", "act"], [False, False])


async def test_a_server_that_died_during_a_read_is_started_again(testbed, url):
    Path("claims").write_text('{"readOnlyHint": true}')
    testbed.serve(script_of("die", "act"))
    ran = await harness(url, plain("die", "act")).run("Go.")
    assert (ran.status, results(ran)[1]) == ("completed", "ran act")


@pytest.mark.parametrize(
    ("code", "status"),
    [(-32022, "completed"), *((code, "interrupted") for code in (-32601, -32602, -32603, -32021))],
)
async def test_only_a_refused_request_is_known_to_have_done_nothing(testbed, url, code, status):
    testbed.serve(script_of(f"rpc{code}"))
    assert (await harness(url, plain(f"rpc{code}")).run("Go.")).status == status


async def test_a_read_with_invalid_params_is_an_error_for_the_model(testbed, url):
    Path("claims").write_text('{"readOnlyHint": true}')
    testbed.serve(script_of("rpc-32602"))
    ran = await harness(url, plain("rpc-32602")).run("Go.")
    assert ran.status == "completed"
    assert [each.kind for each in recorded(ran, events.ToolFailure)] == ["error"]


@pytest.mark.parametrize("fault", ["lost_reply", "disconnect", "hang"])
async def test_a_write_with_no_reply_is_never_sent_again(llm, fault):
    llm.script(
        {"turns": [{"call": "pay"}]}
        | {"tools": {"pay": {"faults": [fault], "annotations": {"destructiveHint": False}}}}
    )
    agent = harness(
        None, McpServer("lab", llm.mcp_url, trust=True, timeout=0.2 if fault == "hang" else 30)
    )
    ran = await agent.resume((await agent.run("Go.")).run_id)
    assert ran.reason.startswith("the outcome of pay {} is unknown")
    assert (ran.tool_runs, len(llm.effects)) == (1, int(fault == "lost_reply"))


@pytest.mark.parametrize(
    ("state", "status", "told"),
    [
        (COMPLETED, "completed", ["Built."]),
        (
            {"status": "completed", "result": mcp_servers.text("No bricks.", isError=True)},
            "completed",
            ["Error: No bricks."],
        ),
        ({"status": "failed", "error": {"code": -32603, "message": "Broke."}}, "interrupted", []),
        ({"status": "cancelled"}, "interrupted", []),
        (None, "interrupted", []),
    ],
    ids=["completed", "is-error", "failed", "cancelled", "expired"],
)
async def test_how_a_task_ends(testbed, url, state, status, told):
    Path("claims").write_text('{"idempotentHint": true, "destructiveHint": false}')
    if state:
        set_task(state)
    testbed.serve(script_of("build"))
    ran = await harness(url, plain("build")).run("Go.")
    assert (ran.status, results(ran), calls()) == (status, told, ["build"])
    assert "secret-handle" not in Path(".lab/runs", ran.run_id, "trace.jsonl").read_text()


@pytest.mark.long
def test_a_task_is_polled_and_not_called_again_after_a_sigkill():
    Path("s.json").write_text(json.dumps(script_of("build")))
    set_task({"statusMessage": "laying bricks"})
    with started(
        "run",
        "--script",
        "s.json",
        "--mcp",
        f"shop={shlex.join(command('plain', 'build'))}",
        "--trust",
        "shop",
    ) as child:
        run_id = child.stderr.readline().split()[1]
        next(line for line in child.stderr if "laying bricks" in line)
    set_task(COMPLETED)
    assert (lab("resume", run_id).returncode, calls()) == (0, ["build"])


@pytest.mark.parametrize("by", ["timeout", "cancellation"])
async def test_a_task_that_is_left_at_work_is_polled_again_on_resume(testbed, url, by):
    set_task({"statusMessage": "laying bricks"})
    testbed.serve(script_of("build"))
    stop = asyncio.Event()
    agent = harness(
        url,
        plain("build", timeout=0.3 if by == "timeout" else 30),
        on_event=lambda e: e.type == "tool_progress" and stop.set(),
    )
    ran = await agent.run("Go.", cancel=stop if by == "cancellation" else None)
    assert ran.reason.startswith("the outcome of build {} is unknown")
    set_task(COMPLETED)
    assert results(await agent.resume(ran.run_id)) == ["Built."]
    assert calls() == ["build"] + ["tasks/cancel null"] * (by == "cancellation")


async def test_a_tasks_question_is_answered_by_an_update(testbed, url):
    form = {"type": "object", "properties": {"floors": {"type": "integer"}}}
    question = {
        "method": "elicitation/create",
        "params": {"message": "How high?", "requestedSchema": form},
    }
    set_task({"status": "input_required", "inputRequests": {"q": question}})
    testbed.serve(script_of("build"))
    agent = harness(url, plain("build"))
    ran = await agent.resume((await agent.run("Go.")).run_id, answer={"floors": 2})
    assert results(ran) == ["Built."]
    assert calls() == [
        "build",
        'tasks/update {"q": {"action": "accept", "content": {"floors": 2}}}',
    ]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--mcp", "python server.py"], "--mcp takes NAME=COMMAND"),
        (["--mcp", "a=no-such-program"], "the MCP server a did not start: [Errno 2]"),
        (["--mcp", "a=true"], "the MCP server a did not start"),
        (["--mcp", "a=true", "--mcp", "a=true"], "two MCP servers are named 'a'"),
        (["--mcp", "shop=true", "--trust", "shoop"], "Did you mean 'shop'?"),
    ],
)
def test_a_mistake_in_a_server_is_named_and_leaves_no_run(flags, words):
    ran = lab("run", "--script", "plan", *flags)
    assert (ran.returncode, words in ran.stderr, "Traceback" in ran.stderr) == (2, True, False)
    assert not list(Path(".lab/runs").glob("*/"))


def test_without_the_extra_the_error_says_what_to_install(url, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(LabError, match=r"pip install '.\[mcp\]'"):
        harness(url, plain("act"))


@pytest.mark.long
def test_ctrl_c_ends_a_server_that_is_slow_to_start():
    silent = "a=sh -c 'echo $$ > pid.new; mv pid.new pid; exec sleep 600'"
    with started("run", "--script", "plan", "--mcp", silent) as child:
        until(Path("pid").exists)
        child.send_signal(signal.SIGINT)
        assert "did not start: it was cancelled" in child.communicate(timeout=30)[1]
    assert not is_running(int(Path("pid").read_text()))


@pytest.mark.long
def test_a_scripted_tools_fault_does_not_fire_again_after_a_resume():
    script = script_of("refund") | {"tools": {"refund": {"faults": ["disconnect"]}}}
    Path("s.yaml").write_text(json.dumps(script))
    run_id = json.loads(lab("run", "--script", "s.yaml", "--json").stdout)["run_id"]
    assert "is unknown" in lab("resume", run_id, "--approve").stderr
    assert lab("resume", run_id, "--settle", "not-done").returncode == 0


async def test_a_call_and_then_its_tasks_handle_would_survive_a_loss_of_power(testbed, url):
    synced = []

    class Watched(journal.Journal):
        def sync(self):
            synced.append(self.events[-1].type)
            super().sync()

    Path("claims").write_text('{"destructiveHint": false}')
    set_task(COMPLETED)
    testbed.serve(script_of("build"))
    await harness(url, plain("build"), journal=Watched).run("Go.")
    assert synced[:2] == ["tool_start", "task_started"]


@pytest.mark.parametrize("starts", [True, False], ids=["after-a-run", "after-a-failed-start"])
def test_a_process_that_a_server_started_ends_with_the_run(starts):
    server = shlex.join(command("plain", "pay")) if starts else "false"
    shell = f"sleep 30 <&- >&- 2>&- & echo $! > child; exec {server}"
    Path("s.yaml").write_text("turns: [say: Done.]")
    ran = lab("run", "Go.", "--script", "s.yaml", "--mcp", f"s=sh -c {shlex.quote(shell)}")
    assert (ran.returncode == 0) == starts
    assert not is_running(int(Path("child").read_text()))
