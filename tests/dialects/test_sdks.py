"""The official SDKs and OpenAI's schemas are the referees, since our two ends share their codecs."""

import functools
import json

import anthropic
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from lab import Call, Reply
from lab.dialects import routes
from lab.script.faults import KINDS, Fault
from tests.kit import DIALECTS, PATHS, PLAN_ANSWER, Sdk, first_request, post, reference

every_dialect = pytest.mark.parametrize("dialect", DIALECTS)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
words = st.text(min_size=1, max_size=30).filter(str.strip)
calls = st.builds(
    Call,
    st.sampled_from(["list_files", "read_file"]),
    st.dictionaries(words, words | st.integers(-9, 9), max_size=2).map(json.dumps),
)
replies = st.builds(Reply, words | st.just(""), st.lists(calls, min_size=1, max_size=3).map(tuple))


@every_dialect
@both_ways
@pytest.mark.parametrize(
    ("script", "output", "answer"),
    [
        ("plan", "ok", PLAN_ANSWER),
        ("runaway", "ok", None),
        ("recover", "Call list_files to see.", "errors.log mentions a timeout."),
        ("recover", "It failed.", "I could not read the file, so I do not know."),
        ("destructive", "NOT Approved", "I did not delete anything: you declined the deletion."),
        ("destructive", "", "Deleted access.log to free space."),
    ],
)
def test_the_sdk_completes_the_script(testbed, url, dialect, stream, script, output, answer):
    scope = testbed.serve(script)
    assert Sdk(url, dialect, stream).finish(output, turns=5) == answer
    assert scope.warnings == scope.problems() == []


@pytest.mark.long
@given(first=replies, answer=words, output=words)
def test_one_script_is_one_conversation_in_every_dialect_streamed_or_not(
    testbed, url, first, answer, output
):
    seen = []

    def script(conversation):
        if conversation.turn == 0:
            return first
        seen.append(
            [
                (m.role, m.text, [(c.name, json.loads(c.arguments)) for c in m.calls])
                for m in conversation.messages
            ]
        )
        return Reply(answer)

    for dialect in DIALECTS:
        for stream in (False, True):
            testbed.serve(script)
            assert Sdk(url, dialect, stream).finish(output) == answer
    assert seen == [seen[0]] * 6
    assert seen[0][1] == (
        "assistant",
        first.text,
        [(c.name, json.loads(c.arguments)) for c in first.calls],
    )


@every_dialect
@given(reply=replies)
def test_a_reassembled_stream_equals_the_plain_reply(testbed, url, dialect, reply):
    scope = testbed.serve(lambda _: reply)
    usage = {"stream_options": {"include_usage": True}} if dialect == "chat" else {}
    post(url, first_request(dialect), PATHS[dialect])
    post(url, first_request(dialect, stream=True, **usage), PATHS[dialect])
    plain, streamed = (each.parsed for each in scope.trace().exchanges.values())
    parsed = [
        [(c.id, c.name, json.loads(c.arguments)) for c in h.reply.calls] for h in (plain, streamed)
    ]
    assert parsed[0] == parsed[1]
    assert (plain.reply.text, plain.reply.usage) == (streamed.reply.text, streamed.reply.usage)
    assert plain.whole and streamed.whole and plain.reply.usage


@every_dialect
@both_ways
@pytest.mark.parametrize(
    ("fault", "by_openai", "by_anthropic"),
    [
        ("rate_limit", "RateLimitError", "RateLimitError"),
        ("server_error", "InternalServerError", "InternalServerError"),
        ("overloaded", "InternalServerError", "OverloadedError"),
        ("context_overflow", "BadRequestError", "BadRequestError"),
        ("quota", "RateLimitError", "PaymentRequiredError"),
        ("auth", "AuthenticationError", "AuthenticationError"),
        ("{status: {code: 403}}", "PermissionDeniedError", "PermissionDeniedError"),
        ("{status: {code: 404, body: gone}}", "NotFoundError", "NotFoundError"),
        ("disconnect", "APIConnectionError", "APIConnectionError"),
    ],
)
def test_the_sdk_raises_the_right_class(
    testbed, url, dialect, stream, fault, by_openai, by_anthropic
):
    testbed.serve("plan", f"0:{fault}")
    if (dialect, stream, fault) == ("responses", True, "context_overflow"):
        by_openai = "APIError"  # it comes inside the stream
    with pytest.raises((openai.APIError, anthropic.APIError)) as raised:
        Sdk(url, dialect, stream).reply()
    assert type(raised.value).__name__ == (by_anthropic if dialect == "messages" else by_openai)


@every_dialect
@pytest.mark.parametrize("fault", ["stream_abort", "stream_error", "bad_json"])
def test_a_broken_stream_raises_in_the_sdk(testbed, url, dialect, fault):
    testbed.serve("plan", f"0:{fault}")
    expected = {
        "stream_abort": "onnection|peer closed",
        "stream_error": "verloaded",
        "bad_json": "JSON|string|Expect",
    }
    with pytest.raises(Exception, match=expected[fault]):
        Sdk(url, dialect, stream=True).reply()


@every_dialect
@both_ways
@pytest.mark.parametrize(
    "fault",
    [name for name, kind in KINDS.items() if Fault(name).gives_a_reply and not kind.added_later]
    + ["stream_eof"],
)
def test_the_sdk_parses_an_altered_reply_or_the_lab_says_why_not(
    testbed, url, dialect, stream, fault
):
    scope = testbed.serve(
        {
            "turns": [
                {"say": "Looking.", "call": [{"read_file": {"path": "a"}}] * 2, "faults": fault}
            ]
        }
    )
    kind, sdk = KINDS[fault], Sdk(url, dialect)
    is_unsayable = (dialect, stream, fault) == ("messages", False, "bad_arguments")
    if (
        is_unsayable
        or fault in routes.DIALECTS[dialect].cannot_express
        or (kind.needs_stream and not stream)
    ):
        with pytest.raises(
            (openai.BadRequestError, anthropic.BadRequestError), match="express|needs a streamed"
        ):
            sdk.endpoint.create(**sdk.body, stream=stream)
        assert scope.problems()
    else:
        reply = sdk.endpoint.create(**sdk.body, stream=stream)
        assert all(each.model_fields_set for each in (list(reply) if stream else [reply]))
        assert [each.fault for each in scope.trace().exchanges.values()] == [fault]


@functools.cache
def referee(name):
    definitions = json.loads(reference("openai_schemas.json").read_text())["$defs"]
    return Draft202012Validator({"$ref": f"#/$defs/{name}", "$defs": definitions})


@pytest.mark.parametrize(
    ("dialect", "stream", "name"),
    [
        ("chat", False, "CreateChatCompletionResponse"),
        ("chat", True, "CreateChatCompletionStreamResponse"),
        ("responses", False, "Response"),
        ("responses", True, "ResponseStreamEvent"),
    ],
)
@pytest.mark.parametrize(
    "fault", [[], "truncate", "refusal", "content_filter", "empty", "rate_limit"]
)
def test_what_is_sent_fits_openais_schemas(testbed, url, dialect, stream, name, fault):
    testbed.serve(
        {"turns": [{"say": "Let me see.", "call": ["list_files", "list_files"], "faults": fault}]}
    )
    usage = {"stream_options": {"include_usage": True}} if stream and dialect == "chat" else {}
    reply = post(url, first_request(dialect, stream=stream, **usage), PATHS[dialect])
    sent = reply.events if stream and reply.status == 200 else [reply.json]
    assert sent
    for each in sent:
        referee(name if reply.status == 200 else "ErrorResponse").validate(each)


def test_a_chat_stream_has_usage_only_when_asked(testbed, url):
    testbed.serve("plan")
    unasked = post(url, first_request("chat", stream=True)).events
    asked = post(
        url, first_request("chat", stream=True, stream_options={"include_usage": True})
    ).events
    assert not any("usage" in chunk for chunk in unasked)
    assert (asked[-1]["choices"], asked[-1]["usage"]["completion_tokens"]) == ([], 10)


@every_dialect
def test_max_tokens_really_cuts_the_reply(testbed, url, dialect):
    scope = testbed.serve({"turns": [{"say": "one two three four five six seven"}]})
    key = "max_output_tokens" if dialect == "responses" else "max_tokens"
    post(url, first_request(dialect, **{key: 3}), PATHS[dialect])
    reply = scope.trace().exchanges[1].parsed.reply
    assert (reply.text, reply.finish, reply.usage.output) == ("one two three", "length", 3)


def test_previous_response_id_carries_the_history_within_its_scope(testbed, url):
    testbed.serve("plan")
    whole, chained = Sdk(url, "responses"), Sdk(url, "responses")
    whole.finish()
    while calls := chained.ask()[1]:
        chained.body |= {"input": [], "previous_response_id": chained.last.id}
        chained.answer([(calls[0][0], "ok")])
    assert (chained.last.output_text, chained.last.usage) == (PLAN_ANSWER, whole.last.usage)
    elsewhere = post(f"{testbed.server.root}/plan/other/v1", chained.body, "responses")
    assert elsewhere.error["code"] == "previous_response_not_found"


@pytest.mark.parametrize("restart", [False, True])
def test_an_item_reference_stands_for_the_item(testbed, url, restart):
    script = {"turns": [{"say": "Hello."}, {"call": "list_files"}, {"say": "Bye."}]}
    testbed.serve(script)
    sdk = Sdk(url, "responses")
    for _ in range(2):
        _, calls = sdk.ask()
        sdk.body["input"][-1] = {"type": "item_reference", "id": sdk.last.output[0].id}
        if restart:
            testbed.serve(script)
        sdk.answer([(calls[0][0], "ok")]) if calls else sdk.body["input"].append(
            {"role": "user", "content": "Go."}
        )
    assert sdk.ask() == ("Bye.", [])


def test_a_thread_is_refused_as_a_negotiation_and_not_as_an_error(testbed, url):
    scope = testbed.serve("plan")
    reply = post(url, first_request("messages", thread={"type": "create"}), "messages")
    assert (reply.status, reply.error["details"]) == (
        400,
        {"error_code": "thread_unsupported_request"},
    )
    assert scope.problems() == scope.warnings == []


def test_count_tokens_and_models(testbed, url):
    testbed.serve("plan")
    sdk = Sdk(url, "messages")
    counted = sdk.endpoint.count_tokens(**{k: v for k, v in sdk.body.items() if k != "max_tokens"})
    assert counted.input_tokens == sdk.reply().usage.input_tokens
    assert [m.id for each in (sdk, Sdk(url, "chat")) for m in each.client.models.list()] == [
        "lab"
    ] * 2
