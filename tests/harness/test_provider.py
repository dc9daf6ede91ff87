"""Promises 7, 11 and 12: what the harness does when the provider misbehaves."""

import asyncio
import email.utils
import json
import time

import pytest

from lab import Call, LabError, Reply
from lab.dialects.routes import DIALECTS
from lab.dialects.wire import HttpResponse
from lab.harness import Settings, ToolError, replay, tool
from lab.harness.clock import Clock
from lab.provider.router import Router
from lab.provider.scope import Scope
from lab.provider.source import Source
from lab.script.faults import KINDS
from lab.trace.format import events, files
from lab.trace.matching.ignore import Ignore
from tests.kit import PLAN_ANSWER, script_of


class FalseClock(Clock):
    def __init__(self):
        self.time = 1000.0

    def now(self):
        return self.time

    async def sleep(self, seconds):
        self.time += seconds


def harness_of(testbed, clock=None, **settings):
    return testbed.harness(Settings(**settings), clock=clock or FalseClock())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fault", [k for k, e in KINDS.items() if k != "status" and not e.added_later]
)
async def test_every_fault_ends_in_a_named_exit_with_a_valid_transcript(testbed, fault, stream):
    for turn, times in ((1, 1), (2, 1), (1, "always")):
        scope = testbed.serve("plan", f"{turn}:{{{fault}: {{times: {times}}}}}")
        patience = 0.15 if fault in ("hang", "stall") else 30
        ran = await harness_of(testbed, stream=stream, idle_timeout=patience).run(
            "Go.", trace="t.jsonl"
        )
        assert ran.reason
        assert ran.answer == (PLAN_ANSWER if ran.status == "completed" else None)
        assert not [each for each in scope.warnings if "refused" in each]
        assert {e.arguments for e in testbed.events(ran.run_id, events.ToolStart)} <= {
            "{}",
            '{"path":"errors.log"}',
        }
        assert replay.divergence(files.read(testbed.folder / "t.jsonl"), Ignore()) == ""
        if (
            KINDS[fault].group in ("transport", "quirk", "variation")
            and times == 1
            and not scope.problems()
        ):
            assert (ran.status, ran.tool_runs) == ("completed", 2)


@pytest.mark.parametrize("stream", [False, True])
async def test_no_variation_changes_what_the_harness_does(testbed, stream):
    for name in (k for k in DIALECTS["chat"].variations.rows if KINDS[k].group == "variation"):
        scope = testbed.serve("plan", f"all:{name}")
        ran = await harness_of(testbed, stream=stream).run("Go.")
        assert (ran.status, ran.answer, ran.tool_runs) == ("completed", PLAN_ANSWER, 2), name
        assert len(scope.trace().exchanges) == 3, name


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
        "endless-429",
        "long-wait",
        "quota",
        "quota-by-type",
        "never-fits",
        "auth",
        "400",
        "filter",
        "refusal",
        "cut",
        "early-end",
        "error-in-stream",
        "error-in-200",
        "permanent-in-200",
        "wrong-finish",
        "overflow",
    ],
)
async def test_what_is_retried_and_what_is_not(testbed, fault, exit_, requests):
    scope = testbed.serve({"turns": [{"say": "The whole answer.", "faults": fault}]})
    ran = await harness_of(testbed, stream=True).run("Go.")
    assert (ran.status, scope.requests) == (exit_, requests)
    assert ran.answer in (None, "The whole answer.")


async def test_no_request_comes_before_the_wait_is_over_even_across_a_resume(testbed):
    testbed.serve("plan", "0:{rate_limit: {retry_after: 2}}", "1:{rate_limit: {retry_after: 171}}")
    clock = FalseClock()
    harness = harness_of(testbed, clock)
    ran = await harness.run("Go.")
    with pytest.raises(LabError, match="resume in 171 s"):
        await harness.resume(ran.run_id)
    clock.time += 150
    assert (await harness.resume(ran.run_id)).status == "completed"
    times = [each.time for each in testbed.events(ran.run_id, events.Request)]
    assert (times[1] - times[0], times[3] - times[2]) == pytest.approx((2, 171), abs=0.01)


async def test_retry_after_may_be_a_date(testbed):
    class Dated(Source):
        async def respond(self, request):
            return HttpResponse(
                429, {"retry-after": email.utils.formatdate(time.time() + 600, usegmt=True)}, []
            )

    testbed.server.open(Scope(Router(source=Dated())))
    assert "asks for a wait of" in (await harness_of(testbed).run("Go.")).reason


@pytest.mark.parametrize("fault", ["stall", "hang"])
async def test_cancelling_the_callers_task_reaches_a_silent_request(testbed, fault):
    scope = testbed.serve("plan", f"0:{fault}")
    task = asyncio.ensure_future(testbed.harness(Settings(stream=True)).run("Go."))
    while not scope.requests:
        await asyncio.sleep(0.001)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    [folder] = testbed.runs.glob("*/")
    assert testbed.standing(folder.name).reason == "cancelled"


@pytest.mark.parametrize("stream", [False, True])
async def test_what_goes_back_into_history(testbed, stream):
    signed = Call("list_files", extra='{"extra_content":{"signature":"abc"}}')
    scope = testbed.serve(lambda c: Reply("Done.") if c.turn else Reply("\n", (signed,)))
    await testbed.harness(Settings(stream=stream, checks=("false",), max_turns=3)).run("Go.")
    _, _, call, _, answer, _ = list(scope.trace().exchanges.values())[-1].body["messages"]
    assert (call["content"], call["tool_calls"][0]["extra_content"]) == (None, {"signature": "abc"})
    assert answer == {"role": "assistant", "content": "Done."}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_replys_own_extra_fields_go_back_with_its_calls_only(testbed, stream):
    turns = [{"think": "Look first.", "call": "list_files"}, {"think": "Seen.", "say": "Done."}]
    scope = testbed.serve({"turns": [*turns, {"say": "Done."}]})
    await testbed.harness(Settings(stream=stream, checks=("false",), max_turns=3)).run("Go.")
    _, _, call, _, answer, _ = list(scope.trace().exchanges.values())[-1].body["messages"]
    assert call["reasoning_content"] == "Look first."
    assert "reasoning_content" not in answer


@pytest.mark.parametrize(
    ("code", "headers", "kind", "attempts"),
    [
        (400, {"x-should-retry": "true"}, "other", 3),
        (500, {"x-should-retry": "false"}, "other", 1),
        (200, {}, "authentication_error", 1),
        (200, {}, "server_error", 3),
    ],
)
async def test_the_providers_own_word_decides_a_retry(testbed, code, headers, kind, attempts):
    class Failing(Source):
        async def respond(self, request):
            body = json.dumps({"error": {"message": "No.", "type": kind}}).encode()
            return HttpResponse(code, {"content-type": "application/json", **headers}, [body])

    testbed.server.open(Scope(Router(source=Failing())))
    ran = await harness_of(testbed).run("Go.")
    assert len(testbed.events(ran.run_id, events.Request)) == attempts


async def test_the_longest_reply_is_asked_for(testbed):
    scope = testbed.serve("plan")
    await harness_of(testbed, max_tokens=77).run("Go.")
    assert {each.body["max_tokens"] for each in scope.trace().exchanges.values()} == {77}


async def test_the_wait_before_a_tools_retry_doubles(testbed):
    clock, tried = FalseClock(), []

    @tool(effect="read", retries=3)
    def busy() -> str:
        tried.append(clock.now() - 1000)
        raise ToolError("Busy.", transient=True)

    testbed.serve(script_of("busy"))
    await testbed.harness(Settings(backoff=1), [busy], clock=clock).run("Go.")
    assert tried == [0, 1, 3, 7]
