"""Gemini and Converse, refereed by google-genai and boto3."""

import functools
import json
import os
import sys
from decimal import Decimal

import boto3
import botocore
import pytest
from botocore.config import Config
from google import genai

import lab
from lab.billing import tokens
from lab.dialects import vendors
from lab.dialects.routes import DIALECTS
from lab.script.faults import KINDS, Fault
from lab.trace.format import files
from tests import kit
from tests.kit import PLAN_ANSWER, ROOT, post
from tests.vendor_agent import Converse, Gemini, finish

AGENT = [sys.executable, ROOT / "tests" / "vendor_agent.py"]
THOUGHT = "I need the list first."
THINKS = {"turns": [{"think": THOUGHT, "call": "list_files"}, {"think": "Now.", "say": "Done."}]}
SAYS_AND_CALLS = {
    "turns": [{"say": "One moment, please.", "call": {"read_file": {"path": "a.txt"}}}]
}
GENERATE = "v1beta/models/gemini-2.5-flash:generateContent"
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
both_vendors = pytest.mark.parametrize("vendor", ["gemini", "converse"])


@functools.cache
def session():
    return boto3.Session("id", "secret", region_name="us-east-1")


def agent_of(vendor, base_url, stream=False, **more):
    root = base_url.removesuffix("/v1")
    if vendor == "gemini":
        options = {
            "base_url": root,
            "client_args": {"verify": False},
            "async_client_args": {"verify": False},
        }
        return Gemini(stream, client=genai.Client(api_key="k", http_options=options), **more)
    config = Config(retries={"total_max_attempts": 1})
    client = session().client("bedrock-runtime", endpoint_url=root, config=config)
    return Converse(stream, client=client, **more)


@pytest.mark.long
@pytest.mark.parametrize(
    ("vendor", "env"),
    [
        ("gemini", {}),
        ("gemini", {"GOOGLE_GENAI_USE_VERTEXAI": "true"}),
        ("converse", {}),
    ],
)
def test_the_sdk_finishes_and_is_recorded_replayed_and_scripted(testbed, tmp_path, vendor, env):
    testbed.serve("plan")
    key = "real-" + "k3y" * 10
    real = {"GEMINI_API_KEY": key, "AWS_BEARER_TOKEN_BEDROCK": key}
    for words, keys in (
        (["record", "--upstream", f"{vendor}={testbed.server.root}", "--trace", "t.jsonl"], real),
        (["replay", "t.jsonl"], {}),
        (["exec", "t.yaml", "--strict", "--vendor", vendor], {}),
    ):
        ran = kit.lab(*words, "--", *AGENT, vendor, env=env | keys)
        assert (ran.returncode, ran.stdout) == (0, f"{PLAN_ANSWER}\n" * 2), ran.stderr
        assert "6 turns in 6 requests" in ran.stderr
        assert "guess" not in ran.stderr
        (tmp_path / "t.yaml").write_text(kit.lab("script", "t.jsonl").stdout)
    assert key not in (tmp_path / "t.jsonl").read_text()
    assert kit.lab("show", "t.jsonl").stdout.count('call read_file {"path":"errors.log"}') == 2


def test_a_signed_request_is_not_passed_on(testbed):
    upstream = testbed.serve("plan")
    env = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "secret"}
    words = ["--upstream", f"converse={testbed.server.root}", "--trace", "t.jsonl"]
    ran = kit.lab("record", *words, "--", *AGENT, "converse", env=env)
    assert (ran.returncode, upstream.requests) == (1, 0)
    assert "set AWS_BEARER_TOKEN_BEDROCK" in ran.stderr


def test_the_upstream_gets_the_bedrock_key_in_place_of_the_signature():
    signed = {"authorization": "AWS4-HMAC-SHA256 x", "x-amz-security-token": "t", "accept": "a"}
    passed = vendors.authorized(signed, {"AWS_BEARER_TOKEN_BEDROCK": "key"})
    assert passed == {"authorization": "Bearer key", "accept": "a"}


@pytest.mark.parametrize(
    ("env", "seen"),
    [({}, "lab-dummy"), ({"AWS_ACCESS_KEY_ID": "mine"}, "mine"), ({"AWS_PROFILE": "work"}, "")],
)
def test_a_users_own_aws_credentials_are_left_alone(tmp_path, env, seen):
    shown = ["sh", "-c", 'echo "$AWS_ACCESS_KEY_ID$AWS_BEARER_TOKEN_BEDROCK"']
    env = env | {"HOME": str(tmp_path), "AWS_BEARER_TOKEN_BEDROCK": "real"}
    assert (
        kit.lab("exec", "plan", "--vendor", "converse", "--", *shown, env=env).stdout == f"{seen}\n"
    )


# What each fault raises in google-genai, and in boto3. With a pair, the second is for a stream.
RAISED = {
    "rate_limit": (
        "ClientError.*429 RESOURCE_EXHAUSTED.*'retryDelay': '1s'",
        "^ThrottlingException",
    ),
    "quota": ("ClientError.*429 RESOURCE_EXHAUSTED", "ServiceQuotaExceededException"),
    "auth": ("ClientError.*400 INVALID_ARGUMENT.*API_KEY_INVALID", "^AccessDeniedException"),
    "server_error": ("ServerError.*500 INTERNAL", "^InternalServerException"),
    "overloaded": ("ServerError.*503 UNAVAILABLE", "^ServiceUnavailableException"),
    "context_overflow": ("ClientError.*input token count", "^ValidationException.*too long"),
    "{status: {code: 404}}": ("ClientError.*404 NOT_FOUND", "^ResourceNotFoundException"),
    "disconnect": ("RemoteProtocolError", "^ConnectionClosedError"),
    "stream_abort": (
        "RemoteProtocolError",
        "ProtocolError|ResponseStreamingError|ConnectionClosedError",
    ),
    "stream_error": (
        "ServerError.*503 UNAVAILABLE",
        "^EventStreamError.*serviceUnavailableException",
    ),
}


@both_ways
@both_vendors
def test_a_fault_raises_the_sdks_own_exception(testbed, url, vendor, stream):
    agent = agent_of(vendor, url, stream)
    for fault, patterns in RAISED.items():
        if stream or fault != "stream_error":
            testbed.serve(SAYS_AND_CALLS, f"0:{fault}")
            with pytest.raises(Exception) as raised:
                agent.ask()
            with pytest.raises(LookupError, match=patterns[vendor == "converse"]):
                raise LookupError(f"{raised.typename}: {raised.value}")


@both_vendors
@pytest.mark.parametrize("fault", ["hang", "stall"])
def test_a_fault_of_silence_runs_down_the_sdks_timeout(testbed, vendor, fault):
    testbed.serve(SAYS_AND_CALLS, f"0:{fault}")
    root = testbed.server.root
    if vendor == "gemini":
        client = genai.Client(api_key="k", http_options={"base_url": root, "timeout": 200})
    else:
        config = Config(retries={"total_max_attempts": 1}, read_timeout=0.2)
        client = session().client("bedrock-runtime", endpoint_url=root, config=config)
    with pytest.raises(Exception, match="(?i)time"):
        (Gemini if vendor == "gemini" else Converse)(True, client=client).ask()


def ending(agent):
    if isinstance(agent, Gemini):
        return getattr(agent.chunks[-1].candidates[0].finish_reason, "name", None)
    return next(
        (
            c.get("messageStop", c)["stopReason"]
            for c in agent.chunks
            if c.keys() & {"messageStop", "stopReason"}
        ),
        None,
    )


@both_ways
@pytest.mark.parametrize(
    ("vendor", "fault", "text", "reason"),
    [
        ("gemini", "{truncate: {after: 25}}", "One moment, please.", "MAX_TOKENS"),
        ("gemini", "{content_filter: {after: 3}}", "One", "SAFETY"),
        ("gemini", "bad_arguments", "One moment, please.", "MALFORMED_FUNCTION_CALL"),
        ("gemini", "empty", "", "STOP"),
        ("converse", "{truncate: {after: 3}}", "One", "max_tokens"),
        ("converse", "{content_filter: {after: 3}}", "One", "content_filtered"),
        ("converse", "empty", "", "end_turn"),
    ],
)
def test_a_fault_of_content_ends_as_the_vendor_ends_it(
    testbed, url, stream, vendor, fault, text, reason
):
    testbed.serve(SAYS_AND_CALLS, f"0:{fault}")
    agent = agent_of(vendor, url, stream)
    assert (agent.ask(), ending(agent)) == ((text, []), reason)


@both_ways
@both_vendors
def test_every_fault_is_served_or_refused_aloud_and_the_trace_knows_it(testbed, vendor, stream):
    agent = agent_of(vendor, testbed.server.base_url, stream)
    for name in {name for name, kind in KINDS.items() if not kind.added_later} - {
        "hang",
        "stall",
        "status",
    }:
        scope = testbed.serve(SAYS_AND_CALLS, f"0:{name}")
        del agent.history[1:]
        try:
            whole = agent.ask() == ("One moment, please.", [("read_file", {"path": "a.txt"})])
        except Exception:
            whole = False
        (exchange,) = scope.trace().exchanges.values()
        cannot = name in DIALECTS[vendor].cannot_express or (
            KINDS[name].needs_stream and not stream
        )
        assert (bool(scope.errors), exchange.fault) == (cannot, "" if cannot else name)
        assert whole == (
            not cannot and (KINDS[name].group in ("quirk", "variation") or name == "no_usage")
        ), name
        assert exchange.is_reply == (not cannot and Fault(name).gives_a_reply), name


@both_ways
@both_vendors
def test_an_agent_that_keeps_its_reasoning_passes_with_no_mark(llm, vendor, stream):
    llm.script(THINKS, strict=True)
    more = {"thinking_config": {"include_thoughts": True}} if vendor == "gemini" else {}
    agent = agent_of(vendor, llm.base_url, stream, **more)
    assert finish(agent) == "Done."
    assert llm.warnings == []
    assert "also #" not in llm.trace and "sent as" not in llm.trace
    if vendor == "gemini":
        assert agent.chunks[-1].usage_metadata.thoughts_token_count == tokens.count("Now.")
        assert agent.history[1].parts[0].thought


@pytest.mark.parametrize(
    ("model", "signature", "complaint"),
    [
        ("gemini-3-pro", lambda _: None, "missing a thought_signature"),
        ("gemini-3-pro", lambda old: old[:-3], "Corrupted thought signature"),
        ("gemini-2.5-pro", lambda old: b"x" + old[1:], "Corrupted thought signature"),
        ("gemini-2.5-pro", lambda _: None, "the reasoning of turn 0 was not sent back"),
        ("gemini-3-pro", lambda _: b"skip_thought_signature_validator", "was not sent back"),
    ],
)
def test_a_dropped_or_altered_thought_signature_fails_under_strict(model, signature, complaint):
    with pytest.raises(lab.LabError), lab.serve(THINKS, strict=True, env=False) as llm:
        agent = agent_of("gemini", llm.base_url, model=model)
        agent.ask()
        part = agent.history[1].parts[0]
        part.thought_signature = signature(part.thought_signature)
        with pytest.raises(genai.errors.ClientError, match=complaint):
            agent.ask()


def test_an_altered_signature_is_refused_by_converse(testbed, url):
    testbed.serve(THINKS)
    agent = agent_of("converse", url)
    agent.ask()
    agent.history[1]["content"][0]["reasoningContent"]["reasoningText"]["signature"] = "x"
    with pytest.raises(botocore.exceptions.ClientError, match="Invalid `signature`"):
        agent.ask()


def test_the_turn_is_found_from_the_signature_when_history_is_trimmed(testbed, url):
    testbed.serve({"turns": [{"call": "list_files", "repeat": 3}, {"say": "Done."}]})
    agent = agent_of("gemini", url)
    for _ in range(3):
        agent.ask()
        del agent.history[1:-2]
    assert agent.ask()[0] == "Done."


def test_googles_sdk_runs_functions_by_itself_and_a_script_sees_their_text(llm):
    def read_file(path: str) -> str:
        return f'say "{path}"\n'

    turns = [
        {"call": {"read_file": {"path": "a"}}},
        {"when": {"output": 'say "a"\n'}, "say": "Yes."},
    ]
    llm.script({"turns": turns}, strict=True, vendors=["gemini"])
    client = genai.Client()
    assert (
        client.chats.create(model="gemini-3-pro", config={"tools": [read_file]})
        .send_message("Go.")
        .text
        == "Yes."
    )


def test_a_call_is_checked_against_googles_own_kind_of_schema(llm):
    llm.script({"turns": [{"call": {"f": {"n": "one"}}}]})
    schema = {"type": "OBJECT", "properties": {"n": {"type": "INTEGER"}}}
    tools = {"function_declarations": [{"name": "f", "parameters": schema}]}
    post(llm.base_url[:-3], {"contents": {"parts": {"text": "Go."}}, "tools": tools}, GENERATE)
    assert "'one' is not of type 'integer'" in llm.warnings.pop()


def said(role, *parts):
    return {"role": role, "parts": list(parts)}


GO, CALL = said("user", {"text": "Go."}), {"functionCall": {"name": "f", "args": {}}}
RESULT = {"function_response": {"name": "f", "response": {}}}


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        ([], "contents is not specified"),
        ([said("assistant", {"text": "a"})], "valid role"),
        ([said("user")], "contents[0].parts: contents.parts must not be empty"),
        ([GO, said("model", CALL, CALL), said("user", RESULT)], "number of function response"),
        ([GO, said("model", CALL), GO], "number of function response"),
        (
            [GO, said("model", {"text": "a"}), said("user", RESULT)],
            "response turn comes immediately",
        ),
        ([said("model", CALL), said("user", RESULT)], "call turn comes immediately"),
        ([GO, said("model", CALL), said("model", CALL), said("user", RESULT, RESULT)], None),
        ([GO, GO, said("model", {"text": ""})], None),
    ],
)
def test_geminis_rules_for_a_transcript(testbed, contents, complaint):
    testbed.serve({"turns": [{"say": "a", "repeat": "forever"}]})
    posted = post(testbed.server.root, {"contents": contents}, GENERATE)
    assert posted.status == (400 if complaint else 200)
    assert not complaint or complaint in posted.error["message"]


def blocks(role, *content):
    return {"role": role, "content": list(content)}


ASKED = blocks("user", {"text": "Go."})
USE = {"toolUse": {"toolUseId": "a", "name": "f", "input": {}}}
ANSWER = {"toolResult": {"toolUseId": "a", "content": [{"json": {"n": 1}}]}}


@pytest.mark.parametrize(
    ("messages", "has_tools", "complaint"),
    [
        (
            [ASKED, blocks("assistant", USE), ASKED],
            True,
            "Expected toolResult blocks at messages.2.content for the following Ids: a",
        ),
        (
            [ASKED, blocks("assistant", USE), blocks("user", ANSWER, ANSWER)],
            True,
            "exceeds the number",
        ),
        (
            [ASKED, blocks("assistant", USE, USE), blocks("user", ANSWER, ANSWER)],
            True,
            "duplicate Ids: a",
        ),
        (
            [ASKED, blocks("assistant", USE), blocks("user", ANSWER)],
            False,
            "toolConfig field must be defined",
        ),
        ([blocks("user", {"text": ""})], False, "messages.0.content.0 is blank"),
        ([ASKED, blocks("assistant", USE), blocks("user", ANSWER)], True, None),
    ],
)
def test_converses_rules_for_a_transcript(testbed, messages, has_tools, complaint):
    testbed.serve({"turns": [{"say": "a", "repeat": "forever"}]})
    config = {"toolConfig": {"tools": [{"toolSpec": {"name": "f"}}]}} if has_tools else {}
    posted = post(testbed.server.root, {"messages": messages, **config}, "model/m/converse")
    assert posted.status == (400 if complaint else 200)
    assert not complaint or complaint in posted.json["message"]


def test_a_stream_that_is_not_asked_for_as_events_is_one_array(testbed):
    scope = testbed.serve({"turns": [{"say": "Hello there."}]})
    path = "v1/projects/p/locations/l/publishers/google/models/m:streamGenerateContent"
    chunks = post(testbed.server.root, {"contents": [GO]}, path).json
    assert (
        "".join(c["candidates"][0]["content"]["parts"][0]["text"] for c in chunks) == "Hello there."
    )
    assert scope.trace().bill().turns == 1


def test_tokens_are_counted_and_texts_embedded(testbed, url):
    testbed.serve("plan")
    models, bedrock = (
        (gemini := agent_of("gemini", url)).client.models,
        agent_of("converse", url).client,
    )
    assert gemini and models.count_tokens(model="m", contents="Go.").total_tokens == 9
    assert (
        bedrock.count_tokens(modelId="m", input={"converse": {"messages": [ASKED]}})["inputTokens"]
        == 9
    )
    texts = ["refunds take a week", "shipping is free", "how long does a refund take"]
    embedded = models.embed_content(
        model="gemini-embedding-001", contents=texts, config={"output_dimensionality": 256}
    )
    refunds, shipping, question = (each.values for each in embedded.embeddings)
    near, far = (
        sum(a * b for a, b in zip(question, each, strict=True)) for each in (refunds, shipping)
    )
    assert (len(question), near > far + 0.3) == (256, True)


def test_a_cache_point_is_billed_as_bedrock_bills_it(testbed, url):
    testbed.serve({"turns": [{"say": "a"}], "cache": {"min_tokens": 1}})
    system = [{"text": "Be brief. " * 20}, {"cachePoint": {"type": "default"}}]
    agents = [agent_of("converse", url, system=system) for _ in range(2)]
    first, second = ((agent.ask(), agent.chunks[0]["usage"])[1] for agent in agents)
    assert first["cacheWriteInputTokens"] == second["cacheReadInputTokens"] > 60


@pytest.mark.parametrize(
    ("vendor", "model", "per_million"),
    [
        ("gemini", "gemini-2.5-flash", ("0.3", "2.5")),
        ("converse", "us.amazon.nova-micro-v1:0", ("0.035", "0.14")),
    ],
)
def test_a_recording_has_the_models_own_price(testbed, tmp_path, vendor, model, per_million):
    testbed.serve({"turns": [{"say": "a", "usage": {"input": 1000, "output": 100}}]})
    words = ["--upstream", f"{vendor}={testbed.server.root}", "--trace", "t.jsonl", "--port", 0]
    with kit.started("record", *words) as child:
        body = {"contents": [GO]} if vendor == "gemini" else {"messages": [ASKED]}
        post(
            child.stdout.readline().strip()[:-3],
            body,
            GENERATE if vendor == "gemini" else f"model/{model}/converse",
        )
        child.terminate()
        child.wait()
    bill = files.read(tmp_path / "t.jsonl").bill()
    assert (bill.usd * 10_000, bill.guessed) == (
        10 * Decimal(per_million[0]) + Decimal(per_million[1]),
        False,
    )


def test_a_key_across_the_frames_of_a_binary_stream_is_masked_and_the_checksums_hold(llm):
    key = "sk-proj-" + "aB3" * 12
    llm.script({"turns": [{"say": f"Use {key} now."}]}, trace="t.jsonl")
    assert agent_of("converse", llm.base_url, True).ask()[0] == f"Use {key} now."
    llm.replay("t.jsonl")
    assert os.environ["AWS_ENDPOINT_URL_BEDROCK_RUNTIME"] + "/v1" == llm.base_url
    assert agent_of("converse", llm.base_url, True).ask()[0] == "Use [redacted] now."


def test_a_gateways_prefix_is_served_with_a_warning(testbed):
    scope = testbed.serve({"turns": [{"say": "a"}]})
    assert post(testbed.server.root, {"contents": [GO]}, f"google/{GENERATE}").status == 200
    assert scope.warnings == ["/google names no script, so it is taken for a gateway's prefix"]


def test_the_settings_of_pytest_name_the_vendors(pytester):
    pytester.makeini("[pytest]\nlab_vendors = gemini, azure")
    pytester.makepyfile("""
        import os
        def test_set(llm):
            assert os.environ["GOOGLE_GEMINI_BASE_URL"] == os.environ["AZURE_OPENAI_ENDPOINT"] == llm.base_url[:-3]
        def test_unset():
            assert "GEMINI_API_KEY" not in os.environ
    """)
    pytester.runpytest("-p", "no:asyncio").assert_outcomes(passed=2)


def test_a_replay_in_another_folder_gets_that_folder_in_its_replies(tmp_path, monkeypatch):
    def run_in(name, use):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        with lab.serve({"turns": [{"say": "-", "optional": True}]}) as llm:
            use(llm)
            sdk = kit.Sdk(
                llm.base_url, "responses", True, instructions=f"You work in {os.getcwd()}."
            )
            return sdk.ask()[1][0][2]

    trace = tmp_path / "t.jsonl"
    script = {"turns": [{"call": {"read_file": {"path": f"{tmp_path}/old/a.txt"}}}]}
    run_in("old", lambda llm: llm.script(script, trace=trace, ignore="work-folders"))
    assert run_in("new", lambda llm: llm.replay(trace)) == {"path": f"{tmp_path}/new/a.txt"}
    assert json.loads(trace.read_text().partition("\n")[0])["folders"][0] == f"{tmp_path}/old"


def test_a_streamed_gemini_chat_keeps_a_reply_of_calls_alone():
    def weather(city: str) -> str:
        return "Rain"

    calls = [{"weather": {"city": "Oslo"}}, {"weather": {"city": "Rome"}}]
    script = {"strict": True, "turns": [{"call": calls}, {"say": "Wet."}, {"say": "Bye."}]}
    with lab.serve(script, vendors=["gemini"]):
        client = genai.Client()
        talk = client.chats.create(model="gemini-2.5-pro", config={"tools": [weather]})
        list(talk.send_message_stream("Weather?"))
        assert talk.get_history(curated=True) == talk.get_history()
        assert talk.send_message("Thanks.").text == "Bye."


def test_a_thoughts_text_does_not_stand_in_for_its_signature():
    with lab.serve(THINKS, vendors=["gemini"]) as llm:
        client = genai.Client()
        config = {
            "tools": [{"function_declarations": [{"name": "list_files"}]}],
            "thinking_config": {"include_thoughts": True},
        }
        ask = functools.partial(client.models.generate_content, model="gemini-2.5-pro")
        reply = ask(contents="Go.", config=config).candidates[0].content
        reply.parts[-1].thought_signature = None
        result = genai.types.Part.from_function_response(name="list_files", response={"a": 1})
        ask(contents=["Go.", reply, genai.types.UserContent([result])], config=config)
    assert llm.warnings == ["the text of a thought came back, but not the signature of its call"]


def bedrock(llm):
    return session().client("bedrock-runtime", endpoint_url=llm.base_url.removesuffix("/v1"))


def test_guarded_text_is_text_to_a_script():
    guarded = {"role": "user", "content": [{"guardContent": {"text": {"text": "Hello."}}}]}
    with lab.serve({"turns": [{"when": {"user": "Hello."}, "say": "Hi."}]}) as llm:
        bedrock(llm).converse(modelId="m", messages=[guarded])
    assert "also #" in llm.trace


def test_bedrock_counts_a_request_in_the_models_own_form():
    native = {"max_tokens": 5, "messages": [{"role": "user", "content": "Hello."}]}
    usual = {"messages": [{"role": "user", "content": [{"text": "Hello."}]}]}
    with lab.serve({"turns": [{"say": "Hi.", "optional": True}]}) as llm:
        counts = [
            bedrock(llm).count_tokens(modelId="m", input=form)["inputTokens"]
            for form in ({"invokeModel": {"body": json.dumps(native)}}, {"converse": usual})
        ]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("vendor", ["messages", "converse"])
def test_thinking_that_comes_back_after_its_call_is_warned_of(testbed, url, vendor):
    scope = testbed.serve(THINKS)
    if vendor == "messages":
        agent = kit.Sdk(url, vendor)
        agent.answer([(agent.ask()[1][0][0], "ok")])
        history = agent.body["messages"]
    else:
        agent = agent_of(vendor, url)
        agent.ask()
        history = agent.history
    history[1]["content"].reverse()
    agent.ask()
    assert scope.warnings == ["the reasoning came back after the call, and not before it"]


def test_a_gemini_result_under_another_name_is_warned_of_and_shown(llm):
    llm.script(THINKS)
    agent = agent_of("gemini", llm.base_url)
    agent.ask()
    agent.history[-1]["parts"][0]["function_response"]["name"] = "weather"
    agent.ask()
    assert llm.warnings == ["a functionResponse names weather, but the call was to list_files"]
    llm.warnings.clear()
    assert "result of no call (weather)" in llm.transcript


@pytest.mark.parametrize("version", ["v1beta", "v1"])
@pytest.mark.parametrize("vertexai", [False, True])
def test_google_genai_lists_and_gets_models(testbed, version, vertexai):
    testbed.serve("plan")
    options = {"base_url": testbed.server.root, "api_version": version}
    options["client_args"] = options["async_client_args"] = {"verify": False}
    with genai.Client(api_key="k", vertexai=vertexai, http_options=options) as client:
        assert [each.name for each in client.models.list()] == ["models/lab"]
        assert client.models.get(model="gemini-2.5-pro").name == "models/gemini-2.5-pro"


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
def test_vertex_serves_the_chat_dialect(testbed, version):
    testbed.serve({"turns": [{"say": "Hi."}]})
    url = f"{testbed.server.root}/{version}/projects/p/locations/l/endpoints/openapi"
    assert kit.chat(url).message["content"] == "Hi."


def test_vertex_embeddings_say_their_tokens(testbed, url):
    testbed.serve("plan")
    body = {"instances": [{"content": "hello"}, {"content": "hello world"}]}
    given = post(url, body, "publishers/google/models/gemini-embedding-001:predict").json
    counts = [each["embeddings"]["statistics"]["token_count"] for each in given["predictions"]]
    assert counts == [1, 2]


@pytest.mark.parametrize(("given", "ours"), [("bedrock", "converse"), ("vertex", "gemini")])
def test_a_vendors_other_name_is_told_ours(given, ours):
    with pytest.raises(lab.LabError, match=f"write '{ours}'"):
        vendors.checked([given])


def test_lab_show_names_converses_exception_and_sees_no_reasoning_in_a_stamp():
    with lab.serve({"turns": [{"say": "Hi."}]}, faults="0:rate_limit", trace="t.jsonl") as llm:
        with pytest.raises(botocore.exceptions.ClientError):
            agent_of("converse", llm.base_url).ask()
        agent_of("gemini", llm.base_url).ask()
    shown = kit.lab("show", "t.jsonl").stdout
    assert "429 ThrottlingException" in shown and "reasoning" not in shown
