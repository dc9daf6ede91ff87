import json
import shutil
import signal
from pathlib import Path

import pytest

from lab.trace.format import files
from tests.kit import AGENT, LAB, PLAN_ANSWER, chat, is_running, lab, lines_of, started
from tests.programs.goldens import TRACES


def test_exec_runs_a_program_in_any_language_with_dummy_keys():
    shell = 'echo "$OPENAI_API_KEY $ANTHROPIC_BASE_URL $OPENAI_API_BASE $DO_NOT_TRACK"; exit 7'
    ran = lab("exec", "plan", "--", "sh", "-c", shell, env={"OPENAI_API_KEY": "real"})
    key, root, base, quiet = ran.stdout.split()
    assert (ran.returncode, "dummy" in key, base, quiet) == (7, True, f"{root}/v1", "1")
    assert "no request reached the lab" in ran.stderr


def test_exec_prints_the_bill_and_a_fault_fires_on_every_rerun():
    for _ in range(2):
        ran = lab("exec", "plan", "--fault", "1:server_error", "--", *AGENT)
        assert (ran.returncode, ran.stdout) == (0, PLAN_ANSWER + "\n")
        assert "3 turns in 4 requests" in ran.stderr


def test_a_script_error_that_the_agent_swallowed_still_fails():
    Path("s.yaml").write_text("turns: [{call: list_files}]")
    ran = lab("exec", "s.yaml", "--", *AGENT, "swallow")
    assert (ran.returncode, "the script ends after turn 0" in ran.stderr) == (1, True)


@pytest.mark.long
def test_a_program_that_would_never_stop_is_stopped_with_its_children():
    ran = lab("exec", "runaway", "--max-requests", 5, "--", *AGENT, "runaway", "swallow")
    assert (ran.returncode, "more than 5 requests" in ran.stderr) == (1, True)
    ran = lab(
        "exec",
        "plan",
        "--timeout",
        0.3,
        "--",
        "sh",
        "-c",
        "trap '' TERM; sleep 600 & echo $!; wait",
    )
    assert (ran.returncode, is_running(ran.stdout.strip())) == (1, False)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    path = tmp_path_factory.mktemp("recorded") / "t.jsonl"
    with started("serve", "--port", 0) as upstream:
        url = upstream.stdout.readline().strip()
        assert (
            lab(
                "record", "--upstream", url, "--trace", path, "--", *AGENT, cwd=path.parent
            ).returncode
            == 0
        )
    return path


@pytest.mark.parametrize(
    ("env", "code", "words"),
    [
        ({}, 0, "3 turns in 3 requests"),
        (
            {"SYSTEM": "You are a data assistant."},
            1,
            "turn 0 at $.messages[0].content (- recorded, + sent)\n  - You are a file assistant.\n  + You are a data",
        ),
        ({"DESCRIPTION": "The tool."}, 1, "turn 0 at $.tools[0].function.description"),
        ({"LISTING": "other.log"}, 1, "turn 1 at $.messages[3].content"),
        ({"TURNS": "2"}, 1, "stopped early, before turn 2"),
    ],
    ids=["same", "system-prompt", "description", "result", "early"],
)
def test_replay_fails_on_one_word_even_if_the_agent_swallows_it(recorded, env, code, words):
    ran = lab("replay", recorded, "--", *AGENT, "swallow", env=env)
    assert ran.returncode == code
    assert words in ran.stderr


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_an_old_trace_is_replaced_only_by_a_whole_one(testbed, url, how):
    testbed.serve("plan")
    shutil.copy(TRACES / "plan.jsonl", "t.jsonl")
    with started("record", "--upstream", url, "--trace", "t.jsonl", "--port", 0) as proxy:
        chat(proxy.stdout.readline().strip())
        proxy.send_signal(how)
        proxy.wait()
    new = Path("t.jsonl.partial" if how == signal.SIGKILL else "t.jsonl")
    assert files.read(new).bill().turns == 1
    assert files.read(Path("t.jsonl")).bill().turns == (3 if how == signal.SIGKILL else 1)


def test_diff_names_the_first_divergence_and_the_change_in_cost():
    assert lab("diff", TRACES / "plan.jsonl", TRACES / "plan.jsonl").returncode == 0
    ran = lab("diff", TRACES / "plan.jsonl", TRACES / "reread.jsonl")
    assert ran.returncode == 1
    assert all(words in ran.stdout for words in ("response of turn 2", "3 -> 4", "+$0.001076"))


def test_a_real_models_streamed_deletion_stops_at_the_approval():
    trace = TRACES / "real-model-streamed.jsonl"
    assert lab("replay", trace).returncode == 0
    *_, asked, stopped = lines_of(trace)
    assert (asked["type"], asked["name"]) == ("approval_required", "delete_file")
    assert stopped["status"] == "interrupted"


@pytest.mark.long
def test_a_real_models_calls_run_tools_in_a_replay():
    live = [*LAB, "tables", "live", "--json", "--model", "SmolLM2-1.7B-Instruct"]
    ran = lab("replay", TRACES / "real" / "six-questions.jsonl", "--", *live)
    assert (ran.returncode, "12 turns in 12 requests" in ran.stderr) == (0, True), ran.stderr
    rows = json.loads(ran.stdout)["live"]
    assert [row["tool_runs"] for row in rows] == [0, 1, 1, 0, 1, 1]


def test_text_from_a_trace_stays_text_in_the_terminal():
    Path("s.yaml").write_text('turns: [{say: "\\e[2J[bold]x[/bold] \\x9b"}]')
    ran = lab("run", "--script", "s.yaml", "--trace", "t.jsonl")
    for printed in (ran.stdout, lab("show", "t.jsonl").stdout):
        assert "\\x1b[2J[bold]x[/bold] \\x9b" in printed
        assert "\x1b" not in printed
