"""Traces and snapshots of release df1458f."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.kit import lab
from tests.released.df1458f import STORED, agent, each_of, stored

TRACES = stored("traces.json")
HARNESS = {
    "question": "Which colour?",
    "working": "It is painted.",
    "untrusted": "stock",
    "task": "Two orders are exported.",
}


@each_of(TRACES, quick=["exec-tool-faults", "record-team"])
def test_a_wire_trace_replays_against_the_same_agent(name):
    trace, released = STORED / "traces" / f"{name}.jsonl", TRACES[name]
    ran = lab("replay", trace, "--", *agent(released["agent"]))
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout == released["prints"]


@pytest.mark.long
def test_a_replay_fails_an_agent_that_runs_a_tool_more_often_than_recorded():
    command = agent("refund")
    call = 'mcp("tools/call", name="refund", arguments={"order": "A100", "dollars": 42})'
    with open(command[-1], "a") as source:
        print(call, file=source)
    assert lab("replay", STORED / "traces" / "exec-tools.jsonl", "--", *command).returncode == 1


@each_of(TRACES, quick=[])
def test_a_wire_trace_shows_its_answer(name):
    assert TRACES[name]["prints"].strip() in lab("show", STORED / "traces" / f"{name}.jsonl").stdout


def test_harness_traces_with_mcp_tools_replay_with_no_server():
    ran = lab("replay", *(STORED / "harness" / f"{name}.jsonl" for name in HARNESS))
    assert ran.returncode == 0, ran.stdout + ran.stderr


@each_of(HARNESS, quick=[])
def test_a_harness_trace_shows_how_far_it_came(name):
    assert HARNESS[name] in lab("show", STORED / "harness" / f"{name}.jsonl").stdout


def test_snapshots_of_traces_and_transcripts_pass_unchanged():
    for folder in (STORED, STORED.with_name("format-2")):
        shutil.copytree(folder, folder.name)
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "looplab", "-p", "syrupy"]
    ran = subprocess.run(command, cwd="df1458f/snapshots", env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "17 passed" in ran.stdout
