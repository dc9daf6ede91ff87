"""What a loop costs."""

from decimal import Decimal

from lab import harness
from lab.harness import DEMO_TOOLS, Settings
from lab.harness.tools import demo
from lab.plumbing.jsontext import as_list
from lab.report.charts import chart
from lab.report.table import Column, Table
from lab.studies.tables.context import (
    CASE,
    COST,
    EXIT,
    INPUT,
    TASK,
    TOOL_RUNS,
    TURNS,
    ExperimentContext,
    row,
)
from lab.trace.format.events import Turn


async def plan(experiment: ExperimentContext) -> Table:
    result = await experiment.run("plan")
    prompts = [turn.usage.input for turn in experiment.events(result.run_id, Turn)]
    per_turn = Column(
        "prompt_tokens",
        "prompt per turn",
        lambda r: ", ".join(map(str, as_list(r["prompt_tokens"]))),
    )
    return Table(
        "plan",
        "a three-turn task",
        [EXIT, TURNS, TOOL_RUNS, per_turn, INPUT, COST],
        [row("plan", result, prompt_tokens=prompts)],
        "Every turn sends the whole transcript again, so each prompt is longer than the last.",
    )


async def caps(experiment: ExperimentContext) -> Table:
    rows, points, before = [], [], Decimal(0)
    for cap in (8, 20, 50, 100):
        result = await experiment.run("runaway", Settings(max_turns=cap))
        ratio = round(float(result.cost_usd / before), 2) if before else None
        rows.append(row(f"cap {cap}", result, cap=cap, ratio=ratio))
        before = result.cost_usd
        points.append((float(cap), float(result.cost_usd)))
    # A run that is capped at N costs what the longest one had cost after N turns.
    curve = [(t.turn + 1.0, float(t.cost_usd)) for t in experiment.events(result.run_id, Turn)]
    return Table(
        "caps",
        "a runaway under a turn cap",
        [CASE, EXIT, TURNS, INPUT, COST, Column("ratio", "× the row above", "{:.2f}")],
        rows,
        "Cost grows with the square of the cap, so a cap is a poor way to limit money.",
        chart("Cost against the cap", "turn cap", points, "${:g}", curve=curve),
    )


async def budgets(experiment: ExperimentContext) -> Table:
    rows = []
    for is_hard in (False, True):
        for budget in map(Decimal, ("0.01", "0.05", "0.20")):
            settings = Settings(max_turns=None, budget=budget, hard_budget=is_hard)
            case = f"${budget}{' hard' if is_hard else ''}"
            rows.append(row(case, await experiment.run("runaway", settings), budget_usd=budget))
    return Table(
        "budgets",
        "a runaway with no cap, under a budget",
        [CASE, EXIT, TURNS, Column("cost_usd", "spent"), Column("overshoot_usd", "overshoot")],
        rows,
        "A budget is checked before each call, so it overshoots by one turn at most. A hard "
        "budget counts the prompt first and caps the output.",
    )


async def subagent(experiment: ExperimentContext) -> Table:
    reading = [
        {"call": {"read_file": {"path": name}}}
        for name in ("access.log", "errors.log", "notes.txt")
    ]
    research = [{"call": "list_files"}, *reading]
    answer = {"say": "errors.log mentions a timeout."}
    delegated = {
        "turns": [{"call": {"research": {"task": TASK}}}, answer],
        "branches": [{"when": {"system": "researcher"}, "turns": [*research, answer]}],
    }
    child = harness.subagent(
        "research",
        "Look into a question.",
        [demo.list_files, demo.read_file],
        system="You are a researcher.",
    )
    rows = []
    for case, result in (
        ("inline", await experiment.run({"turns": [*research, answer]})),
        ("by a child run", await experiment.run(delegated, tools=[*DEMO_TOOLS, child])),
    ):
        own = [
            turn for turn in experiment.events(result.run_id, Turn) if turn.run_id == result.run_id
        ]
        rows.append(row(case, result, parent_context=own[-1].usage.input))
    return Table(
        "subagent",
        "research, inline and delegated",
        [
            CASE,
            TURNS,
            Column("parent_context", "parent's last prompt"),
            INPUT,
            Column("cost_usd", "total charged"),
        ],
        rows,
        "A child keeps its reading out of the parent's context. The parent still pays for it.",
    )
