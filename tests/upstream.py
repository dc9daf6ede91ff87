"""A provider on loopback that gives any bytes at all, and the lab put in front of it."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from lab.provider.scope import Scope, Tracing
from lab.provider.server import Server
from tests.kit import ROOT, said

JSON, SSE = "application/json", "text/event-stream"


class Answer(NamedTuple):
    chunks: list[bytes]
    content_type: str = JSON
    status: int = 200
    headers: dict[str, str] = {}


class Seen(NamedTuple):
    target: str
    headers: dict[str, str]
    data: bytes


def saying(text):
    choice = {"index": 0, "message": said(text), "finish_reason": "stop"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1}
    return Answer([json.dumps({"model": "gpt-4o", "choices": [choice], "usage": usage}).encode()])


def refusing(status, message="No.", headers=None):
    return Answer(
        [json.dumps({"error": {"message": message, "code": None}}).encode()],
        JSON,
        status,
        headers or {},
    )


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        seen, answers = self.server.seen, self.server.answers
        answer = answers[min(len(seen), len(answers) - 1)]
        seen.append(Seen(self.path, {k.lower(): v for k, v in self.headers.items()}, data))
        self.send_response(answer.status)
        usual = {"Transfer-Encoding": "chunked", "Connection": "close"}
        for header in {"Content-Type": answer.content_type, **usual, **answer.headers}.items():
            self.send_header(*header)
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            for chunk in [*filter(None, answer.chunks), b""]:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))

    do_GET = do_CONNECT = do_POST

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def upstream(*answers, tls=None):
    """Gives the answers in order, and the last one for ever. It will also do as an HTTP proxy."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answers, server.seen = answers or [saying("Hello.")], []
        server.root = f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}"
        server.url = f"{server.root}/v1"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def served(scope):
    with Server() as server:
        try:
            yield server.open(scope)
        finally:
            scope.verdict = scope.close()


def recording(url, file="t.jsonl", **rules):
    return served(Scope.of_upstream([url, f"messages={url}"], Tracing(file=file, **rules)))


def replaying(file="t.jsonl", **rules):
    return served(Scope.of_recording(file, Tracing(**rules)))


def run_pytest(folder, *flags, env=None):
    """With the lab's plugin alone, which starts in half the time."""
    alone = {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": os.environ.get("PYTHONPATH", str(ROOT)),
    }
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "lab.pytest_plugin", *flags],
        cwd=folder,
        env={**os.environ, **alone, **(env or {})},
        capture_output=True,
        text=True,
        timeout=100,
    )


def pieces_in(text, key, length=10):
    """The runs of a key that a text gives away."""
    runs = (key[start : start + length] for start in range(len(key) - length + 1))
    return [run for run in runs if run in text]
