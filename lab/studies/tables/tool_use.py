"""What a harness tells the model about its calls. The unsafe policies live only here."""

from pathlib import Path

from lab.harness import Settings, Tool, ToolContext, ToolError, tool
from lab.harness.tools import demo
from lab.report.table import Column, Table
from lab.studies.tables.context import (
    ANSWER,
    CASE,
    COST,
    EXIT,
    INPUT,
    TOOL_RUNS,
    TURNS,
    ExperimentContext,
    row,
)
from lab.trace.format.settings import Effect


def _failing_reads(message: str, permanent: bool) -> list[Tool]:
    @tool(effect="read")
    def read_file(path: Path) -> str:
        """Read a text file."""
        if not path.exists():
            raise ToolError(message, permanent=permanent)
        return path.read_text()

    return [demo.list_files, read_file]


async def errors(experiment: ExperimentContext) -> Table:
    stubborn = {"turns": [{"call": {"read_file": {"path": "locked.log"}}, "repeat": "forever"}]}
    runs = {
        "fatal": await experiment.run(
            "recover", tools=_failing_reads("no such file", permanent=True)
        ),
        "vague": await experiment.run("recover", Settings(error_wording="The tool failed.")),
        "in full": await experiment.run("recover"),
        "permanent, retried": await experiment.run(
            stubborn, tools=_failing_reads("no access", False)
        ),
        "permanent, stopped": await experiment.run(
            stubborn, tools=_failing_reads("no access", True)
        ),
    }
    return Table(
        "errors",
        "what happens to a tool's error",
        [CASE, EXIT, TURNS, COST, ANSWER],
        [row(case, result) for case, result in runs.items()],
        "An error that says what to do lets the model recover. One that nothing can mend should "
        "end the run.",
    )


def _appending(effect: Effect) -> Tool:
    @tool(effect=effect)
    def add_order(context: ToolContext) -> str:
        """Order one more box."""
        with (context.workspace / "orders.txt").open("a") as orders:
            orders.write("one box\n")
        return "Ordered."

    return add_order


async def repeats(experiment: ExperimentContext) -> Table:
    cached = Settings(cache_reads=True)
    rows = [
        row("no repeat", await experiment.run("plan")),
        row("read twice, no cache", await experiment.run("reread")),
        row("read twice, cached", await experiment.run("reread", cached)),
    ]
    twice = {
        "task": "Order two boxes.",
        "turns": [{"call": "add_order", "repeat": 2}, {"say": "Done."}],
    }
    # Caching everything is the same as calling every tool a read.
    policies: dict[str, Effect] = {"cache everything": "read", "cache reads only": "unsafe_write"}
    for policy, effect in policies.items():
        workspace = experiment.demo_files()
        result = await experiment.run(twice, cached, [_appending(effect)], workspace)
        made = len((workspace / "orders.txt").read_text().splitlines())
        rows.append(row(f"write twice, {policy}", result, writes=made))
    return Table(
        "repeats",
        "the same call, twice",
        [CASE, TOOL_RUNS, Column("writes", "writes"), INPUT, COST],
        rows,
        "A cached read saves a tool run, and no tokens. A cached write is a write that was lost.",
    )


async def approvals(experiment: ExperimentContext) -> Table:
    rows = []
    for case, settings, verdict in (
        ("paused", Settings(), None),
        ("approved", Settings(), True),
        ("rejected with a reason", Settings(), False),
        ("rejected, empty result", Settings(rejection_wording=""), False),
    ):
        workspace = experiment.demo_files()
        result = await experiment.run("destructive", settings, workspace=workspace)
        if verdict is not None:
            reason = None if verdict else "the log is still needed"
            harness = experiment.harness(workspace=workspace)
            result = await harness.resume(result.run_id, approve=verdict, reject=reason)
        rows.append(row(case, result, deleted=not (workspace / "access.log").exists()))
    return Table(
        "approvals",
        "a deletion that needs approval",
        [CASE, EXIT, Column("deleted", "deleted"), ANSWER],
        rows,
        "A rejection must reach the model in words, or it reports a deletion that never happened.",
    )
