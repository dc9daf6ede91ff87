"""Streams as real providers send them, quirks and all."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lab.dialects import sse
from lab.dialects.routes import DIALECTS
from lab.trace.format import capture
from lab.trace.format.events import Response
from lab.trace.format.redact import Redactor
from tests.kit import PATHS, first_request, post
from tests.programs.mutation import mutated

DONE = "data: [DONE]\n\n"


def chunk(finish=None, **delta):
    return f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': finish}]}, ensure_ascii=False)}\n\n"


def call(arguments="", name=None, **more):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **more}])


def parse(*frames, dialect="chat"):
    event = Response(
        request=1,
        status=200,
        frames=[each.decode() for each in sse.split("".join(frames).encode())],
    )
    return capture.parse_response(DIALECTS[dialect], event)


@pytest.mark.parametrize(
    ("frames", "ids"),
    [
        ([call("", "f", id="a"), call('{"n":1}'), call('{"n":2}', "f", id="b")], "ab"),
        ([call('{"n":1}', "f", id="a", index=0), call('{"n":2}', "f", id="b", index=0)], "ab"),
        ([call('{"n":1}', "f", index=0), call('{"n":2}', "f", index=0)], ""),
        (
            [
                call("", "f", id="a", index=0),
                call("", "f", id="b", index=1),
                call('{"n":1}', index=0),
                call('{"n":2}', index=1),
            ],
            "ab",
        ),
        (
            [
                call('{"n"', "f", id="a", index=0),
                call(":1}", "f", id="a", index=0),
                call({"n": 2}, "f", id="b", index=1),
            ],
            "ab",
        ),
    ],
    ids=["no-index", "shared-index", "no-id", "interleaved", "name-repeated"],
)
def test_calls_are_told_apart(frames, ids):
    calls = parse(*frames, DONE).reply.calls
    assert [(c.name, c.arguments) for c in calls] == [("f", '{"n":1}'), ("f", '{"n":2}')]
    assert "".join(c.id for c in calls) == ids


@pytest.mark.parametrize(
    "noise",
    [
        'data: {"id":"","model":"","choices":[]}\n\n',
        ":\n\n: ping\n\n",
        "data: : x\n\n",
        "id: 1\n\n: c\n\n",
        "data: ping\n\n",
    ],
    ids=["no-choices", "comment", "comment-as-data", "id-line", "word"],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_noise_is_skipped(noise, newline):
    parsed = parse(
        (noise + chunk(content="a") + noise + chunk("stop", content="b")).replace("\n", newline)
    )
    assert (parsed.reply.text, parsed.whole, parsed.error) == ("ab", True, None)


def test_either_marker_ends_a_reply_and_neither_does_not():
    text = chunk(content="a")
    assert [parse(text, end).whole for end in (DONE, chunk("stop"), "")] == [True, True, False]


def test_a_broken_frame_spoils_the_reply_even_if_the_stream_ends_well():
    assert not parse(chunk(content="a"), 'data: {"choi\n\n', chunk("stop"), DONE).whole


def test_unicode_line_breaks_are_text():
    assert parse(chunk("stop", content="a\u2028b\x85c")).reply.text == "a\u2028b\x85c"


@pytest.mark.parametrize("dialect", PATHS)
@given(data=st.data(), junk=st.text('data: {}[]"\r\n1', max_size=30))
def test_any_stream_is_parsed_without_an_exception(testbed, url, dialect, data, junk):
    testbed.serve({"turns": [{"say": "Hi.", "call": "list_files"}]})
    events = post(url, first_request(dialect, stream=True), PATHS[dialect]).events
    frames = [f"data: {json.dumps(mutated(data, event))}\n\n" for event in events] + [junk]
    assert b"".join(sse.split("".join(frames).encode())).decode() == "".join(frames)
    assert isinstance(
        parse(
            Redactor().body("".join(frames).encode(), "text/event-stream").decode(), dialect=dialect
        ).reply.text,
        str,
    )
