import subprocess

import pytest

from lab.harness import Settings, replay
from lab.harness.tools import demo
from lab.trace.format import events, files
from lab.trace.matching.ignore import Ignore

READS = [{"read_file": {"path": name}} for name in ("errors.log", "notes.txt")]
LONG = {"turns": [{"call": READS, "repeat": 6}, {"say": "Done."}]}


def bodies(scope):
    return [each.body for each in scope.trace().exchanges.values()]


@pytest.mark.parametrize("more", [{}, {"handoff": True}])
async def test_at_every_limit_a_call_and_its_results_stay_or_go_together(testbed, more):
    for limit in range(1, 1300, 110):
        scope = testbed.serve(LONG)
        ran = await testbed.harness(Settings(context_limit=limit, **more)).run(
            "Go.", trace="t.jsonl"
        )
        assert (ran.status, ran.turns, scope.warnings) == ("completed", 7, [])
        assert testbed.events(ran.run_id, events.Compaction)
        assert all(body["messages"][-1]["role"] == "tool" for body in bodies(scope)[1:])
        assert replay.divergence(files.read(testbed.folder / "t.jsonl"), Ignore()) == ""


async def test_a_limit_that_is_not_reached_changes_nothing(testbed):
    sent = []
    for limit in (None, 10**6):
        scope = testbed.serve(LONG)
        await testbed.harness(Settings(context_limit=limit)).run("Go.")
        sent.append(bodies(scope))
    assert sent[0] == sent[1]


async def test_nothing_is_compacted_while_a_call_is_open(testbed):
    turns = [
        {"call": READS},
        {"call": [READS[0], {"delete_file": {"path": "notes.txt"}}]},
        {"call": READS},
        {"say": "Done."},
    ]
    scope = testbed.serve({"turns": turns})
    harness = testbed.harness(Settings(context_limit=1))
    ran = await harness.run("Go.")
    ran = await harness.resume(ran.run_id, approve=True, message="Keep it short.")
    assert (ran.status, scope.warnings) == ("completed", [])
    assert "Keep it short." in str(bodies(scope)[-1])


async def test_an_overflow_is_compacted_and_never_resent_unchanged(testbed):
    scope = testbed.serve(LONG | {"context_window": 900})
    assert (await testbed.harness().run("Go.")).status == "completed"
    sent = [str(body) for body in bodies(scope)]
    assert len(set(sent)) == len(sent) > 7


async def test_a_handoffs_claims_are_checked_against_the_workspace(testbed):
    root, tools = testbed.demo_files(), [demo.write_file, demo.delete_file]
    subprocess.run(["git", "init", "-q", "-b", "work", root], check=True)
    writes = [{"write_file": {"path": name, "content": "new"}} for name in "ab"]
    turns = [{"call": writes}, {"say": "Now tidy up.", "call": {"delete_file": {"path": "a"}}}]
    first = await testbed.run({"turns": turns}, tools=tools, workspace=root)
    (root / "b").write_text("changed")
    subprocess.run(["git", "-C", root, "checkout", "-qb", "other"], check=True)
    testbed.serve(lambda conversation: conversation.user)
    second = await testbed.harness(tools=tools, workspace=root).run("Go on.", carry_on=first.run_id)
    assert second.answer.splitlines()[3:] == [
        "Branch: other (STALE: the work was done on work)",
        "Changed files:",
        "- a (verified)",
        "- b (STALE: it has changed since)",
        'Last command: write_file {"path":"b","content":"new"}',
        "Its result: Wrote b.",
        'Pending operations: delete_file {"path":"a"} (not run)',
        "Next step: Now tidy up.",
    ]


@pytest.mark.parametrize("reset", [False, True])
async def test_dropped_turns_leave_a_list_of_their_calls_unless_the_context_is_reset(
    testbed, reset
):
    ran = await testbed.run(LONG, Settings(context_limit=700, context_reset=reset))
    summary = testbed.events(ran.run_id, events.Compaction)[0].summary
    assert ("- read_file" in summary) is not reset
