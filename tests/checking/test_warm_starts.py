"""Runs that are forked after the imports find what cold runs find, or are not used."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from lab.checking.runners import warm
from tests.checking.agents import HELLO, SWALLOWS, agent, explore, write
from tests.kit import started, until

pytestmark = pytest.mark.long
FAULTS = "rate_limit,empty,truncate,disconnect"


def importing(package, before="", after=""):
    """An agent whose one installed package notes each time that it is imported."""
    log = str(Path("imports.txt").absolute())
    write("site-packages/heavy.py", f"print(file=open({log!r}, 'a'))\n{package}")
    source = f"{before}\nimport heavy\n{after}\n{SWALLOWS}"
    return [*agent(source, python=[sys.executable, "-B"]), "swallows"]


def explored(command, *flags):
    Path("imports.txt").write_text("")
    env = {"PYTHONPATH": str(Path("site-packages").absolute())}
    found = explore(HELLO, FAULTS, command, *flags, env=env)
    shown = [(each["rule"], each["cause"], each["shown_by"]) for each in found.findings or ()]
    return shown, len(Path("imports.txt").read_text()), found.said


@pytest.mark.parametrize(
    ("package", "before", "after", "why_cold"),
    [
        ("", "", "", ""),
        ("import os\nQUIET = os.environ['QUIET']", "os.environ['QUIET'] = '1'", "", ""),
        ("import os\nos.environ['MINE'] = '1'", "", "os.environ['MINE']", ""),
        ("import os\nALL = dict(os.environ)", "", "os.environ.update(heavy.ALL)", "differed from a cold one"),
        ("import os\nURL = os.environ['OPENAI_BASE_URL']", "", "os.environ['OPENAI_BASE_URL'] = heavy.URL", "reads OPENAI_BASE_URL"),
        ("import threading, time\nthreading.Thread(target=time.sleep, args=[60], daemon=True).start()", "", "", "starts a thread"),
    ],
)  # fmt: skip
def test_warm_and_cold_find_the_same(package, before, after, why_cold):
    command = importing(package, before, after)
    (cold, every, _), (found, imports, said) = explored(command, "--cold"), explored(command)
    assert found == cold != []
    assert (imports < every) == (not why_cold), said
    assert why_cold in said


def test_a_deferred_model_is_built_before_the_fork_if_the_agent_uses_it():
    package = """
import pydantic
class Used(pydantic.BaseModel, defer_build=True): n: int
class Unused(pydantic.BaseModel, defer_build=True): n: int
"""
    built = "(heavy.Used.__pydantic_complete__, heavy.Unused.__pydantic_complete__)"
    after = f"note({str(Path('built.txt').absolute())!r}, {built}); heavy.Used(n=1)"
    explored(importing(package, after=after))
    assert set(Path("built.txt").read_text().splitlines()) == {"(False, False)", "(True, False)"}


def test_a_bug_that_only_a_warm_run_shows_is_not_reported():
    after = "HAS -= {'swallows'} if heavy.PID == os.getpid() else set()"
    shown, _, said = explored(importing("import os\nPID = os.getpid()", after=after))
    assert shown == []
    assert json.loads(said[: said.rindex("}") + 1])["inconclusive"] > 0


def test_a_warm_run_ends_as_a_cold_one_does():
    after = """
import atexit, threading
left_open = open("open.txt", "w"); left_open.write("kept")
atexit.register(note, "ends.txt", "atexit")
threading.Timer(0.05, note, ["ends.txt", "thread"]).start()
assert (__name__, sys.argv[0], os.path.basename(__file__)) == ("__main__", "agent.py", "agent.py")
"""
    check = 'test "$(cat open.txt ends.txt | xargs)" = "keptthread atexit" && rm ends.txt'
    shown, imports, said = explored(importing("", after=after), "--check", check)
    assert {rule for rule, *_ in shown} == {"no_false_success"}, said
    assert imports < 6


def test_ctrl_c_leaves_no_process_and_no_file(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    slow = f"if heavy.PID != os.getpid(): note({str(tmp_path / 'forked')!r}); time.sleep(1.5)"
    command = importing("import os\nPID = os.getpid()", after=slow)
    Path("w").mkdir()
    Path("agent.py").rename("w/agent.py")
    env = {"PYTHONPATH": str(tmp_path / "site-packages"), "TMPDIR": str(temporary)}
    words = ("explore", write("s.yaml", HELLO), "--workspace", "w", "--", *command)
    with started(*words, env=os.environ | env) as search:
        until(lambda: Path("forked").exists() and len(Path("forked").read_text()) > 2)
        family = psutil.Process(search.pid).children(recursive=True)
        search.send_signal(signal.SIGINT)
        assert search.wait(20) == 130
    assert len(family) >= 2
    until(lambda: not any(e.is_running() and e.status() != "zombie" for e in family), 5)
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize(
    ("command", "is_warm"),
    [
        ("python app.py 'a b'", True),
        (["/v/bin/python3.12", "-u", "-m", "app"], True),
        ("python app.py | tee log", False),
        ("A=1 python app.py", False),
        ("python app.py $HOME", False),
        (["python", "-c", "1"], False),
        (["python", "-I", "app.py"], False),
        (["node", "app.py"], False),
    ],
)
def test_only_a_plain_python_command_starts_warm(command, is_warm):
    assert bool(warm.split(command)) == is_warm
