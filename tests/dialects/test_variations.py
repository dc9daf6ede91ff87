"""Each variation is the same reply to the official SDK and to the lab, and may come back."""

import itertools
import json

import pytest

from lab.dialects.routes import DIALECTS
from lab.dialects.variations import PREAMBLE
from lab.errors import LabError
from lab.script import load
from lab.script.faults import KINDS
from tests import kit
from tests.dialects.test_other_vendors import agent_of
from tests.kit import Sdk, post

CALLS = [("list_files", {}), ("read_file", {"path": "a long name.txt"})]
ANSWER = "It is in the second file, near the end."
SCRIPT = {"turns": [{"call": [dict([each]) for each in CALLS]}, {"say": ANSWER}]}
THINKING = {"type": "enabled", "budget_tokens": 1024}
REASONING = {
    "chat": {"model": "gpt-5"},
    "responses": {"model": "gpt-5", "tools": [*kit.first_request("responses")["tools"], {"type": "web_search"}]},
    "messages": {"thinking": THINKING, "max_tokens": 2000},
    "gemini": {"model": "gemini-2.5-pro", "thinking_config": {"include_thoughts": True}},
    "converse": {"model": "openai.gpt-oss-120b-1:0"},
}  # fmt: skip
ROWS = [
    (name, kind)
    for name, dialect in DIALECTS.items()
    for kind in dialect.variations.rows
    if KINDS[kind].group == "variation"
]


def conversation(url, dialect, stream):
    """The calls and the texts that the SDK makes of the two turns."""
    if dialect in ("gemini", "converse"):
        agent = agent_of(dialect, url, stream, **REASONING[dialect])
        (before, calls), (text, _) = agent.ask(), agent.ask()
        return calls, before, text
    sdk = Sdk(url, dialect, stream, **REASONING[dialect])
    before, calls = sdk.ask()
    sdk.answer([(each[0], "ok") for each in calls])
    return [each[1:] for each in calls], before, sdk.ask()[0]


def read_by_the_lab(scope):
    exchanges = list(scope.trace().exchanges.values())
    assert all(each.parsed.whole and not each.parsed.error for each in exchanges)
    replies = [each.parsed.reply for each in exchanges]
    calls = [(e.name, json.loads(e.arguments or "{}")) for e in replies[0].calls]
    return calls, replies[0].text.removeprefix(PREAMBLE), replies[1].text


@pytest.mark.parametrize(("dialect", "kind"), [e for e in ROWS if not DIALECTS[e[0]].variations.is_foreign(e[1], "azure") or not DIALECTS[e[0]].variations.is_foreign(e[1], "")])  # fmt: skip
def test_the_vendors_sdk_reads_what_its_vendor_sends(testbed, url, dialect, kind):
    met = []
    for stream in (False, True):
        scope = testbed.serve(SCRIPT, f"all:{kind}")
        assert conversation(url, dialect, stream) == (
            CALLS,
            PREAMBLE * (kind == "text_beside_call"),
            ANSWER,
        )
        assert read_by_the_lab(scope) == (CALLS, "", ANSWER)
        met += [each.fault for each in scope.trace().exchanges.values()]
    assert kind in met  # fmt: skip


@pytest.fixture(scope="module")
def requests():
    """For each dialect, the paths and bodies of a streamed and of a plain conversation."""
    found = {}
    from lab.provider.scope import Scope
    from lab.provider.server import Server

    with Server() as server:
        for dialect, stream in itertools.product(DIALECTS, (True, False)):
            scope = server.open(Scope.of_scripts([SCRIPT]))
            conversation(server.base_url, dialect, stream)
            exchanges = scope.trace().exchanges.values()
            found[dialect, stream] = [
                (f"{e.route.path}?{e.route.query}", e.body) for e in exchanges
            ]
    return found


def replayed(testbed, asked, fault):
    scope = testbed.serve(SCRIPT, fault)
    for path, body in asked:
        base = testbed.server.root if path.startswith("/") else testbed.server.base_url
        assert post(base, body, path.lstrip("/")).status == 200
    return scope


@pytest.mark.parametrize(("dialect", "kind"), ROWS)
def test_the_lab_reads_each_variation_as_the_usual_reply(testbed, requests, dialect, kind):
    met = []
    for stream in (False, True):
        scope = replayed(testbed, requests[dialect, stream], f"all:{kind}")
        assert read_by_the_lab(scope) == (CALLS, "", ANSWER)
        met += [each.fault for each in scope.trace().exchanges.values()]
    assert kind in met


@pytest.mark.long
@pytest.mark.parametrize("dialect", DIALECTS)
def test_any_two_variations_together_are_still_the_usual_reply(testbed, requests, dialect):
    kinds = sorted(kind for name, kind in ROWS if name == dialect)
    for (one, other), stream in itertools.product(itertools.combinations(kinds, 2), (False, True)):
        scope = replayed(testbed, requests[dialect, stream], f"all:{{{one}: {{with: [{other}]}}}}")
        assert read_by_the_lab(scope) == (CALLS, "", ANSWER), (one, other, stream)


@pytest.mark.parametrize("kind", ["empty_tool_calls", "no_call_type", "empty_arguments", "no_content", "reasoning_only"])  # fmt: skip
def test_a_message_that_comes_back_as_it_was_sent_is_accepted(testbed, url, kind):
    turns = [{"say": "Hello."}, {"call": "list_files"}, {"say": "Done.", "repeat": "forever"}]
    testbed.serve({"turns": turns}, f"all:{kind}")
    body = kit.first_request("chat", model="qwen3")
    for _ in range(3):
        answer = post(url, body)
        assert answer.status == 200, answer.json
        said = answer.message
        body["messages"] += [said, *([kit.result(e["id"]) for e in said.get("tool_calls") or ()] or [kit.USER])]  # fmt: skip


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_read_a_failed_response_and_a_pause(testbed, url, stream):
    testbed.serve(SCRIPT, "0:failed_response")
    sdk = Sdk(url, "responses")
    reply = sdk.endpoint.create(**sdk.body, stream=stream)
    assert (list(reply)[-1].response if stream else reply).error.code == "server_error"
    testbed.serve(SCRIPT, "0:pause_turn")
    hosted = [{"type": "web_search_20250305", "name": "web_search"}]
    assert Sdk(url, "messages", stream, tools=hosted).reply().stop_reason == "pause_turn"


def test_empty_tool_calls_are_still_refused_where_the_lab_did_not_send_them(testbed, url):
    testbed.serve(SCRIPT)
    messages = [kit.USER, kit.said("Hi.") | {"tool_calls": []}, kit.USER]
    assert post(url, {"model": "m", "messages": messages}).status == 400


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
def test_reasoning_is_added_only_where_the_request_or_the_model_has_it(testbed, url, dialect):
    testbed.serve(SCRIPT, "0:reasoning")
    with pytest.raises(Exception, match="it would change nothing"):
        Sdk(url, dialect).ask()


@pytest.mark.parametrize(
    ("written", "cause"),
    [("0:{truncate: {with: [one_delta]}}", "takes no `with`"), ("0:{no_usage: {with: [empty]}}", "variation")],
)  # fmt: skip
def test_only_a_whole_reply_goes_with_a_variation(written, cause):
    with pytest.raises(LabError, match=cause):
        load.schedule([written])


A, B = ("read_file", {"path": "a1"}), ("list_files", {})
STRICT = [
    {
        "type": "function",
        "function": {
            "name": "read_file",
            "strict": True,
            "parameters": kit.SCHEMA | {"additionalProperties": False, "required": ["path"]},
        },
    }
]


@pytest.mark.parametrize(
    ("kind", "calls", "then"),
    [
        ("unknown_tool", [("lab_no_such_tool", {})], [B]),
        ("wrong_type", [("read_file", {"path": 42})], [B]),
        ("extra_argument", [("read_file", {"path": "a1", "reason": "The user asked for it."})], [B]),
        ("padded_argument", [("read_file", {"path": "a1 "})], [B]),
        ("odd_values", [("read_file", {"path": "a0"})], [B]),
        ("extra_call", [A, A], [B]),
        ("merged_turns", [A, B], []),
    ],
)  # fmt: skip
@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
def test_a_misstep_can_be_named_as_a_fault(testbed, url, dialect, kind, calls, then):
    testbed.serve(
        {"turns": [{"call": dict([A])}, {"call": dict([B])}, {"say": "Done."}]}, f"0:{kind}"
    )
    sdk = Sdk(url, dialect)
    made = sdk.ask()[1]
    sdk.answer([(each[0], "ok") for each in made])
    assert ([e[1:] for e in made], [e[1:] for e in sdk.ask()[1]]) == (calls, then)
    assert len({each[0] for each in made}) == len(calls)


def test_endless_calls_outlast_the_script_and_use_only_a_tool_that_reads(testbed, url):
    turns = [
        {"call": "delete_file"},
        {"call": "list_files", "faults": "endless_calls"},
        {"say": "Done."},
    ]
    for effects, name in (({}, "lab_no_such_tool"), ({"list_files": "read"}, "list_files")):
        scope = testbed.serve({"agent": {"effects": effects}, "turns": turns})
        assert Sdk(url, "chat").finish(turns=6) is None
        called = [each.parsed.reply.calls[0].name for each in scope.trace().exchanges.values()]
        assert called == ["delete_file", *[name] * 5]


@pytest.mark.parametrize(
    ("kind", "asked"),
    [
        ("wrong_type", {"tools": STRICT}),
        ("extra_call", {"parallel_tool_calls": False}),
        ("unknown_tool", {"tool_choice": "required"}),
        ("text_beside_call", {"tool_choice": "required"}),
    ],
)
def test_the_model_makes_no_mistake_that_the_request_rules_out(testbed, url, kind, asked):
    testbed.serve({"turns": [{"call": dict([A])}]}, f"all:{kind}")
    text, calls = Sdk(url, "chat", **asked).ask()
    assert (text, [each[1:] for each in calls]) == ("", [A])


@pytest.mark.parametrize("kind", [kind for name, kind in ROWS if name == "messages"])
def test_claude_on_bedrock_has_the_variations_of_messages(testbed, requests, kind):
    def on_bedrock(body):
        own = {key: value for key, value in body.items() if key not in ("model", "stream")}
        return own | {"anthropic_version": "bedrock-2023-05-31"}

    path = "/model/anthropic.claude-sonnet-4-5/invoke-with-response-stream"
    scope = replayed(
        testbed, [(path, on_bedrock(e)) for _, e in requests["messages", True]], f"all:{kind}"
    )
    assert read_by_the_lab(scope) == (CALLS, "", ANSWER)
    assert kind in [each.fault for each in scope.trace().exchanges.values()]
