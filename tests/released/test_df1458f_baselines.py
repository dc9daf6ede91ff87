"""Baselines of format 1 from release df1458f. Only behaviour is checked, so a layout may change."""

import json
import shutil

import pytest

from tests.released.df1458f import BY_CHANCE, STORED, audit, each_of, search, stored

BASELINES = stored("baselines.json")
PARTS = [f"{file} {command}" for file in BASELINES for command in BASELINES[file]]
SHARED = [part for part in PARTS if part.startswith("both")]
RUN = {"explore": search, "audit": audit}
OTHER = {"explore": "audit", "audit": "explore"}


def copied(part):
    file, command = part.split()
    shutil.copy(STORED / "baselines" / file, file)
    return file, command


def run(file, command, *flags, bugs=None):
    return RUN[command](BASELINES[file][command], "--baseline", file, *flags, bugs=bugs)


def passed(ran):
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return json.loads(ran.stdout)


def known(file, command):
    """What the agent with the bugs is forgiven."""
    report = passed(run(file, command))
    if command == "audit":
        return sorted(report["known"])
    return sorted(f"{e['rule']}: {e['cause']}" for e in report["findings"] if e["known"])


@each_of(PARTS, quick=["both.yaml explore", "both.json audit"])
def test_the_same_bugs_pass_and_are_reported_as_known(name):
    file, command = copied(name)
    assert {*known(file, command)} - {BY_CHANCE} == {*BASELINES[file][command]["known"]} - {
        BY_CHANCE
    }


@each_of(PARTS, quick=[])
def test_the_sound_agent_passes_and_each_finding_is_reported_as_fixed(name):
    file, command = copied(name)
    report = passed(run(file, command, bugs=[]))
    assert sorted(report["fixed"]) == BASELINES[file][command]["known"]


@each_of(SHARED, quick=[])
@pytest.mark.parametrize("bugs", [None, []], ids=["same bugs", "sound"])
def test_an_update_by_one_command_keeps_what_the_other_knew(name, bugs):
    file, command = copied(name)
    passed(run(file, command, "--update", bugs=bugs))
    assert known(file, OTHER[command]) == BASELINES[file][OTHER[command]]["known"]


@each_of(SHARED, quick=[])
def test_an_update_with_the_same_bugs_keeps_them_known(name):
    file, command = copied(name)
    passed(run(file, command, "--update"))
    assert known(file, command) == BASELINES[file][command]["known"]


@each_of(SHARED, quick=[])
def test_a_bug_that_comes_back_after_an_update_fails(name):
    file, command = copied(name)
    passed(run(file, command, "--update", bugs=[]))
    assert run(file, command).returncode == 1


@pytest.mark.long
@pytest.mark.parametrize("is_updated", [False, True], ids=["as released", "updated by the audit"])
def test_a_known_name_does_not_hide_a_bug_that_another_kind_of_fault_shows(is_updated):
    file, _ = copied("both.yaml explore")
    if is_updated:
        passed(run(file, "audit", "--update"))
    other = {"agent": "refund", "bugs": ["takes an empty answer"], "kinds": "empty"}
    assert search(other, "--baseline", file).returncode == 1


@pytest.mark.long
def test_a_known_name_does_not_hide_a_bug_in_another_branch():
    file, command = copied("branches.yaml explore")
    assert run(file, command, bugs=["quits_at_the_writer"]).returncode == 1
