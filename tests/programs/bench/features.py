"""The cost of a scope of the control API, of exploring, and of counting a large text."""

import contextlib
import http.client
import io
import json
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import lab
from tests.programs import scoreboard
from tests.programs.bench.servers import LAB, running

TURNS = {"turns": [*({"call": {"step": {"n": n}}} for n in range(4)), {"say": "Done."}]}
AGENT = """
import http.client, json, os
def agent():
    url, messages = os.environ["OPENAI_BASE_URL"], [{"role": "user", "content": "Go."}]
    connection = http.client.HTTPConnection(url.split("/")[2])
    try:
        for _ in range(10):
            connection.request("POST", "/v1/chat/completions", json.dumps({"model": "m", "messages": messages, "tools": [{"type": "function", "function": {"name": "step"}}]}).encode())
            (choice,) = json.load(connection.getresponse())["choices"]
            message = choice["message"]
            if not message.get("tool_calls"):
                assert message["content"] == "Done."
                return
            messages += [message, *({"role": "tool", "tool_call_id": each["id"], "content": str(json.loads(each["function"]["arguments"]))} for each in message["tool_calls"])]
        raise RuntimeError("too many turns")
    finally:
        connection.close()
"""


def timed(work):
    began = time.perf_counter()
    value = work()
    return time.perf_counter() - began, value


def control_scope():
    with running([LAB, "serve", "--control", "--port"]) as server:
        connection = http.client.HTTPConnection("127.0.0.1", server.port)

        def cycle(name):
            for method, body in (
                ("PUT", json.dumps({"script": TURNS}).encode()),
                ("GET", None),
                ("DELETE", None),
            ):
                connection.request(method, f"/_lab/scopes/s{name}", body)
                assert json.load(connection.getresponse())

        took = median(timed(lambda n=n: cycle(n))[0] for n in range(200))
    print(f"making, reading and ending a scope: {took * 1e3:.1f} ms")


def exploring(folder):
    names = {}
    exec(AGENT, names)
    with contextlib.redirect_stderr(io.StringIO()), lab.serve() as llm:  # the agent earns warnings
        llm.explore(TURNS, names["agent"])
        took, found = timed(lambda: llm.explore(TURNS, names["agent"], depth=2))
    print(f"llm.explore, five turns: {found.runs / took:.0f} schedules a second")

    (folder / "agent.py").write_text(f"{AGENT}\nagent()")
    (folder / "turns.json").write_text(json.dumps(TURNS))
    (folder / "empty").mkdir()
    agent = [sys.executable, "-S", str(folder / "agent.py")]

    def explore(*flags):
        words = [
            LAB,
            "explore",
            "turns.json",
            "--workspace",
            "empty",
            "--jobs",
            "1",
            "--json",
            *flags,
        ]
        return json.loads(subprocess.check_output([*words, "--", *agent], cwd=folder))["runs"]

    (few_took, few), (many_took, many) = timed(lambda: explore("--fault", "auth")), timed(explore)
    with lab.serve(TURNS):
        alone = median(timed(lambda: subprocess.run(agent, check=True))[0] for _ in range(30))
    each = (many_took - few_took) / (many - few)
    print(
        f"lab explore: {each * 1e3:.0f} ms a run, of which the agent alone takes {alone * 1e3:.0f} ms"
    )


def warm_starts(folder):
    """The whole command, with one job."""
    if not Path(scoreboard.command("langchain")[0]).exists():
        return print("warm starts are left out: `make test-frameworks` installs their frameworks")
    for name in ("langchain", "pydantic_ai"):
        words = [LAB, "explore", "plan", "--workspace", scoreboard.ROOT / "fixtures/demo"]
        words += ["--jobs", "1", "--json"]

        def explore(*flags, name=name, words=words):
            line = [*words, *flags, "--", *scoreboard.command(name)]
            report = json.loads(subprocess.run(line, cwd=folder, capture_output=True).stdout)
            found = report["findings"] + report["warnings"]
            return report["runs"], [(each["rule"], each["shown_by"]) for each in found]

        (warm, found), (cold, same) = timed(explore), timed(lambda: explore("--cold"))
        assert found == same, (found, same)
        print(
            f"lab explore on {name}: {found[0]} runs in {warm:.0f} s, and {cold:.0f} s with --cold: {cold / warm:.1f}×"
        )
    return None


def health_while_counting():
    dice = random.Random(0)
    text = " ".join(f"{dice.getrandbits(36):x}" for _ in range(2_000_000))
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": text}]}).encode()
    with running([LAB, "serve", "--port"]) as server, ThreadPoolExecutor() as pool:

        def send(method, path, data=None):
            with contextlib.closing(
                http.client.HTTPConnection("127.0.0.1", server.port)
            ) as connection:
                connection.request(method, path, data)
                assert connection.getresponse().status == 200

        counting, waits = pool.submit(timed, lambda: send("POST", "/v1/chat/completions", body)), []
        while not counting.done():
            waits.append(timed(lambda: send("GET", "/health"))[0])
            time.sleep(0.005)
    print(
        f"/health while {len(body) / 1e6:.0f} MB are counted, in {counting.result()[0]:.1f} s: at most {max(waits) * 1e3:.0f} ms"
    )
