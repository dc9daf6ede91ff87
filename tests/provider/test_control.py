"""The control API, as a test runner in another language uses it."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import jsonschema
import pytest

from lab import LabError
from lab.plumbing import limits
from lab.provider.control import Control
from lab.provider.server import Server
from tests.kit import (
    PLAN_ANSWER,
    ROOT,
    USER,
    Sdk,
    chat,
    first_request,
    lab,
    post,
    result,
    said,
    send,
    started,
    until,
)

HELLO = {"turns": [{"say": "Hello."}]}
TWO = {"turns": [{"say": "Hello."}, {"say": "Bye."}]}
PICKY = {"turns": [{"say": "Hello.", "when": {"user": "pear"}}]}


def api_at(root):
    def api(method, name="a", body=None, headers=None):
        return post(f"{root}/_lab/scopes", body, name, headers, method)

    return api


@pytest.fixture
def api():
    with Server() as server:
        Control(server)
        yield api_at(server.root)


def made(api, name="a", **form):
    return api("PUT", name, form).json["base_url"]


def test_a_scope_is_made_read_and_ended_as_its_description_says(api):
    described = json.loads((ROOT / "docs" / "control.openapi.json").read_text())
    scope = api("PUT", body={"script": "plan"}).json
    assert Sdk(scope["env"]["OPENAI_BASE_URL"], "chat").finish("errors.log") == PLAN_ANSWER
    seen, ended = api("GET").json, api("DELETE")
    assert seen["calls"][0] == {"name": "list_files", "arguments": {}, "result": "errors.log"}
    assert (len(seen["requests"]), seen["bill"]["turns"], ended.status) == (3, 3, 200)
    for name, body in {"Made": scope, "Observed": seen, "Ended": ended.json}.items():
        jsonschema.validate(body, described | {"$ref": f"#/components/schemas/{name}"})
    assert (api("GET").status, chat(scope["base_url"]).status) == (404, 410)


def test_a_swallowed_error_fails_only_its_own_scope_among_fifty(api):
    def run(number):
        url = made(api, f"test-{number}", script=PICKY)
        chat(url, said("apple" if number == 7 else "pear", "user"))
        return api("DELETE", f"test-{number}").status

    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(run, range(50))) == [200] * 7 + [409] + [200] * 42


@pytest.mark.parametrize(
    ("form", "requests", "status", "words"),
    [
        ({"script": HELLO}, 0, 409, "no request reached the lab"),
        ({"script": TWO}, 1, 200, "turn 1 was never played"),
        ({"script": TWO, "strict": True}, 1, 409, "turn 1 was never played"),
    ],
)
def test_the_verdict_is_that_of_a_test(api, form, requests, status, words):
    url = made(api, **form)
    for _ in range(requests):
        chat(url)
    ended = api("DELETE")
    assert ended.status == status
    assert words in ended.json["problems" if status == 409 else "warnings"][0]


def test_the_problems_of_a_source_that_was_replaced_still_count(api):
    chat(made(api, script=PICKY))
    assert chat(made(api, script=HELLO)).status == 200
    assert "'pear'" in api("DELETE").json["problems"][0]


def test_a_recording_is_given_as_text_and_must_be_played_whole(api, llm):
    llm.script("plan", trace="t.jsonl")
    Sdk(llm.base_url, "chat").finish("errors.log")
    text = Path("t.jsonl").read_text()
    assert Sdk(made(api, "whole", replay=text), "chat").finish("errors.log") == PLAN_ANSWER
    Sdk(made(api, "part", replay=text), "chat").ask()
    assert [api("DELETE", name).status for name in ("whole", "part")] == [200, 409]


def test_the_scope_that_was_least_recently_used_is_forgotten(api, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_SCOPES", 2)
    urls = [made(api, name, script=HELLO) for name in "ab"]
    api("GET", "a")
    made(api, "c", script=HELLO)
    assert [chat(url).status for url in urls] == [200, 410]
    assert "least recently used" in api("DELETE", "b").error["message"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"script": {"turns": [{"say": "a"}, {"sya": "b"}]}}, ["turns[1]", "sya"]),
        ({"script": {"turns": [{"say": "a", "when": {"user": {"regex": "("}}}]}}, ["when.user"]),
        ({"script": HELLO, "faults": ["3:rate_limit"]}, ["the turns are 0 to 0"]),
        ({"script": HELLO, "stirct": True}, ["stirct"]),
        ({"script": HELLO, "ignore": "("}, ["ignore"]),
        ({"script": HELLO, "replay": ""}, ["either"]),
        ({}, ["either"]),
        ({"replay": "", "vendors": ["gemini"]}, ["`vendors` goes with `script`"]),
        ({"replay": "{}\n"}, ["line 1"]),
        (b"{", ["not JSON"]),
        (b'{"replay": "\\ud800"}', []),
    ],
)
def test_a_mistake_gets_its_place_and_cause_and_makes_no_scope(api, body, words):
    refused = api("PUT", body=body)
    assert refused.status == 400 and all(each in refused.error["message"] for each in words)
    assert api("GET").status == 404


@pytest.mark.parametrize(
    "form",
    [{"script": "s.yaml"}, {"script": "s.py:f"}, {"script": "."}, {"replay": "s.yaml"}]
    + [{"script": HELLO, "trace": "made"}],
)
def test_a_path_or_a_function_is_never_taken(api, form):
    Path("s.yaml").write_text(json.dumps(HELLO))
    Path("s.py").write_text("open('made', 'w').close()\ndef f(_): return 'Hello.'")
    assert api("PUT", body=form).status == 400 and not Path("made").exists()


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "null"}, {"Origin": "http://localhost"}]
    + [{"Host": host} for host in ("example.test", "localhost.example.test:80", "a:b", "[", "")],
    ids=str,
)
def test_a_web_page_and_a_foreign_name_are_refused(api, headers):
    made(api, script=HELLO)
    asked = [("PUT", {"script": HELLO}), ("GET", None), ("DELETE", None)]
    assert [api(method, "a", body, headers).status for method, body in asked] == [403] * 3
    assert api("GET", headers={"Host": "localhost:8400"}).status == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "::0", "0:0:0:0:0:0:0:0", "192.0.2.1", ""])
def test_it_does_not_start_off_loopback(host):
    with Server() as server, pytest.raises(LabError, match="this machine only"):
        server.host = host  # so that the test itself listens on loopback alone
        Control(server)


def test_without_the_flag_the_server_says_how_to_get_it(testbed):
    refused = api_at(testbed.server.root)("PUT", body={"script": HELLO})
    assert refused.status == 410 and "--control" in refused.error["message"]


@pytest.fixture(scope="module")
def strict_api():
    with started("serve", "--control", "--strict", "--port", 0) as server:
        yield api_at(server.stdout.readline().strip().removesuffix("/v1"))


def test_lab_serve_control_serves_it(strict_api):
    assert chat(made(strict_api, script=HELLO)).message["content"] == "Hello."
    assert strict_api("DELETE").status == 200


def test_a_strict_server_makes_strict_scopes(strict_api):
    chat(made(strict_api, "b", script=TWO))
    assert strict_api("DELETE", "b").status == 409


def test_the_version_is_printed():
    ran = lab("--version")
    assert (ran.returncode, ran.stdout) == (0, f"looplab {version('looplab')}\n")


@pytest.mark.long
def test_the_servers_flags_are_the_defaults_and_its_last_line_counts_every_scope():
    flags = ["--strict", "--lenient", "--cache", "--fault", "0:server_error", "--vendor", "gemini"]
    with started("serve", "--control", "--port", 0, *flags) as server:
        api = api_at(server.stdout.readline().strip().removesuffix("/v1"))
        scope = api("PUT", body={"script": HELLO}).json
        assert "GEMINI_API_KEY" in scope["env"]
        long = said("word " * 2000, "user")
        replies = [chat(scope["base_url"], long, result("of no call")) for _ in range(4)]
        assert [each.status for each in replies] == [500, 200, 500, 200]
        assert replies[3].json["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert chat(made(api, "b", script=TWO, faults=[])).status == 200
        assert api("DELETE", "b").status == 409
        server.terminate()
        assert server.communicate(timeout=30)[1] == "lab: 5 requests, 1 error, 1 warning\n"
    assert server.returncode == 0


@pytest.mark.parametrize("fault", ["hang", "stall"])
def test_the_end_of_a_scope_cuts_off_a_request_that_hangs(api, fault):
    url = made(api, script=HELLO, faults=f"0:{fault}")
    with contextlib.closing(send(url, {"model": "m", "messages": [USER]})) as connection:
        until(lambda: api("GET").json["requests"])
        api("DELETE")
        connection.sock.settimeout(5)
        with contextlib.suppress(ConnectionError):
            while connection.sock.recv(4096):
                pass


def test_each_requests_headers_are_listed_as_sent(llm):
    llm.script("plan")
    for tenant in "ab":
        post(llm.base_url, first_request("chat"), headers={"X-Tenant": tenant, "Api-Key": "k"})
    assert [each["x-tenant"] for each in llm.headers] == ["a", "b"]
    assert llm.headers[0]["api-key"] == "k"


def test_the_control_api_masks_the_credentials_among_headers(testbed):
    Control(testbed.server)
    root, key = testbed.server.root, "sk-proj-Zq8xW2vL9mN4pR7tY1uK5jH3"
    url = post(root, {"script": "plan"}, "_lab/scopes/a", method="PUT").json["base_url"]
    sent = {"Authorization": "Bearer k", "Cookie": "a=b", "X-Note": f"\xff {key}", "X-Tenant": "a"}
    post(url, first_request("chat"), headers=sent)
    [seen] = post(root, None, "_lab/scopes/a", method="GET").json["headers"]
    assert [seen[name.lower()] for name in sent] == ["[redacted]"] * 2 + ["? [redacted]", "a"]
