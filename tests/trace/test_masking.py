import base64
import json
import random
import time
from pathlib import Path
from urllib.parse import quote

import pytest
from google import genai

import lab
from lab.provider.replayed import ReplayOptions
from lab.provider.scope import Scope, Tracing
from lab.trace.format import files
from tests.kit import DIALECTS, Sdk, chat, post, said
from tests.upstream import Answer, recording, replaying, saying, served, upstream

KEY = "sk-" + "Zq7Lm2Xv9Rt4Bn6Kp1Wd8Hs3Jf5Gc0"
JWT = ".".join(
    ["eyJ" + "hbGciOiJIUzI1NiJ9", "eyJ" + "zdWIiOiJkdW1teSJ9", "c2lnbmF0dXJlLW9mLW5vYm9keQ"]
)
SHAPELESS = "q7Lm2Xv9Rt4Bn6Kp1Wd8Hs3"
ARMOUR = "-----BEGIN RSA " + "PRIVATE KEY-----"
NOISE = base64.urlsafe_b64encode(random.Random(0).randbytes(600)).decode()


def ask(scope, text):
    return chat(scope.base_url, said(text, "user"))


@pytest.mark.parametrize(
    "text",
    [
        "Read sk-learn-pipeline-tutorial.md first.",
        "The task-management-system-overview-2026 branch",
        "Send a Bearer authentication-token with it.",
        f"It starts with {ARMOUR} and ends with {ARMOUR.replace('BEGIN', 'END')}.",
        f"{NOISE[:400]}-{KEY}{NOISE[400:]}",
    ],
    ids=["file-name", "inside-a-word", "prose", "armour-alone", "encoded-data"],
)
def test_what_only_looks_like_a_key_replays_whole(text):
    with upstream(saying(text)) as real, recording(real.url) as scope:
        ask(scope, text)
    assert (scope.warnings, "[redacted]" in Path("t.jsonl").read_text()) == ([], False)
    with replaying() as scope:
        assert ask(scope, text).message["content"] == text


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("sent", "replayed"),
    [
        (f"grep -r -- '{ARMOUR}' .", None),
        (f'echo "{ARMOUR}\n{NOISE[:48].replace("-", "+").replace("_", "/")}', 'echo "[redacted]'),
        (f'export K="{KEY}"\\', 'export K="[redacted]"\\'),
    ],
    ids=["search-for-armour", "key-with-no-end", "key-among-escapes"],
)
def test_a_call_replays_as_json_with_only_its_secret_gone(
    testbed, url, dialect, stream, sent, replayed
):
    testbed.serve({"turns": [{"call": {"read_file": {"path": sent, "lines": 3}}}]})
    with recording(url) as scope:
        Sdk(scope.base_url, dialect, stream).ask()
    with replaying() as scope:
        _, [(_, _, arguments)] = Sdk(scope.base_url, dialect, stream).ask()
    assert arguments == {"path": replayed or sent, "lines": 3}


@pytest.mark.parametrize(
    ("rule", "sent", "stored"),
    [
        (r"\d{9}", '{"account":123456789,"n":1}', {"account": "[redacted]", "n": 1}),
        (r'"pin": *"\w+"', '{"pin": "a1b2","n":1}', {"pin": "[redacted]", "n": 1}),
        (r"pw=\S+", '{"url":"/?pw=a1b2"}', {"url": "[redacted]"}),
    ],
    ids=["number", "key-and-value", "past-the-quote"],
)
def test_a_rule_that_matches_across_json_leaves_it_json(rule, sent, stored):
    with upstream(saying(sent)) as real, recording(real.url, redact=[rule]) as scope:
        ask(scope, "Hi.")
    with replaying() as scope:
        assert json.loads(ask(scope, "Hi.").message["content"]) == stored


@pytest.mark.parametrize("secret", [JWT, KEY], ids=["jwt", "key"])
def test_a_secret_in_a_reply_is_warned_of_and_named_as_the_cause_of_a_miss(secret):
    def agent(scope):
        token = ask(scope, "Log in.").message["content"]
        return ask(scope, f"The token has {len(token)} characters.")

    with upstream(saying(secret), saying("Good.")) as real, recording(real.url) as scope:
        agent(scope)
    assert "holds a secret, which the trace has masked" in scope.warnings[0]
    with replaying() as scope:
        message = agent(scope).error["message"]
    assert "The reply of turn 0 held a secret" in message
    assert "record again" not in message


def test_a_token_that_the_agent_only_passes_on_replays(testbed, url):
    def agent(scope):
        sdk = Sdk(scope.base_url, "chat")
        _, [(call_id, _, arguments)] = sdk.ask()
        sdk.answer([(call_id, f"Opened with {arguments['path']}")])
        return sdk.finish()

    testbed.serve({"turns": [{"call": {"read_file": {"path": JWT}}}, {"say": "Done."}]})
    with recording(url) as scope:
        agent(scope)
    with replaying() as scope:
        assert agent(scope) == "Done."
    assert scope.verdict.problems == []


@pytest.mark.parametrize(
    "layout",
    [lambda values: json.dumps(values, separators=(",", ":")), ",".join],
    ids=["compact-json", "commas"],
)
@pytest.mark.parametrize("masks", [40, 2000])
def test_a_miss_after_many_masks_is_quick(layout, masks):
    def text(value, last):
        return layout([*(f"{value}{n}" for n in range(masks)), last])

    with upstream() as real, recording(real.url, redact=[r"hunter2x\d+"]) as scope:
        ask(scope, text("hunter2x", "old"))
    assert Path("t.jsonl").read_text().count("[redacted]") == masks
    with replaying() as scope:
        began = time.process_time()
        assert ask(scope, text("other", "new")).error["code"] == "lab_replay_miss"
        assert time.process_time() - began < 2
        assert ask(scope, text("other", "old")).status == 200


def test_a_mask_does_not_match_on_into_the_next_field():
    with upstream() as real, recording(real.url) as scope:
        ask(scope, f'{{"key":"{KEY}"}}')
    with replaying() as scope:
        assert ask(scope, '{"key":"x","admin":"yes"}').status == 400
        assert ask(scope, '{"key":"x"}').status == 200


def test_the_bytes_around_a_mask_stay_as_they_were():
    body = b'{ "a" :1.50,\t"b":"\\u00e9\\/", "key" : "%b" }\r\n'
    with upstream(Answer([body % KEY.encode()])) as real, recording(real.url) as scope:
        post(scope.base_url, None, "files/f1", method="GET")
    with replaying() as scope:
        assert post(scope.base_url, None, "files/f1", method="GET").data == body % b"[redacted]"


@pytest.mark.parametrize("name", ["OPENAI_API_KEY", "AZURE_OPENAI_KEY", "APIM_SUBSCRIPTION_KEY"])
def test_a_key_is_known_though_a_dummy_covers_it(name, monkeypatch):
    key = "q7Lm2/Xv9Rt4Bn6Kp1Wd8Hs3"
    monkeypatch.setenv(name, key)
    with lab.serve("runaway"), lab.serve({"turns": [{"say": "Hi."}]}) as llm:
        ask(llm, key + " or " + key.replace("/", "\\/"))
    assert "Xv9Rt4" not in llm.trace + llm.transcript


def sent_by_the_model(path="t.jsonl"):
    *_, last = files.read(Path(path)).exchanges.values()
    return [each.text for each in last.conversation().messages if each.role == "assistant"]


def test_a_streamed_secret_that_comes_back_in_pieces_is_masked_and_replays(testbed):
    def agent(scope):
        options = {"base_url": scope.root, "client_args": {"verify": False}}
        with genai.Client(api_key="k", http_options=options) as client:
            talk = client.chats.create(model="gemini-2.5-flash")
            return [[each.text for each in talk.send_message_stream(text)] for text in "ab"][1]

    testbed.serve({"turns": [{"say": f"It is {KEY} now."}, {"say": "Done."}]})
    tracing = Tracing(file="t.jsonl")
    with served(Scope.of_upstream([f"gemini={testbed.server.root}"], tracing)) as scope:
        recorded = agent(scope)
    assert sent_by_the_model() == ["It is [redacted] now."]
    with replaying() as scope:
        assert agent(scope) == recorded
    assert scope.verdict.problems == []


def test_a_secret_in_pieces_is_masked_though_an_earlier_request_had_one_of_them():
    def agent(scope):
        for pieces in (["Use ", "sk-"], ["Or ", "sk-", KEY[3:15], KEY[15:]]):
            reply = [{"role": "model", "parts": [{"text": each}]} for each in pieces]
            user = {"role": "user", "parts": [{"text": "Hi."}]}
            body = {"contents": [user, *reply, user]}
            post(scope.root, body, "v1beta/models/m:generateContent")

    with served(Scope.of_scripts([lambda _: "Hi."], tracing=Tracing(file="t.jsonl"))) as scope:
        agent(scope)
    assert sent_by_the_model() == ["Or [redacted]"]
    with replaying() as scope:
        agent(scope)
    assert scope.verdict.problems == []


@pytest.mark.parametrize(
    ("query", "settings"),
    [
        ("", '{"data_sources": [{"parameters": {"authentication": {"key": "@"}}}]}'),
        ("", '{"tools": [{"type": "mcp", "authorization": "@"}]}'),
        ("", '{"tools": [{"type": "mcp", "headers": {"X-Token": "@"}}]}'),
        ("", '{"mcp_servers": [{"authorization_token": "@"}]}'),
        ("?code=@", "{}"),
    ],
)
def test_a_key_for_a_third_party_is_masked_and_replays_with_a_dummy(query, settings):
    def agent(scope, key):
        body = {"messages": [said("Hi.", "user")], **json.loads(settings.replace("@", key))}
        return post(scope.base_url, body, "chat/completions" + query.replace("@", key)).status

    with upstream() as real, recording(real.url) as scope:
        agent(scope, SHAPELESS)
    assert SHAPELESS not in Path("t.jsonl").read_text()
    for key in (SHAPELESS, "dummy"):
        with replaying() as scope:
            assert agent(scope, key) == 200


def test_an_ordinary_code_or_key_is_kept():
    with upstream() as real, recording(real.url) as scope:
        post(scope.base_url, {"metadata": {"key": SHAPELESS}}, "x?code=united-states-of-america")
    assert "[redacted]" not in Path("t.jsonl").read_text()


@pytest.mark.parametrize("escape", [json.dumps, lambda text: quote(text, safe="")])
def test_a_secret_that_was_escaped_twice_is_masked(escape, monkeypatch):
    monkeypatch.setenv("MY_SECRET", secret := f'a"b/{SHAPELESS}')
    with upstream() as real, recording(real.url) as scope:
        ask(scope, f"Got {escape(escape(secret))}")
    assert SHAPELESS not in Path("t.jsonl").read_text()


def test_a_variable_that_is_set_after_the_script_is_masked(llm, monkeypatch):
    llm.script({"turns": [{"say": "Hi."}]}, trace="t.jsonl")
    monkeypatch.setenv("LATE_TOKEN", SHAPELESS)
    ask(llm, SHAPELESS)
    monkeypatch.delenv("LATE_TOKEN")
    assert SHAPELESS not in llm.trace + llm.transcript + Path("t.jsonl").read_text()


@pytest.mark.parametrize(
    ("also", "sent", "strict", "status"),
    [
        ("", "job-34", True, 200),
        ("", "DELETE", True, 400),
        ("", "DELETE", False, 200),
        (KEY, "job-34", True, 200),
    ],
)
def test_under_strict_a_stored_rules_mask_matches_only_what_the_rule_does(
    also, sent, strict, status
):
    with upstream() as real, recording(real.url, redact=[r"job-\d+"]) as scope:
        ask(scope, f"run job-12 now {also}")
    with served(Scope.of_recording("t.jsonl", options=ReplayOptions(strict=strict))) as scope:
        assert ask(scope, f"run {sent} now {also and 'dummy'}").status == status
