"""The servers under test, and wrk."""

import contextlib
import http.client
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
LAB = str(Path(sys.executable).with_name("lab"))
ANSWER = "errors.log mentions a timeout: worker 7 timed out after 30000 ms."
SMALL = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello."}]}
_seeds = itertools.count(1)


class Running(NamedTuple):
    process: subprocess.Popen
    port: int
    first_reply: float

    def cpu_seconds(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def cost(self, turns):
        """The server's own time for a request. At 1,000 turns, wrk is slow to build one."""
        before = self.cpu_seconds()
        served, _ = wrk(self.port, "long", turns, 3)
        return (self.cpu_seconds() - before) / served

    def megabytes(self):
        size = subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.process.pid)])
        return int(size) * 1024 / 1e6


def commands(folder, calls=False):
    """Each ends with the flag that takes its port. All give the same reply to every request."""
    step = {"call": {"read_file": {"path": "errors.log"}}} if calls else {"say": ANSWER}
    (folder / "reply.yaml").write_text(json.dumps({"turns": [step | {"repeat": "forever"}]}))
    call = {"name": "read_file", "arguments": '{"path":"errors.log"}'}
    response = {"toolCalls": [call]} if calls else {"content": ANSWER}
    fixtures = {"fixtures": [{"match": {}, "response": response}]}
    (folder / "aimock.json").write_text(json.dumps(fixtures))
    found = {"lab": [LAB, "serve", str(folder / "reply.yaml"), "--port"]}
    if aimock := shutil.which(os.environ.get("AIMOCK", "llmock")):
        found["aimock"] = [aimock, "-f", str(folder / "aimock.json"), "--log-level", "silent", "-p"]
    return found | {"bare": [sys.executable, str(HERE / "bare.py")]}


def ask(port, body=SMALL, path="/v1/chat/completions"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request(
        "POST", path, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    return connection


@contextlib.contextmanager
def running(command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    began = time.perf_counter()
    with subprocess.Popen(
        [*command, str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while True:
                try:
                    reply = ask(port).getresponse()
                    assert reply.status == 200, (command[0], reply.read())
                    break
                except ConnectionError:
                    assert time.perf_counter() - began < 30, f"{command[0]} did not start"
                    time.sleep(0.005)
            yield Running(process, port, time.perf_counter() - began)
        finally:
            process.kill()


def wrk(port, case, turns, seconds):
    """Requests served, and how many a second. Any failure ends the benchmark."""
    flags = ["-t1", "-c8", f"-d{seconds}s", "--timeout", "10s", "-s", HERE / "load.lua"]
    arguments = [f"http://127.0.0.1:{port}", "--", case, str(turns), str(next(_seeds))]
    report = subprocess.check_output(["wrk", *flags, *arguments], text=True)
    assert "Non-2xx" not in report and "Socket errors" not in report, report
    return int(re.search(r"(\d+) requests in", report)[1]), float(
        re.search(r"sec:\s+(\S+)", report)[1]
    )
