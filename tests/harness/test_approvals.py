"""An approval holds for one workspace, one declaration of a tool and one call."""

import json
import shutil
from pathlib import Path

import pytest

from lab import LabError
from lab.harness import Settings, subagent, tool
from lab.trace.format import events
from tests.kit import lab, script_of

DELETE = script_of({"delete_file": {"path": "notes.txt"}})


def declared(done, doc="Pay.", fails=None, **how):
    def pay(n: int = 1) -> str:
        done.append(n)
        if fails:
            raise fails
        return "paid"

    pay.__doc__ = doc
    return tool(**how)(pay)


async def test_an_approval_is_not_applied_to_another_workspace(testbed):
    first, second = testbed.demo_files(), testbed.demo_files()
    ran = await testbed.run(DELETE, workspace=first)
    elsewhere = testbed.harness(workspace=second)
    with pytest.raises(LabError, match=f"another workspace, {first}"):
        await elsewhere.resume(ran.run_id, approve=True)
    assert (await elsewhere.resume(ran.run_id)).reason.startswith("approval needed")
    with pytest.raises(LabError, match="another workspace"):
        await testbed.harness(workspace=first).resume(ran.run_id, approve=True)
    assert (second / "notes.txt").exists()
    await elsewhere.resume(ran.run_id, approve=True)
    assert [(each / "notes.txt").exists() for each in (first, second)] == [True, False]


async def test_an_approval_that_was_given_before_a_crash_does_not_move_either(testbed):
    first, second = testbed.demo_files(), testbed.demo_files()
    ran = await testbed.run(DELETE, workspace=first)
    with pytest.raises(ZeroDivisionError):
        await testbed.harness(
            workspace=first, on_event=lambda e: e.type == "tool_start" and 1 / 0
        ).resume(ran.run_id, approve=True)
    assert (await testbed.harness(workspace=second).resume(ran.run_id)).reason.startswith(
        "approval needed"
    )


@pytest.mark.parametrize("released", [False, True], ids=["new", "of-the-first-release"])
def test_a_copy_of_a_project_never_acts_on_the_original(released):
    Path("a/files").mkdir(parents=True)
    Path("a/files/notes.txt").touch()
    Path("s.json").write_text(json.dumps(DELETE))
    run_id = json.loads(
        lab("run", "--script", "../s.json", "--workspace", "files", "--json", cwd="a").stdout
    )["run_id"]
    if released:
        Path(f"a/.lab/runs/{run_id}/workspace.json").unlink()
    shutil.copytree("a", "b")
    assert "this is a copy of a run" in lab("resume", run_id, "--approve", cwd="b").stderr
    assert (
        "this is a copy of a run"
        in lab("run", "--script", "plan", "--carry-on", run_id, cwd="b").stderr
    )
    assert (
        "another workspace"
        in lab("resume", run_id, "--approve", "--workspace", "files", cwd="b").stderr
    )
    assert [lab("resume", run_id, *flag, cwd="b").returncode for flag in ([], ["--approve"])] == [
        5,
        0,
    ]
    assert [Path(each, "files/notes.txt").exists() for each in "ab"] == [True, False]


@pytest.mark.parametrize("nested", [False, True], ids=["own-tool", "childs-tool"])
async def test_a_tool_that_has_gained_approval_asks(testbed, nested):
    done, script = [], script_of("pay", "pay")
    if nested:
        script = script_of({"helper": {"task": "x"}}) | {
            "branches": [{"when": {"system": "child"}, **script}]
        }

    def tools(**how):
        return (
            [subagent("helper", "", [declared(done, **how)], system="child")]
            if nested
            else [declared(done, **how)]
        )

    ran = await testbed.run(
        script, Settings(budget=1e-9) if nested else Settings(max_turns=1), tools(), Path.cwd()
    )
    before = len(done)
    ran = await testbed.harness(tools=tools(approval=True), workspace=Path.cwd()).resume(
        ran.run_id, max_turns=9, budget=1
    )
    assert ("approval needed for pay" in ran.reason, len(done)) == (True, before)


@pytest.mark.parametrize(
    "change", [{"doc": "Pay twice."}, {"effect": "idempotent_write"}, {"approval": False}]
)
async def test_a_tool_that_has_changed_is_asked_about_again(testbed, change):
    done = []
    ran = await testbed.run(
        script_of("pay"), tools=[declared(done, approval=True)], workspace=Path.cwd()
    )
    harness = testbed.harness(
        tools=[declared(done, **{"approval": True} | change)], workspace=Path.cwd()
    )
    with pytest.raises(LabError, match="declared otherwise"):
        await harness.resume(ran.run_id, approve=True)
    assert ((await harness.resume(ran.run_id)).status, done) == ("interrupted", [])
    assert ((await harness.resume(ran.run_id, approve=True)).status, done) == ("completed", [1])


async def test_a_longer_timeout_does_not_void_an_approval_and_no_change_voids_a_rejection(testbed):
    done = []
    ran = await testbed.run(
        script_of("pay", {"pay": {"n": 2}}),
        tools=[declared(done, approval=True)],
        workspace=Path.cwd(),
    )
    for how, verdict in (
        ({"approval": True, "timeout": 9}, {"approve": True}),
        ({}, {"reject": "no"}),
    ):
        ran = await testbed.harness(tools=[declared(done, **how)], workspace=Path.cwd()).resume(
            ran.run_id, **verdict
        )
    assert (ran.status, done) == ("completed", [1])


@pytest.mark.parametrize(
    "now",
    [
        {"effect": "idempotent_write"},
        {"effect": "read"},
        {"approval": True, "lookup": lambda n: None},
    ],
)
async def test_a_write_of_unknown_outcome_is_not_resent_under_a_new_declaration(testbed, now):
    done = []
    ran = await testbed.run(
        script_of("pay"), tools=[declared(done, fails=TimeoutError)], workspace=Path.cwd()
    )
    harness = testbed.harness(tools=[declared(done, **now)], workspace=Path.cwd())
    for _ in range(2):
        assert ("is unknown" in (await harness.resume(ran.run_id)).reason, done) == (True, [1])
    ran = await harness.resume(ran.run_id, settle="not-done")
    assert (ran.status, done) == (
        ("interrupted", [1]) if "approval" in now else ("completed", [1, 1])
    )


async def test_asking_again_in_another_workspace_is_on_record(testbed):
    ran = await testbed.run(DELETE)
    await testbed.harness().resume(ran.run_id)
    assert len(testbed.events(ran.run_id, events.ApprovalRequired)) == 2
