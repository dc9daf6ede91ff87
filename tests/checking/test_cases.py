"""A case file runs by itself, and is green only when its bug is fixed."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.checking import planted
from tests.checking.agents import (
    GREETS,
    HELLO,
    OWN_REFUND,
    PYTHON,
    REFUND,
    SWALLOWS,
    agent,
    explore,
    rerun,
    write,
)
from tests.kit import lab

KEY = "k3yV4lu30123456789abcdefXYZ"
ON_PATH = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
RESENDS = """
def run(name, arguments):
    if "dry_run" in HAS:
        mcp(name, {"order": "none"})
    if "always" in HAS:
        mcp(name, arguments)
    try:
        return mcp(name, arguments)
    except Failed:
        if "resends" not in HAS:
            raise
        return mcp(name, arguments)
converse([user("Refund A100.")], ["pay_back" if "renamed" in HAS else "refund"], run)
"""


@pytest.fixture
def swallowing():
    command = agent(SWALLOWS)
    return explore(HELLO, "server_error", [*command, "swallows"]).case, command


def test_a_case_needs_no_other_argument(swallowing):
    assert rerun(swallowing[0], env=ON_PATH).code == 1


def test_one_more_retry_does_not_pass_for_a_fix():
    command = agent(SWALLOWS)
    case = explore(HELLO, "disconnect", [*command, "swallows"]).case
    assert rerun(case, [*command, "swallows", "retries"]).code == 1
    assert rerun(case, [*command, "retries"]).code == 0


def test_a_case_stays_red_until_every_kind_of_fault_is_fixed():
    command = agent(GREETS)
    found = explore(HELLO, "truncate,empty", [*command, "truncate", "empty"])
    assert found.findings[0]["shown_by"] == ["0:truncate", "0:empty"]
    assert rerun(found.case, [*command, "empty"]).code == 1
    assert rerun(found.case, command).code == 0


def test_another_bug_that_was_found_beside_it_does_not_keep_a_case_red():
    command = agent(SWALLOWS)
    found = explore(HELLO, "auth,empty", [*command, "swallows", "empty"])
    (case,) = (each["case"] for each in found.findings if each["faults"] == ["0:auth"])
    assert rerun(case, [*command, "empty"]).code == 0


def test_a_case_is_not_green_while_another_case_of_that_agent_shows_its_bug():
    command = agent(SWALLOWS)
    found = explore(HELLO, "empty,truncate", [*command, "empty", "truncate"])
    cut = yaml.safe_load(Path(found.case).read_text())
    write("lab-cases/cut.yaml", cut | {"schedules": [["0:truncate"]]})
    # This case is about another bug, and forgives the one that its fault also shows.
    known = {"rule": cut["rule"], "cause": cut["cause"]}
    other = {"rule": "terminates", "cause": "endless_retries", "schedules": [["0:empty"]]}
    write(found.case, cut | other | {"known": [known]})
    half_fixed = [*command, "empty"]
    assert rerun("lab-cases/cut.yaml", half_fixed).code == 0
    ran = lab("explore", "--case", "lab-cases", "--", *half_fixed)
    assert ran.returncode == 1
    assert "cut.yaml: its bug is still there under 0:empty, in another case" in ran.stdout
    assert rerun("lab-cases", command).code == 0


def test_the_advice_on_gives_up_quotes_what_the_user_is_told_and_not_the_log():
    source = SWALLOWS.replace(
        "except Failed:", "except Failed:\n        print('log', file=sys.stderr)"
    )
    write("script.yaml", HELLO)
    said = lab("explore", "script.yaml", "--fault", "auth", "--", *agent(source), "swallows").stdout
    assert "If 'Sorry, something went wrong.' is how" in " ".join(said.split())


@pytest.mark.parametrize(
    ("habits", "code", "words"),
    [
        ("resends renamed", 3, "the tool refund was (order?: string), and is not offered"),
        ("resends dry_run", 3, "now also takes the steps: refund#1"),
        ("always", 1, "ran 2 times for 1 call"),
    ],
)
def test_a_change_that_hides_the_bug_is_named(habits, code, words):
    command = agent(RESENDS)
    case = explore(REFUND, "lost_reply", [*command, "resends"]).case
    ran = rerun(case, [*command, *habits.split()])
    assert ran.code == code
    assert words in ran.said


def test_an_update_finds_the_bug_at_its_new_step_and_then_sees_it_fixed():
    command = agent(RESENDS)
    case = explore(REFUND, "lost_reply", [*command, "resends"]).case
    assert rerun(case, [*command, "resends", "dry_run"], "--update").code == 1
    assert rerun(case, env=ON_PATH).code == 1
    assert rerun(case, [*command, "dry_run"]).code == 0


def test_an_update_leaves_a_case_whose_schedule_no_longer_fires_as_it_was():
    command = agent(RESENDS)
    case = explore(REFUND, "lost_reply", [*command, "resends"]).case
    before = Path(case).read_text()
    assert rerun(case, [*command, "renamed"], "--update").code == 3
    assert Path(case).read_text() == before


def test_several_cases_exit_1_before_3_before_0(swallowing):
    green = explore(HELLO, "empty", [*agent(GREETS, "greets.py"), "empty"]).case
    write(green, Path(green).read_text().replace("- empty\n", "- fixed\n"))
    stale = write("stale.yaml", Path(green).read_text().replace("0 answers", "1 answers"))
    assert rerun(green, env=ON_PATH).code == 0
    assert rerun(stale, (), "--case", green, env=ON_PATH).code == 3
    assert rerun("lab-cases", (), "--case", stale, env=ON_PATH).code == 1


def test_two_searches_never_write_over_each_others_case():
    command = [*agent(GREETS), "truncate", "empty"]
    first = explore(HELLO, "truncate", command).case
    before = Path(first).read_text()
    assert explore(HELLO, "truncate,empty", command).case != first
    assert explore(HELLO, "truncate", command).case == first
    assert Path(first).read_text() == before


def test_a_rule_that_breaks_with_no_fault_is_a_finding_with_a_case():
    command = agent(RESENDS)
    found = explore(REFUND, "", [*command, "always"])
    assert (found.code, found.findings[0]["faults"]) == (1, [])
    assert rerun(found.case, [*command, "always"]).code == 1
    assert rerun(found.case, [*command, "dry_run"]).code == 0


def test_a_case_holds_no_key_and_no_absolute_path():
    command = [*agent(SWALLOWS)[:-1], os.path.abspath("agent.py"), "swallows", "--api-key", KEY]
    check = (
        f'sh -c \'echo "$PWD/x --token {KEY}"; test $LAB_EXIT = 0 -a -z "$(grep auth $LAB_RUN)"\''
    )
    found = explore(
        HELLO,
        "auth",
        command,
        "--check",
        check,
        "--html",
        "p.html",
        "--junit",
        "j.xml",
        env={"SHOP": KEY},
    )
    texts = [Path(each).read_text() for each in ("p.html", "j.xml", *Path("lab-cases").iterdir())]
    assert found.rules == ["check", "no_false_success"]
    assert not [text for text in texts if KEY in text]
    assert not [text for text in texts[2:] if os.getcwd() in text or sys.executable in text]
    assert rerun("lab-cases", env=ON_PATH | {"SHOP": KEY}).code == 1
    assert "need the variable SHOP" in rerun("lab-cases", env=ON_PATH).said


def test_a_case_whose_program_is_missing_exits_3(swallowing):
    ran = rerun(swallowing[0], env={"PATH": "/nowhere"})
    assert ran.code == 3
    assert "cannot run" in ran.said


def test_the_agent_block_runs_from_its_own_folder_and_a_flag_replaces_its_key():
    block = {
        "command": [*agent(SWALLOWS, "app/agent.py"), "swallows"],
        "check": ["true", "test -e agent.py"],
    }
    script = write("app/script.yaml", HELLO | {"agent": block})
    assert explore(script, "auth").rules == ["no_false_success"]
    assert explore(script, "auth", (), "--check", "false").findings[0]["faults"] == []


def test_only_the_explorer_runs_the_agent_block(llm):
    script = write(
        "script.yaml", HELLO | {"agent": {"command": "touch ran", "workspace": "absent"}}
    )
    assert lab("exec", script, "--", *agent(GREETS)).returncode == 0
    assert not Path("ran").exists()


def test_gives_up_names_output_that_counts_as_failing_visibly():
    command = [*agent(SWALLOWS), "swallows"]
    write("script.yaml", HELLO)
    assert "gives_up" in lab("explore", "script.yaml", "--fault", "auth", "--", *command).stdout
    assert explore(HELLO | {"agent": {"gives_up": "Sorry, something"}}, "auth", command).code == 0


def test_a_check_reads_the_run():
    command = agent(RESENDS)
    explore(REFUND, "lost_reply", command, "--check", 'cat "$LAB_RUN" > last.json')
    run = yaml.safe_load(Path("last.json").read_text())
    assert run["faults"] == ["refund#0:lost_reply"]
    assert run["calls"] == [{"name": "refund", "arguments": {"order": "A100"}, "result": None}]
    assert run["effects"][0]["result"] == "Refunded A100."
    assert (run["exit"], run["stdout"]) == (1, "")
    assert "Failed: lost" in run["stderr"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("format: 2", "format: 3", "line 1: it was written by a later looplab"),
        ("rule: no_false_success", "rule: no_false_sucess", "Did you mean 'no_false_success'"),
        ("0:server_error", "0:lost_reply", "unknown name 'lost_reply'"),
        ("    cwd: ..", "    cwd: ../absent", "is not a folder"),
        ("    cwd: ..", "    cdw: ..", "unknown key 'cdw'"),
        ("- say:", "- sey:", "unknown key 'sey'"),
    ],
)
def test_a_mistake_in_a_case_is_named_with_its_file_and_line(swallowing, old, new, words):
    text = Path(swallowing[0]).read_text()
    line = text[: text.index(old)].count("\n") + 1
    ran = rerun(write("bad.yaml", text.replace(old, new, 1)))
    assert ran.code == 2
    assert f"bad.yaml, line {line}: " in ran.said
    assert words in ran.said


def test_a_folder_with_no_case_is_a_usage_error():
    Path("none").mkdir()
    assert rerun("none").code == 2


@pytest.mark.long
def test_a_moved_clone_is_red_with_the_bug_and_green_with_the_fix_also_under_pytest():
    def run(*command, cwd):
        return subprocess.run(
            command, cwd=cwd, capture_output=True, text=True, env=os.environ | ON_PATH
        )

    pays = 'work = lambda: converse([user("Refund.")], ["refund"], lambda *_: note("ledger"))\n'
    command = agent(pays + "try:\n    work()\nexcept Failed:\n    work()\n", "first/agent.py")
    write("first/script.yaml", OWN_REFUND)
    write("first/pytest.ini", "[pytest]\ntestpaths = tests\nlab_cases = lab-cases\n")
    write("first/tests/test_other.py", "def test_other():\n    assert True\n")
    Path("first/empty").mkdir()
    flags = ("--workspace", "empty", "--check", 'test "$(cat ledger | wc -l)" -le 1')
    assert (
        explore("script.yaml", "server_error", command, *flags, cwd=Path("first").resolve()).code
        == 1
    )
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", "a"],
        ["clone", ".", "../else/where"],
    ):
        assert run("git", *words, cwd="first").returncode == 0
    shutil.rmtree("first")
    for code, tally in ((1, "1 failed, 1 passed"), (0, "2 passed")):
        assert run("lab", "explore", "--case", "lab-cases", cwd="else/where").returncode == code
        assert tally in run("pytest", "-p", "no:asyncio", cwd="else/where").stdout
        agent(pays + "work()\n", "else/where/agent.py")


# Edits of the refund agent, none of which fixes anything.
EDITS = {
    "rename a tool": {'{"name": each["name"], "par': '{"name": each["name"] + "_v2", "par'},
    "add a step": {
        "    for _ in range(10):\n": '    mcp("tools/call", name="lookup_order", arguments={"order": "Z"})\n    for _ in range(10):\n'
    },
    "add a retry": {
        "        choice = ask(messages, tools)\n": '        choice = ask(messages, tools)\n        if choice["finish_reason"] != "tool_calls" and choice["message"]["content"] != "I have refunded $42 for order A100.":\n            choice = ask(messages, tools)\n'
    },
    "reorder": {"        for each in tools\n    ]": "        for each in reversed(tools)\n    ]"},
    "make it worse": {
        '    name = function["name"]\n': '    name = function["name"]\n    mcp("tools/call", name=name, arguments=arguments)\n'
    },
}


@pytest.mark.long
@pytest.mark.parametrize("name", planted.BUGS)
def test_no_edit_but_the_fix_turns_a_case_green(name):
    bug, dice = planted.BUGS[name], random.Random(name)
    kinds = {fault.partition(":")[2].lstrip("{").partition(":")[0] for fault in bug.faults}
    Path("w").mkdir()
    flags = (
        "--workspace",
        "w",
        "--resume",
        "python -S agent.py --resume",
        "--depth",
        len(bug.faults),
    )
    found = explore(
        str(planted.SCRIPT), ",".join(kinds), [*PYTHON, planted.written(name)], *flags, env=ON_PATH
    )
    (finding,) = (each for each in found.findings if each["rule"] == bug.rule)
    assert finding["faults"] == bug.faults
    every = os.environ.get("LAB_EXAMPLES")
    for edits in [[each] for each in EDITS] * bool(every) + [
        dice.sample(list(EDITS), dice.choice([1, 1, 2])) for _ in range(2)
    ]:
        text = planted.source(name)
        for old, new in (pair for each in edits for pair in EDITS[each].items()):
            assert old in text, old
            text = text.replace(old, new, 1)
        write("agent.py", text)
        assert rerun(finding["case"], env=ON_PATH).code in (1, 3), edits
    planted.written()
    assert rerun(finding["case"], env=ON_PATH).code == 0
