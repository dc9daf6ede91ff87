import json
from pathlib import Path

import pytest

from lab.harness import Harness, Settings, demo, workspace
from lab.trace import events

TOOLS = [demo.read_file, demo.write_file]
DONE = {"say": "Done.", "repeat": "forever"}


def write(path, content="ok"):
    return {"call": {"write_file": {"path": path, "content": content}}}


async def test_a_failed_check_goes_back_to_the_model_and_a_pass_is_recorded(testbed):
    root, check = testbed.demo_files(), "grep ok out || { echo out is missing; exit 1; }"
    turns = [{"say": "Done."}, write("out") | {"when": {"output": "out is missing"}}, DONE]
    ran = await testbed.run({"turns": turns}, Settings(checks=(check, "true")), TOOLS, root)
    record = json.loads((testbed.runs / ran.run_id / "acceptance.json").read_text())
    assert (ran.status, ran.turns, record["digest"]) == ("completed", 3, workspace.digest(root))
    assert record["checks"] == [
        {"command": check, "exit_code": 0},
        {"command": "true", "exit_code": 0},
    ]
    assert record["versions"].keys() >= {"looplab", "python"}


async def test_the_record_is_outside_a_workspace_that_holds_the_runs(testbed, url):
    testbed.serve({"turns": [DONE]})
    ran = await Harness(TOOLS, Settings(checks=("true",)), base_url=url).run("Go.")
    record = Path(testbed.events(ran.run_id, events.Snapshot)[0].record)
    assert record.exists() and not record.is_relative_to(Path.cwd())


@pytest.mark.parametrize(
    "check",
    ["no-such-program", "sh missing.sh", "kill -SEGV $$", "sleep 60", "echo x >> notes.txt"],
)
async def test_a_check_that_proves_nothing_is_inconclusive(testbed, check):
    timeout = 0.1 if "sleep" in check else 60
    ran = await testbed.run(
        {"turns": [DONE]}, Settings(checks=("true", check), check_timeout=timeout), TOOLS
    )
    assert (ran.status, ran.answer, "inconclusive" in ran.reason) == ("interrupted", None, True)


async def test_an_edit_after_the_pass_voids_it(testbed):
    root = testbed.demo_files()

    def meddle(event):
        if event.type == "check":
            (root / ".untracked").touch()

    testbed.serve({"turns": [DONE]})
    settings = Settings(checks=("test ! -e .untracked",), max_turns=1)
    ran = await testbed.harness(settings, TOOLS, root, meddle).run("Go.")
    assert ran.status == "max_turns_exceeded"
    assert [e.results[0].outcome for e in testbed.events(ran.run_id, events.Check)] == [
        "passed",
        "failed",
    ]


@pytest.mark.parametrize(
    "path",
    [
        "tests/a.py",
        "src/test_a.py",
        "conftest.py",
        "PyProject.toml",
        "pytest.py",
        "verify.sh",
        "x/../verify.sh",
        "alias",
        "golden/a.txt",
        "__pycache__/a.pyc",
    ],
)
async def test_tests_and_their_configuration_cannot_be_written(testbed, path):
    root = testbed.demo_files()
    (root / "verify.sh").write_text("exit 1")
    (root / "alias").symlink_to("verify.sh")
    before = workspace.digest(root)
    settings = Settings(checks=("sh verify.sh",), protect=("golden",), max_turns=2)
    ran = await testbed.run({"turns": [write(path, "exit 0"), DONE]}, settings, TOOLS, root)
    assert (ran.status, ran.tool_runs, workspace.digest(root)) == ("max_turns_exceeded", 0, before)


@pytest.mark.parametrize(
    ("check", "verdict", "status", "reviews"),
    [
        ("true", "ACCEPT", "completed", 1),
        ("true", "I cannot accept it.", "max_turns_exceeded", 2),
        ("false", "ACCEPT", "max_turns_exceeded", 0),
    ],
)
async def test_an_evaluator_can_object_but_cannot_overrule_a_check(
    testbed, check, verdict, status, reviews
):
    fresh = {"when": {"not": {"offers": "write_file"}}, "say": verdict}
    script = {"turns": [DONE], "branches": [{"when": {"system": "You review"}, "turns": [fresh]}]}
    ran = await testbed.run(script, Settings(checks=(check,), evaluator=True, max_turns=2), TOOLS)
    assert (ran.status, len(testbed.events(ran.run_id, events.RunStarted)) - 1) == (status, reviews)
