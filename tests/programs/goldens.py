"""Rewrites the goldens in traces/. `make goldens` runs it."""

import asyncio
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

from lab.harness import Settings
from lab.harness.runs import Origin
from lab.provider.scope import script_header
from lab.provider.server import Server
from lab.script import load
from lab.studies.tables.context import ExperimentContext

TRACES = Path(__file__).parents[2] / "traces"

# name: script, faults, settings, and how the run is then resumed
RUNS = {name: (name, [], Settings(), None) for name in load.built_in_names()} | {
    "runaway": ("runaway", [], Settings(max_turns=8), None),
    "destructive-approved": ("destructive", [], Settings(), {"approve": True}),
    "destructive-rejected": ("destructive", [], Settings(), {"reject": "It is still needed."}),
    "runaway-budget": ("runaway", [], Settings(budget=Decimal("0.003")), None),
    "plan-bad-key": ("plan", ["1:auth"], Settings(), None),
    "plan-streamed-retry": ("plan", ["1:stream_eof"], Settings(stream=True, backoff=0.01), None),
}


async def record(testbed, name, folder):
    script, faults, settings, resume = RUNS[name]
    testbed.serve(script, *faults)
    harness, trace = testbed.harness(settings), folder / f"{name}.jsonl"
    loaded = load.built_in(script)
    result = await harness.run(
        loaded.task, origin=Origin(header=script_header(loaded)), trace=trace
    )
    if resume:
        await harness.resume(result.run_id, trace=trace, **resume)
    return trace


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Server() as server:
        for each in RUNS:
            path = asyncio.run(record(ExperimentContext(server, Path(scratch)), each, TRACES))
            print(f"wrote traces/{path.name}", file=sys.stderr)
