"""The explorer finds each planted bug of the refund agent, and accuses no sound one."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.checking.planted import BUGS, SCRIPT, function, written
from tests.kit import LAB, lab

PYTHON = [sys.executable, "-S"]


def explore(*flags, agent="agent.py"):
    Path("w").mkdir(exist_ok=True)
    resume = shlex.join([*PYTHON, agent, "--resume"])
    return lab(
        "explore", *flags, "--workspace", "w", "--resume", resume, "--json", "--", *PYTHON, agent
    )


def is_least(finding, bug):
    """Which two faults show the last bug depends on the sample."""
    if len(bug.faults) > 1:
        return len(finding["faults"]) == len(bug.faults)
    return finding["faults"] == bug.faults


QUICK = ("retries the whole run", "repairs a call", "pairs results by id")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.long)
        for name, bug in BUGS.items()
        if "kill" not in bug.faults[0]
    ],
)
def test_a_bug_is_found_in_this_process_with_its_least_schedule(llm, name):
    bug = BUGS[name]
    found = llm.explore(SCRIPT, function(name), depth=len(bug.faults))
    assert [each.rule for each in found.findings if is_least(vars(each), bug)].count(
        bug.rule
    ) == 1, found
    assert len(llm.errors) == len(found.findings) <= 2
    llm.errors.clear()


@pytest.mark.long
def test_the_sound_agent_is_not_accused(llm):
    found = llm.explore(SCRIPT, function(), depth=2, runs=200)
    assert (found.findings, found.inconclusive, found.runs > 250) == ([], 0, True)


@pytest.mark.long
def test_the_sound_agent_is_not_accused_at_depth_two_with_kills():
    ran = explore(SCRIPT, "--depth", 2, "--runs", 150, agent=written())
    found = json.loads(ran.stdout)
    assert (ran.returncode, found["findings"], found["inconclusive"]) == (0, [], 0)


HARNESS = (
    f"{shlex.join(LAB)} run Refund. --mcp shop=$LAB_MCP_URL --trust shop",
    f"{shlex.join(LAB)} resume $(ls .lab/runs)",
)


@pytest.mark.long
def test_the_built_in_harness_is_not_accused_with_kills():
    Path("w").mkdir()
    Path("s.yaml").write_text(
        SCRIPT.read_text().replace(
            "    result: Refunded.",
            "    result: Refunded.\n    annotations: {destructiveHint: false}",
        )
    )
    flags = (
        "--workspace",
        "w",
        "--resume",
        HARNESS[1],
        "--depth",
        2,
        "--runs",
        6,
        "--fault",
        "kill,truncate,lost_reply",
    )
    ran = lab("explore", "s.yaml", *flags, "--json", "--", "sh", "-c", HARNESS[0])
    found = json.loads(ran.stdout)
    assert (ran.returncode, found["findings"], found["inconclusive"]) == (0, [], 0)
