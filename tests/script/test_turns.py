import pytest

from lab import LLM
from tests.kit import DIALECTS, USER, Sdk, called, chat, result, said

HELLO = {"turns": [{"say": "hello"}, {"say": "Second."}, {"say": "Third."}]}
DATA = {"turns": [{"say": '{"a": 1}'}, {"say": "Second."}]}
READ = {"turns": [{"call": {"read_file": '{"path": "a", "n": 1}'}}, {"say": "Second."}]}


@pytest.fixture
def llm(testbed):
    """Not the plugin's, which would list the warnings that these tests provoke."""
    llm = LLM(testbed.server)
    yield llm
    assert llm.errors == []


def doubts(llm):
    return [each.partition("wrong turn: ")[2] for each in llm.warnings if "wrong turn" in each]


def reading(arguments, call_id="c1"):
    message = called(call_id, name="read_file")
    message["tool_calls"][0]["function"]["arguments"] = arguments
    return [message, result(call_id)]


def answer(llm, *messages):
    message = chat(llm.base_url, *messages).message
    return message["content"] or message["tool_calls"][0]["function"]["name"]


def asking(llm, dialect, *messages):
    key = "input" if dialect == "responses" else "messages"
    return Sdk(llm.base_url, dialect, **{key: list(messages)}).ask()[0]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("example", ["Well, hello there!", "Othello"])
def test_an_example_that_holds_the_scripted_word_is_no_turn(llm, dialect, example):
    llm.script(HELLO)
    assert asking(llm, dialect, said("Greet me.", "user"), said(example), USER) == "hello"
    assert doubts(llm) == [f"the assistant message {example!r} was not taken for turn 0"]


def test_an_example_that_calls_the_scripted_tool_otherwise_is_no_turn(llm):
    llm.script(READ)
    assert answer(llm, USER, *reading('{"path": "example"}'), USER) == "read_file"
    assert "was not taken for turn 0" in doubts(llm)[0]


@pytest.mark.parametrize("text", ["Open slab0t0.dat", "Open lab0t1.csv", "See recall_lab0t0p0."])
@pytest.mark.parametrize("role", ["user", "assistant", "system", "tool"])
def test_a_name_that_looks_like_a_stamp_is_none(llm, role, text):
    llm.script(HELLO)
    holding = [called("c1"), result("c1", text)] if role == "tool" else [said(text, role)]
    assert (answer(llm, USER, *holding, USER), doubts(llm)) == ("hello", [])


@pytest.mark.parametrize(
    ("script", "prefill", "expected"),
    [
        (DATA, "{", '{"a": 1}'),
        (HELLO, "hel", "hello"),
        (HELLO, "Sure:", "hello"),
    ],
    ids=["json", "start-of-the-reply", "other-text"],
)
def test_a_prefill_is_no_turn(llm, script, prefill, expected):
    llm.script(script)
    assert (asking(llm, "messages", USER, said(prefill)), doubts(llm)) == (expected, [])


def test_a_prefill_is_no_turn_of_a_function(llm):
    llm.script(lambda conversation: f"turn {conversation.turn}")
    assert asking(llm, "messages", USER, said("Sure:")) == "turn 0"
    assert asking(llm, "messages", USER, said("Sure:turn 0"), USER, said("Sure:")) == "turn 1"


def test_a_prefill_gives_a_function_no_warning(llm):
    llm.script(lambda _: "hello")
    assert (asking(llm, "messages", USER, said("Sure:")), llm.warnings) == ("hello", [])


def test_a_prefill_on_every_turn_skips_none(llm):
    llm.script(HELLO)
    history, prefill = [USER], said("Answer:")
    for expected in ("hello", "Second.", "Third."):
        assert asking(llm, "messages", *history, prefill) == expected
        history += [said(f"Answer:{expected}"), USER]
    assert doubts(llm) == []


def test_a_prefill_after_a_tool_result_is_no_turn(llm):
    llm.script({"turns": [{"call": "list_files"}, {"say": "Second."}, {"say": "Third."}]})
    sdk = Sdk(llm.base_url, "messages")
    sdk.answer([(sdk.ask()[1][0][0], "ok")])
    sdk.body["messages"].append(said("The answer:"))
    assert sdk.ask()[0] == "Second."


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("echo", ['{"a":1}', '{\n  "a": 1\n}\n'])
def test_json_that_comes_back_spaced_otherwise_is_the_same_turn(llm, dialect, echo):
    llm.script(DATA)
    assert asking(llm, dialect, USER) == '{"a": 1}'
    assert (asking(llm, dialect, USER, said(echo), USER), doubts(llm)) == ("Second.", [])


def test_other_json_is_not_the_same_turn(llm):
    llm.script(DATA)
    assert answer(llm, USER, said('{"a": 2}'), USER) == '{"a": 1}'


def test_a_call_that_comes_back_with_a_new_id_and_sorted_keys_is_the_same_turn(llm):
    llm.script(READ)
    assert answer(llm, USER) == "read_file"
    assert (answer(llm, USER, *reading('{"n":1,"path":"a"}')), doubts(llm)) == ("Second.", [])


@pytest.mark.parametrize(
    ("script", "history", "doubt"),
    [
        (READ, [said("So far: call_lab0t0p0 gave ok.", "user")], "only an id quoted in text"),
        (HELLO, [said("hel"), USER], "'hel' was taken for turn 0"),
        (HELLO, [said("<answer>hello</answer>"), USER], "was taken for turn 0"),
        (READ, [said("I called read_file."), USER], "was taken for turn 0"),
        (READ, reading('{"path": "b"}'), "was taken for turn 0"),
    ],
    ids=["quoted-id", "start", "set-off", "retold", "other-arguments"],
)
def test_a_turn_that_is_found_on_weak_evidence_is_served_with_a_warning(
    llm, script, history, doubt
):
    llm.script(script)
    answer(llm, USER)
    assert answer(llm, USER, *history) == "Second."
    [warning] = doubts(llm)
    assert doubt in warning and "wrong turn" not in llm.trace


def test_an_example_that_is_the_scripted_reply_is_taken_for_it_with_a_warning(llm):
    llm.script(HELLO)
    assert answer(llm, USER, said("hello"), USER) == "Second."
    assert doubts(llm) == ["the history seems to hold turn 0, which was not served here"]


def test_the_start_of_a_reply_that_a_fault_cut_is_its_turn_without_doubt(llm):
    llm.script(HELLO, faults=["0:{truncate: {after: 3}}"])
    assert answer(llm, USER) == "hel"
    assert (answer(llm, USER, said("hel"), USER), doubts(llm)) == ("Second.", [])
