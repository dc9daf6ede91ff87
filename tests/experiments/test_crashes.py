import pytest

from lab.experiments.crashes import SCENARIOS, Scenario, sweep
from lab.harness.journal import Journal
from lab.trace import events

TWO_WRITES = Scenario(
    {"turns": [{"call": [{"blind": {"label": each}} for each in "ab"]}, {"say": "Done."}]}
)


@pytest.mark.parametrize("name", SCENARIOS)
async def test_no_crash_breaks_a_promise(rig, name):
    # `lab tables crashes` also crashes each recovery at more points, which takes a minute.
    found = await sweep(rig, SCENARIOS[name], kills=name == "parallel writes", thorough=False)
    assert found.violations == []
    assert found.points > 75 and found.in_recovery > 0
    assert (found.sigkills > 0) == (name == "parallel writes")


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


@pytest.mark.parametrize(
    ("mutant", "words"),
    [(IntentAfterEffect, "a was done 2 times"), (LosesTheSecondCall, "not answered exactly once")],
)
async def test_the_sweep_catches_a_broken_harness(rig, mutant, words):
    found = await sweep(rig, TWO_WRITES, mutant, thorough=False)
    assert any(words in each for each in found.violations)
