"""Explores bugs that frameworks shipped, on the last release that had each and the first without.

`make real-bugs` runs it, and `python -m tests.programs.real_bugs NAME…` runs some. A bug is found
if a rule is broken under one of its case's `kinds` on the one release, and not on the other.
`--quick` leaves out the other kinds, which cannot change that. Reports are kept in .lab/real-bugs.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lab.checking.explore.schedules import NAMES
from lab.plumbing import documents
from tests.programs.coding_agents import without_network

ROOT = Path(__file__).parents[2]
BUGS, INSTALLED, REPORTS = ROOT / "fixtures/real-bugs", ROOT / ".venv-bugs", ROOT / ".lab/real-bugs"


def uv():
    if not (program := INSTALLED / "uv/bin/uv").exists():
        subprocess.run([sys.executable, "-m", "venv", INSTALLED / "uv"], check=True)
        subprocess.run([program.with_name("pip"), "install", "-q", "uv"], check=True)
    return program


def installed(bug, release):
    """The command that runs the bug's agent on that release."""
    home, pins = INSTALLED / f"{bug.name}-{release}", bug / f"{release}.txt"
    is_node = (bug / "agent.mjs").exists()
    if not (home / ".ready").exists():
        if is_node:
            home.mkdir(parents=True, exist_ok=True)
            flags = ["--prefix", home, "--no-audit", "--no-fund", "--loglevel=error"]
            subprocess.run(["npm", "install", *flags, *pins.read_text().split()], check=True)
        else:
            subprocess.run([uv(), "venv", "-q", "--clear", "-p", sys.executable, home], check=True)
            install = ["pip", "install", "-q", "--compile-bytecode", "-p", home, "-r", pins]
            subprocess.run([uv(), *install], check=True)
        (home / ".ready").touch()
    if is_node:
        return ["node", shutil.copy(bug / "agent.mjs", home)]
    return [home / "bin/python", bug / "agent.py"]


def explored(bug, release, case, is_quick):
    command = list(map(str, installed(bug, release)))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty").mkdir()
        script = documents.read(bug / "happy.yaml").value
        script |= (
            {"agent": {"must_recover": case["must_recover"]}} if "must_recover" in case else {}
        )
        Path(folder, "happy.yaml").write_text(documents.dump(script))
        words = ["explore", "happy.yaml", "--workspace", "empty", "--json"]
        kinds = [each for each in case["kinds"] if each in NAMES]
        words += ["--fault", ",".join([*kinds, "auth"])] if is_quick else []  # any step can meet it
        words += ["--vendor", case["vendor"]] if "vendor" in case else []
        words += ["--resume", shlex.join(command + case["resume"])] if case.get("resume") else []
        node = Path(shutil.which("node") or "/usr/bin/node").parent
        env = {"PATH": f"{node}:/usr/bin:/bin:/usr/sbin:/sbin", "HOME": folder, "LANG": "C.UTF-8"}
        lab = [*without_network(), sys.executable, "-m", "lab", *words, "--", *command]
        ran = subprocess.run(lab, cwd=folder, env=env, capture_output=True, text=True)
    report = json.loads(ran.stdout or '{"findings": [], "warnings": [], "runs": 0}')
    REPORTS.mkdir(parents=True, exist_ok=True)
    text = json.dumps(report | {"stderr": ran.stderr}, indent=1)
    (REPORTS / f"{bug.name}-{release}.json").write_text(text)
    return report


def breaches(report):
    """Each rule with a fault that shows it. With no fault, that is the empty text."""
    return {
        (each["rule"], fault)
        for each in report["findings"] + report["warnings"]
        for fault in (each["shown_by"] if each["faults"] else [""])
    }


def kind_of(fault):
    return re.sub(r"^.*?:\{?(\w+).*", r"\1", fault)


def main(names, is_quick):
    found, bugs = 0, [BUGS / name for name in names] or sorted(BUGS.glob("*/"))
    for bug in bugs:
        began, case = time.monotonic(), json.loads((bug / "case.json").read_text())
        buggy, fixed = (explored(bug, release, case, is_quick) for release in ("buggy", "fixed"))
        gone = sorted(breaches(buggy) - breaches(fixed)) if fixed["runs"] else []
        shown = [each for each in gone if kind_of(each[1]) in case["kinds"]]
        found += bool(shown)
        how = f"found: {shown[0][0]} under {shown[0][1] or 'no fault'}" if shown else "MISSED"
        runs = f"{buggy['runs']} and {fixed['runs']} runs, {time.monotonic() - began:.0f} s"
        print(f"{bug.name}: {how} ({runs})", flush=True)
    print(f"{found} of {len(bugs)} found")


if __name__ == "__main__":
    main([each for each in sys.argv[1:] if each != "--quick"], "--quick" in sys.argv)
