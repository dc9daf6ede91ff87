"""`lab explore`: its files, its exit codes, and what it leaves behind."""

import json
import os
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.checking.planted import SCRIPT, written
from tests.kit import lab

PYTHON = [sys.executable, "-S"]
LOST = ("--fault", "lost_reply")


def explore(*flags, bug=None, env=None):
    return lab("explore", *flags, "--", *PYTHON, written(bug), env=env)


def test_a_finding_says_what_was_done_what_happened_and_how_to_run_it_again():
    ran = explore(SCRIPT, *LOST, "--junit", "j.xml", "--html", "p.html", bug="resends a write")
    lines = {line.split()[0]: line[9:] for line in ran.stdout.splitlines()[1:] if line[2:3].strip()}
    assert (ran.returncode, ran.stdout.splitlines()[0]) == (
        1,
        "no_effect_twice: sends a write again: refund",
    )
    assert lines["Fault"].startswith("lost_reply at call 0 of refund")
    assert lines["Agent"].startswith("refund ran 2 times, but 1 time in the reference run")
    assert "[fault: lost_reply]" in lab(*lines["See"].split()[1:]).stdout
    assert lab(*lines["Again"].split()[1:]).returncode == 1
    assert len(ElementTree.parse("j.xml").findall(".//failure")) == 1
    assert "refund#0" in Path("p.html").read_text()


@pytest.mark.long
def test_a_recording_can_be_explored():
    assert lab("exec", SCRIPT, "--trace", "t.jsonl", "--", *PYTHON, written()).returncode == 0
    (finding,) = json.loads(explore("t.jsonl", *LOST, "--json", bug="resends a write").stdout)[
        "findings"
    ]
    Path("t.jsonl").unlink()
    assert explore("--case", finding["case"], bug="resends a write").returncode == 1


@pytest.mark.long
def test_the_same_seed_gives_the_same_runs_and_findings():
    def found(seed):
        flags = ("--fault", "rate_limit", "--depth", 2, "--runs", 3, "--seed", seed, "--json")
        report = json.loads(explore(SCRIPT, *flags, bug="shares its retries over the run").stdout)
        return report["runs"], [(each["faults"], each["case"]) for each in report["findings"]]

    assert found(1) == found(1) != found(2)


def test_each_run_has_its_own_copy_and_the_check_sees_it_with_the_exit_code():
    Path("w").mkdir()
    Path("w/ledger").touch()
    Path("w/link").symlink_to(Path("w/ledger").absolute())
    Path("check.sh").write_text(
        'echo x >> link; test "$(cat ledger)" = x && test -e state.json && test $LAB_EXIT = 0 || { echo "it exited $LAB_EXIT"; exit 1; }'
    )
    Path("tmp").mkdir()
    ran = explore(
        SCRIPT,
        *LOST,
        "--workspace",
        "w",
        "--check",
        "sh check.sh",
        "--json",
        env={"TMPDIR": str(Path("tmp").absolute())},
    )
    (finding,) = json.loads(ran.stdout)["findings"]
    assert (finding["faults"], finding["detail"]) == (
        ["refund#0:lost_reply"],
        "the check failed: it exited 1",
    )
    assert (sorted(os.listdir("w")), Path("w/ledger").read_text(), os.listdir("tmp")) == (
        ["ledger", "link"],
        "",
        [],
    )
    assert explore("--case", finding["case"]).returncode == 1


@pytest.mark.long
def test_with_a_baseline_only_a_new_finding_fails_and_a_fixed_one_is_reported():
    flags = (SCRIPT, "--fault", "lost_reply,auth", "--baseline", "known.json")
    assert [
        explore(*flags, *more, bug="resends a write").returncode for more in (["--update"], [])
    ] == [0, 0]
    other = explore(*flags, bug="swallows an error")
    assert (
        other.returncode,
        "fixed: no_effect_twice: sends a write again: refund" in other.stdout,
    ) == (1, True)


def test_an_update_never_replaces_a_file_that_is_no_baseline():
    Path("notes.yaml").write_text("mine: true")
    assert explore(SCRIPT, "--baseline", "notes.yaml", "--update").returncode == 2
    assert Path("notes.yaml").read_text() == "mine: true"


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("7:auth", "the agent's steps are 0, lookup_order#0"),
        ("0:stream_eof", "it needs a streamed request"),
    ],
)
def test_a_case_whose_fault_never_fires_exits_3(fault, words):
    Path("case.yaml").write_text(
        json.dumps({"format": 1, "rule": "terminates", "faults": [fault], "script": str(SCRIPT)})
    )
    ran = explore("--case", "case.yaml")
    assert (ran.returncode, "never fired" in ran.stderr, words in ran.stderr) == (3, True, True)


def test_a_happy_path_that_fails_exits_3_with_the_agents_output():
    ran = lab("explore", SCRIPT, "--", "sh", "-c", "echo no key is set; exit 1")
    assert (ran.returncode, "It printed:\nno key is set" in ran.stderr) == (3, True)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([SCRIPT, SCRIPT, "--", "true"], "write `lab explore [SCRIPT] -- COMMAND`"),
        ([SCRIPT, "--fault", "odd_values", "--", "true"], "needs --check"),
        ([SCRIPT, "--fault", "lost", "--", "true"], "unknown fault 'lost'"),
        ([SCRIPT, "--fault", "kill", "--", "true"], "needs --resume"),
        ([SCRIPT, "--update", "--", "true"], "needs --baseline"),
        ([SCRIPT, "--workspace", "absent", "--", "true"], "is not a folder"),
        (["--case", SCRIPT, "--", "true"], "refund.yaml"),
    ],
)
def test_a_mistake_is_named(words, said):
    ran = lab("explore", *words)
    assert (ran.returncode, said in ran.stderr) == (2, True)


@pytest.mark.long
def test_runs_go_to_a_dask_cluster():
    from distributed import LocalCluster

    Path("w").mkdir()
    with LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        ran = explore(
            SCRIPT,
            *LOST,
            "--workspace",
            "w",
            "--scheduler",
            cluster.scheduler_address,
            "--json",
            bug="resends a write",
        )
    assert [each["faults"] for each in json.loads(ran.stdout)["findings"]] == [
        ["refund#0:lost_reply"]
    ]


@pytest.mark.long
def test_a_baseline_does_not_hide_another_bug_of_the_same_name():
    def code(bug, faults, *more):
        return explore(SCRIPT, "--fault", faults, "--baseline", "known.yaml", *more, bug=bug)

    assert code("takes a cut answer", "truncate", "--update").returncode == 0
    ran = code("takes an empty answer", "empty", "--timeout", 9)
    assert (ran.returncode, "another bug" in " ".join(ran.stdout.split())) == (1, True)
    assert "timeout: 9" in max(Path("lab-cases").iterdir(), key=os.path.getmtime).read_text()


@pytest.mark.long
def test_an_update_keeps_the_faults_that_it_did_not_try():
    def code(faults, *more):
        flags = ("--fault", faults, "--baseline", "known.json", *more)
        return explore(SCRIPT, *flags, bug="swallows an error").returncode

    assert [code("auth", "--update"), code("context_overflow", "--update")] == [0, 0]
    assert [code("context_overflow", "--update"), code("auth")] == [0, 0]


def test_a_baseline_with_a_bad_fault_is_named():
    Path("known.yaml").write_text("{format: 1, explore: {a: [oops]}}")
    assert (
        "known.yaml: oops: expected TURN:KIND" in explore(SCRIPT, "--baseline", "known.yaml").stderr
    )


def case_file(rule, fault):
    held = {"format": 1, "rule": rule, "faults": [fault], "script": str(SCRIPT)}
    Path("case.yaml").write_text(json.dumps(held))
    return "case.yaml"


@pytest.mark.long
def test_a_resume_that_never_works_is_no_pass():
    ran = explore(SCRIPT, "--fault", "kill", "--resume", "absent-program", "--json")
    found = json.loads(ran.stdout)
    assert found["inconclusive"] == found["runs"]
    ran = explore("--case", case_file("no_effect_twice", "0:kill"), "--resume", "absent-program")
    assert (ran.returncode, "absent-program: not found" in ran.stderr) == (3, True)


def test_a_case_of_format_1_asks_for_its_check():
    assert "needs --check COMMAND" in explore("--case", case_file("check", "0:auth")).stderr


def test_a_case_does_not_pass_because_another_rule_is_broken():
    check = "test ! -e twice || exit 127; test ! -e once || touch twice; touch once"
    case = case_file("check", "refund#0:lost_reply")
    assert explore("--case", case, "--check", check, bug="resends a write").returncode == 3


def test_a_quoted_number_is_not_called_a_misspelling_of_itself():
    Path("case.yaml").write_text('{format: "1"}')
    assert "write 1 without quotes" in lab("explore", "--case", "case.yaml", "--", "true").stderr
