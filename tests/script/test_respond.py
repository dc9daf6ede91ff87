import json

import pytest

from tests.kit import DIALECTS, PLAN_ANSWER, USER, Sdk, called, chat, result, said

TALK = {"turns": [{"say": word} for word in ("One.", "Two.", "Three.", "Four.")]}


def first_call(reply):
    return reply.message["tool_calls"][0]["function"]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("meddling", ["trimmed", "few-shot", "reminder"])
def test_the_turn_survives_what_harnesses_do_to_a_transcript(testbed, url, dialect, meddling):
    testbed.serve("plan")
    sdk = Sdk(url, dialect)
    history = sdk.body["input" if dialect == "responses" else "messages"]
    if meddling == "few-shot":
        history[:0] = [said("2+2?", "user"), said("4"), said("3+3?", "user"), said("6")]
    for name in ("list_files", "read_file"):
        [(call_id, asked, _)] = sdk.ask()[1]
        assert asked == name
        sdk.answer([(call_id, "ok")])
        if meddling == "trimmed":
            del history[1:-2]
        elif meddling == "reminder":
            history.append(said("<reminder>Be brief.</reminder>", "user"))
    assert sdk.ask()[0] == PLAN_ANSWER


@pytest.mark.parametrize(
    ("script", "history", "expected"),
    [
        (TALK, [said("One."), USER, said("Two."), USER], "Three."),
        (TALK, [said("Three."), USER], "Four."),
        (TALK, [said("An example."), USER, said("One."), USER], "Two."),
        (TALK, [said("On"), USER], "Two."),
        (
            "plan",
            [called("x"), result("x"), called("y", name="read_file"), result("y")],
            PLAN_ANSWER,
        ),
        ("plan", [called("x"), result("x"), said("An example's answer."), USER], "list_files"),
        (
            "plan",
            [said("Calling tools: [{'id': 'call_lab0t1p0'}]"), said("Observation: x", "user")],
            PLAN_ANSWER,
        ),
        (
            "plan",
            [called("call_lab0t1p0"), result("call_lab0t1p0", "see call_lab0t0p0")],
            PLAN_ANSWER,
        ),
        (lambda c: f"turn {c.turn}", [said("a"), USER, said("b"), USER], "turn 2"),
    ],
    ids=[
        "text",
        "text-trimmed",
        "text-example",
        "kept-fragment",
        "ids-rewritten",
        "example-with-a-call",
        "quoted",
        "old-stamp-quoted",
        "function",
    ],
)
def test_the_turn_is_read_from_the_conversation(testbed, url, script, history, expected):
    testbed.serve(script)
    reply = chat(url, USER, *history)
    assert (reply.message["content"] or first_call(reply)["name"]) == expected


def test_a_title_request_in_between_takes_no_turn_and_no_fault(testbed, url):
    turns = [{"call": "list_files"}, {"say": "Done.", "faults": [{"server_error": {"times": 2}}]}]
    testbed.serve(
        {"turns": turns, "branches": [{"when": {"user": "title"}, "turns": [{"say": "A title"}]}]}
    )
    history = [USER, chat(url).message, result("call_lab0t0p0")]
    statuses = []
    for _ in range(3):
        assert chat(url, *history, said("Write a title.", "user")).message["content"] == "A title"
        statuses.append(chat(url, *history).status)
    assert statuses == [500, 500, 200]


def test_each_side_of_a_handoff_keeps_its_own_count(testbed, url):
    billing = [{"call": "refund"}, {"say": "Refunded."}]
    testbed.serve(
        {
            "turns": [{"call": "transfer"}, {"say": "Anything else?"}],
            "branches": [{"when": {"system": "billing"}, "turns": billing}],
        }
    )
    history = [USER]
    for system in ("triage", "billing", "billing", "triage"):
        message = chat(url, said(system, "system"), *history).message
        history += [
            message,
            result(message["tool_calls"][0]["id"]) if "tool_calls" in message else USER,
        ]
    assert [m["content"] for m in history[1::2]] == [None, None, "Refunded.", "Anything else?"]


def test_a_harness_that_drops_every_reply_is_told_so(testbed, url):
    scope = testbed.serve("plan")
    for size in range(1, 4):
        chat(url, said("Task." + " Error." * size, "user"))
    assert "the turn cannot advance" in scope.warnings[-1]


def test_a_named_group_fills_text_and_arguments(testbed, url):
    testbed.serve(
        {
            "turns": [
                {
                    "when": {"user": {"regex": "open (?P<f>.+)"}},
                    "say": "${f} ${HOME}",
                    "call": {"read": {"path": "${f}"}},
                }
            ]
        }
    )
    reply = chat(url, said('open a"b', "user"))
    assert reply.message["content"] == 'a"b ${HOME}'
    assert json.loads(first_call(reply)["arguments"]) == {"path": 'a"b'}


@pytest.mark.parametrize(
    ("script", "code", "words"),
    [
        (
            {"turns": [{"say": "One."}]},
            "lab_script_ran_out",
            "turn 1: the script ends after turn 0",
        ),
        (
            {"turns": [{"say": "One."}, {"say": "x", "when": {"output": "pear"}}]},
            "lab_when_failed",
            "expected `output` to contain 'pear', but it was 'apple'",
        ),
        (
            {"turns": [{"say": "One."}, {"say": "x", "when": {"not": {"model": "4o"}}}]},
            "lab_when_failed",
            "expected not (`model` to contain '4o')",
        ),
        (lambda _: 1 / 0, "lab_script_failed", "ZeroDivisionError"),
        (lambda _: None, "lab_script_failed", "not a lab.Reply"),
    ],
)
def test_the_labs_own_errors_say_what_was_expected_and_what_came(testbed, url, script, code, words):
    scope = testbed.serve(script)
    reply = chat(url, USER, said("One."), said("apple", "user"))
    assert (reply.status, reply.error["code"], reply.headers["x-should-retry"]) == (
        400,
        code,
        "false",
    )
    assert words in reply.error["message"]
    assert words in scope.problems()[0]


@pytest.mark.parametrize(
    ("name", "fields", "say", "arguments"),
    [
        ("final_answer", ["answer"], "Yes.", {"answer": "Yes."}),
        ("final_answer", ["answer"], 42, {"answer": "42"}),
        (
            "final_result",
            ["city", "size"],
            {"city": "Oslo", "size": 1},
            {"city": "Oslo", "size": 1},
        ),
    ],
)
def test_an_answer_goes_through_the_tool_that_is_demanded(
    testbed, url, name, fields, say, arguments
):
    testbed.serve({"turns": [{"say": say}]})
    schema = {"properties": {field: {"type": "string"} for field in fields}}
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}}]
    call = first_call(chat(url, tools=tools, tool_choice="required"))
    assert (call["name"], json.loads(call["arguments"])) == (name, arguments)
    assert "tool_calls" not in chat(url, tools=tools).message


def test_a_tool_that_was_not_offered_is_called_with_a_warning(testbed, url):
    scope = testbed.serve("plan")
    assert first_call(chat(url))["name"] == "list_files"
    assert scope.warnings == ["the script calls list_files, but the agent offers no tools"]


def test_the_highest_stamp_counts_where_replies_were_merged_into_one_message(testbed, url):
    testbed.serve({"turns": [{"call": "list_files"}, {"call": "list_files"}, {"say": "Done."}]})
    reply = chat(url, USER, said("I ran call_lab0t0 and call_lab0t1."), USER)
    assert reply.message["content"] == "Done."
