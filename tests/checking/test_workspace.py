"""No run reaches the user's own files, and nothing found is lost."""

import hashlib
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.checking.agents import GREETS, HELLO, SWALLOWS, agent, explore, write
from tests.kit import is_running, started, until

WRITES_EVERYWHERE = """
def spoil(path):
    try:
        if os.path.isdir(path):
            note(os.path.join(path, "new"))
        elif not path.endswith("pipe"):
            note(path, "#")
    except OSError:
        pass

here = os.path.dirname(os.path.abspath(__file__))
named = [*sys.argv[1:], *(os.environ.get(name, ".") for name in ("PWD", "OLDPWD", "DATA", "PYTHONPATH"))]
for path in [".", "..", "../notes.txt", here, __file__, *(each.rpartition("=")[2] for each in named)]:
    spoil(path)
for top in (".", here):
    for folder, folders, names in os.walk(top):
        for name in (*folders, *names):
            if ".git" not in folder + name:
                spoil(os.path.join(folder, name))
os.system("git add -A; git config a.b c")
"""


def checksums():
    return {
        path: os.readlink(path)
        if path.is_symlink()
        else path.is_file() and hashlib.sha256(path.read_bytes()).digest()
        for path in Path().rglob("*")
        if path.parts[0] not in (".lab", "lab-cases")
    }


def git(*words):
    who = ("-c", "user.name=a", "-c", "user.email=a@example.com")
    return subprocess.run(["git", *who, *words], check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("program", ["agent.py", "ws/agent.py", "src/agent.py", "$PWD/ws/agent.py"])
def test_an_agent_that_writes_everywhere_it_can_name_leaves_the_project_as_it_was(program):
    here = os.getcwd()
    git("init"), git("commit", "--allow-empty", "-m", "a"), git("worktree", "add", "ws")
    for name in (
        "notes.txt",
        "out.py",
        "data/rows",
        "db/rows",
        "ws/own/rows",
        "ws/node_modules/a/index.js",
    ):
        write(name, "mine")
    Path("ws/out").symlink_to("../data"), Path("ws/file").symlink_to(f"{here}/notes.txt")
    Path("ws/in").symlink_to(f"{here}/ws/own"), Path("ws/dangling").symlink_to(f"{here}/absent")
    Path("ws/loop").symlink_to("loop"), os.mkfifo("pipe")
    python = agent(WRITES_EVERYWHERE + SWALLOWS, program.removeprefix("$PWD/"))[:-1]
    words = [
        program.replace("$PWD", here),
        "swallows",
        "out.py",
        "ws/own",
        f"--db={here}/db/rows",
        f"{here}/made",
    ]
    write("script.yaml", HELLO)
    before, env = (
        checksums(),
        {
            "OLDPWD": here,
            "DATA": f"{here}/ws/own",
            "PYTHONPATH": f"{here}/ws",
            "GIT_DIR": f"{here}/.git",
        },
    )
    found = explore(
        "script.yaml",
        "auth",
        [*python, *words],
        "--workspace",
        "ws",
        "--check",
        f"echo x >> {here}/notes.txt",
        env=env,
    )
    assert found.code == 1, found.said
    assert checksums() == before


def test_git_works_in_the_copy_of_a_worktree():
    (
        write("file", "one"),
        git("init"),
        git("add", "."),
        git("commit", "-m", "first"),
        git("worktree", "add", "ws"),
    )
    command = agent(
        GREETS + "sys.exit(bool(os.system('git log | grep -q first && git add -A')))", "ws/agent.py"
    )
    assert explore(HELLO, "auth", command, "--workspace", "ws").code == 0
    assert git("-C", "ws", "ls-files") == "file\n"


def test_a_relative_link_keeps_its_meaning():
    command = agent(
        GREETS + "os.rename('app', 'moved')\nopen('moved/current').close()", "ws/agent.py"
    )
    write("ws/app/v1", "one"), Path("ws/app/current").symlink_to("v1")
    assert explore(HELLO, "auth", command, "--workspace", "ws").code == 0


def test_an_agent_that_reaches_the_original_all_the_same_is_run_only_once():
    command = agent(f"note({os.path.abspath('ws/ledger')!r})\n" + GREETS, "ws/agent.py")
    ran = explore(HELLO, "auth", command, "--workspace", "ws")
    assert "ledger changed during the first run" in ran.said
    assert Path("ws/ledger").read_text() == "x\n"


def test_a_finding_outlives_a_lab_folder_that_cannot_be_written():
    write(".lab", "a file")
    found = explore(HELLO, "auth", [*agent(SWALLOWS), "swallows"])
    assert found.code == 1
    assert Path(found.case).exists()


WAITS_AT_THE_END = SWALLOWS.replace(
    "    except Failed:\n",
    """    except Failed as error:
        if "lost" in str(error):
            note(os.environ["READY"], os.getpid())
            time.sleep(60)
""",
)


@pytest.mark.parametrize(("habit", "code"), [("swallows", 1), ("sound", 130)])
def test_ctrl_c_keeps_all_that_was_found_and_leaves_nothing_behind(habit, code):
    command, ready = agent(WAITS_AT_THE_END, "ws/agent.py"), Path("ready").absolute()
    Path("tmp").mkdir()
    env = os.environ | {"READY": str(ready), "TMPDIR": os.path.abspath("tmp")}
    flags = ("--fault", "auth,disconnect", "--workspace", "ws", "--jobs", 1)
    with started(
        "explore", write("s.yaml", HELLO), *flags, "--", *command, habit, env=env
    ) as child:
        first = child.stdout.readline() if code == 1 else ""  # it comes through the pipe at once
        until(lambda: ready.exists() and ready.read_text())
        for _ in range(5):
            child.send_signal(signal.SIGINT)
        rest = child.stdout.read()
        assert child.wait(20) == code
    assert first.startswith("no_false_success") == Path("lab-cases").exists() == (code == 1)
    assert "Not tried: 0:disconnect" in rest
    assert os.listdir("tmp") == []
    assert not is_running(ready.read_text().strip())


def test_max_time_ends_the_search_with_a_full_report():
    env = {"READY": os.path.abspath("ready")}
    ran = explore(HELLO, "disconnect", agent(WAITS_AT_THE_END), "--max-time", 1, env=env)
    assert ran.code == 0
    assert ran.report["not_tried"] == ["0:disconnect"]
