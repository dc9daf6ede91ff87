"""Nothing in a request or a response is dropped on reading."""

import json
import re

import pytest

from lab import Call, Message, Reply, Usage
from lab.conversation import Media, Reasoning, Result, Text, Unknown
from lab.dialects import routes
from lab.trace.format import capture
from tests.kit import PATHS, ROOT, USER, called, first_request, said

IMAGE = {"type": "image", "source": {"type": "url", "url": "a.png"}}
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "sig"}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
REASONING = {"type": "reasoning", "summary": [{"text": "Hm."}], "encrypted_content": "sig"}
CALL = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
HOSTED = {"type": "server_tool_use", "name": "web_search"}


def messages_of(dialect, history):
    key = routes.DIALECTS[dialect].history_key
    data = json.dumps(first_request(dialect, **{key: history})).encode()
    return capture.parse_request(routes.stored("POST", PATHS[dialect]), data).conversation.messages


def kinds(holder):
    return [type(part) for part in holder.parts]


@pytest.mark.parametrize(
    ("dialect", "history", "body"),
    [
        (
            "chat",
            [called("a", name="f") | {"content": "So.", "reasoning_content": "Hm."}],
            lambda history: {"choices": [{"message": history[0]}]},
        ),
        (
            "messages",
            [said([THINKING, {"type": "text", "text": "So."}, USE])],
            lambda history: history[0],
        ),
        (
            "responses",
            [REASONING, said([{"text": "So."}]) | {"type": "message"}, CALL],
            lambda history: {"output": history},
        ),
    ],
)
def test_a_reply_has_the_same_parts_when_it_comes_and_when_it_goes_back(dialect, history, body):
    [message] = messages_of(dialect, history)
    reply = routes.DIALECTS[dialect].parse_response(body(history)).reply
    assert kinds(message) == [Reasoning, Text, Call]
    assert message.parts == reply.parts
    assert (reply.parts[0].text, reply.text, reply.calls) == ("Hm.", "So.", (Call("f", "{}", "a"),))


def test_order_media_errors_and_unknown_parts_are_kept():
    result = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE], "is_error": True}
    history = [USER, said([HOSTED, USE, {"type": "text", "text": "x"}]), said([result], "user")]
    _, reply, answer = messages_of("messages", history)
    assert kinds(reply) == [Unknown, Call, Text]
    assert json.loads(reply.parts[0].json) == HOSTED
    [part] = answer.parts
    assert (part.call_id, part.is_error, type(part.content[0])) == ("a", True, Media)
    other = IMAGE | {"source": {"type": "url", "url": "b.png"}}
    assert messages_of("messages", [said([other], "user")])[0].parts != part.content


def test_every_choice_is_read():
    choices = [{"index": n, "message": said(text)} for n, text in enumerate("ab")]
    parsed = routes.DIALECTS["chat"].parse_response({"choices": choices})
    assert [reply.text for reply in (parsed.reply, *parsed.alternatives)] == ["a", "b"]


def test_the_constructors_take_views_and_give_parts():
    call = Call("f", "{}", "a", "")
    assert Reply("x", (call,), "stop", Usage(1)) == Reply.of([Text("x"), call], usage=Usage(1))
    assert Message("tool", "ok", (), "a").parts == (Result("a", (Text("ok"),)),)
    thoughtful = Reply.of([Reasoning("Hm."), call]).with_calls([Call("g")])
    assert thoughtful.parts == (Reasoning("Hm."), Call("g"))


def test_nothing_outside_the_dialects_names_one_or_reads_its_body():
    names = "|".join([*routes.DIALECTS, "chat/completions", "previous_response_id", "choices"])
    pattern = re.compile(rf"""["']({names})["']|\.body(\.get\(|\[)["']""")
    found = {
        str(path.relative_to(ROOT)): match[0]
        for path in (ROOT / "lab").rglob("*.py")
        if "dialects" not in path.parts
        and path.name != "control_schema.py"  # OpenAPI has "responses"
        and (match := pattern.search(path.read_text()))
    }
    assert found == {}
