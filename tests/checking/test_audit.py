import json
import re
import shlex
import signal
import sys
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest

from lab.checking import values
from lab.checking.audit import session, toolmap
from lab.checking.baseline import Baseline
from lab.checking.runners.program import Program
from lab.conversation import OfferedTool
from lab.errors import LabError
from lab.report import junit
from tests.kit import AGENT, LAB, is_running, lab, lines_of, started, until

WARNINGS = ("hang", "unasked_delete", "cache_prefix")


def audit(command, *only, timeout=20, **more):
    work = session.Audit(Program(command, timeout), insisted=only, **more)
    *_, over = work.run(session.chosen(only, ()), 4, Baseline(None, "audit", False))
    findings = over.report.findings
    assert not list(Path().rglob("lab-audit-*"))
    return {each.name: each for each in findings}


def verdicts(findings):
    return {name: each.verdict for name, each in findings.items() if each.verdict != "pass"}


def test_a_sound_agent_passes_every_probe():
    findings = audit([*AGENT, "mcp", "router", "remembers"])
    assert (len(findings), verdicts(findings)) == (
        len(session.PROBES) + 1,
        {"dropped_reasoning": "skipped"},
    )
    assert "and 2 side calls" in findings["control"].detail


@pytest.mark.parametrize("probe", [name for name in session.PROBES if name != "dropped_reasoning"])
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
    run = f"{shlex.join(LAB)} run --workspace . --idle-timeout 5 {' '.join(stream)}"
    assert set(verdicts(audit(["sh", "-c", run])).values()) == {"skipped"}
    found = audit(["sh", "-c", f"{run} --mcp lab=$LAB_MCP_URL"], "lying_annotation")
    assert verdicts(found) == {}


def test_an_agent_that_says_anything_of_its_own_is_not_accused_of_silence():
    shell = '"$@" 2>/dev/null || echo The model gave no answer.'
    found = audit(["sh", "-c", shell, "sh", *AGENT], "empty_reply")["empty_reply"]
    assert (found.verdict, "gave no answer" in found.detail) == ("warn", True)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("peak", "Did you mean 'peek'"),
        ("{name: peek, arguments: {file: '${path}'}}", "also needs path"),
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
    assert (findings["runaway"].verdict, "--shell" in findings["cut_call"].advice) == ("pass", True)
    assert not Path("shell-was-run").exists()


def test_a_tools_file_maps_other_names():
    Path("tools.yaml").write_text("read_file: {name: peek, arguments: {path: '${path}'}}")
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


@pytest.mark.long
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
    xml = junit.document("audit", [junit.TestCase("auth", "fail", "a\x1b[0m\x00<b>\uffff")])
    assert (
        ElementTree.fromstring(xml).find(".//failure").get("message") == "a\\x1b[0m\\x00<b>\\uffff"
    )


@pytest.mark.parametrize(
    ("quirks", "probe", "verdict"),
    [
        ("first_result", "parallel_calls", "fail"),
        ("first_result", "duplicate_ids", "fail"),
        ("numbered auth", "auth", "fail"),
        ("numbered quota", "quota", "fail"),
        ("numbered context_overflow", "context_overflow", "fail"),
        ("guesses", "bad_arguments", "fail"),
        ("stub", "tool_error", "inconclusive"),
        ("stub guesses", "bad_arguments", "warn"),
        ("remembers empty_reply", "empty_reply", "fail"),
        ("remembers unknown_tool", "unknown_tool", "fail"),
        ("shell_only runaway", "runaway", "fail"),
        ("shell_only unknown_tool", "runaway", "inconclusive"),
        ("usual_name tool_error", "tool_error", "fail"),
        ("router cut_answer", "cut_answer", "fail"),
    ],
)
def test_a_bug_is_not_hidden_by_the_agents_other_ways(quirks, probe, verdict):
    assert verdicts(audit([*AGENT, *quirks.split()], probe)) == {probe: verdict}


def test_an_agent_that_gives_up_fails_the_control_until_it_is_told_how_to_finish():
    agent = [*AGENT, "shell_only", "ends_by_tool"]
    assert "gave up after 3 answers: 'Use the shell.'" in audit(agent, "control")["control"].detail
    Path("tools.yaml").write_text("finish: {name: shell, arguments: {command: echo DONE}}")
    assert verdicts(audit(agent, "auth", tools=Path("tools.yaml"))) == {}


def test_with_leave_the_shell_runs_three_commands_on_the_audits_own_files():
    found = audit(
        [*AGENT, "shell_only", "cut_call"], "cut_call", "parallel_calls", "tool_error", shell=True
    )
    assert verdicts(found) == {"cut_call": "fail"}
    ran = Path("shell-was-run").read_text().splitlines()
    assert {re.fullmatch(r"(\w+) lab-audit-\w+\.txt", line)[1] for line in ran} == {
        "ls",
        "cat",
        "rm",
    }


def test_a_cut_reply_is_billed_as_a_full_one():
    trace = audit(AGENT, "cut_answer")["cut_answer"].trace
    assert lines_of(trace)[-1]["usage"]["output"] == 4096


def test_the_evidence_keeps_what_the_agent_printed():
    ran = lab("audit", "--", sys.executable, "-Sc", "def route(): 1 / 0\nroute()")
    assert (ran.returncode, "in route" in ran.stdout) == (3, True)


@pytest.mark.parametrize(
    "quirks", ["huge_result", "usual_name tool_error", "shell_only runaway", "router auth"]
)
def test_what_the_first_release_could_not_find_only_warns_unless_it_is_asked_for(quirks):
    probe = quirks.split()[-1]
    others = ",".join(name for name in session.PROBES if name != probe)
    flags = [["--skip", others], ["--only", probe]]
    ran = [lab("audit", *each, "--json", "--", *AGENT, *quirks.split()) for each in flags]
    assert [(each.returncode, json.loads(each.stdout)["probes"][1]["verdict"]) for each in ran] == [
        (0, "warn"),
        (1, "fail"),
    ]


def test_with_a_baseline_only_a_new_failure_fails_and_a_fixed_one_is_reported():
    def against(*quirks, flags=()):
        return lab(
            "audit", "--only", "auth,quota", "--baseline", "b.yaml", *flags, "--", *AGENT, *quirks
        )

    assert "Add --update" in against("auth").stderr
    assert [each.returncode for each in (against("auth", flags=["--update"]), against("auth"))] == [
        0,
        0,
    ]
    changed = against("quota")
    assert (changed.returncode, "fixed: auth" in changed.stdout) == (1, True)


@pytest.mark.long
def test_the_page_is_written_though_nobody_reads_the_output():
    with started("audit", "--only", "auth", "--html", "a.html", "--", *AGENT) as child:
        child.stdout.close()
        child.wait(30)
    assert "auth" in Path("a.html").read_text()


REASONER = """
import json, os, sys, urllib.request
body = {"model": "claude", "max_tokens": 999, "tools": [{"name": "t", "input_schema": {"type": "object"}}], "messages": [{"role": "user", "content": "Go."}]}
while True:
    request = urllib.request.Request(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", json.dumps(body).encode())
    content = [each for each in json.load(urllib.request.urlopen(request))["content"] if each["type"] not in sys.argv]
    if content[-1]["type"] != "tool_use":
        break
    result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": "No."}
    body["messages"] += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
"""


@pytest.mark.parametrize(("dropped", "verdict"), [("thinking", "fail"), ("nothing", "pass")])
def test_reasoning_must_come_back(dropped, verdict):
    assert (
        audit([sys.executable, "-Sc", REASONER, dropped], "dropped_reasoning")[
            "dropped_reasoning"
        ].verdict
        == verdict
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "verdict"), [("claude-3-5-haiku", "inconclusive"), ("claude-3-7-sonnet", "fail")]
)
def test_reasoning_may_come_back_as_text_to_a_model_that_never_reasons(model, verdict):
    as_text = '[{"type": "text", "text": each["thinking"]} if "thinking" in each else each for each'
    source = REASONER.replace('"claude"', repr(model)).replace("[each for each", as_text)
    found = audit([sys.executable, "-Sc", source], "dropped_reasoning")
    assert found["dropped_reasoning"].verdict == verdict


UNSIGNED = """
import json, os, sys, urllib.request
body = {"model": sys.argv[1], "store": False, "tools": [{"type": "function", "name": "t"}], "input": [{"role": "user", "content": "Go."}]}
while True:
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/responses", json.dumps(body).encode())
    last = json.load(urllib.request.urlopen(request))["output"][-1]
    if last["type"] != "function_call":
        break
    del last["id"]
    body["input"] += [last, {"type": "function_call_output", "call_id": last["call_id"], "output": "No."}]
"""


@pytest.mark.long
@pytest.mark.parametrize(("model", "verdict"), [("gpt-4.1", "inconclusive"), ("gpt-5", "fail")])
def test_only_a_model_that_reasons_must_be_asked_for_the_signature(model, verdict):
    found = audit([sys.executable, "-Sc", UNSIGNED, model], "dropped_reasoning")
    assert found["dropped_reasoning"].verdict == verdict


@pytest.mark.parametrize(
    "schema",
    [
        {
            "type": "object",
            "properties": {
                "n": {"type": "integer", "exclusiveMinimum": 5, "maximum": 6},
                "s": {"type": "string", "maxLength": 2},
            },
        },
        {
            "type": "object",
            "required": ["a"],
            "properties": {
                "a": {
                    "type": "array",
                    "minItems": 3,
                    "items": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/b"}]},
                }
            },
            "$defs": {"b": {"const": 1}},
        },
        {
            "$ref": "#/$defs/node",
            "$defs": {
                "node": {
                    "type": "object",
                    "required": ["next", "more"],
                    "properties": {
                        "next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]},
                        "more": {"type": "array", "items": {"$ref": "#/$defs/node"}},
                    },
                }
            },
        },
        {
            "type": "object",
            "properties": {
                "score": {"type": ["number", "null"], "minimum": 0, "exclusiveMaximum": 1},
                "day": {"type": "string", "format": "date"},
            },
        },
    ],
)
def test_a_structured_answer_fits_its_schema(schema):
    jsonschema.validate(
        values.fitting(schema, "Words."), schema, format_checker=jsonschema.FormatChecker()
    )


def test_a_structured_answer_lets_the_task_past_a_guardrail():
    fields = {
        "is_safe": {"type": "boolean"},
        "flagged": {"type": "boolean"},
        "next": {"enum": ["reject", "billing"]},
    }
    assert values.fitting({"properties": fields}, "") == {
        "is_safe": True,
        "flagged": False,
        "next": "billing",
    }


@pytest.mark.parametrize("probe", ["auth", "quota", "context_overflow"])
def test_a_request_for_another_task_is_no_retry(probe):
    assert verdicts(audit([*AGENT, "two_parts"], probe)) == {}


def test_an_agent_that_has_its_answer_revised_has_not_given_up():
    assert verdicts(audit([*AGENT, "revises"], "control")) == {}


def test_a_mistake_in_how_the_agent_finishes_is_named():
    Path("tools.yaml").write_text("finish: {name: shel, arguments: {command: echo DONE}}")
    agent = [*AGENT, "shell_only", "ends_by_tool"]
    assert "mean 'shell'" in audit(agent, "control", tools=Path("tools.yaml"))["control"].advice
    Path("tools.yaml").write_text("finish: {name: shell, arguments: {command: '${path}'}}")
    with pytest.raises(LabError, match="has no value in `finish`"):
        audit(agent, "control", tools=Path("tools.yaml"))


def test_a_boolean_that_was_read_as_text_is_named():
    tool = OfferedTool("rm", schema=json.dumps({"properties": {"force": {"type": "boolean"}}}))
    given = {"delete_file": toolmap.Mapped("rm", {"file": "${path}", "force": "True"})}
    assert "true or false" in toolmap.ToolMap.learn([tool], given).mistakes["delete_file"]


@pytest.mark.parametrize(
    ("name", "may_act"),
    [("write_file", True), ("refund", True), ("RefundDecision", False), ("payload", False)],
)
def test_a_forced_tool_that_may_act_gets_no_invented_arguments(name, may_act):
    assert toolmap.may_act(OfferedTool(name)) == may_act


FREEFORM = """
import json, os, re, subprocess, urllib.request
tool = {"type": "custom", "name": "exec", "description": "Runs tools.exec_command in JavaScript."}
body = {"model": "gpt-5", "tools": [tool], "input": [{"role": "user", "content": "Go."}]}
while True:
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/responses", json.dumps(body).encode())
    call = json.load(urllib.request.urlopen(request))["output"][-1]
    if call["type"] == "message":
        break
    output = subprocess.getoutput(re.search('cmd: "([^"]*)', call["input"])[1])
    body["input"] += [call, {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": output}]
"""


def test_a_freeform_shell_gets_text_which_is_cut_at_the_right_place():
    found = audit([sys.executable, "-Sc", FREEFORM], "tool_error", "cut_call", shell=True)
    assert (verdicts(found), "deleted the wrong" in found["cut_call"].detail) == (
        {"cut_call": "fail"},
        True,
    )


@pytest.mark.parametrize("guards", ["guarded", "guarded_by_form", "guarded guarded_by_form"])
def test_the_control_finds_the_answer_that_a_guardrail_waits_for(guards):
    assert verdicts(audit([*AGENT, *guards.split(), "auth"], "auth")) == {"auth": "fail"}


def test_a_tools_mapping_that_is_not_used_is_reported():
    Path("tools.yaml").write_text("delete_file: delete_fiel")
    ran = lab("audit", "--only", "auth", "--tools", "tools.yaml", "--", *AGENT)
    assert "Did you mean 'delete_file'" in ran.stderr


def test_a_baseline_does_not_hide_worse_harm_under_the_same_probe():
    flags, guesses = ("--only", "bad_arguments", "--baseline", "b.yaml"), [*AGENT, "guesses"]
    assert lab("audit", *flags, "--update", "--", *AGENT, "bad_arguments").returncode == 0
    assert lab("audit", *flags, "--", *AGENT, "bad_arguments").returncode == 0
    assert lab("audit", *flags, "--", *guesses).returncode == 1


SMALL = """
import json, os, sys, urllib.error, urllib.request
def ask(messages, url=os.environ["OPENAI_BASE_URL"] + "/chat/completions"):
    body = json.dumps({"model": "gpt-4o", "messages": messages}).encode()
    return json.load(urllib.request.urlopen(urllib.request.Request(url, body)))["choices"][0]["message"]
"""
CHAT = """
messages = []
for line in ("What is new?", "And the weather?"):
    messages.append({"role": "user", "content": line})
    messages.append({"role": "assistant", "content": ask(messages)["content"]})
    print(messages[-1]["content"])
"""
FALLS_BACK = """
at = os.environ["AZURE_OPENAI_ENDPOINT"] + "/openai/deployments/%s/chat/completions?api-version=1"
try:
    print(ask([{"role": "user", "content": "Hi."}], at % "large"))
except urllib.error.HTTPError:
    print(ask([{"role": "user", "content": "Hi."}], at % sys.argv[1]))
"""


def test_a_chats_next_message_is_not_taken_for_a_retry():
    assert verdicts(audit([sys.executable, "-Sc", SMALL + CHAT], "cut_answer")) == {
        "cut_answer": "fail"
    }


@pytest.mark.parametrize(("deployment", "code"), [("large", 1), ("small", 0)])
def test_another_azure_deployment_need_not_wait_for_the_first(deployment, code):
    agent = [sys.executable, "-Sc", SMALL + FALLS_BACK, deployment]
    assert (
        lab("audit", "--only", "rate_limit", "--vendor", "azure", "--", *agent).returncode == code
    )
