import base64
import itertools
import json
import random
import re
import string
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lab.provider.scope import Scope, Tracing
from lab.report import pages, terminal
from lab.trace.format import files
from lab.trace.views.snapshot import snapshot
from tests.kit import DIALECTS, PATHS, first_request, post, said
from tests.upstream import JSON, SSE, Answer, pieces_in, upstream

KEYS = st.text(max_size=3) | st.sampled_from(
    "messages input choices delta content text usage error index type output id model".split()
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
LINE_ENDS = st.sampled_from([b"\n", b"\r\n", b"\r"])
ODD_JSON = st.sampled_from(
    [
        b'{"a":1,"a":2}',
        b'{"a":1.10,"b":1E400,"c":-0,"d":"\\u0041\\/"}',
        b'{"a":123456789012345678901234567890}',
        b'\xef\xbb\xbf{"a":1}',
        b'{"a":"\xff"}',
        b'{"a":"\\ud800\\n"}',
        b"{}",
        b"[" * 200 + b"]" * 200,
        b'{"messages":[' + b"[" * 126 + b"]" * 126 + b"]}",
    ]
)


@st.composite
def documents(draw):
    text = json.dumps(
        draw(st.dictionaries(KEYS, VALUES, max_size=4) | VALUES),
        indent=draw(st.sampled_from([None, 0, 2, 4, "\t"])),
        separators=draw(st.sampled_from([None, (",", ":"), (" , ", " : ")])),
        ensure_ascii=draw(st.booleans()),
    )
    lead, end = (draw(st.sampled_from([b"", b" ", b"\n", b"\r\n"])) for _ in range(2))
    return lead + text.encode(errors="surrogatepass") + end


FIELDS = st.sampled_from([b"data: ", b"data:", b"data:  ", b"event: ", b": ", b"id: ", b""])
PAYLOADS = documents() | ODD_JSON | st.binary(max_size=20) | st.just(b"")
STREAMS = st.lists(
    st.tuples(FIELDS, PAYLOADS, LINE_ENDS, LINE_ENDS | st.just(b"")).map(b"".join), max_size=5
).map(b"".join)
BODIES = st.one_of(documents(), ODD_JSON, STREAMS, st.binary(), st.just(bytes(range(256))))
TYPES = st.sampled_from(
    [
        JSON,
        SSE,
        "Text/Event-Stream; charset=utf-8",
        "application/x-ndjson",
        "text/plain; charset=latin-1",
        "audio/mpeg",
    ]
)
ROUTES = st.sampled_from([*PATHS.values(), "embeddings", "audio/speech"])
CUTS = st.lists(st.integers(0, 400), max_size=6)


def cut(data, places):
    bounds = [0, *sorted(place % (len(data) + 1) for place in places), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(bounds)]


@pytest.fixture
def real():
    with upstream() as server:
        yield server


def record(testbed, real, answer, *request):
    Path("t.jsonl").unlink(missing_ok=True)
    real.answers, flags = [answer], [real.url, f"messages={real.url}"]
    scope = testbed.server.open(Scope.of_upstream(flags, Tracing(file="t.jsonl")))
    reply = post(scope.base_url, *request)
    assert scope.close().problems == []
    return scope, reply


def replay(testbed, *request):
    scope = testbed.server.open(Scope.of_recording("t.jsonl", Tracing()))
    return scope, post(scope.base_url, *request)


@given(data=BODIES, content_type=TYPES, path=ROUTES)
def test_any_request_goes_upstream_as_it_came_and_replays(testbed, real, data, content_type, path):
    rest = path, {"Content-Type": content_type}
    record(testbed, real, Answer([b"{}"]), data, *rest)
    assert real.seen[-1].data == data
    assert replay(testbed, data + b"!", *rest)[1].status == 400
    assert replay(testbed, data, *rest)[1][::2] == (200, b"{}")


def test_a_request_nested_just_past_the_limit_replays(testbed, real):
    data = b'{"messages":' + b"[" * 128 + b"]" * 128 + b"}"
    record(testbed, real, Answer([b"{}"]), data)
    assert replay(testbed, data)[1].status == 200


@given(
    data=BODIES, content_type=TYPES, path=ROUTES, status=st.sampled_from([200, 201, 429]), cuts=CUTS
)
def test_any_reply_comes_back_byte_for_byte(testbed, real, data, content_type, path, status, cuts):
    _, live = record(testbed, real, Answer(cut(data, cuts), content_type, status), {}, path)
    for reply in (live, replay(testbed, {}, path)[1]):
        assert (reply.status, reply.headers["content-type"], reply.data) == (
            status,
            content_type,
            data,
        )


@given(data=STREAMS, line_end=LINE_ENDS, blanks=st.integers(0, 2), path=ROUTES, cuts=CUTS)
def test_any_stream_comes_back_byte_for_byte(testbed, real, data, line_end, blanks, path, cuts):
    data += b"data: [DONE]" + line_end * blanks
    _, live = record(testbed, real, Answer(cut(data, cuts), SSE), {}, path)
    assert live.data == replay(testbed, {}, path)[1].data == data


@st.composite
def planted(draw):
    """A key's random part, a text that holds the key, and the headers that make it known."""
    dice = random.Random(draw(st.integers(0, 1000)))
    secret = "".join(
        dice.choices(string.ascii_letters + string.digits, k=draw(st.integers(24, 90)))
    )
    prefix = draw(st.sampled_from(["sk-", "sk-proj-", "sk-ant-api03-", "ghp_", "AIza", ""]))
    before = ("Some words. " * 60)[: draw(st.integers(0, 700))]
    lead = draw(st.sampled_from([" ", "\n", '"', "=", "é", "\\", "\x1b[1m", "%3D"]))
    after = draw(st.sampled_from(["", ".", '"', "\n", " and more" * 50]))
    headers = {} if prefix else {draw(st.sampled_from(["Authorization", "x-api-key"])): secret}
    return secret, f"{before}{lead}{prefix}{secret}{after}", headers


def frames(dialect, pieces, is_call):
    """The events of a stream that delivers these pieces of a text, or of a call's arguments."""
    if dialect == "chat":
        call = {"index": 0, "id": "c", "function": {"name": "f"}}
        yield {"choices": [{"index": 0, "delta": {"tool_calls": [call]} if is_call else {}}]}
        for piece in pieces:
            calls = [{"index": 0, "function": {"arguments": piece}}]
            yield {
                "choices": [
                    {"index": 0, "delta": {"tool_calls": calls} if is_call else {"content": piece}}
                ]
            }
        yield {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
    elif dialect == "responses":
        kind = "function_call_arguments" if is_call else "output_text"
        yield from (
            {"type": f"response.{kind}.delta", "output_index": 0, "delta": p} for p in pieces
        )
    else:
        block = {"type": "tool_use", "id": "c", "name": "f"} if is_call else {"type": "text"}
        yield {"type": "content_block_start", "index": 0, "content_block": block}
        kind, key = ("input_json_delta", "partial_json") if is_call else ("text_delta", "text")
        yield from (
            {"type": "content_block_delta", "index": 0, "delta": {"type": kind, key: p}}
            for p in pieces
        )


def joined(stream):
    pieces = re.findall(
        rb'"(?:content|arguments|delta|text|partial_json)": ("(?:[^"\\]|\\.)*")', stream
    )
    return "".join(map(json.loads, pieces))


def all_that_is_shown(scope, capsys):
    trace = files.read(Path("t.jsonl"))
    terminal.print_trace(trace)
    held = [
        base64.b64decode(getattr(event, "base64", "")).decode("latin-1") for event in trace.events
    ]
    shown = [
        Path("t.jsonl").read_text(),
        pages.trace_page(trace),
        snapshot(scope.trace(redacted=True), []),
    ]
    return "\n".join([*shown, *held, *scope.errors, *scope.warnings, *capsys.readouterr()])


@pytest.mark.long
@given(
    key=planted(),
    dialect=st.sampled_from(DIALECTS),
    is_call=st.booleans(),
    size=st.integers(1, 40),
    line_end=LINE_ENDS,
    cuts=CUTS,
)
def test_a_key_split_over_any_frames_and_chunks_is_shown_nowhere(
    testbed, real, capsys, key, dialect, is_call, size, line_end, cuts
):
    secret, text, headers = key
    text = json.dumps({"path": text}) if is_call else text
    start = max(text.index(secret) - 60, 0)
    pieces = cut(text, range(start, min(start + 200, len(text)), size))
    stream = b"".join(
        b"data: " + json.dumps(each).encode() + line_end * 2
        for each in frames(dialect, pieces, is_call)
    )
    request = first_request(dialect, stream=True), PATHS[dialect], headers
    scope, live = record(testbed, real, Answer(cut(stream, cuts), SSE), *request)
    assert joined(live.data) == text
    replayed = joined(replay(testbed, *request)[1].data)
    assert "[redacted]" in (json.loads(replayed)["path"] if is_call else replayed)
    assert not pieces_in(replayed + all_that_is_shown(scope, capsys), secret)


@given(
    key=planted(),
    dialect=st.sampled_from(DIALECTS),
    form=st.sampled_from(["json", "error", "text", "binary"]),
    cuts=CUTS,
)
def test_a_key_at_any_offset_of_a_request_or_reply_is_shown_nowhere(
    testbed, real, capsys, key, dialect, form, cuts
):
    def asking(text):
        history = {"input" if dialect == "responses" else "messages": [said(text, "user")]}
        return (
            first_request(dialect, **history) if form in ("json", "error") else data,
            PATHS[dialect],
            headers,
        )

    secret, text, headers = key
    data, content_type, status = {
        "json": (json.dumps({"choices": [{"message": said(text)}]}).encode(), JSON, 200),
        "error": (json.dumps({"error": {"message": text}}).encode(), JSON, 400),
        "text": (text.encode(), "text/html", 502),
        "binary": (b"\xff\0" + text.encode(), "application/octet-stream", 200),
    }[form]
    scope, _ = record(testbed, real, Answer(cut(data, cuts), content_type, status), *asking(text))
    missed, _ = replay(testbed, *asking(f"Changed. {text}"))
    shown = all_that_is_shown(scope, capsys)
    assert "[redacted]" in shown
    assert not pieces_in("\n".join([shown, *missed.errors]), secret)


@pytest.mark.long
@given(
    key=planted(),
    dialect=st.sampled_from(DIALECTS),
    where=st.sampled_from(["user", "role", "model", "tool"]),
)
def test_a_key_at_any_offset_is_in_no_error_of_a_script(testbed, capsys, key, dialect, where):
    secret, text, headers = key
    history = [said(text if where == "user" else "Hi.", text if where == "role" else "user")]
    body = first_request(dialect, **{"input" if dialect == "responses" else "messages": history})
    body["model"] = text if where == "model" else "m"
    if where == "tool":
        body["tools"][0].get("function", body["tools"][0])["name"] = text
    Path("t.jsonl").unlink(missing_ok=True)
    script = {"turns": [{"when": {"model" if where == "model" else "user": "pear"}, "say": "Yes."}]}
    scope = testbed.server.open(Scope.of_scripts([script], tracing=Tracing(file="t.jsonl")))
    assert post(scope.base_url, body, PATHS[dialect], headers).status == 400
    assert not pieces_in(
        "\n".join([*scope.close().problems, all_that_is_shown(scope, capsys)]), secret
    )
