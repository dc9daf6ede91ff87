import base64
import json
import random
import time
from pathlib import Path

import pytest

import lab
from tests.kit import DIALECTS, Sdk, chat, post, said
from tests.upstream import Answer, recording, replaying, saying, upstream

KEY = "sk-" + "Zq7Lm2Xv9Rt4Bn6Kp1Wd8Hs3Jf5Gc0"
JWT = ".".join(
    ["eyJ" + "hbGciOiJIUzI1NiJ9", "eyJ" + "zdWIiOiJkdW1teSJ9", "c2lnbmF0dXJlLW9mLW5vYm9keQ"]
)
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
