import json
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kit import PLAN_ANSWER, lab, lines_of, started


def run_id(ran):
    return re.search(r"\d{8}-\d{6}-\w{8}", ran.stderr)[0]


@pytest.mark.parametrize(
    ("flags", "code", "status"),
    [
        ("plan", 0, "completed"),
        ("plan --fault 0:auth", 1, "failed"),
        ("runaway --max-turns 2", 3, "max_turns_exceeded"),
        ("runaway --max-turns none --budget 0.002", 4, "budget_exceeded"),
        ("destructive --stream", 5, "interrupted"),
    ],
)
def test_each_exit_has_its_code_and_its_json(flags, code, status):
    ran = lab("run", "--json", "--script", *flags.split())
    printed = json.loads(ran.stdout)
    assert (ran.returncode, printed["status"]) == (code, status)
    assert (
        list(printed)[:10]
        == "run_id status reason answer turns tool_runs input_tokens cached_tokens output_tokens cost_usd".split()
    )
    assert ("lab resume" in ran.stderr) == (code > 1)


def test_a_resumed_script_carries_its_count_of_attempts_on():
    ran = lab("run", "--script", "plan", "--fault", "2:truncate")
    assert lab("resume", run_id(ran), "--approve").stderr.endswith(
        "is not waiting for an approval\n"
    )
    assert lab("resume", run_id(ran)).stdout == PLAN_ANSWER + "\n"


def test_a_run_that_carries_on_keeps_the_task_and_the_checks():
    Path("s.yaml").write_text("turns: [{say: Done.}]")
    first = lab("run", "Make a file.", "--script", "s.yaml", "--check", "false", "--max-turns", 1)
    second = lab("run", "--script", "s.yaml", "--carry-on", run_id(first), "--max-turns", 1)
    assert second.returncode == 3
    assert '"Make a file.\\n\\nProgress handoff' in lab("show", run_id(second)).stdout


def test_what_a_tool_prints_stays_out_of_the_json_and_a_refused_call_is_shown():
    Path("box.py").write_text(
        "from lab.harness import tool\n@tool\ndef noisy() -> None: print('x')"
    )
    Path("s.yaml").write_text("turns: [{call: [noisy, {read_file: notes.txt}]}, {say: Done.}]")
    ran = lab("run", "--script", "s.yaml", "--toolbox", "box.py", "--json")
    assert json.loads(ran.stdout)["tool_runs"] == 1
    assert "not a whole JSON object" in ran.stderr


@pytest.mark.long
def test_ctrl_c_is_a_cancellation_that_says_how_to_resume():
    with started("run", "--script", "scan") as child:
        while "segment 1" not in child.stderr.readline():
            assert child.poll() is None
        child.send_signal(signal.SIGINT)
        rest = child.stderr.read()
        assert child.wait() == 5
    assert lab(*re.search(r"lab (resume \S+)", rest)[1].split()).stdout.startswith(
        "The scan was cancelled"
    )


def test_a_real_endpoint_gets_the_key_and_no_file_does(testbed, url):
    key = "an-unshaped-secret-0123456789"
    Path("w").mkdir()
    Path("w/errors.log").write_text(f"KEY={key}")
    testbed.serve("plan")
    ran = lab(
        "run",
        "--workspace",
        "w",
        "--trace",
        "t.jsonl",
        env={"LLM_BASE_URL": url, "LLM_API_KEY": key},
    )
    traces = [
        path.read_text() for path in (Path("t.jsonl"), *Path().glob(".lab/runs/*/trace.jsonl"))
    ]
    assert (ran.returncode, ["KEY=[redacted]" in each for each in traces]) == (0, [True, True])
    assert key not in "".join(traces) + ran.stderr
    assert "time" in lines_of(f".lab/runs/{run_id(ran)}/trace.jsonl")[1]


@pytest.mark.parametrize("path", ["/dev/full", "file/t.jsonl"])
def test_an_unwritable_trace_is_a_clear_error_and_the_run_can_be_resumed(path):
    Path("file").touch()
    ran = lab("run", "--script", "plan", "--trace", path)
    assert (ran.returncode, "cannot write" in ran.stderr, "Traceback" in ran.stderr) == (
        2,
        True,
        False,
    )
    assert lab("resume", run_id(ran), "--trace", "t.jsonl").stdout == PLAN_ANSWER + "\n"
    assert lab("replay", "t.jsonl").returncode == 0


@pytest.mark.long
def test_a_full_disk_is_a_clear_error_and_the_run_can_be_resumed():
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    command = [sys.executable, "-Bm", "lab", "run", "--script", "plan"]
    ran = subprocess.run(command, preexec_fn=fill, capture_output=True, text=True)
    assert ran.returncode == 2
    assert f"Nothing is lost: lab resume {run_id(ran)}" in ran.stderr
    assert lab("resume", run_id(ran)).stdout == PLAN_ANSWER + "\n"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("run --script paln", "Did you mean 'plan'"),
        ("run --script plan --budget nan", "not an amount"),
        ("run --script plan --max-turns -1", "neither a whole number"),
        ("run --script plan --hard-budget", "needs --budget"),
        ("run --script plan --fault 1:nope", "unknown name 'nope'"),
        ("run --script plan --fault soon", "expected TURN:KIND"),
        ("run --script plan --workspace nowhere", "is not a folder"),
        ("run --script plan --fault 3:auth", "would never fire: the turns are 0 to 2"),
        ("run plan", "lab run --script plan"),
        ("exec -- python x.py", "SCRIPT is missing"),
        ("run task", "set LLM_BASE_URL"),
        ("resume ../../etc", "no run '../../etc'"),
        ("serve --chaos 2", "between 0 and 1"),
        ("tables cap", "Did you mean 'caps'"),
        ("show nothing.jsonl", "No such file"),
        ("exec plan -- no-such-program", "cannot run 'no-such-program'"),
        ("record --trace t.jsonl", "--upstream"),
        ("audit --only runway -- true", "Did you mean 'runaway'"),
    ],
)
def test_a_mistake_is_one_message_and_exit_2(command, words):
    ran = lab(*command.split())
    assert (ran.returncode, ran.stdout, list(Path().glob(".lab/runs/2*"))) == (2, "", [])
    assert words in ran.stderr
    assert "Traceback" not in ran.stderr
