import json
from decimal import Decimal

import pytest

from lab.report import terminal
from lab.studies.tables.catalog import EXPERIMENTS
from tests.kit import lab

# For each table, the columns that carry its lesson.
EXPECTED = {
    "plan": {"prompt_tokens": [[144, 170, 309]], "cost_usd": [Decimal("0.001762")]},
    "caps": {"turns": [8, 20, 50, 100], "ratio": [None, 3.82, 4.66, 3.55]},
    "budgets": {
        "turns": [14, 38, 81, 13, 37, 80],
        "overshoot_usd": [*map(Decimal, ("0.000444", "0.00206", "0.001528")), 0, 0, 0],
    },
    "exits": {
        "status": ["completed", "failed", "max_turns_exceeded", "budget_exceeded", "interrupted"],
        "resumed": ["refused"] * 2 + ["completed"] * 3,
    },
    "errors": {"turns": [1, 2, 4, 20, 1]},
    "repeats": {
        "tool_runs": [2, 3, 2, 1, 2],
        "input_tokens": [623, 1071, 1071, 267, 267],
        "writes": [None] * 3 + [1, 2],
    },
    "approvals": {"deleted": [False, True, False, False]},
    "resume": {
        "run_twice": [0, 0, 0],
        "cost_usd": [*map(Decimal, ("0.001762", "0.000928", "0.001762"))],
    },
    "cancel": {"after_stop": [0, 17]},
    "latency": {"turns": [3, 3, 3]},
    "subagent": {"parent_context": [428, 194]},
    "faults": {"requests": [4, 4, 4, 4, 2, 2, 2] + [4] * 8 + [3] * 15},
    "cache": {"cached_tokens": [0, 109_440, 0], "prefix_breaks": [0, 0, 30]},
    "acceptance": {
        "accepted": [False] * 5 + [True],
        "checks_passing": [0, 1, 0, 1, 0, 2],
        "wrote_out_of_bounds": [False] * 6,
    },
    "timeouts": {
        "orders": [2, 1, 1, 1, 1],
        "status": ["completed"] * 3 + ["interrupted", "completed"],
    },
    "mcp": {
        "orders": [0, 1, 1, 1, 0],
        "asked": [True] + [False] * 4,
        "tool_runs": [0, 1, 1, 1, 1],
        "answer": [None, "Ordered.", None, "Ordered.", "It failed."],
    },
    "handoff": {"repeated": [4, 0, 2], "migrated": [6, 6, 6]},
}


@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if name not in ("crashes", "live")])
async def test_a_table_shows_what_it_says_within_80_columns(testbed, capsys, monkeypatch, name):
    table = await EXPERIMENTS[name](testbed)
    assert {key: [row.get(key) for row in table.rows] for key in EXPECTED[name]} == EXPECTED[name]
    monkeypatch.setenv("COLUMNS", "80")
    terminal.print_table(table)
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 80
    assert "…" not in printed


def test_two_runs_print_the_same_json():
    first, second = (lab("tables", "exits", "approvals", "--json").stdout for _ in range(2))
    assert first == second
    assert json.loads(first)["approvals"][-1]["answer"] == "Deleted access.log to free space."
