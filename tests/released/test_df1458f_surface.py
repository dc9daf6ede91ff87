"""The surface of release df1458f, and the JSON of its reports. Both may only grow."""

import json

import pytest

from tests.kit import chat, lab
from tests.released import surface
from tests.released.df1458f import STORED, audit, each_of, names, search, stored

RELEASED = stored("surface.json")
REPORTS = stored("reports.json")


def lost_keys(name, text):
    return set(RELEASED["json"][name]) - surface.keys(json.loads(text))


def settled(report):
    """What stays from release to release: no wording, no count of runs and no file's name."""
    findings = [
        (e["rule"], e["cause"], e["faults"], e["known"]) for e in report.get("findings", ())
    ]
    return {
        "findings": sorted(findings),
        "probes": {each["name"]: each["verdict"] for each in report.get("probes", ())},
        "known": report.get("known", []),
        "fixed": report.get("fixed", []),
    }


def test_commands_flags_and_arguments_only_grow():
    commands = json.loads(json.dumps(surface.commands(), default=str))  # a default may be a path
    assert list(surface.lost(RELEASED["commands"], commands)) == []


def test_python_names_and_signatures_only_grow(llm):
    assert list(surface.lost(RELEASED["python"], surface.python(llm))) == []


@pytest.mark.parametrize("kind", ["options", "ini"])
def test_pytest_keeps_its_settings_and_their_defaults(pytester, kind):
    config = pytester.parseconfig()
    read = config.getoption if kind == "options" else config.getini
    assert {name: read(name) for name in RELEASED["pytest"][kind]} == RELEASED["pytest"][kind]


@pytest.mark.parametrize("kind", RELEASED["names"])
def test_tables_probes_faults_and_vendors_keep_their_names(kind):
    assert set(RELEASED["names"][kind]) - set(names(kind)) == set()


@pytest.mark.long
def test_run_and_resume_keep_their_json_keys():
    paused = lab("run", "--script", "destructive", "--json").stdout
    assert lost_keys("run", paused) == set()
    resumed = lab("resume", json.loads(paused)["run_id"], "--approve", "--json").stdout
    assert lost_keys("resume", resumed) == set()


@pytest.mark.long
def test_the_table_of_mcp_keeps_its_json_keys():
    assert lost_keys("tables mcp", lab("tables", "mcp", "--json").stdout) == set()


@each_of(REPORTS, quick=["explore", "audit"])
def test_a_report_keeps_its_exit_code_keys_and_verdicts(name):
    setup, released = REPORTS[name], stored(f"reports/{name}.json")
    flags = ["--baseline", STORED / "baselines" / setup["baseline"]] if "baseline" in setup else []
    ran = (search if setup["command"] == "explore" else audit)(setup, *flags)
    assert ran.returncode == setup["code"], ran.stdout + ran.stderr
    report = json.loads(ran.stdout)
    assert surface.keys(released) - surface.keys(report) == set()
    assert settled(report) == settled(released)


@pytest.mark.long
@pytest.mark.parametrize(
    "words",
    [["explore", "plan", "--fault", "auth"], ["audit", "--only", "auth"]],
    ids=["explore", "audit"],
)
def test_an_agent_that_fails_with_no_fault_exits_3(words):
    assert lab(*words, "--json", "--", "false").returncode == 3


@pytest.fixture
def explored(llm):
    """The result for an agent that ignores its reply."""
    found = llm.explore({"turns": [{"say": "Hi."}]}, lambda: chat(llm.base_url), faults=["0:auth"])
    llm.errors.clear()
    return found


def test_the_result_of_explore_keeps_its_attributes(explored):
    assert [name for name in RELEASED["exploration"] if not hasattr(explored, name)] == []


def test_a_finding_keeps_its_attributes(explored):
    assert [name for name in RELEASED["finding"] if not hasattr(explored.findings[0], name)] == []


def test_a_finding_names_its_rule_and_its_faults(explored):
    assert [(e.rule, e.faults) for e in explored.findings] == [("no_false_success", ["0:auth"])]
