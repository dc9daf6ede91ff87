import base64
import json
import struct
import zlib

import pytest
from botocore.eventstream import EventStreamBuffer

from lab.dialects.wire import HttpResponse
from lab.provider.router import Router
from lab.provider.scope import Scope, Tracing
from lab.provider.server import Server
from lab.provider.source import Source
from tests.kit import USER, post

EVERY_BYTE = bytes(range(256))
EVENT_STREAM = "application/vnd.amazon.eventstream"
ASK = {"model": "gpt-4o", "messages": [USER]}


class Upstream(Source):
    """Answers any request with the next of its replies."""

    takes_any_path = True

    def __init__(self, replies, kind):
        self.replies, self.kind = iter(replies), kind

    async def respond(self, request):
        return HttpResponse(200, {"content-type": self.kind}, [next(self.replies)])


def ask(root, line, body=None, headers=None):
    method, target = line.split()
    return post(root, body, target.removeprefix("/"), headers, method)


@pytest.fixture
def replay(testbed):
    """Records these requests, and gives the scope that replays them."""

    def record(*requests, replies=(b'{"n":0}', b'{"n":1}'), kind="application/json"):
        with Server() as upstream:
            upstream.open(Scope(Router(source=Upstream(replies, kind))))
            scope = Scope.of_upstream(
                [upstream.base_url, f"converse={upstream.root}"], Tracing(file="t.jsonl")
            )
            testbed.server.open(scope)
            live = [ask(scope.root, *request).data for request in requests]
            assert (live, scope.close().problems) == (list(replies[: len(requests)]), [])
        return testbed.server.open(Scope.of_recording("t.jsonl"))

    return record


def upload(boundary, content):
    head = f'--{boundary}\r\nContent-Disposition: form-data; name="file"\r\n\r\n'
    body = head.encode() + content + f"\r\n--{boundary}--\r\n".encode()
    return "POST /v1/files", body, {"Content-Type": f"multipart/form-data; boundary={boundary}"}


def posting(body):
    return "POST /v1/files", body


MISSES = {
    "method": (["GET /v1/files/f1"], ["DELETE /v1/files/f1"]),
    "method-with-a-body": (["POST /v1/files/f1", {}], ["PUT /v1/files/f1", {}]),
    "path": (["GET /v1/files/f1"], ["GET /v1/files/f2"]),
    "query": (["GET /v1/files?after=f1"], ["GET /v1/files?after=f2"]),
    "query-left-out": (["GET /v1/files?after=f1"], ["GET /v1/files"]),
    "query-of-a-reply": (
        ["POST /v1/chat/completions?v=1", ASK],
        ["POST /v1/chat/completions?v=2", ASK],
    ),
    "repeated-parameter": (["GET /v1/files?by=a&by=b"], ["GET /v1/files?by=b&by=a"]),
    "escaped-ampersand": (["GET /v1/files?a=1%26b%3D2"], ["GET /v1/files?a=1&b=2"]),
    "text": (posting(b"one"), posting(b"two")),
    "no-body": (posting(b"one"), posting(None)),
    "empty-object": (posting(b""), posting(b"{}")),
    "json-array": (posting([1, 2]), posting([2, 1])),
    "bytes": (posting(b"\xff\xfe"), posting(b"\xff\xfd")),
    "a-byte-and-its-escape": (posting(b"\xff"), posting(b"\\xff")),
    "upload": (upload("aaa", b"\x89one"), upload("aaa", b"\x89two")),
    "one-and-true": (posting({"n": 1}), posting({"n": True})),
    "item-and-list": (posting({"n": "a"}), posting({"n": ["a"]})),
}


@pytest.mark.parametrize("case", MISSES)
def test_a_request_that_was_not_recorded_misses(replay, case):
    recorded, other = MISSES[case]
    scope = replay(recorded)
    missed = ask(scope.root, *other)
    assert missed.status != 200 and missed.error["code"] == "lab_replay_miss"
    assert ask(scope.root, *recorded).json == {"n": 0}
    assert len(scope.close().problems) == 1


def test_a_miss_names_both_methods(replay):
    scope = replay(["GET /v1/files/f1"])
    ask(scope.root, "DELETE /v1/files/f1")
    assert scope.close().problems == [
        "t.jsonl: turn 0 was recorded for GET files/f1, and this request is for DELETE files/f1"
    ]


@pytest.mark.parametrize(
    ("recorded", "same"),
    [
        (["GET /v1/files?a=1&b=2"], ["GET /v1/files?b=2&a=1"]),
        (["GET /v1/files?a=x%20y"], ["GET /v1/files?a=x+y"]),
        (["GET /v1/files?a=1&key=real"], ["GET /v1/files?a=1&key=dummy"]),
        (posting(b'{"a":1,"b":2}'), posting(b'{ "b": 2, "a": 1 }')),
        (upload("aaa", EVERY_BYTE), upload("bbbb", EVERY_BYTE)),
    ],
    ids=["parameters", "escapes", "credential", "keys", "boundary"],
)
def test_what_means_the_same_matches(replay, recorded, same):
    scope = replay(recorded)
    assert ask(scope.root, *same).json == {"n": 0}
    assert scope.close().problems == []


def test_each_method_on_one_path_gets_its_own_reply_once(replay):
    get, delete = "GET /v1/files/f1", "DELETE /v1/files/f1"
    scope = replay([get], [delete])
    assert ask(scope.root, delete).json == {"n": 1}
    assert "1 of 2 requests never came" in scope.problems()[0]
    assert ask(scope.root, get).json == {"n": 0}
    assert "used up" in ask(scope.root, get).error["message"]


@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        ("application/octet-stream", EVERY_BYTE),
        ("application/json", EVERY_BYTE),
        ("text/event-stream", b"data: " + EVERY_BYTE + b"\n\n"),
        ("text/event-stream", b': ping\r\n\r\ndata:{"a": 1}\r\n\r\n\ndata: unfinished'),
        ("text/plain; charset=latin-1", "caf\xe9".encode("latin-1")),
        ("application/json", b'{\n  "a": [\n    1\n  ]\n}\n'),
        ("application/json", b'{"a":1.50,"a":1e3, "b":"\\u00e9\\/"}'),
        ("application/json", b'\xef\xbb\xbf{"a":1}'),
        ("application/json", b""),
    ],
    ids=[
        "bytes",
        "mislabelled",
        "bytes-in-frames",
        "crlf",
        "latin-1",
        "indented",
        "odd",
        "bom",
        "empty",
    ],
)
def test_a_reply_replays_byte_for_byte(replay, kind, reply):
    scope = replay(["GET /v1/files/f1/content"], replies=[reply], kind=kind)
    again = ask(scope.root, "GET /v1/files/f1/content")
    assert (again.data, again.headers["content-type"]) == (reply, kind)


def bedrock_frame(event, payload):
    headers = b"\x0b:event-type\x07" + struct.pack(">H", len(event)) + event.encode()
    data = json.dumps(payload).encode()
    frame = struct.pack(">II", 16 + len(headers) + len(data), len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + data
    return frame + struct.pack(">I", zlib.crc32(frame))


def test_a_bedrock_stream_replays_with_its_checksums_intact(replay):
    payloads = [{"bytes": base64.b64encode(word).decode()} for word in (b"Hello", b" there.")]
    stream = b"".join(bedrock_frame("chunk", each) for each in payloads)
    request = "POST /model/nova/invoke-with-response-stream", {"prompt": "Hi."}
    scope = replay(request, replies=[stream], kind=EVENT_STREAM)
    data, decoder = ask(scope.root, *request).data, EventStreamBuffer()
    decoder.add_data(data)
    assert (data, [json.loads(each.payload) for each in decoder]) == (stream, payloads)
