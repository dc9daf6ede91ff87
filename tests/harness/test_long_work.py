import subprocess

import pytest

from lab.harness import Settings, demo, replay
from lab.trace import events, files
from lab.trace.compare import Ignore

READS = [{"read_file": {"path": name}} for name in ("errors.log", "notes.txt")]
LONG = {"turns": [{"call": READS, "repeat": 6}, {"say": "Done."}]}


def bodies(session):
    return [each.body for each in session.trace().exchanges.values()]


@pytest.mark.parametrize("more", [{}, {"handoff": True}])
async def test_h1_h3_at_every_limit_a_call_and_its_results_stay_or_go_together(rig, more):
    for limit in range(1, 1300, 110):
        session = rig.serve(LONG)
        ran = await rig.harness(Settings(context_limit=limit, **more)).run("Go.", trace="t.jsonl")
        assert (ran.status, ran.turns, session.site.log.warnings) == ("completed", 7, [])
        assert rig.events(ran.run_id, events.Compaction)
        assert all(body["messages"][-1]["role"] == "tool" for body in bodies(session)[1:])
        assert replay.divergence(files.read(rig.folder / "t.jsonl"), Ignore()) == ""


async def test_h2_a_limit_that_is_not_reached_changes_nothing(rig):
    sent = []
    for limit in (None, 10**6):
        session = rig.serve(LONG)
        await rig.harness(Settings(context_limit=limit)).run("Go.")
        sent.append(bodies(session))
    assert sent[0] == sent[1]


async def test_h3_nothing_is_compacted_while_a_call_is_open(rig):
    turns = [
        {"call": READS},
        {"call": [READS[0], {"delete_file": {"path": "notes.txt"}}]},
        {"call": READS},
        {"say": "Done."},
    ]
    session = rig.serve({"turns": turns})
    harness = rig.harness(Settings(context_limit=1))
    ran = await harness.run("Go.")
    ran = await harness.resume(ran.run_id, approve=True, message="Keep it short.")
    assert (ran.status, session.site.log.warnings) == ("completed", [])
    assert "Keep it short." in str(bodies(session)[-1])


async def test_h24_an_overflow_is_compacted_and_never_resent_unchanged(rig):
    session = rig.serve(LONG | {"context_window": 900})
    assert (await rig.harness().run("Go.")).status == "completed"
    sent = [str(body) for body in bodies(session)]
    assert len(set(sent)) == len(sent) > 7


async def test_a_handoffs_claims_are_checked_against_the_workspace(rig):
    root, tools = rig.demo_files(), [demo.write_file, demo.delete_file]
    subprocess.run(["git", "init", "-q", "-b", "work", root], check=True)
    writes = [{"write_file": {"path": name, "content": "new"}} for name in "ab"]
    turns = [{"call": writes}, {"say": "Now tidy up.", "call": {"delete_file": {"path": "a"}}}]
    first = await rig.run({"turns": turns}, tools=tools, workspace=root)
    (root / "b").write_text("changed")
    subprocess.run(["git", "-C", root, "checkout", "-qb", "other"], check=True)
    rig.serve(lambda conversation: conversation.user)
    second = await rig.harness(tools=tools, workspace=root).run("Go on.", carry_on=first.run_id)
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
