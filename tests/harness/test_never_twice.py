"""A write is sent again only on proof that it did not happen, and no longer can."""

import asyncio
import errno
import http.client
import json
import ssl
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest

from lab import LabError
from lab.dialects.client import ROUTE
from lab.harness import Settings, ToolError, subagent, tool
from lab.harness.clock import Clock
from lab.trace.format import events
from tests.kit import script_of, started, until

POOL = ThreadPoolExecutor(1)
QUICK = Settings(backoff=0, max_wait=0.05)


def late_payer(way, paid, go):
    def commit():
        go.wait()
        paid.append(1)
        return "paid"

    async def commit_later():
        while not go.is_set():
            await asyncio.sleep(0.005)
        return commit()

    async def in_a_thread():
        return await asyncio.to_thread(commit)

    async def in_the_executor():
        return await asyncio.get_running_loop().run_in_executor(None, commit)

    async def shielded():
        return await asyncio.shield(commit_later())

    async def with_its_own_timeout():
        return await asyncio.wait_for(asyncio.to_thread(commit), 0.005)

    def in_its_own_thread():
        threading.Thread(target=commit).start()
        raise TimeoutError

    def in_its_own_pool():
        return POOL.submit(commit).result(0.005)

    function = {**locals(), "sync": commit}[way]
    function.__name__ = "pay"
    return tool(timeout=0.02, lookup=lambda: "found" if paid else None)(function)


WAYS = pytest.mark.parametrize(
    "way",
    [
        "sync",
        "in_a_thread",
        "in_the_executor",
        "shielded",
        "with_its_own_timeout",
        "in_its_own_thread",
        "in_its_own_pool",
    ],
)


@WAYS
async def test_a_write_that_is_still_running_is_not_sent_again(testbed, way):
    paid, go = [], threading.Event()
    tools = [late_payer(way, paid, go)]
    ran = await testbed.run(script_of("pay"), QUICK, tools, Path.cwd())
    harness = testbed.harness(tools=tools, workspace=Path.cwd())
    assert (await harness.resume(ran.run_id)).reason.endswith("it is still running")
    with pytest.raises(LabError, match="still running, so it may yet happen"):
        await harness.resume(ran.run_id, settle="not-done")
    go.set()
    await asyncio.to_thread(until, lambda: paid)
    ran = await harness.resume(ran.run_id)
    assert (ran.status, ran.tool_runs, paid) == ("completed", 1, [1])


async def test_a_write_that_ends_soon_after_its_timeout_is_found(testbed):
    paid, go = [], threading.Event()
    testbed.serve(script_of("pay"))
    later = threading.Timer(0.05, go.set)
    harness = testbed.harness(
        tools=[late_payer("sync", paid, go)],
        on_event=lambda e: e.type == "tool_failure" and later.start(),
    )
    assert ((await harness.run("Go.")).status, paid) == ("completed", [1])


async def test_a_write_that_was_stopped_by_its_timeout_is_looked_up_and_sent_again(testbed):
    tries = []

    @tool(timeout=0.02, lookup=lambda: None)
    async def pay() -> str:
        tries.append(1)
        return "paid" if tries[1:] else await asyncio.sleep(60)

    assert ((await testbed.run(script_of("pay"), QUICK, [pay])).status, len(tries)) == (
        "completed",
        2,
    )
    assert not list(testbed.runs.glob("*/*.running"))


def caused(error, cause, link="__cause__"):
    setattr(error, link, cause)
    return error


CUT = http.client.IncompleteRead(b"")


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (CUT, "unknown"),
        (http.client.BadStatusLine(""), "unknown"),
        (urllib.error.URLError(TimeoutError()), "unknown"),
        (ssl.SSLEOFError(), "unknown"),
        (OSError(errno.EHOSTUNREACH, ""), "unknown"),
        (asyncio.IncompleteReadError(b"", 1), "unknown"),
        (httpx2.RemoteProtocolError(""), "unknown"),
        (caused(RuntimeError(), caused(ValueError(), CUT)), "unknown"),
        (caused(RuntimeError(), CUT, "__context__"), "unknown"),
        (RuntimeError(CUT), "unknown"),
        (ExceptionGroup("", [ValueError(), ConnectionResetError()]), "unknown"),
        (caused(ToolError("failed", transient=True), CUT), "unknown"),
        (caused(ToolError("down"), ConnectionRefusedError()), "error"),
        (caused(ToolError("checked, and not done"), CUT, "__context__"), "error"),
        (urllib.error.HTTPError("", 504, "", {}, None), "unknown"),
        (httpx2.HTTPStatusError("", request=None, response=httpx2.Response(502)), "unknown"),
        (urllib.error.HTTPError("", 400, "", {}, None), "error"),
        (caused(ValueError(), KeyError()), "error"),
        (FileNotFoundError(errno.ENOENT, ""), "error"),
    ],
    ids=lambda each: each if isinstance(each, str) else type(each).__name__,
)
async def test_any_error_of_a_transport_leaves_a_writes_outcome_unknown(testbed, error, kind):
    @tool(retries=2)
    def pay() -> str:
        raise error

    ran = await testbed.run(script_of("pay"), QUICK, [pay])
    assert [each.kind for each in testbed.events(ran.run_id, events.ToolFailure)] == [kind]
    assert ran.status == ("interrupted" if kind == "unknown" else "completed")


@pytest.mark.parametrize(("lifetime", "sent"), [(14.5, 1), (15.5, 2)])
async def test_a_key_must_outlive_the_wait_and_the_resend(testbed, lifetime, sent):
    class Stopped(Clock):
        def now(self):
            return 1000.0

        async def sleep(self, seconds):
            pass

    tries = []

    @tool(effect="idempotent_write", timeout=5, key_lifetime=lifetime)
    def pay() -> str:
        tries.append(1)
        if not tries[1:]:
            raise ConnectionError
        return "paid"

    testbed.serve(script_of("pay"))
    await testbed.harness(Settings(backoff=5), [pay], clock=Stopped()).run("Go.")
    assert len(tries) == sent


def piece(arguments, whole=True, index=0, id="c1"):
    named = {"id": id, "type": "function", "function": {"name": "pay", "arguments": arguments}}
    return {"index": index, **(named if whole else {"function": {"arguments": arguments}})}


ONE, TWO = '{"n": 1}', '{"n": 2}'


@pytest.mark.parametrize(
    ("pieces", "arguments"),
    [
        ([piece(ONE), piece(ONE)], [ONE]),
        ([piece(ONE), piece(TWO, index=1, id="c2"), piece(ONE)], [ONE, TWO]),
        ([piece(ONE), piece("")], [ONE]),
        ([piece('{"n'), piece('{"n":', False), piece(ONE, False)], [ONE]),
        ([piece('{"n'), piece('{"n":'), piece(ONE), piece(ONE)], [ONE]),
        ([piece('{"n"'), piece(":1}", False), piece(ONE, False)], [ONE]),
        ([piece('{"n"'), piece(": 1}", False), piece(ONE)], [ONE]),
        ([piece(ONE), piece(TWO)], [ONE, TWO]),
        ([piece(ONE), piece(ONE, id="c2")], [ONE, ONE]),
        ([piece(ONE), piece(ONE, index=1)], [ONE, ONE]),
        ([piece('{"n":'), piece(ONE, False), piece("}", False)], ['{"n":{"n": 1}}']),
        ([piece(ONE), piece(TWO, False)], [ONE + TWO]),
    ],
)
def test_a_stream_that_repeats_itself_holds_each_call_once(pieces, arguments):
    chunks = [{"choices": [{"delta": {"tool_calls": [each]}}]} for each in pieces]
    assert [call.arguments for call in ROUTE.dialect.parse_stream(chunks).reply.calls] == arguments


def test_a_stream_that_ends_with_the_whole_message_holds_it_once():
    message = {"content": "Paying.", "tool_calls": [piece(ONE)]}
    reply = ROUTE.dialect.parse_stream(
        [{"choices": [{key: message}]} for key in ("delta", "message")]
    ).reply
    assert (reply.text, len(reply.calls)) == ("Paying.", 1)


@pytest.mark.parametrize(
    ("spread", "paid"), [([None, ONE], [1]), ([None, ONE, TWO], [1, 2]), ([ONE, ONE], [1])]
)
async def test_calls_in_later_choices_run_once_each(testbed, spread, paid):
    done = []

    @tool
    def pay(n: int) -> None:
        done.append(n)

    messages = [
        {"tool_calls": [piece(each, id=f"c{at}")]} if each else {"content": "On it."}
        for at, each in enumerate(spread)
    ]
    body = {
        "choices": [
            {"index": at, "message": each, "finish_reason": "stop"}
            for at, each in enumerate(messages)
        ]
    }
    testbed.serve(
        {"turns": [{"say": "Done.", "repeat": 2}]},
        f"0:{json.dumps({'status': {'code': 200, 'body': body}})}",
    )
    assert ((await testbed.harness(tools=[pay]).run("Go.")).status, done) == ("completed", paid)


@pytest.mark.long
@pytest.mark.parametrize(
    "work",
    ["asyncio.to_thread(time.sleep, 600)", "asyncio.wrap_future(POOL.submit(time.sleep, 600))"],
)
def test_the_command_exits_though_a_tools_thread_runs_on(work):
    Path("box.py").write_text(
        "import asyncio, concurrent.futures, time\nfrom lab.harness import tool\n"
        "POOL = concurrent.futures.ThreadPoolExecutor()\n"
        f"@tool(timeout=0.05)\nasync def pay() -> str:\n    await {work}\n"
    )
    Path("s.json").write_text(json.dumps(script_of("pay")))
    with started("run", "--script", "s.json", "--toolbox", "box.py", "--json") as child:
        assert (child.wait(30), json.load(child.stdout)["status"]) == (5, "interrupted")


async def test_a_refused_second_try_does_not_prove_that_the_first_did_nothing(testbed):
    @tool(retries=2)
    def pay() -> None:
        refused = ConnectionRefusedError()
        refused.__context__ = TimeoutError()
        raise ToolError("The bank is down.", transient=True) from refused

    ran = await testbed.run(script_of("pay"), QUICK, [pay])
    assert (ran.status, ran.tool_runs, "is unknown" in ran.reason) == ("interrupted", 1, True)


async def test_a_sub_agents_write_that_is_cancelled_has_an_unknown_outcome(testbed):
    cancel = asyncio.Event()

    @tool
    async def pay() -> None:
        cancel.set()
        await asyncio.Future()

    child = {"when": {"offers": "pay"}, "turns": [{"call": "pay"}]}
    testbed.serve(script_of({"clerk": {"task": "Pay."}}) | {"branches": [child]})
    ran = await testbed.harness(tools=[subagent("clerk", "Pays.", [pay])]).run("Go.", cancel=cancel)
    assert "the outcome of pay {} is unknown" in ran.reason
