import asyncio
import contextlib
import http.client
import json
import signal
import socket
import time

import pytest

from lab.harness import Settings
from lab.plumbing import limits
from lab.plumbing.memo import Memo, Recent
from lab.provider.scope import Scope
from lab.provider.scripted import Options
from lab.provider.server import Server
from lab.script import load
from tests.kit import (
    DIALECTS,
    PATHS,
    PLAN_ANSWER,
    USER,
    Sdk,
    chat,
    first_request,
    post,
    result,
    said,
    send,
    started,
    until,
)

FLAKY = {
    "turns": [
        {"call": "list_files", "faults": [{"rate_limit": {"retry_after": 0.001}}]},
        {"say": "Done."},
    ]
}


@pytest.mark.long
def test_another_process_gives_the_same_bytes_and_stops_on_a_signal(testbed, url):
    testbed.serve("plan")
    with started("serve", "--port", 0) as child:
        other = child.stdout.readline().strip()
        assert other.startswith("http://127.0.0.1:")
        for dialect in DIALECTS:
            for stream in (False, True):
                request = first_request(dialect, stream=stream), PATHS[dialect]
                assert post(other, *request).data == post(url, *request).data
        child.send_signal(signal.SIGTERM)
        assert child.wait(10) == 0


def test_a_connection_is_kept_alive_unless_the_client_says_otherwise(testbed):
    testbed.serve("plan")
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", testbed.server.port)
    ) as connection:
        sockets = []
        for headers in ({}, {}, {"Connection": "close"}):
            connection.request(
                "POST", "/v1/chat/completions", json.dumps(first_request("chat")), headers
            )
            assert b"list_files" in connection.getresponse().read()
            sockets.append(connection.sock)
    assert sockets[0] is sockets[1] is not None
    assert sockets[2] is None


def test_routes(testbed):
    testbed.serve("plan")
    root = testbed.server.root
    assert post(root, None, "health", method="GET").json == {"status": "ok"}
    assert "timeout.log" in str(chat(f"{root}/recover/v1").message)
    assert "timeout.log" in str(chat(f"{root}/recover/mine/v1").message)
    assert "Did you mean 'recover'" in chat(f"{root}/recovr/v1").error["message"]
    assert chat(f"{root}/..%2Fscripts%2Fplan.yaml/v1").error["code"] == "lab_unknown_script"
    assert chat(root).status == chat(f"{root}/recover").status == 200
    assert "Is the base URL right?" in post(root, {}, "api/chat").error["message"]
    assert "/v1 twice" in chat(f"{root}/v1/v1").error["message"]
    assert post(f"{root}/v1", {}, "moderations").error["code"] == "lab_unknown_route"


def test_clients_interleave_and_attempts_are_counted_per_scope(testbed):
    testbed.serve(FLAKY)
    urls = [f"{testbed.server.root}/script/{name}/v1" for name in "ab"]
    assert [chat(each).status for each in urls] == [429, 429]
    messages = [chat(each).message for each in urls]
    for each, message in zip(urls, messages, strict=True):
        assert chat(each, USER, message, result("call_lab0t0p0")).message["content"] == "Done."


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_fault_fires_on_every_rerun_whoever_retries(testbed, url, dialect):
    scope = testbed.serve(FLAKY)
    assert Sdk(url, dialect, retries=1).finish() == "Done."
    by_hand = Sdk(url, dialect)
    with pytest.raises(Exception, match="429"):
        by_hand.finish()
    assert by_hand.finish() == "Done."
    assert [each.response.status for each in scope.trace().exchanges.values()] == [
        429,
        200,
        200,
    ] * 2


def test_faults_come_in_order_and_some_last(testbed, url):
    testbed.serve(
        {"turns": [{"say": "x", "faults": [{"server_error": {"times": 2}}, "overloaded"]}]},
        "0:rate_limit",
    )
    assert [chat(url).status for _ in range(5)] == [429, 500, 500, 503, 200]
    testbed.serve("plan", "all:auth")
    assert [chat(url).status for _ in range(3)] == [401] * 3


async def test_chaos_depends_on_the_seed_alone(testbed):
    async def faults(seed):
        scope = testbed.server.open(
            Scope.of_scripts(["runaway"], Options(load.schedule(chaos=0.3, seed=seed)))
        )
        ran = await testbed.harness(Settings(max_turns=15, attempts=20, backoff=0)).run("Go.")
        assert ran.status == "max_turns_exceeded"
        return [each.fault for each in scope.trace().exchanges.values()]

    first, again, other = [await faults(seed) for seed in (1, 1, 2)]
    assert first == again != other
    assert any(first)


@pytest.mark.parametrize("stream", [False, True])
def test_latency_delays_the_reply(testbed, url, stream):
    testbed.serve(
        {
            "latency": {"first_token": 0.05, "per_token": 0.01},
            "turns": [{"say": "a b c d e f g h i j"}],
        }
    )
    began = time.monotonic()
    chat(url, stream=stream)
    assert time.monotonic() - began >= 0.14


async def test_fifty_agents_share_one_server(testbed):
    testbed.serve("plan")
    runs = [testbed.harness(Settings(stream=bool(i % 2))).run(f"Task {i}.") for i in range(50)]
    assert {(r.status, r.answer, r.turns) for r in await asyncio.gather(*runs)} == {
        ("completed", PLAN_ANSWER, 3)
    }


async def test_a_run_survives_a_restart_of_the_server(testbed):
    servers = []

    def meddle(event):
        if event.type == "tool_result" and event.name == "read_file":
            testbed.server.stop()
        elif event.type == "retry" and not servers:
            servers.append(Server(port=testbed.server.port))
            servers[0].open(Scope.of_scripts(["plan"]))
            servers[0].__enter__()

    testbed.serve("plan")
    ran = await testbed.harness(Settings(backoff=0), on_event=meddle).run("Go.")
    servers[0].stop()
    assert (ran.answer, ran.turns, ran.tool_runs) == (PLAN_ANSWER, 3, 2)


def test_a_request_is_logged_before_its_reply_arrives(llm):
    llm.script({"turns": [{"say": "Hello."}]})
    events = llm._scope.recorder.events
    for count in range(1, 1001):
        chat(llm.base_url)
        assert len(events) == 1 + 2 * count
        assert count % 100 or len(llm.requests) == count


def test_open_streams_hold_up_neither_requests_nor_the_stop(testbed, url):
    scope = testbed.serve(
        {
            "turns": [{"say": "x"}],
            "branches": [
                {
                    "when": {"user": "wait"},
                    "turns": [{"say": "a b", "faults": {"stall": {"times": "always"}}}],
                }
            ],
        }
    )
    body = {"model": "m", "stream": True, "messages": [said("wait", "user")]}
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(contextlib.closing(send(url, body))) for _ in range(200)]
        until(lambda: scope.requests == 200)
        for each in streams[::2]:
            each.close()
        assert chat(url).status == 200
        testbed.server.stop()
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            streams[1].getresponse().read()


def test_a_body_over_the_limit_is_refused_before_it_is_sent(testbed):
    testbed.serve("plan")
    with socket.create_connection(("127.0.0.1", testbed.server.port)) as connection:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {limits.BODY_BYTES + 1}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (b"[" * 200 + b"]" * 200, "nested deeper"),
        (b"[" * 100_000 + b"]" * 100_000, "nested deeper"),
        (b"[" + b"0," * 2_100_000 + b"0]", "2,000,000 values"),
        (b'"\\ud800x"', "surrogate"),
        (b'"\xff"', "UTF-8"),
    ],
    ids=["deep", "deeper", "wide", "surrogate", "bytes"],
)
def test_json_past_a_limit_is_refused_and_the_server_lives(testbed, url, part, words):
    testbed.serve("plan")
    reply = post(url, b'{"model":"m","messages":[{"role":"user","content":"x","y":%b}]}' % part)
    assert reply.status == 400
    assert words.lower() in json.dumps(reply.error).lower()
    assert chat(url, said("a, " * 700_000, "user")).status == 200


def test_a_long_transcript_is_read_afresh_wherever_it_changed(testbed, url):
    testbed.serve(lambda conversation: conversation.user)
    words = [f"w{n}" for n in range(40)]
    for at, size in ((0, 30), (29, 30), (20, 30), (5, 40), (38, 40), (17, 20)):
        words[at] += "x"
        reply = chat(url, *(said(word, "user") for word in words[:size]))
        assert reply.message["content"].split() == words[:size]


def test_what_is_remembered_is_bounded(testbed, monkeypatch):
    memo, recent = Memo(len, len), Recent(10)
    for n in range(100):
        assert memo[f"{n:02}" * 500_000] == 1_000_000
        recent.put(n, n, 3)
    assert sum(map(len, memo)) <= limits.MEMO_BYTES
    assert [n for n in range(100) if recent.get(n)] == [97, 98, 99]
    monkeypatch.setattr(limits, "SCOPES", 2)
    testbed.serve(FLAKY)
    statuses = [chat(f"{testbed.server.root}/script/{name}/v1").status for name in "abcca"]
    assert statuses == [429, 429, 429, 200, 429]
