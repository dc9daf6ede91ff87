"""Each transcript that a real API is confirmed to refuse."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lab.provider.scope import Scope
from lab.provider.scripted import Options
from tests.kit import (
    DIALECTS,
    PATHS,
    USER,
    called,
    chat,
    first_request,
    lines_of,
    post,
    reference,
    result,
    said,
)
from tests.programs.mutation import mutated


def function(name):
    return {"type": "function", "function": {"name": name}}


CHAT = [
    (
        [USER, result("c1")],
        {},
        "messages.[1].role",
        None,
        "must be a response to a preceeding message",
    ),
    (
        [USER, called("a", "b"), result("a")],
        {},
        "messages",
        None,
        "did not have response messages: b",
    ),
    ([USER, called("a"), USER], {}, "messages.[2].role", None, "did not have response messages: a"),
    (
        [USER, called("a"), result("x")],
        {},
        "messages.[2].tool_call_id",
        None,
        "not found in 'tool_calls' of previous message",
    ),
    (
        [USER, said("x") | {"tool_calls": []}],
        {},
        "messages[1].tool_calls",
        "empty_array",
        "empty array",
    ),
    ([USER], {"tools": [function("a.b")]}, "tools[0].function.name", "invalid_value", "pattern"),
    (
        [USER],
        {"tools": [function("a" * 65)]},
        "tools[0].function.name",
        "string_above_max_length",
        "64",
    ),
    (
        [USER, called("a", name="a b"), result("a")],
        {},
        "messages[1].tool_calls[0].function.name",
        "invalid_value",
        "pattern",
    ),
    (
        [USER],
        {"tools": [function(f"t{i}") for i in range(129)]},
        "tools",
        "array_above_max_length",
        "128",
    ),
    (
        [USER, called(*map(str, range(129)))],
        {},
        "messages[1].tool_calls",
        "array_above_max_length",
        "128",
    ),
    ([said(None, "user")], {}, "messages.[0].content", None, "expected a string, got null"),
]


@pytest.mark.parametrize(
    ("messages", "more", "param", "code", "phrase"), CHAT, ids=[c[2] for c in CHAT]
)
def test_chat_refuses_unless_lenient(testbed, url, messages, more, param, code, phrase):
    testbed.serve("runaway")
    reply = chat(url, *messages, **more)
    error = reply.error
    assert (reply.status, error["type"], error["param"], error["code"]) == (
        400,
        "invalid_request_error",
        param,
        code,
    )
    assert phrase in error["message"]
    scope = testbed.server.open(Scope.of_scripts(["runaway"], Options(lenient=True)))
    assert chat(url, *messages, **more).status == 200
    assert phrase in scope.warnings[0]


@pytest.mark.parametrize(
    ("messages", "more"),
    [
        ([USER], {"tools": [], "unheard_of": {"a": 1}}),
        ([USER, called("x" * 51), result("x" * 51)], {}),
        ([USER, called("a", "a"), result("a"), result("a")], {}),
        ([USER, called("a", "b"), result("b"), result("a")], {}),
        ([said([{"type": "hologram"}], "user")], {}),
    ],
)
def test_chat_accepts_what_is_disputed_or_unknown(testbed, url, messages, more):
    testbed.serve("runaway")
    assert chat(url, *messages, **more).status == 200


CALL = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "c", "output": "ok"}


@pytest.mark.parametrize(
    ("more", "param", "phrase"),
    [
        ({"input": [USER, OUTPUT]}, "input", "No tool call found for function call output"),
        ({"input": [USER, CALL]}, "input", "No tool output found for function call"),
        (
            {"input": [{"type": "reasoning", "id": "rs_1"}, USER]},
            "input",
            "without its required following item",
        ),
        ({"previous_response_id": "resp_x"}, "previous_response_id", "not found"),
        (
            {"input": [each | {"call_id": "c" * 65} for each in (CALL, OUTPUT)]},
            "input[1].call_id",
            "64",
        ),
        ({"input": [CALL, OUTPUT | {"output": "x" * 10_485_761}]}, "input[1].output", "10485760"),
    ],
)
def test_responses_refuses(testbed, url, more, param, phrase):
    testbed.serve("runaway")
    reply = post(url, first_request("responses", **more), "responses")
    assert (reply.status, reply.error["param"]) == (400, param)
    assert phrase in reply.error["message"]


def test_responses_refuses_a_stored_call_with_no_output(testbed, url):
    testbed.serve("runaway")
    first = post(url, first_request("responses"), "responses").json
    again = post(url, first_request("responses", previous_response_id=first["id"]), "responses")
    assert "No tool output found for function call" in again.error["message"]


def uses(*ids):
    return said([{"type": "tool_use", "id": each, "name": "f", "input": {}} for each in ids])


def results(*ids):
    return said(
        [{"type": "tool_result", "tool_use_id": each, "content": "ok"} for each in ids], "user"
    )


@pytest.mark.parametrize(
    ("more", "start", "phrase"),
    [
        ({"messages": [USER, uses("a"), USER]}, "messages.1:", "ids were found without"),
        (
            {"messages": [USER, said("x"), results("a")]},
            "messages.2.content.0:",
            "unexpected `tool_use_id`",
        ),
        (
            {"messages": [USER, uses("a", "a"), results("a")]},
            "messages.1.content.1:",
            "ids must be unique",
        ),
        (
            {"messages": [USER, uses("a:1"), results("a:1")]},
            "messages.1.content.0.tool_use.id:",
            "String should match pattern",
        ),
        ({"tools": [{"name": "a.b"}]}, "tools.0.custom.name:", "String should match pattern"),
        ({"tools": [{"name": "a"}] * 2}, "tools:", "Tool names must be unique"),
        (
            {"messages": [said([{"type": "text", "text": ""}], "user")]},
            "messages:",
            "must be non-empty",
        ),
        (
            {"messages": [USER, said([{"type": "text", "text": "\n"}]), USER]},
            "messages:",
            "must contain non-whitespace text",
        ),
        ({"messages": [said("", "user")]}, "messages.0:", "non-empty content"),
        ({"max_tokens": None}, "max_tokens:", "Field required"),
        ({"model": None}, "", "model"),
        ({"messages": []}, "", "messages"),
        ({"messages": [USER] * 100_001}, "", "100,000"),
    ],
)
def test_messages_refuses(testbed, url, more, start, phrase):
    testbed.serve("runaway")
    reply = post(url, first_request("messages", **more), "messages")
    assert (reply.status, reply.json["type"], reply.error["type"]) == (
        400,
        "error",
        "invalid_request_error",
    )
    assert reply.error["message"].startswith(start)
    assert phrase in reply.error["message"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_reply_of_very_many_calls_is_checked_in_one_pass(testbed, url, dialect):
    ids = [f"c{n}" for n in range(20_000)]
    histories = {
        "chat": {"messages": [called(*ids), *map(result, ids[::-1])]},
        "responses": {"input": [CALL | {"call_id": each} for each in ids]},
        "messages": {"messages": [uses(*ids), results(*ids[1:])]},
    }
    testbed.serve("runaway")
    assert post(url, first_request(dialect, **histories[dialect]), PATHS[dialect]).status == 400


def test_messages_merges_one_role_twice_running(testbed, url):
    testbed.serve("runaway")
    body = first_request(
        "messages", messages=[USER, USER, uses("a"), uses("b"), results("a"), results("b")]
    )
    assert post(url, body, "messages").status == 200


@pytest.mark.parametrize(
    ("dialect", "phrase"),
    [
        ("chat", "maximum context length is 10 tokens"),
        ("responses", "exceeds the context window"),
        ("messages", "tokens > 10 maximum"),
    ],
)
def test_a_prompt_over_the_window_gets_the_real_phrase(testbed, url, dialect, phrase):
    testbed.serve({"context_window": 10, "turns": [{"say": "x"}]})
    reply = post(url, first_request(dialect), PATHS[dialect])
    assert reply.status == 400
    assert phrase in reply.error["message"]


def test_what_real_frameworks_sent_is_accepted(testbed, url):
    for path in reference("requests").iterdir():
        for sent in lines_of(path):
            if not sent["body"].keys() & {"thread", "previous_response_id"}:
                testbed.serve("runaway")
                assert post(url, sent["body"], sent["path"].removeprefix("/v1/")).status == 200


HISTORIES = {
    "chat": {
        "messages": [USER, called("a", "b"), result("a"), result("b")],
        "response_format": {"json_schema": {"name": "r"}},
    },
    "responses": {
        "input": [USER, CALL, OUTPUT, {"id": "fc_lab0t0p0_0"}],
        "text": {"format": {"type": "json_schema"}},
    },
    "messages": {
        "messages": [USER, uses("a"), results("a")],
        "system": [{"type": "text", "text": "s"}],
    },
}


@pytest.mark.parametrize("dialect", DIALECTS)
@given(data=st.data())
def test_any_request_gets_a_reply_or_a_named_error(testbed, url, dialect, data):
    scope = testbed.server.open(
        Scope.of_scripts(["runaway"], Options(cache=True, lenient=data.draw(st.booleans())))
    )
    body = first_request(dialect, stream=False, tool_choice={"type": "auto"}, **HISTORIES[dialect])
    for sent in (
        mutated(data, body),
        mutated(data, mutated(data, body)),
        data.draw(st.binary(max_size=20)),
    ):
        reply = post(url, sent, PATHS[dialect])
        assert reply.status == 200 or (reply.status == 400 and reply.error["message"])
    assert scope.trace(redacted=True).bill().requests == 3


LAX = {"name": "f", "strict": True, "parameters": {"type": "object", "properties": {"a": {}}}}
TOOLSETS = [{"type": "mcp_toolset", "mcp_server_name": name} for name in "ab"]
SEARCH = {"type": "tool_search_call", "execution": "client", "call_id": "c", "arguments": {}}
THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": []}
TEXT = {"type": "text", "text": "Here."}


@pytest.mark.parametrize(
    ("dialect", "more"),
    [
        ("chat", {"tools": [{"function": {"name": "list_files"}}]}),
        ("chat", {"max_tokens": 0}),
        ("messages", {"tools": TOOLSETS}),
        ("messages", {"max_tokens": 0}),
        ("messages", {"messages": [USER, {"role": "system"}]}),
        ("messages", {"messages": [USER, uses("a"), results("a"), uses("a"), results("a")]}),
        ("responses", {"input": [USER, CALL, OUTPUT | {"status": "running", "output": None}]}),
        ("responses", {"input": [OUTPUT], "conversation": "conv_1"}),
        ("responses", {"input": [USER, SEARCH, OUTPUT]}),
        ("responses", {"input": [USER, THOUGHT | {"id": "other"}, said("x"), USER]}),
    ],
)
def test_what_the_vendors_take_is_taken(testbed, url, dialect, more):
    testbed.serve("runaway")
    assert post(url, first_request(dialect, **more), PATHS[dialect]).status == 200


def test_a_conversation_holds_the_history_and_truncation_lifts_the_window(testbed, url):
    testbed.serve({"context_window": 1, "turns": [{"say": "One."}, {"say": "Two."}]})
    body = {"model": "m", "input": "Go.", "conversation": "conv_1", "truncation": "auto"}
    said_in_turn = [
        post(url, body, "responses").json["output"][0]["content"][0]["text"] for _ in "ab"
    ]
    assert said_in_turn == ["One.", "Two."]


@pytest.mark.parametrize(
    ("dialect", "more", "phrase"),
    [
        (
            "messages",
            {"messages": [USER, uses("a"), said([TEXT, *results("a")["content"]], "user")]},
            "ids were found without",
        ),
        ("messages", {"messages": [USER, uses("a"), USER, results("a")]}, "ids were found without"),
        (
            "messages",
            {"messages": [USER, uses("a"), results("a", "a")]},
            "must have a single result",
        ),
        (
            "messages",
            {
                "messages": [
                    USER,
                    uses("a"),
                    said([{"type": "tool_result", "tool_use_id": "a", "is_error": True}], "user"),
                ]
            },
            "cannot be empty if `is_error`",
        ),
        (
            "responses",
            {"input": [USER, *[said("x") | {"id": "msg_1"}] * 2]},
            "Duplicate item found with id msg_1",
        ),
        (
            "responses",
            {"input": [USER, THOUGHT, said("x"), USER]},
            "without its required following item",
        ),
        (
            "responses",
            {"input": [OUTPUT | {"type": "custom_tool_call_output"}]},
            "No tool call found for custom tool call output",
        ),
        ("responses", {"temperature": -1}, "decimal below minimum value"),
        (
            "responses",
            {"tools": [LAX | {"type": "function"}]},
            "'additionalProperties' is required",
        ),
        ("chat", {"messages": [USER, called("", name=""), result("")]}, "empty string"),
    ],
)
def test_what_the_vendors_refuse_is_refused(testbed, url, dialect, more, phrase):
    testbed.serve("runaway")
    reply = post(url, first_request(dialect, **more), PATHS[dialect])
    assert (reply.status, phrase in reply.error["message"]) == (400, True)


@pytest.mark.parametrize(
    ("more", "phrase"),
    [
        ({"tool_choice": "auto"}, "only allowed when 'tools' are specified"),
        ({"stream_options": {"include_usage": True}}, "only allowed when 'stream' is enabled"),
        ({"temperature": 2.5}, "decimal above maximum value"),
        ({"tools": [{"type": "function", "function": LAX}]}, "'additionalProperties' is required"),
        (
            {
                "response_format": {
                    "json_schema": {
                        "name": "r",
                        "strict": True,
                        "schema": LAX["parameters"] | {"additionalProperties": False},
                    }
                }
            },
            "Missing 'a'",
        ),
    ],
)
def test_what_only_openai_is_known_to_refuse_is_a_warning_for_other_models(
    testbed, url, more, phrase
):
    scope = testbed.serve({"turns": [{"say": "x"}]})
    assert phrase in chat(url, **more).error["message"]
    assert chat(url, model="llama-3.3-70b", **more).status == 200
    assert phrase in scope.warnings[-1] and "OpenAI would refuse" in scope.warnings[-1]


@pytest.mark.parametrize("answered", [["ab"], ["ab", ""], ["a", "b", "c"], ["a"]])
def test_results_whose_ids_only_run_together_like_the_calls_are_refused(llm, answered):
    llm.script({"turns": [{"say": "Hello.", "repeat": "forever"}]})
    assert chat(llm.base_url, USER, called("a", "b"), *map(result, answered)).status == 400
    assert llm.warnings.pop().startswith("refused, as the real API would")
