"""How the commands that read a trace grow with its length: `python -m tests.programs.bench.growth`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from lab.billing.prices import DEFAULT_PRICES
from lab.conversation import Usage

LAB = [sys.executable, "-m", "lab"]
SHORT, LONG, ROUNDS = 400, 4000, 3
USAGE = {"input": 900, "output": 20}
# A name, the arguments and the exit code. An agent sends its whole history on every turn, so its
# replay is measured with one that sends nothing: what is left is the lab's work on the trace.
COMMANDS = [
    ("show", ["show", "wire.jsonl"], 0),
    ("show --html", ["show", "wire.jsonl", "--html", "wire.html"], 0),
    ("show --html, harness", ["show", "harness.jsonl", "--html", "harness.html"], 0),
    ("diff", ["diff", "wire.jsonl", "changed.jsonl"], 1),
    ("diff, harness", ["diff", "harness.jsonl", "harness.jsonl"], 0),
    ("script", ["script", "wire.jsonl"], 0),
    ("replay, to open", ["replay", "wire.jsonl", "--", "true"], 1),
    ("replay, harness", ["replay", "harness.jsonl"], 0),
]
# A child's peak memory is at least its parent's, so a small process stands between.
MEASURE = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(code, used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


class Used(NamedTuple):
    seconds: float  # of CPU
    megabytes: float


def harness_events(start, turns):
    """A run that reads a new file on each turn. `start` is a real run, up to its first request."""
    header, started, request = start
    yield from (header, started | {"settings": started["settings"] | {"max_turns": turns}})
    cost = DEFAULT_PRICES.cost(Usage(**USAGE))
    for turn in range(turns):
        seq, text = 2 + 5 * turn, f"Line {turn} of the log, with nothing of note in it.\n" * 4
        call = {"name": "read_file", "arguments": f'{{"path":"{turn}.log"}}'}
        sent = {"id": f"call_{turn}", "type": "function", "function": call}
        message = {"role": "assistant", "content": None, "tool_calls": [sent]}
        body = {
            "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}],
            "usage": {"prompt_tokens": USAGE["input"], "completion_tokens": USAGE["output"]},
        }
        billed = {"usage": USAGE, "cost_usd": str(cost)}
        so_far = {"cost_usd": str(cost * (turn + 1))}
        reply = {"calls": [call | {"id": sent["id"]}]}
        place = {"turn": turn, "position": 0, "call_id": sent["id"], "name": "read_file"}
        yield request
        yield {"type": "response", "request": seq, "status": 200, "body": body} | billed
        yield {"type": "turn", "turn": turn, "reply": reply} | billed | so_far
        yield {"type": "tool_start", "arguments": call["arguments"]} | place
        yield {"type": "tool_result", "result": text, "source": "tool"} | place
        result = {"role": "tool", "tool_call_id": sent["id"], "content": text}
        lists = {"messages": [[0, 2 + 2 * turn], {"new": message}, {"new": result}]}
        request = {"type": "request", "path": request["path"], "after": seq, "lists": lists}
    reason = f"reached the cap of {turns:,} turns"
    yield {"type": "run_stopped", "status": "max_turns_exceeded", "reason": reason}


def write_traces(folder, start, turns):
    folder.mkdir()
    run = [e | {"run_id": "r0", "seq": n} for n, e in enumerate(harness_events(start, turns))]
    wire = [run[0] | {"source": "record", "format": 2}]
    for request, response in zip(run[2:-1:5], run[3::5], strict=True):
        seq = len(wire)
        after = {"after": seq - 2} if seq > 1 else {}
        wire += [request | after | {"seq": seq, "method": "POST"}]
        wire += [response | {"seq": seq + 1, "request": seq}]
    for name, events in (("harness", run), ("wire", wire)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(e) + "\n" for e in events))
    changed = (folder / "wire.jsonl").read_text().replace(f"Line {turns // 2} of", "A line of")
    (folder / "changed.jsonl").write_text(changed)


def used(folder, arguments, code):
    command = [sys.executable, "-S", "-c", MEASURE, *LAB, *arguments]
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    exit_code, seconds, kilobytes = map(float, ran.stdout.splitlines()[-1].split())
    assert exit_code == code, ran.stdout[-1000:] + ran.stderr[-1000:]
    return Used(seconds, kilobytes / 1024)


def growth(folder):
    """Print the CPU time and memory of each command, at 400 turns and at 4,000."""
    used(folder, ["run", "--script", "plan", "--trace", "start.jsonl"], 0)
    start = list(map(json.loads, (folder / "start.jsonl").read_text().splitlines()[:3]))
    folders = [folder / f"{turns}-turns" for turns in (SHORT, LONG)]
    for each, turns in zip(folders, (SHORT, LONG), strict=True):
        write_traces(each, start, turns)
    print(f"{'CPU time and memory':<22}{f'{SHORT} turns':>16}{f'{LONG:,} turns':>16}{'time':>8}")
    for name, *command in COMMANDS:
        short, long = (min(used(each, *command) for _ in range(ROUNDS)) for each in folders)
        cells = "".join(f"{u.seconds:7.2f} s{u.megabytes:4.0f} MB" for u in (short, long))
        print(f"{name:<22}{cells}{long.seconds / short.seconds:7.1f}×", flush=True)
    small, large = ((each / "wire.html").stat().st_size / 1e6 for each in folders)
    print(f"{'the size of the page':<22}{small:13.2f} MB{large:13.2f} MB{large / small:7.1f}×")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        growth(Path(scratch))
