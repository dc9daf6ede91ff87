"""Other makers' models on the clouds. `make test-cloud-clients` runs the clouds' own clients."""

import base64
import json
import socket
from pathlib import Path

import pytest
from botocore.eventstream import EventStreamBuffer

import lab
from lab.dialects import vendors
from lab.provider import environment
from lab.provider.scope import Scope, Tracing
from lab.provider.scripted import Options
from lab.trace.format import bodies, files
from tests import kit
from tests.kit import PLAN_ANSWER, USER, Sdk, post
from tests.upstream import Answer, run_pytest, served, upstream

CLAUDE = "model/us.anthropic.claude-sonnet-4-5-20250929-v1%3A0"
VERTEX = "v1/projects/p/locations/us-east5/publishers/anthropic/models"
HELLO = {"turns": [{"say": "Hello there."}]}
BODY = {"max_tokens": 100, "messages": [USER]}


def root_of(llm):
    return llm.base_url.removesuffix("/v1")


def frames_of(data):
    buffer = EventStreamBuffer()
    buffer.add_data(data)
    return list(buffer)


def events_of(data):
    return [json.loads(base64.b64decode(json.loads(f.payload)["bytes"])) for f in frames_of(data)]


def text_of(events):
    return "".join(event.get("delta", {}).get("text", "") for event in events)


@pytest.fixture(autouse=True)
def _new_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.mark.parametrize(
    ("path", "model"),
    [
        (f"{CLAUDE}/invoke", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"),
        ("model/arn:aws:bedrock:r:1:inference-profile%2Fus.anthropic.c/invoke", "anthropic.c"),
        ("model/claude/invoke", "claude"),
        (f"{VERTEX}/claude-sonnet-4-5@20250929:rawPredict", "claude-sonnet-4-5@20250929"),
    ],
)
def test_claude_answers_as_the_model_in_the_path(llm, path, model):
    llm.script(HELLO)
    reply = post(root_of(llm), BODY, path).json
    assert reply["content"] == [{"type": "text", "text": "Hello there."}]
    assert reply["model"].endswith(model)
    assert llm.bill.turns == 1
    assert llm.warnings == []


def test_bedrock_streams_claudes_events_in_chunks(llm):
    llm.script(HELLO)
    reply = post(root_of(llm), BODY, f"{CLAUDE}/invoke-with-response-stream")
    assert reply.headers["content-type"] == "application/vnd.amazon.eventstream"
    assert text_of(events_of(reply.data)) == "Hello there."
    assert "Hello there." in llm.trace


def test_vertex_streams_and_counts_as_anthropic_does(llm):
    llm.script(HELLO)
    assert (
        text_of(post(root_of(llm), BODY, f"{VERTEX}/c:streamRawPredict").events) == "Hello there."
    )
    counted = post(root_of(llm), BODY | {"model": "c"}, f"{VERTEX}/count-tokens:rawPredict")
    assert counted.json == {"input_tokens": llm.bill.input_tokens}


def test_faults_on_invoke_take_bedrocks_form(llm):
    llm.script(HELLO, faults=["0:rate_limit", "0:stream_error", "0:keep_alives"])
    refused, cut, padded = (
        post(root_of(llm), BODY, f"{CLAUDE}/invoke-with-response-stream") for _ in range(3)
    )
    assert refused.headers["x-amzn-errortype"] == "ThrottlingException"
    assert frames_of(cut.data)[-1].headers[":exception-type"] == "serviceUnavailableException"
    assert text_of(events_of(padded.data)) == "Hello there."
    assert "Too many requests, please wait" in llm.trace
    assert '"message"' not in llm.trace


@pytest.mark.parametrize("model", ["amazon.nova-lite-v1%3A0", "anthropic.claude-v2", "arn:a%2Fb"])
def test_a_script_does_not_answer_for_a_model_with_another_format(testbed, model):
    testbed.serve(HELLO)
    assert post(testbed.server.root, BODY, f"model/{model}/invoke").status == 404


def test_a_key_is_masked_inside_the_base64_of_chunks():
    key = "sk-ant-api03-Zq8xW2vL9mN4pR7tY1uK5jH3"
    with lab.serve({"turns": [{"say": f"Use {key} now."}]}, trace="t.jsonl") as llm:
        post(root_of(llm), BODY, f"{CLAUDE}/invoke-with-response-stream")
    stored = bodies.of_response(files.read(Path("t.jsonl")).exchanges[1].response)
    assert text_of(events_of(stored)) == "Use [redacted] now."


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("vendor", "variable", "dialect"),
    [
        ("azure", "ANTHROPIC_FOUNDRY_BASE_URL", "messages"),
        ("gemini", "ANTHROPIC_GOOGLE_CLOUD_BASE_URL", "messages"),
        ("converse", "ANTHROPIC_BEDROCK_MANTLE_BASE_URL", "messages"),
        ("converse", "ANTHROPIC_AWS_BASE_URL", "messages"),
        ("converse", "AWS_BEDROCK_BASE_URL", "responses"),
    ],
)
def test_a_clouds_client_is_recorded_from_that_cloud_and_its_replay_sets_the_variable(
    testbed, vendor, variable, dialect, stream
):
    testbed.serve("plan")
    flags = [f"{vendor}={testbed.server.root}"]
    with served(Scope.of_upstream(flags, Tracing(file="t.jsonl"))) as scope:
        assert Sdk(scope.variables()[variable], dialect, stream).finish() == PLAN_ANSWER
    with served(Scope.of_recording("t.jsonl")) as scope:
        assert Sdk(scope.variables()[variable], dialect, stream).finish() == PLAN_ANSWER


@pytest.mark.parametrize(
    ("flag", "path", "sent"),
    [
        ("azure={}", "v1/deployments/d/embeddings", "/openai/deployments/d/embeddings"),
        ("{}/openai", "v1/deployments/d/embeddings", "/openai/deployments/d/embeddings"),
        ("azure={}/anthropic", "via/azure/v1/messages", "/anthropic/v1/messages"),
        ("converse={}/openai/v1", "via/converse/v1/responses", "/openai/v1/responses"),
        ("converse={}", f"{CLAUDE}/invoke", f"/{CLAUDE}/invoke"),
        ("gemini={}", f"{VERTEX}/c:rawPredict", f"/{VERTEX}/c:rawPredict"),
    ],
)
def test_a_recording_asks_the_upstream_for_the_real_path(flag, path, sent):
    with (
        upstream(Answer([b"{}"])) as real,
        served(Scope.of_upstream([flag.format(real.root)], Tracing())) as scope,
    ):
        post(scope.root, BODY, path)
    assert [each.target for each in real.seen] == [sent]


def test_javascripts_azure_client_is_served_under_openais_base_url(llm):
    llm.script(HELLO)
    reply = post(llm.base_url, {"messages": [USER]}, "deployments/d/chat/completions?api-version=1")
    assert reply.message["content"] == "Hello there."


def test_anthropics_cloud_clients_are_pointed_at_the_lab_only_when_asked():
    found = environment.variables("R", ["converse", "gemini"])
    assert found["ANTHROPIC_BEDROCK_BASE_URL"] == "R"
    assert found["ANTHROPIC_VERTEX_BASE_URL"] == "R/v1"
    assert "ANTHROPIC_BEDROCK_BASE_URL" not in environment.variables("R")


def test_azure_takes_away_the_variable_that_its_client_refuses():
    found = Scope.of_scripts(["plan"], Options(vendors=("azure",))).variables()
    assert found["ANTHROPIC_FOUNDRY_RESOURCE"] is None


@pytest.mark.parametrize("vendor", vendors.ON_REQUEST)
def test_naming_a_vendor_lets_no_other_client_out(vendor):
    assert environment.variables("R").items() <= environment.variables("R", [vendor]).items()


@pytest.mark.parametrize("own", [None, "AWS_REGION", "AWS_DEFAULT_REGION"])
def test_both_of_awss_variables_name_one_region(monkeypatch, own):
    if own:
        monkeypatch.setenv(own, "eu-west-1")
    found = environment.variables("R", ["converse"])
    region = "eu-west-1" if own else "us-east-1"
    assert found["AWS_REGION"] == found["AWS_DEFAULT_REGION"] == region


def test_a_header_that_is_sent_twice_is_served_or_named(testbed, caplog):
    with socket.create_connection(("127.0.0.1", testbed.server.port)) as link:
        link.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\nUser-Agent: a\r\nUser-Agent: b\r\n\r\n")
        is_served = b" 200 " in link.recv(100)  # as it is by an older aiohttp
    assert is_served != ("the header User-Agent twice" in caplog.text)


def test_a_client_that_speaks_http_2_is_told_which_handler_to_pass(testbed, caplog):
    with socket.create_connection(("127.0.0.1", testbed.server.port)) as link:
        link.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0")
        link.recv(1)
    assert "new NodeHttpHandler()" in caplog.text


@pytest.mark.parametrize(
    ("vendor", "held"),
    [
        ("converse", "AWS_PROFILE"),
        ("converse", "AWS_BEARER_TOKEN_BEDROCK"),
        ("converse", ".aws/credentials"),
        ("gemini", "GOOGLE_APPLICATION_CREDENTIALS"),
        ("gemini", ".config/gcloud/application_default_credentials.json"),
        ("azure", "ANTHROPIC_FOUNDRY_API_KEY"),
        ("azure", "AZURE_CLIENT_SECRET"),
    ],
)
def test_the_hint_names_a_cloud_that_has_credentials_and_was_not_named(monkeypatch, vendor, held):
    assert "credentials" not in vendors.hint(["app"], [], False)
    if "/" in held:
        Path(held).parent.mkdir(parents=True)
        Path(held).touch()
    else:
        monkeypatch.setenv(held, "dummy")
    for command in ("app", "opencode"):
        assert f"the real service: add --vendor {vendor}." in vendors.hint([command], [], False)
    assert "credentials" not in vendors.hint(["app"], [vendor], False)


def test_a_run_with_no_request_says_what_stops_azures_javascript_client():
    ran = kit.lab("exec", "plan", "--vendor", "azure", "--", "true")
    assert "AzureOpenAI refuses `endpoint`" in ran.stderr


@pytest.mark.long
def test_a_test_with_no_request_names_the_cloud_too(tmp_path):
    Path("test_it.py").write_text("def test_it(llm):\n    llm.script('plan')\n")
    ran = run_pytest(tmp_path, env={"AWS_PROFILE": "dummy"})
    assert 'add vendors=["converse"]' in ran.stdout
