import contextlib
import json
from decimal import Decimal
from pathlib import Path

import pytest

from lab import LabError
from lab.as_script import as_script
from lab.dialects.wire import HttpResponse
from lab.provider.proxied import upstreams
from lab.provider.router import Router
from lab.provider.scope import Scope, Tracing
from lab.provider.server import Server
from lab.provider.source import Source
from lab.trace.format import files
from lab.trace.matching import diff
from tests.kit import (
    DIALECTS,
    PATHS,
    PLAN_ANSWER,
    USER,
    Sdk,
    chat,
    first_request,
    post,
    said,
    send,
    until,
)

SECRET = "planted9secret7value5abcdef"


@pytest.fixture
def proxy():
    with Server() as server:
        yield server


@contextlib.contextmanager
def recording(proxy, testbed, path="t.jsonl", **rules):
    flags = [testbed.server.base_url, f"messages={testbed.server.root}"]
    scope = proxy.open(Scope.of_upstream(flags, Tracing(file=path, **rules)))
    yield scope
    scope.close()


def replaying(proxy, **rules):
    return proxy.open(Scope.of_recording("t.jsonl", Tracing(**rules)))


def ask(proxy, text, **more):
    return chat(proxy.base_url, said(text, "user"), **more)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("stream", [False, True])
def test_record_replay_diff_and_script_in_every_dialect(testbed, proxy, dialect, stream):
    def agent(url):
        return Sdk(url, dialect, stream, retries=1).finish()

    for path in ("t.jsonl", "again.jsonl"):
        testbed.serve("plan", "1:{rate_limit: {retry_after: 0.001}}")
        with recording(proxy, testbed, path):
            assert agent(proxy.base_url) == PLAN_ANSWER
    assert Path("t.jsonl").read_bytes() == Path("again.jsonl").read_bytes()
    recorded, upstream = files.read(Path("t.jsonl")), testbed.serve("plan")

    scope = replaying(proxy)
    assert agent(proxy.base_url) == PLAN_ANSWER
    assert (scope.problems(), upstream.requests) == ([], 0)
    assert diff.divergences(recorded, scope.trace()) == []

    Path("s.yaml").write_text(as_script(recorded).text)
    scripted = testbed.serve("s.yaml")
    assert agent(testbed.server.base_url) == PLAN_ANSWER
    assert [each.response.status for each in scripted.trace().exchanges.values()] == [
        200,
        429,
        200,
        200,
    ]
    assert scripted.trace().bill().usd == recorded.bill().usd
    assert "differs" in diff.divergences(recorded, changed(testbed, dialect, stream))[0]


def changed(testbed, dialect, stream):
    scope = testbed.serve("recover")
    Sdk(testbed.server.base_url, dialect, stream).finish()
    return scope.trace()


def test_recorded_traffic_is_priced_by_its_model(testbed, proxy):
    testbed.serve("plan")
    with recording(proxy, testbed) as scope:
        usage = chat(proxy.base_url).json["usage"]
    expected = usage["prompt_tokens"] * Decimal("2.5") + usage["completion_tokens"] * 10
    assert scope.trace().bill().usd == expected / 10**6


def test_a_miss_shows_the_turn_the_path_and_a_diff_and_stays_here(testbed, proxy):
    def tools(word):
        return [
            {"type": "function", "function": {"name": "f", "description": f"Read {word} file."}}
        ]

    upstream = testbed.serve("plan")
    with recording(proxy, testbed):
        chat(proxy.base_url, tools=tools("a"))
    replaying(proxy)
    error = chat(proxy.base_url, tools=tools("any")).error
    assert (error["code"], upstream.requests) == ("lab_replay_miss", 1)
    assert "turn 0 at $.tools[0].function.description" in error["message"]
    assert "- Read a file.\n  + Read any file." in error["message"]


def test_order_is_free_but_edits_and_repeats_are_not(testbed, proxy):
    testbed.serve(lambda conversation: conversation.user.upper())
    with recording(proxy, testbed):
        ask(proxy, "a"), ask(proxy, "b")
    scope = replaying(proxy)
    assert ask(proxy, "b").message["content"] == "B"
    assert "stopped early, before turn 0" in scope.problems()[0]
    assert ask(proxy, "a!").status == ask(proxy, "a", temperature=1).status == 400
    assert ask(proxy, "a").message["content"] == "A"
    assert "used up" in ask(proxy, "a").error["message"]


def test_ignore_rules_apply_to_both_sides(testbed, proxy):
    def prompt(n, verb="Read"):
        return f"{verb} /tmp/tmpab{n}/a.txt at 2026-01-0{n}T10:00:0{n}Z as {n}b4e28ba-2fa1-11d2-883f-0016d3cca427 job{n}"

    testbed.serve("plan")
    with recording(proxy, testbed, ignore=["timestamps", "uuids", "$.metadata.run"]):
        ask(proxy, prompt(1), metadata={"run": "1"})
    replaying(proxy, ignore=["temp-paths", r"job\d"])
    assert ask(proxy, prompt(2, "Burn"), metadata={"run": "2"}).status == 400
    assert ask(proxy, prompt(2).replace("a.txt", "b.txt"), metadata={"run": "2"}).status == 400
    assert ask(proxy, prompt(2), metadata={"run": "2"}).status == 200


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("secret", "headers", "query", "rules"),
    [
        (SECRET, {"Authorization": f"Bearer {SECRET}"}, "", []),
        (SECRET, {"x-api-key": SECRET}, "", []),
        (SECRET, {"Cookie": f"a=b; scope={SECRET}"}, "", []),
        (SECRET, {}, f"?key={SECRET}", []),
        (SECRET, {}, "", [SECRET]),
        (SECRET, {}, "", [r"pla\w+def"]),
        ("sk-proj-" + SECRET, {}, "", []),
    ],
    ids=["bearer", "header", "cookie", "query", "literal-rule", "rule", "shape"],
)
def test_a_planted_key_is_in_no_byte_even_across_frames(
    testbed, proxy, dialect, secret, headers, query, rules
):
    testbed.serve({"turns": [{"say": f"It is {secret}.", "call": {"read_file": {"path": secret}}}]})
    key = "input" if dialect == "responses" else "messages"
    body = first_request(dialect, stream=True, **{key: [said(f"My key: {secret} ok", "user")]})
    with recording(proxy, testbed, redact=rules):
        assert post(proxy.base_url, body, PATHS[dialect] + query, headers).status == 200
    text = Path("t.jsonl").read_text()
    assert not any(piece in text for piece in ("planted", "anted", "abcdef"))
    assert files.read(Path("t.jsonl")).exchanges[1].parsed.reply.text == "It is [redacted]."
    scope = replaying(proxy)
    assert post(proxy.base_url, body, PATHS[dialect]).status == 200
    assert scope.problems() == []


def test_a_chunk_passes_at_once_and_a_cut_stream_is_recorded_as_cut(testbed, proxy):
    testbed.serve("plan", "0:stall")
    with recording(proxy, testbed) as scope:
        with contextlib.closing(send(proxy.base_url, first_request("chat", stream=True))) as stream:
            assert stream.getresponse().readline().startswith(b"data: {")
        until(lambda: not scope.unanswered)
    response = files.read(Path("t.jsonl")).exchanges[1].response
    assert (response.end, bool(response.frames)) == ("stall", True)


@pytest.mark.parametrize(
    "fault", ["stream_abort", "disconnect", "stream_error", "{status: {code: 502, body: <html>}}"]
)
def test_a_failure_replays_as_it_happened_and_becomes_a_script(testbed, proxy, fault):
    def failure(url):
        with pytest.raises(Exception) as raised:
            Sdk(url, "chat", stream=True).reply()
        return type(raised.value)

    testbed.serve("plan", f"0:{fault}")
    with recording(proxy, testbed):
        live = failure(proxy.base_url)
    replaying(proxy)
    assert failure(proxy.base_url) is live
    # As a real provider's recording would be: with no header that names the fault.
    Path("t.jsonl").write_text(Path("t.jsonl").read_text().replace("x-lab-fault", "x-other"))
    Path("s.yaml").write_text(as_script(files.read(Path("t.jsonl"))).text)
    testbed.serve("s.yaml")
    assert failure(testbed.server.base_url) is live


def test_unicode_line_breaks_survive_the_stream_and_the_file(testbed, proxy):
    text = "a\u2028b\x85c"
    testbed.serve({"turns": [{"say": text}]})
    with recording(proxy, testbed):
        Sdk(proxy.base_url, "chat", True, messages=[said(text, "user")]).finish()
    replaying(proxy)
    assert Sdk(proxy.base_url, "chat", True, messages=[said(text, "user")]).finish() == text


def test_a_key_goes_to_no_other_vendor(testbed, proxy):
    upstream = testbed.serve("plan")
    proxy.open(Scope.of_upstream([testbed.server.base_url], Tracing(file="t.jsonl")))
    reply = post(proxy.base_url, first_request("messages"), "messages", {"x-api-key": SECRET})
    assert "--upstream messages=URL" in reply.error["message"]
    assert upstream.requests == 0
    for flag in ("api.openai.com", "chta=http://127.0.0.1", "ftp://127.0.0.1"):
        with pytest.raises(LabError, match="--upstream"):
            upstreams([flag])


def test_a_redirect_is_followed_by_neither_proxy_nor_client(testbed, proxy):
    class Redirecting(Source):
        async def respond(self, request):
            return HttpResponse(
                307, {"location": f"{testbed.server.root}/plan/v1/chat/completions"}, []
            )

    upstream = testbed.server.open(Scope(Router(source=Redirecting())))
    with recording(proxy, testbed):
        reply = chat(proxy.base_url)
    assert (reply.status, reply.headers["location"], upstream.requests) == (307, None, 1)


def test_a_failed_recording_leaves_the_old_trace(testbed, proxy):
    Path("t.jsonl").write_text("old")
    testbed.server.stop()
    with recording(proxy, testbed):
        pass
    with recording(proxy, testbed):
        assert chat(proxy.base_url).error["code"] == "lab_upstream_unreachable"
    assert Path("t.jsonl").read_text() == "old"
    assert json.dumps(USER["content"]) in Path("t.jsonl.partial").read_text()
