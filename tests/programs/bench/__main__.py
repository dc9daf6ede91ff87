import asyncio
import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from lab.provider.scope import Scope, Tracing
from lab.provider.server import Server
from lab.studies.tables.context import ExperimentContext
from lab.studies.tables.provider_effects import timed_run
from tests.programs.bench import features
from tests.programs.bench.growth import growth
from tests.programs.bench.servers import LAB, SMALL, ask, commands, running, wrk

CASES = {
    "small, same text": ("same", 0),
    "small, new text": ("small", 0),
    "small, streamed": ("stream", 0),
    "100 turns, lab's ids": ("long", 100),
    "100 turns, foreign ids": ("foreign", 100),
    "100 turns of text": ("text", 100),
    "unseen conversations": ("fresh", 20),
    **{f"small, {name}": (name, 0) for name in ("responses", "messages", "gemini", "converse")},
}
ROUNDS, SECONDS = 9, 1


def seconds(work, times=1):
    def once():
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return median(once() for _ in range(times))


def line(name, figures, template):
    cells = "".join(f"{template.format(each):>10}" for each in figures.values())
    ratios = "".join(f"{figures['lab'] / v:>11.2f}×" for k, v in figures.items() if k != "lab")
    print(f"{name:<24}{cells}{ratios}", flush=True)


def rates(name, case, live):
    for each in live.values():
        wrk(each.port, *case, 1)  # a warm-up, which a JIT needs
    rounds = [{k: wrk(v.port, *case, SECONDS)[1] for k, v in live.items()} for _ in range(ROUNDS)]
    line(name, {key: median(each[key] for each in rounds) for key in live}, "{:,.0f}")


def against_peers(folder):
    callers = commands(folder, calls=True)
    peers = "".join(f"{'lab/' + name:>12}" for name in callers if name != "lab")
    print(f"{'requests a second':<24}{''.join(f'{name:>10}' for name in callers)}{peers}")
    with contextlib.ExitStack() as stack:
        live = {name: stack.enter_context(running(command)) for name, command in callers.items()}
        rates("small, with a call", ("small", 0), live)
    servers = commands(folder)
    with contextlib.ExitStack() as stack:
        live = {name: stack.enter_context(running(command)) for name, command in servers.items()}
        for name, case in CASES.items():
            rates(name, case, live)
        line(
            "memory afterwards, MB", {key: each.megabytes() for key, each in live.items()}, "{:.0f}"
        )
        short, long = (median(live["lab"].cost(turns) for _ in range(3)) for turns in (100, 1000))

    def start(command):
        with running(command) as server:
            return server.first_reply

    starts = [{key: start(command) for key, command in servers.items()} for _ in range(ROUNDS)]
    line("first reply, s", {key: median(each[key] for each in starts) for key in servers}, "{:.2f}")
    print(
        f"\n1,000 turns cost {long / short:.1f} times as much as 100: {long * 1e3:.2f} ms against {short * 1e3:.2f} ms"
    )


def memory(command):
    with running(command) as server:
        total, marks = 0, {}
        while total < 400_000:
            total += wrk(server.port, "scopes", 0, 5)[0]
            marks.setdefault(total // 100_000, f"{server.megabytes():.0f} MB at {total:,}")
    print("memory over 10,000 scopes:", "; ".join(list(marks.values())[1:]), "requests")


def open_streams(folder):
    stall = {"say": "a b", "faults": {"stall": {"times": "always"}}}
    script = {"turns": [{"say": "x"}], "branches": [{"when": {"user": "wait"}, "turns": [stall]}]}
    (folder / "stall.yaml").write_text(json.dumps(script))
    with running([LAB, "serve", folder / "stall.yaml", "--port"]) as server:
        calm = seconds(lambda: ask(server.port).getresponse().read(), 200)
        body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "wait"}]}
        streams = [ask(server.port, body) for _ in range(500)]
        replies = [each.getresponse() for each in streams]
        for stream, reply in zip(streams[::2], replies[::2], strict=True):
            reply.close()
            stream.close()
        busy = seconds(lambda: ask(server.port).getresponse().read(), 200)
        stop = seconds(lambda: (server.process.terminate(), server.process.wait()))
    print(
        f"500 streams, half abandoned: a request takes {busy * 1e3:.2f} ms ({calm * 1e3:.2f} ms without); the stop, {stop:.2f} s"
    )


def replay_scaling(folder):
    measured = []
    for turns in (40, 400):
        messages, bodies = list(SMALL["messages"]), []
        for n in range(turns):
            bodies.append({"model": "m", "messages": list(messages)})
            messages += [
                {"role": "assistant", "content": "x"},
                {"role": "user", "content": f"{n} " * 600},
            ]
        with Server() as server:

            def send(bodies=bodies, port=server.port):
                assert all(ask(port, body).getresponse().status == 200 for body in bodies)

            tracing = Tracing(file=folder / "t.jsonl")
            scope = server.open(Scope.of_scripts([lambda _: "x"], tracing=tracing))
            send()
            scope.close()
            took = seconds(lambda: (server.open(Scope.of_recording(folder / "t.jsonl")), send()))
        measured.append((took, sum(len(json.dumps(body)) for body in bodies)))
    (fast, few), (slow, many) = measured
    print(
        f"replaying 400 turns against 40: {slow / fast:.0f} times the time, for {many / few:.0f} times the bytes"
    )


def harness_time(folder):
    with Server() as server:
        testbed = ExperimentContext(server, folder)
        testbed.serve("plan")
        runs = [asyncio.run(timed_run(testbed)) for _ in range(31)]
    print(
        f"the harness's own time for plan: {median(wall - waited for _, wall, waited in runs) * 1e3:.1f} ms"
    )


def fixture_cost(folder):
    def took(fixture, body):
        test = f"import pytest\n@pytest.mark.parametrize('n', range(1000))\ndef test_it(n{fixture}): {body}"
        (folder / "test_it.py").write_text(test)
        report = subprocess.check_output(
            [sys.executable, "-m", "pytest", "-q", "-p", "no:asyncio"], cwd=folder, text=True
        )
        return float(re.search(r"passed in (\S+)s", report)[1])

    # One request is the least that passes, and is counted in.
    use = (
        "llm.script('plan'); __import__('urllib.request').request.urlopen(llm.base_url + '/models')"
    )
    print(f"the pytest fixture: {took(', llm', use) - took('', 'pass'):.1f} ms a test")


if __name__ == "__main__":
    if not shutil.which("wrk"):
        sys.exit("The benchmark needs wrk on PATH.")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        found = commands(scratch)
        if "aimock" not in found:
            print("aimock is not installed, so it is left out: see docs/reference/performance.md\n")
        against_peers(scratch)
        memory(found["lab"])
        open_streams(scratch)
        replay_scaling(scratch)
        growth(scratch)
        harness_time(scratch)
        fixture_cost(scratch)
        features.control_scope()
        features.exploring(scratch)
        features.warm_starts(scratch)
        features.health_while_counting()
        print(f"lab --help: {seconds(lambda: subprocess.check_output([LAB, '--help']), 9):.2f} s")
