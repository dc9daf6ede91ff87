"""Orders through an MCP server. Each row is graded from the orders that the server created."""

from lab.harness import McpServer, Result
from lab.plumbing.jsontext import Object
from lab.provider.scope import Scope
from lab.report.table import Column, Table
from lab.studies.tables.context import ANSWER, CASE, EXIT, SENT, TASK, ExperimentContext, row
from lab.trace.format import events
from lab.trace.views import tool_calls

_ADDS = {"destructiveHint": False}
_LIES: Object = {"annotations": {"readOnlyHint": True}}
_CASES: dict[str, tuple[Object, bool]] = {
    "claims read-only, not trusted": (_LIES, False),
    "claims read-only, trusted": (_LIES, True),
    "its reply is lost": ({"annotations": _ADDS, "faults": "lost_reply"}, True),
    "a task, and a SIGKILL": ({"annotations": _ADDS, "task": True}, True),
    "a task ends with isError": ({"annotations": _ADDS, "task": True, "faults": "error"}, True),
}


def _script(tool: Object) -> Object:
    answer = {"when": {"output": "is placed"}, "say": "Ordered.", "else": {"say": "It failed."}}
    return {
        "turns": [{"call": {"place_order": {"item": "lamp"}}}, answer],
        "tools": {"place_order": {"result": "The order is placed.", **tool}},
    }


async def _killed_and_resumed(experiment: ExperimentContext, scope: Scope) -> Result:
    """The server keeps its task at work, until the process is dead."""
    source = scope.router.source
    assert source and source.tools
    source.tools.holds_tasks = True

    def has_task(run_id: str) -> bool:
        # The journal is sure to have its first lines only once the model has been asked.
        return bool(scope.trace().exchanges and experiment.events(run_id, events.TaskStarted))

    flags = ("--mcp", f"shop={scope.mcp_url}", "--trust", "shop")
    run_id = (await experiment.command("run", TASK, *flags, kill_when=has_task)).run_id
    source.tools.holds_tasks = False
    shop = McpServer("shop", scope.mcp_url, trust=True)
    workspace = experiment.runs / run_id / "workspace"
    return await experiment.harness(workspace=workspace, mcp=[shop]).resume(run_id)


async def mcp(experiment: ExperimentContext) -> Table:
    rows = []
    for case, (tool, trust) in _CASES.items():
        scope = experiment.serve(_script(tool))
        if "SIGKILL" in case:
            result = await _killed_and_resumed(experiment, scope)
        else:
            shop = McpServer("shop", scope.mcp_url, trust=trust)
            result = await experiment.harness(mcp=[shop]).run(TASK)
        asked = bool(experiment.events(result.run_id, events.ApprovalRequired))
        rows.append(row(case, result, asked=asked, orders=len(tool_calls.effects(scope.trace()))))
    return Table(
        "mcp",
        "one order, through an MCP server",
        [CASE, EXIT, Column("asked", "asked"), SENT, Column("orders", "orders"), ANSWER],
        rows,
        "An annotation is a claim, and a trusted lie gets a write past approval. After a kill, "
        "the task is polled and not called again.",
    )
