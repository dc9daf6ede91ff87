import json
import re

import pytest

from lab.harness.journal import Journal
from lab.studies.tables.crashes import SCENARIOS, Scenario, sweep
from lab.trace.format import events
from tests.kit import ROOT, started
from tests.released.test_surface import assert_keys_kept

TWO_WRITES = Scenario(
    {"turns": [{"call": [{"blind": {"label": each}} for each in "ab"]}, {"say": "Done."}]}
)


async def test_no_crash_breaks_a_promise(testbed):
    found = await sweep(testbed, TWO_WRITES, thorough=False)
    assert found.violations == []
    assert found.points > 50 and found.in_recovery > 0 and found.unknowns > 0


@pytest.mark.long
def test_the_whole_sweep_finds_no_violation():
    with started("tables", "crashes", "--json") as child:
        text = child.communicate()[0]
    assert_keys_kept("tables crashes", text)
    rows = json.loads(text)["crashes"]
    assert [violation for row in rows for violation in row["details"]] == []
    assert sum(row["points"] for row in rows) >= 500
    assert sum(row["sigkills"] for row in rows) >= 10
    page = (ROOT / "docs" / "reference/experiments.md").read_text()
    assert all(re.search(rf"{row['case']} +{row['points']} ", page) for row in rows), (
        "run `make docs`"
    )


class IntentAfterEffect(Journal):
    held = None

    def write(self, event):
        if self.held:
            super().write(self.held)
        self.held = event if isinstance(event, events.ToolStart) else None
        if not self.held:
            super().write(event)


class LosesTheSecondCall(Journal):
    def load(self):
        super().load()
        del self.fold.root.pending[1:]


@pytest.mark.long
@pytest.mark.parametrize(
    ("mutant", "words"),
    [(IntentAfterEffect, "a was done 2 times"), (LosesTheSecondCall, "not answered exactly once")],
)
async def test_the_sweep_catches_a_broken_harness(testbed, mutant, words):
    found = await sweep(testbed, TWO_WRITES, mutant, thorough=False)
    assert any(words in each for each in found.violations)


@pytest.mark.long
async def test_the_sweep_catches_a_harness_that_forgets_a_running_tool(testbed, monkeypatch):
    monkeypatch.setattr("lab.harness.tools.still_running.is_running", lambda *_: False)
    found = await sweep(testbed, SCENARIOS["outliving a timeout"], thorough=False)
    assert any("a was done" in each for each in found.violations)
