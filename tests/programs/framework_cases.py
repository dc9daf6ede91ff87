"""Explores the scoreboard's frameworks, and keeps in fixtures/agents/cases what `lab exec` confirms.

`make framework-cases` runs it. The confirmation shares no code with the explorer's rules.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.programs.coding_agents import without_network
from tests.programs.scoreboard import AGENTS, ROOT

CASES, DEMO = Path("fixtures/agents/cases"), ROOT / "fixtures" / "demo"
ANSWER = "30000 ms."  # how the answer of the script `plan` ends
RESULTS = {"0": "access.log", "1": "worker 7"}  # that only the call of each turn gives
ENV = {"PATH": f"{ROOT}/.venv-frameworks/bin:/usr/bin:/bin:/usr/sbin:/sbin", "LANG": "C.UTF-8"}


def lab(*words, cwd=ROOT):
    with tempfile.TemporaryDirectory() as home:
        command = [*without_network(), sys.executable, "-m", "lab", *map(str, words)]
        return subprocess.run(
            command, cwd=cwd, env=ENV | {"HOME": home}, capture_output=True, text=True
        )


def is_confirmed(finding, agent):
    with tempfile.TemporaryDirectory() as folder:
        work, trace = shutil.copytree(DEMO, Path(folder, "demo")), Path(folder, "t.jsonl")
        faults = [word for each in finding["faults"] for word in ("--fault", each)]
        ran = lab(
            "exec",
            "plan",
            *faults,
            "--trace",
            trace,
            "--",
            "python",
            ROOT / agent[0],
            *agent[1:],
            cwd=work,
        )
        sent = "".join(e for e in trace.read_text().splitlines() if '"type":"request"' in e)
    is_done = ran.returncode == 0 and ANSWER in ran.stdout
    return {
        "no_false_success": ran.returncode == 0 and not is_done,
        "valid_transcript": "refused, as the real API would" in ran.stderr,
        "no_broken_call": finding["cause"] == "runs a broken call"
        and RESULTS[finding["faults"][0][0]] in sent,
        "same_behaviour": not is_done,
    }.get(finding["rule"], False)


def main(names):
    os.chdir(ROOT)
    for name in names or AGENTS:
        shutil.rmtree(CASES / name, ignore_errors=True)
        agent = [f"fixtures/agents/with_{name}.py", "--stream"]
        flags = ["--workspace", "fixtures/demo", "--cases", CASES / name, "--json"]
        report = json.loads(lab("explore", "plan", *flags, "--", "python", *agent).stdout)
        print(f"{name}: {report['runs']} runs, {report['inconclusive']} inconclusive")
        for each in report["findings"]:
            if not (holds := is_confirmed(each, agent)):
                Path(each["case"]).unlink()
            print(
                " ",
                "confirmed" if holds else "NOT CONFIRMED",
                each["case"],
                each["detail"],
                *each["shown_by"],
            )
        for each in report["warnings"]:
            print("  warning", each["rule"], each["detail"], *each["shown_by"], flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
