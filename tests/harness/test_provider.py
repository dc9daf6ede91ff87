"""Promises 7, 11 and 12: what the harness does when the provider misbehaves."""

import asyncio
import email.utils
import time

import pytest

from lab import Call, LabError, Reply
from lab.harness import Settings, replay
from lab.harness.driver import Clock
from lab.provider.session import idle_site
from lab.provider.site import Site
from lab.script.faults import KINDS
from lab.trace import events, files
from lab.trace.answers import Answer
from lab.trace.compare import Ignore
from tests.kit import PLAN_ANSWER


class FalseClock(Clock):
    def __init__(self):
        self.time = 1000.0

    def now(self):
        return self.time

    async def sleep(self, seconds):
        self.time += seconds


def harness_of(rig, **settings):
    harness = rig.harness(Settings(**settings))
    harness._clock = FalseClock()
    return harness


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", [name for name in KINDS if name != "status"])
async def test_every_fault_ends_in_a_named_exit_with_a_valid_transcript(rig, fault, stream):
    for turn, times in ((1, 1), (2, 1), (1, "always")):
        session = rig.serve("plan", f"{turn}:{{{fault}: {{times: {times}}}}}")
        patience = 0.15 if fault in ("hang", "stall") else 30
        ran = await harness_of(rig, stream=stream, idle_timeout=patience).run(
            "Go.", trace="t.jsonl"
        )
        assert ran.reason
        assert ran.answer == (PLAN_ANSWER if ran.status == "completed" else None)
        assert not [each for each in session.site.log.warnings if "refused" in each]
        assert {e.arguments for e in rig.events(ran.run_id, events.ToolStart)} <= {
            "{}",
            '{"path":"errors.log"}',
        }
        assert replay.divergence(files.read(rig.folder / "t.jsonl"), Ignore()) == ""
        if KINDS[fault].group in ("transport", "habit") and times == 1 and not session.problems():
            assert (ran.status, ran.tool_runs) == ("completed", 2)


def status(code, /, **error):
    return {"status": {"code": code, "body": {"error": error}, "times": "always"}}


@pytest.mark.parametrize(
    ("fault", "exit_", "requests"),
    [
        ({"rate_limit": {"times": "always"}}, "interrupted", 3),
        ({"rate_limit": {"retry_after": 171}}, "interrupted", 1),
        ("quota", "interrupted", 1),
        (status(429, type="insufficient_quota", code="something_new"), "interrupted", 1),
        (
            status(429, type="tokens", message="Request too large: Limit 2000, Requested 2513."),
            "interrupted",
            1,
        ),
        ("auth", "failed", 1),
        (status(400, message="no"), "failed", 1),
        ("content_filter", "interrupted", 1),
        ("refusal", "interrupted", 1),
        ("truncate", "interrupted", 1),
        ({"stream_eof": {"times": "always"}}, "interrupted", 3),
        ("stream_error", "completed", 2),
        ("error_200", "completed", 2),
        (status(200, code=401, message="bad key"), "failed", 1),
        ("wrong_finish_reason", "completed", 1),
        ("context_overflow", "failed", 1),
    ],
    ids=[
        "h12",
        "h13-long",
        "h14",
        "h14-type",
        "h15",
        "auth",
        "400",
        "filter",
        "refusal",
        "cut",
        "h16",
        "q11",
        "q12",
        "q12-permanent",
        "q6",
        "h24",
    ],
)
async def test_what_is_retried_and_what_is_not(rig, fault, exit_, requests):
    session = rig.serve({"turns": [{"say": "The whole answer.", "faults": fault}]})
    ran = await harness_of(rig, stream=True).run("Go.")
    assert (ran.status, session.site.requests) == (exit_, requests)
    assert ran.answer in (None, "The whole answer.")


async def test_h13_no_request_comes_before_the_wait_is_over_even_across_a_resume(rig):
    rig.serve("plan", "0:{rate_limit: {retry_after: 2}}", "1:{rate_limit: {retry_after: 171}}")
    harness = harness_of(rig)
    ran = await harness.run("Go.")
    with pytest.raises(LabError, match="resume in 171 s"):
        await harness.resume(ran.run_id)
    harness._clock.time += 150
    assert (await harness.resume(ran.run_id)).status == "completed"
    times = [each.time for each in rig.events(ran.run_id, events.Request)]
    assert (times[1] - times[0], times[3] - times[2]) == pytest.approx((2, 171), abs=0.01)


async def test_retry_after_may_be_a_date(rig):
    class Dated:
        async def answer(self, incoming):
            return Answer(
                429, {"retry-after": email.utils.formatdate(time.time() + 600, usegmt=True)}, []
            )

    rig.server.site = Site(idle_site().log, source=Dated())
    assert "asks for a wait of" in (await harness_of(rig).run("Go.")).reason


@pytest.mark.parametrize("fault", ["stall", "hang"])
async def test_h17_cancelling_the_callers_task_reaches_a_silent_request(rig, fault):
    session = rig.serve("plan", f"0:{fault}")
    task = asyncio.ensure_future(rig.harness(Settings(stream=True)).run("Go."))
    while not session.site.requests:
        await asyncio.sleep(0.001)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    [folder] = rig.runs.glob("*/")
    assert rig.standing(folder.name).reason == "cancelled"


@pytest.mark.parametrize("stream", [False, True])
async def test_q1_h22_h23_what_goes_back_into_history(rig, stream):
    signed = Call("list_files", extra='{"extra_content":{"signature":"abc"}}')
    session = rig.serve(lambda c: Reply("Done.") if c.turn else Reply("\n", (signed,)))
    await rig.harness(Settings(stream=stream, checks=("false",), max_turns=3)).run("Go.")
    _, _, call, _, answer, _ = list(session.trace().exchanges.values())[-1].body["messages"]
    assert (call["content"], call["tool_calls"][0]["extra_content"]) == (None, {"signature": "abc"})
    assert answer == {"role": "assistant", "content": "Done."}
