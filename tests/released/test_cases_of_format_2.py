"""Case files and a baseline of format 2, in the project for which they were written."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.kit import ROOT, lab
from tests.released import df1458f

BUGS = {
    "resends": "no_effect_twice",
    "stops_at_text": "same_behaviour",
    "swallows": "no_false_success",
}
SEARCH = ["script.yaml", "--fault", "lost_reply,server_error,text_beside_call"]


@pytest.fixture(autouse=True)
def _project():
    shutil.copytree(ROOT / "tests/stored/cases-2", ".", dirs_exist_ok=True)


def explore(bugs, *flags):
    env = {"BUGS": " ".join(bugs), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    ran = lab("explore", *flags, "--json", env=env)
    return ran.returncode, json.loads(ran.stdout)


@pytest.mark.parametrize("bug", BUGS)
def test_a_case_fails_the_agent_that_has_its_bug(bug):
    (case,) = Path("lab-cases").glob(f"{BUGS[bug].replace('_', '-')}-*")
    code, report = explore([bug], "--case", case)
    assert (code, [each["rule"] for each in report["findings"]]) == (1, [BUGS[bug]])


def test_the_cases_pass_the_sound_agent():
    assert explore([], "--case", "lab-cases")[0] == 0


@pytest.mark.long
def test_the_baseline_knows_the_same_bugs_and_sees_them_fixed():
    code, report = explore(BUGS, *SEARCH, "--baseline", "baseline.yaml")
    assert (code, [each["known"] for each in report["findings"]]) == (0, [True] * 3)
    code, report = explore([], *SEARCH, "--baseline", "baseline.yaml")
    assert (code, len(report["fixed"])) == (0, 3)


@pytest.mark.long
def test_the_baseline_knows_what_the_audit_found():
    setup = df1458f.stored("baselines.json")["both.yaml"]["audit"]
    ran = df1458f.audit(setup, "--baseline", "baseline.yaml")
    assert (ran.returncode, sorted(json.loads(ran.stdout)["known"])) == (0, setup["known"])
