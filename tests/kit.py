"""What tests in every folder use: real requests, real processes and the reference data."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import anthropic
import openai
import pytest

from tests import warm

ROOT = Path(__file__).parent.parent
LAB = [sys.executable, "-m", "lab"]
AGENT = [sys.executable, "-S", str(ROOT / "tests" / "plain_agent.py")]
PLAN_ANSWER = "errors.log mentions a timeout: worker 7 timed out after 30000 ms."
DIALECTS = ["chat", "responses", "messages"]
PATHS = {"chat": "chat/completions", "responses": "responses", "messages": "messages"}
NAMES = ["list_files", "read_file", "delete_file"]
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
USER = {"role": "user", "content": "Which file mentions a timeout?"}


def reference(name):
    path = Path(os.environ.get("LAB_REFERENCE_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip("the reference data is absent; set LAB_REFERENCE_DATA to its folder")
    return path


def lab(*arguments, env=None, cwd=None):
    return warm.run([*map(str, arguments)], {**os.environ, **(env or {})}, cwd or Path.cwd())


@contextlib.contextmanager
def started(*arguments, **more):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*LAB, *map(str, arguments)], text=True, **pipes, **more) as child:
        try:
            yield child
        finally:
            child.kill()


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.returncode == 0 and not state.stdout.strip().startswith("Z")


def script_of(*calls):
    return {"turns": [*({"call": call} for call in calls), {"say": "Done."}]}


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_bytes().split(b"\n") if line]


class Posted(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    data: bytes

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def error(self):
        return self.json["error"]

    @property
    def message(self):
        return self.json["choices"][0]["message"]

    @property
    def events(self):
        lines = self.data.split(b"\n")
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


def send(base_url, body, path="chat/completions", headers=None, method="POST"):
    url = urlsplit(base_url)
    connection = http.client.HTTPConnection(url.hostname, url.port, timeout=60)
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    connection.request(method, f"{url.path}/{path}", data, headers or {})
    return connection


def post(*arguments, **more):
    with contextlib.closing(send(*arguments, **more)) as connection:
        response = connection.getresponse()
        return Posted(response.status, response.headers, response.read())


def chat(base_url, *messages, **more):
    return post(base_url, {"model": "gpt-4o", "messages": list(messages or [USER]), **more})


def called(*ids, name="list_files"):
    function = {"name": name, "arguments": "{}"}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(call_id, text="ok"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def said(text, role="assistant"):
    return {"role": role, "content": text}


def first_request(dialect, **more):
    if dialect == "responses":
        tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in NAMES]
        return {"model": "gpt-4o", "input": [USER], "tools": tools, **more}
    if dialect == "messages":
        tools = [{"name": name, "input_schema": SCHEMA} for name in NAMES]
        return {"model": "claude", "max_tokens": 1000, "messages": [USER], "tools": tools, **more}
    tools = [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in NAMES]
    return {"model": "gpt-4o", "messages": [USER], "tools": tools, **more}


class Sdk:
    """One conversation through an official SDK, unpatched."""

    _http = {}

    def __init__(self, base_url, dialect, stream=False, retries=0, **body):
        self.dialect, self.stream, self.body = dialect, stream, first_request(dialect, **body)
        vendor = anthropic if dialect == "messages" else openai
        if vendor not in self._http:  # making one loads every root certificate
            self._http[vendor] = vendor.DefaultHttpxClient(headers={"Connection": "close"})
        make = anthropic.Anthropic if dialect == "messages" else openai.OpenAI
        url = base_url.removesuffix("/v1") if dialect == "messages" else base_url
        self.client = make(
            base_url=url, api_key="k", max_retries=retries, http_client=self._http[vendor]
        )

    @property
    def endpoint(self):
        if self.dialect == "chat":
            return self.client.chat.completions
        return getattr(self.client, self.dialect)

    def reply(self):
        if not self.stream:
            return self.endpoint.create(**self.body)
        with self.endpoint.stream(**self.body) as stream:
            last = {"chat": "completion", "responses": "response", "messages": "message"}
            return getattr(stream, f"get_final_{last[self.dialect]}")()

    def ask(self):
        """The text and the calls (id, name, arguments) of a reply, which joins the history."""
        self.last = reply = self.reply()
        if self.dialect == "chat":
            message = reply.choices[0].message
            calls = [
                (c.id, c.function.name, c.function.arguments) for c in message.tool_calls or []
            ]
            sent = [
                {"id": i, "type": "function", "function": {"name": n, "arguments": a}}
                for i, n, a in calls
            ]
            self.body["messages"].append(
                said(message.content) | ({"tool_calls": sent} if sent else {})
            )
            return message.content or "", [(i, n, json.loads(a)) for i, n, a in calls]
        if self.dialect == "responses":
            self.body["input"] += [item.model_dump(exclude_none=True) for item in reply.output]
            calls = [item for item in reply.output if item.type == "function_call"]
            return reply.output_text, [(c.call_id, c.name, json.loads(c.arguments)) for c in calls]
        self.body["messages"].append(said([b.model_dump(exclude_none=True) for b in reply.content]))
        text = "".join(block.text for block in reply.content if block.type == "text")
        return text, [(b.id, b.name, b.input) for b in reply.content if b.type == "tool_use"]

    def answer(self, results):
        if self.dialect == "chat":
            self.body["messages"] += [result(*each) for each in results]
        elif self.dialect == "responses":
            self.body["input"] += [
                {"type": "function_call_output", "call_id": i, "output": t} for i, t in results
            ]
        else:
            blocks = [{"type": "tool_result", "tool_use_id": i, "content": t} for i, t in results]
            self.body["messages"].append(said(blocks, "user"))

    def finish(self, output="ok", turns=10):
        for _ in range(turns):
            text, calls = self.ask()
            if not calls:
                return text
            self.answer([(call_id, output) for call_id, _, _ in calls])
        return None
