import json
import re

import pytest

from lab import LLM
from tests.kit import DIALECTS, PATHS, USER, Sdk, chat, first_request, post, said

READ = {"say": "Reading.", "call": [{"read_file": {"path": "a"}}, {"read_file": {"path": "b"}}]}
LOOP = {"turns": [READ, {"say": "Done."}]}
THINKING = {"turns": [READ | {"think": "Both, then."}, {"say": "Done."}]}
MARK = re.compile(r" \| also #[0-9a-f]{8}: (.*)")


@pytest.fixture
def llm(testbed):
    """Not the plugin's, which would list the warnings that these tests provoke."""
    llm = LLM(testbed.server)
    yield llm
    assert llm.errors == []


def history(sdk):
    return sdk.body["input" if sdk.dialect == "responses" else "messages"]


def loop(llm, dialect, meddle=lambda messages: None, script=LOOP, **options):
    """The snapshot of two turns, between which `meddle` is given the history."""
    llm.script(script, lenient=True, **options)
    sdk = Sdk(llm.base_url, dialect)
    sdk.answer([(call_id, "ok") for call_id, _, _ in sdk.ask()[1]])
    meddle(history(sdk))
    assert sdk.ask()[0] == "Done."
    return llm.trace


def replacing(old, new):
    def meddle(messages):
        text = json.dumps(messages)
        assert re.search(old, text)
        messages[:] = json.loads(re.sub(old, new, text))

    return meddle


def sending(llm, *bodies, path="chat/completions", **options):
    llm.script(lambda _: "Fine.", **options)
    assert [post(llm.base_url, body, path).status for body in bodies] == [200] * len(bodies)
    return llm.trace


def echoing(llm, rewrite):
    """The marks of a second turn of Responses, in which the first one's message is rewritten."""
    llm.script(lambda _: "Fine.")
    sdk = Sdk(llm.base_url, "responses")
    sdk.ask()
    history(sdk)[1:] = [rewrite(history(sdk)[1]), USER]
    sdk.ask()
    return MARK.findall(llm.trace)


def asking(*messages, **more):
    return {"model": "gpt-4o", "messages": list(messages), **more}


def test_a_run_that_hides_nothing_reads_as_plain_lines(llm):
    assert re.sub("#[0-9a-f]{8}", "#digest", loop(llm, "chat")).split("\n") == [
        'request  turn 0: chat/completions model="gpt-4o" | tools list_files, read_file, delete_file #digest | user "Which file mentions a timeout?"',
        'response turn 0: say "Reading." | call read_file {"path":"a"} | call read_file {"path":"b"}',
        'request  turn 1: tool "ok" | tool "ok"',
        'response turn 1: say "Done."',
    ]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("old", "new"),
    [(r"Reading\.", "{}ing."), (r'"a(\\?")', r'"{}\1'), ("read_file", "{}_file")],
    ids=["text", "arguments", "name"],
)
def test_a_reply_that_comes_back_changed_gets_a_mark_of_its_own(llm, dialect, old, new):
    plain = loop(llm, dialect)
    one, other = (loop(llm, dialect, replacing(old, new.format(word))) for word in ("x", "y"))
    assert MARK.findall(plain) == []
    assert MARK.findall(one) == MARK.findall(other) == ["the reply came back changed"]
    assert MARK.sub("", one) == plain and one != other


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_call_that_comes_back_under_another_id_is_marked(llm, dialect):
    trace = loop(llm, dialect, replacing(r"((?:call|toolu)_lab0t0p0)", r"\1x"))
    assert MARK.findall(trace) == ["the reply came back changed"]


@pytest.mark.parametrize(
    ("dialect", "drop"),
    [
        ("messages", lambda messages: messages[1]["content"].pop(0)),
        ("responses", lambda messages: messages.pop(1)),
    ],
)
def test_thinking_that_is_dropped_is_marked(llm, dialect, drop):
    assert MARK.findall(loop(llm, dialect, script=THINKING)) == []
    assert MARK.findall(loop(llm, dialect, drop, THINKING)) == ["the reply came back changed"]


@pytest.mark.parametrize("dialect", ["messages", "responses"])
@pytest.mark.parametrize(
    "old", ["(Both, then)", '("(?:signature|encrypted_content)": ")'], ids=["text", "signature"]
)
def test_thinking_that_comes_back_changed_is_marked(llm, dialect, old):
    trace = loop(llm, dialect, replacing(old, r"\1x"), THINKING)
    assert MARK.findall(trace) == ["the reply came back changed"]


@pytest.mark.parametrize("content", [[], "", [{"type": "output_text"}]], ids=str)
def test_a_reply_that_comes_back_with_its_id_but_no_text_is_marked(llm, content):
    assert echoing(llm, lambda item: item | {"content": content}) == ["the reply came back changed"]


def test_a_reference_to_a_stored_reply_gets_no_mark(llm):
    assert echoing(llm, lambda item: {"type": "item_reference", "id": item["id"]}) == []


def test_a_summary_of_reasoning_that_comes_back_under_another_type_is_marked(llm):
    trace = loop(llm, "responses", replacing("summary_text", "text"), THINKING)
    assert MARK.findall(trace) == ["the reply came back changed"]


@pytest.mark.parametrize("kind", ["custom_tool_call_output", "computer_call_output"])
def test_a_result_of_another_type_than_its_call_is_marked(llm, kind):
    trace = loop(llm, "responses", replacing("function_call_output", kind))
    assert MARK.findall(trace) == ["message 2 is not as the lines imply"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_equal_results_in_another_order_are_marked(llm, dialect):
    def swap(messages):
        results = messages[-1]["content"] if dialect == "messages" else messages
        results[-2:] = results[-1], results[-2]

    assert MARK.findall(loop(llm, dialect, swap)) == ["message 2 is not as the lines imply"]


@pytest.mark.parametrize(
    "field", [{"is_error": True}, {"cache_control": {"type": "ephemeral"}}], ids=lambda f: min(f)
)
def test_a_flag_on_a_result_is_marked(llm, field):
    trace = loop(llm, "messages", lambda messages: messages[-1]["content"][0].update(field))
    assert MARK.findall(trace) == ["message 2 is not as the lines imply"]


def test_a_reply_that_never_comes_back_is_marked(llm):
    trace = sending(llm, asking(USER), asking(USER, said("Go on.", "user")))
    assert MARK.findall(trace) == ["the reply did not come back"]


def test_history_that_is_reordered_under_a_new_system_prompt_is_marked(llm):
    a, b, c = (said(word, "user") for word in "ABC")
    first = asking(said("Old.", "system"), a, b, c)
    kept, *others = (
        sending(llm, first, asking(said("New.", "system"), *order))
        for order in ([a, b, c], [b, a, c], [a, c, b])
    )
    assert MARK.findall(kept) == []
    assert len({kept, *others}) == 3


def test_which_message_was_trimmed_shows(llm):
    a, b, c, d = (said(word, "user") for word in "ABCD")
    one, other = (sending(llm, asking(a, b, c, d), asking(a, kept)) for kept in (c, d))
    assert one != other


@pytest.mark.parametrize(
    ("dialect", "image"),
    [
        ("chat", lambda url: {"type": "image_url", "image_url": {"url": url}}),
        ("responses", lambda url: {"type": "input_image", "image_url": url}),
        ("messages", lambda url: {"type": "image", "source": {"type": "url", "url": url}}),
    ],
)
def test_another_image_gives_another_snapshot(llm, dialect, image):
    def showing(data):
        key = "input" if dialect == "responses" else "messages"
        messages = [said([image(f"data:image/png;base64,{data}")], "user")]
        return sending(llm, first_request(dialect, **{key: messages}), path=PATHS[dialect])

    assert showing("Y2F0") == showing("Y2F0") != showing("ZG9n")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (said("Be brief.", "system"), said("Be brief.", "developer")),
        (USER | {"name": "ann"}, USER | {"name": "bob"}),
        (said("a\nb", "user"), said("a\\nb", "user")),
    ],
    ids=["role", "name", "line-break"],
)
def test_messages_whose_words_are_alike_are_told_apart(llm, one, other):
    assert sending(llm, asking(one)) != sending(llm, asking(other))


def test_a_setting_that_changes_only_its_type_is_marked(llm):
    trace = sending(llm, asking(USER, logprobs=1), asking(USER, logprobs=True))
    assert MARK.findall(trace) == ["logprobs changed its type"]


def test_a_query_is_shown(llm):
    trace = sending(llm, asking(USER), path="chat/completions?region=eu")
    assert "| sent as POST chat/completions?region=eu\n" in trace


@pytest.mark.parametrize(("index", "marks"), [(1, []), (0, ["it continues another response"])])
def test_continuing_an_older_response_is_marked(llm, index, marks):
    llm.script(lambda _: "Fine.")
    ids = [None]
    for previous in (0, 1, index + 1):
        body = {
            "model": "gpt-4o",
            "input": f"Say {len(ids)}.",
            "previous_response_id": ids[previous],
        }
        ids.append(post(llm.base_url, body, "responses").json["id"])
    assert MARK.findall(llm.trace) == marks


def without_item_ids(messages):
    for item in messages:
        item.pop("id", None)


@pytest.mark.parametrize(
    ("dialect", "meddle"),
    [
        ("chat", lambda m: m.append(dict(reversed(m.pop().items())))),
        ("chat", replacing(r'path\\":', r'path\\" :  ')),
        ("chat", lambda m: m[1].update(content=[{"type": "text", "text": "Reading."}])),
        ("chat", lambda m: m[1].update(refusal=None, annotations=[], audio=None)),
        ("messages", lambda m: m[-1]["content"][0].update(is_error=False)),
        ("messages", replacing('"ok"', '[{"type": "text", "text": "ok"}]')),
        ("responses", without_item_ids),
    ],
    ids=["keys", "spacing", "one-block", "null", "default", "result-block", "no-item-ids"],
)
def test_forms_that_mean_the_same_give_the_same_snapshot(llm, dialect, meddle):
    assert loop(llm, dialect, meddle) == loop(llm, dialect)


@pytest.mark.parametrize("rule", [r"job-\d+", "$.messages[*].name"])
def test_a_mark_leaves_out_what_is_ignored(llm, rule):
    one, other = (sending(llm, asking(USER | {"name": f"job-{n}"}), ignore=[rule]) for n in (1, 2))
    assert one == other


def test_a_retry_gets_no_mark(llm):
    llm.script(LOOP, faults=["0:server_error"])
    assert [chat(llm.base_url).status for _ in "ab"] == [500, 200]
    assert "request  turn 0: the same again\n" in llm.trace
