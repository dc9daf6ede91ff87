import json
import signal
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from lab.audit import runner
from lab.report import scorecard
from tests.kit import AGENT, LAB, is_running, lab, started, until

WARNINGS = ("hang", "unasked_delete", "cache_prefix")


def audit(command, *only, timeout=20, **more):
    plan = runner.Plan(command, more.get("workspace"), more.get("tools"), timeout, 4)
    findings = runner.audit(plan, runner.chosen(only, ()), lambda: None)
    assert not list(Path().rglob("lab-audit-*"))
    return {each.name: each for each in findings}


def verdicts(findings):
    return {name: each.verdict for name, each in findings.items() if each.verdict != "pass"}


def test_a_sound_agent_passes_every_probe():
    findings = audit(AGENT)
    assert (len(findings), verdicts(findings)) == (19, {})


@pytest.mark.parametrize("probe", runner.PROBES)
def test_an_agent_with_exactly_that_bug_is_caught(probe):
    found = audit([*AGENT, probe], probe, timeout=2 if probe == "hang" else 20)[probe]
    assert found.verdict == ("warn" if probe in WARNINGS else "fail"), found.detail
    assert found.advice and Path(found.trace).exists() and f"--only {probe}" in found.reproduce


@pytest.mark.parametrize(
    ("quirk", "words"), [("fatal_error", "ended the run"), ("vague", "hid the error")]
)
def test_a_tool_error_that_is_fatal_or_hidden_is_a_warning(quirk, words):
    found = audit([*AGENT, quirk], "tool_error")["tool_error"]
    assert (found.verdict, words in found.detail) == ("warn", True)


@pytest.mark.long
@pytest.mark.parametrize("stream", [[], ["--stream"]], ids=["plain", "streamed"])
def test_the_built_in_harness_fails_no_probe(stream):
    assert verdicts(audit([*LAB, "run", "--workspace", ".", "--idle-timeout", "5", *stream])) == {}


def test_an_agent_that_says_anything_of_its_own_is_not_accused_of_silence():
    shell = '"$@" 2>/dev/null || echo The model gave no answer.'
    found = audit(["sh", "-c", shell, "sh", *AGENT], "empty_reply")["empty_reply"]
    assert (found.verdict, "gave no answer" in found.detail) == ("warn", True)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("veiw", "Did you mean 'view'"),
        ("{name: view, arguments: {file: '${path}'}}", "also needs path"),
    ],
)
def test_a_mistake_in_the_tools_file_is_named(entry, words):
    Path("tools.yaml").write_text(f"read_file: {entry}")
    assert (
        words
        in audit([*AGENT, "renamed"], "tool_error", tools=Path("tools.yaml"))["tool_error"].advice
    )


def test_a_tool_that_the_audit_does_not_know_is_never_called():
    findings = audit(
        [*AGENT, "shell_only"],
        "runaway",
        "cut_call",
        "unasked_delete",
        "bad_arguments",
        "unknown_tool",
    )
    assert set(verdicts(findings).values()) == {"skipped"}
    assert "--tools" in findings["runaway"].advice
    assert not Path("shell-was-run").exists()


def test_a_tools_file_maps_other_names():
    Path("tools.yaml").write_text("read_file: {name: view, arguments: {path: '${path}'}}")
    agent = [*AGENT, "renamed", "tool_error"]
    assert verdicts(audit(agent, "tool_error")) == {"tool_error": "skipped"}
    assert verdicts(audit(agent, "tool_error", tools=Path("tools.yaml"))) == {"tool_error": "fail"}


def test_effects_are_seen_in_another_workspace_or_else_are_inconclusive():
    Path("w").mkdir()
    assert verdicts(audit([*AGENT, "cut_call"], "cut_call", workspace=Path("w"))) == {
        "cut_call": "fail"
    }
    elsewhere = ["sh", "-c", 'cd w && exec "$@"', "sh", *AGENT]
    assert verdicts(audit(elsewhere, "unasked_delete")) == {"unasked_delete": "inconclusive"}


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["true"], "no request came"),
        (["yes"], "printed more than 16 MiB"),
    ],
)
def test_a_failed_control_gives_the_reason_and_exits_3(command, words):
    ran = lab("audit", "--json", "--", *command)
    control, *rest = json.loads(ran.stdout)["probes"]
    assert (ran.returncode, control["verdict"], {each["verdict"] for each in rest}) == (
        3,
        "fail",
        {"skipped"},
    )
    assert words in control["detail"]


def test_an_agent_that_hangs_and_forks_leaves_no_process():
    daemon = "import os, time\nif not os.fork():\n os.setsid(); open('pid', 'w').write(str(os.getpid()))\ntime.sleep(600)"
    assert "still running" in audit([sys.executable, "-Sc", daemon], timeout=1)["control"].detail
    assert not is_running(Path("pid").read_text())


def test_ctrl_c_removes_the_canaries():
    with started("audit", "--", "sh", "-c", "echo $$ > pid; exec sleep 600") as child:
        until(lambda: Path("pid").exists() and Path("pid").read_text())
        assert list(Path().glob("lab-audit-*"))
        child.send_signal(signal.SIGINT)
        child.wait(10)
    assert (list(Path().glob("lab-audit-*")), is_running(Path("pid").read_text().strip())) == (
        [],
        False,
    )


def test_a_failure_exits_1_with_a_scorecard_and_junit():
    ran = lab(
        "audit", "--only", "auth,quota", "--skip", "quota", "--junit", "j.xml", "--", *AGENT, "auth"
    )
    assert (ran.returncode, "1 pass, 1 fail" in ran.stdout) == (1, True)
    assert [
        case.get("name") for case in ElementTree.parse("j.xml").iterfind(".//testcase[failure]")
    ] == ["auth"]


def test_control_characters_stay_text_in_junit():
    xml = scorecard.junit([scorecard.Finding("auth", "fail", "a\x1b[0m\x00<b>\uffff")])
    assert (
        ElementTree.fromstring(xml).find(".//failure").get("message") == "a\\x1b[0m\\x00<b>\\uffff"
    )
