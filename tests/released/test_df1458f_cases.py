"""Case files of format 1, as `lab explore` wrote them in release df1458f."""

import json

from tests.released.df1458f import BY_CHANCE, STORED, each_of, explore, stored

CASES = stored("cases.json")


@each_of(CASES, quick=["tool", "digest"])
def test_a_case_fails_the_agent_that_has_its_bug(name):
    released = CASES[name]["finding"]
    ran = explore(CASES[name], "--case", STORED / "cases" / f"{name}.yaml")
    assert ran.returncode == 1, ran.stdout + ran.stderr
    (finding,) = json.loads(ran.stdout)["findings"]
    assert finding["rule"] == released["rule"]
    assert finding["faults"] == released["faults"]
    assert finding["cause"] == released["cause"] or f"terminates: {finding['cause']}" == BY_CHANCE


@each_of(CASES, quick=["after"])
def test_a_case_passes_the_sound_agent(name):
    ran = explore(CASES[name], "--case", STORED / "cases" / f"{name}.yaml", bugs=[])
    assert ran.returncode == 0, ran.stdout + ran.stderr
