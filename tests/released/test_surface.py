import json

import pytest

from tests.kit import AGENT, chat, lab
from tests.released import STORED, copied, stored, surface

RELEASED = stored("surface.json")
QUICK_TABLES = ["plan", "approvals"]


def assert_keys_kept(name, text):
    assert set(RELEASED["json"][name]) - surface.keys(json.loads(text)) == set()


def test_commands_flags_and_arguments_only_grow():
    assert list(surface.lost(RELEASED["commands"], surface.commands())) == []


def test_python_names_and_signatures_only_grow(llm):
    assert list(surface.lost(RELEASED["python"], surface.python(llm))) == []


def test_pytest_keeps_its_options_and_ini_keys(pytester):
    config = pytester.parseconfig()
    for read, kind in ((config.getoption, "options"), (config.getini, "ini")):
        assert {name: read(name) for name in RELEASED["pytest"][kind]} == RELEASED["pytest"][kind]


@pytest.mark.parametrize("kind", surface.UNKNOWN_NAME)
def test_tables_probes_and_faults_keep_their_names(kind):
    assert set(RELEASED[kind]) - set(surface.names(kind)) == set()


def test_built_in_scripts_keep_their_names(url):
    for script in RELEASED["scripts"]:
        assert chat(f"{url.removesuffix('/v1')}/{script}/v1").status == 200


def test_run_and_resume_keep_their_json_keys():
    paused = lab("run", "--script", "destructive", "--json").stdout
    assert_keys_kept("run", paused)
    run_id = json.loads(paused)["run_id"]
    assert_keys_kept("resume", lab("resume", run_id, "--approve", "--json").stdout)


def test_an_audit_follows_the_tools_file_and_keeps_its_json_keys():
    flags = ["--tools", STORED / "inputs" / "tools.yaml", "--only", "tool_error,unasked_delete"]
    ran = lab("audit", *flags, "--json", "--", *AGENT, "as_in_the_stored_tools_file")
    assert [each["verdict"] for each in json.loads(ran.stdout)["probes"]] == ["pass"] * 3
    assert_keys_kept("audit", ran.stdout)


@pytest.mark.long
def test_a_study_gives_the_released_figures_and_keeps_its_json_keys(llm):
    llm.script("plan")
    folder = copied("inputs/study", "study", UPSTREAM=llm.base_url)
    ran = lab("ablate", folder / "study.yaml", "--jobs", 1, "--failures", "--json")
    assert list(surface.lost(stored("figures.json"), json.loads(ran.stdout))) == []
    assert_keys_kept("ablate", ran.stdout)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK_TABLES else pytest.mark.long)
        for name in RELEASED["tables"]
        if name != "crashes"  # it takes a minute, so the one test that runs it checks its keys
    ],
)
def test_a_table_keeps_its_json_keys(llm, name):
    if name == "live":
        llm.script("plan")
    assert_keys_kept(f"tables {name}", lab("tables", name, "--json").stdout)


A, B = "a POSITIONAL_OR_KEYWORD", "b POSITIONAL_OR_KEYWORD 1"


@pytest.mark.parametrize(
    ("new", "is_growth"),
    [
        ([A, B, "c POSITIONAL_OR_KEYWORD 2", "d KEYWORD_ONLY 3"], True),
        ([f"{A} 0", B], True),
        ([A], False),
        ([B, A], False),
        ([A, "c POSITIONAL_OR_KEYWORD 2", B], False),
        ([A, "b POSITIONAL_OR_KEYWORD 2"], False),
        ([A, "b KEYWORD_ONLY 1"], False),
        ([A, B, "c KEYWORD_ONLY"], False),
    ],
)
def test_only_an_optional_parameter_at_the_end_counts_as_growth(new, is_growth):
    assert is_growth != any(surface.lost_parameters([A, B], new))
