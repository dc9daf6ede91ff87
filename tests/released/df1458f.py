"""The files that release df1458f wrote, and the agents that it wrote them for."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.kit import ROOT, lab, post
from tests.released import surface

STORED = ROOT / "tests" / "stored" / "df1458f"
PYTHON = [sys.executable, "-S"]
# The release gave this name to endless retries too, if it killed the agent in mid-request.
BY_CHANCE = "terminates: goes round without end"
UNKNOWN_NAME = {
    "faults of explore": ["explore", "plan", "--fault", "?", "--", "true"],
    "vendors": ["exec", "plan", "--vendor", "?", "--", "true"],
}


def stored(name):
    return json.loads((STORED / name).read_bytes())


def each_of(names, quick):
    """`make test` takes those that are `quick`, and `make test-long` the rest."""
    marked = [pytest.param(name, marks=() if name in quick else pytest.mark.long) for name in names]
    return pytest.mark.parametrize("name", marked)


def agent(program, bugs=()):
    """The command of a stored agent. The refund agent's bugs are edits, and the others' arguments."""
    if program != "refund":
        return [*PYTHON, str(STORED / "programs" / f"{program}.py"), *bugs]
    source, edits = (STORED / "programs" / "refund.py").read_text(), stored("programs/bugs.json")
    for bug in bugs:
        for old, new in edits[bug].items():
            assert source.count(old) == 1, old
            source = source.replace(old, new)
    Path("refund.py").write_text(source)
    return [*PYTHON, str(Path("refund.py").absolute())]


def explore(setup, *flags, bugs=None):
    """`lab explore` with a stored entry's agent, check and resume. `bugs` replace the entry's."""
    command = agent(setup["agent"], setup["bugs"] if bugs is None else bugs)
    Path("empty").mkdir(exist_ok=True)
    flags += ("--workspace", "empty", "--jobs", 2)
    flags += ("--check", setup["check"]) if "check" in setup else ()
    flags += ("--resume", shlex.join([*command, "--resume"])) if setup.get("resumes") else ()
    return lab("explore", *flags, "--json", "--", *command)


def search(setup, *flags, bugs=None):
    script = STORED / "inputs" / f"{setup['agent']}.yaml"
    return explore(setup, script, "--fault", setup["kinds"], *flags, bugs=bugs)


def audit(setup, *flags, bugs=None):
    command = agent("audited", setup["bugs"] if bugs is None else bugs)
    return lab("audit", "--only", setup["probes"], *flags, "--json", "--", *command)


def names(kind):
    if kind in surface.UNKNOWN_NAME:
        return surface.names(kind)
    return re.findall(r"\w+", lab(*UNKNOWN_NAME[kind]).stderr.partition("Choose from:")[2])


def exchanged(server, steps):
    """The reply to each step. One with no method is the agent's, to the scope that was last made."""
    replies, base_url = [], None
    for step in steps:
        if "method" in step:
            reply = post(server, step.get("body"), step["path"], method=step["method"])
            base_url = reply.json.get("base_url", base_url)
        else:
            reply = post(base_url.removesuffix("/v1"), step["body"], step["path"])
        replies.append(reply)
    return replies
