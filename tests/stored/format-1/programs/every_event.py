"""One run of the harness that writes an event of every type."""

import asyncio
from pathlib import Path

from lab.harness import Harness, Settings, ToolContext, ToolError, subagent, tool

SCRIPT = {
    "turns": [
        {"call": "survey", "faults": [{"rate_limit": {"retry_after": 0.01}}]},
        {"call": {"reader": {"task": "Read the notes."}}},
        {"call": "publish"},
        {"call": "wait", "faults": ["context_overflow"]},
        {"call": "survey"},
        {"say": "Published."},
    ],
    "branches": [{"when": {"system": "You read"}, "turns": [{"say": "They are short."}]}],
}


async def run(trace):
    cancel, tries = asyncio.Event(), []

    @tool(effect="read", retries=1)
    async def survey(context: ToolContext) -> str:
        """Look around."""
        tries.append(1)
        if len(tries) == 1:
            raise ToolError("busy", transient=True)
        context.progress("half way")
        return "All is well."

    @tool(effect="idempotent_write", approval=True)
    async def publish() -> str:
        """Publish the work."""
        if not cancel.is_set():
            cancel.set()
            await asyncio.sleep(60)
        return "It is out."

    @tool(effect="read")
    async def wait() -> str:
        """Wait."""
        return "Waited."

    Path("work").mkdir()
    tools = [survey, publish, wait, subagent("reader", "Reads.", [], system="You read.")]
    harness = Harness(tools, Settings(checks=("true",), backoff=0.01), workspace="work")
    paused = await harness.run("Publish the work.")
    await harness.resume(paused.run_id, approve=True, cancel=cancel)
    return await harness.resume(paused.run_id, message="Go on.", trace=trace)
