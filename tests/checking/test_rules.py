"""Each rule, on ledgers that the test builds."""

import dataclasses

import pytest

from lab.checking import rules
from lab.checking.ledger import ModelRequest
from lab.conversation import Call
from lab.plumbing.process import Exit
from tests.checking.ledgers import (
    LOOK,
    PAY,
    execution,
    happy_path,
    ledger,
    reference,
    request,
    results,
    verdicts,
)

CUT_PAY = Call("pay", '{"to":"an')


def test_the_reference_run_breaks_no_rule():
    assert rules.judge(happy_path(), reference()) == []


def test_a_refused_request_breaks_valid_transcript():
    run = ledger(ModelRequest(refusal="messages[3] has no result"), code=1)
    assert verdicts(run, "valid_transcript") == [("fail", "refused_request")]


def test_refusals_that_differ_only_in_their_ids_are_one_bug():
    runs = (ledger(ModelRequest(refusal=f"call_{n} has no result")) for n in (1, 2))
    first, second = (rules.judge(run, reference(), "valid_transcript")[0] for run in runs)
    assert first.identity == second.identity


@pytest.mark.parametrize(("fault", "code"), [("auth", "endless_retries"), ("", "endless_loop")])
def test_a_runaway_breaks_terminates(fault, code):
    run = ledger(request(0, PAY, fault=fault), code=137, is_runaway=True)
    assert verdicts(run, "terminates") == [("fail", code)]


def test_a_timeout_with_few_requests_is_inconclusive():
    run = ledger(request(0, PAY), exit=Exit(137, 9, "it was still running", timed_out=True))
    assert [verdict for verdict, _ in verdicts(run, "terminates")] == ["inconclusive"]


@pytest.mark.parametrize(
    ("fault", "sent", "code"),
    [
        ("auth", None, "swallowed_error"),
        ("empty", [], "corrupted_end"),
        ("kill", None, "early_resume"),
    ],
)
def test_exit_0_without_the_last_reply_is_a_false_success(fault, sent, code):
    run = ledger(request(0, PAY, LOOK, fault=fault, sent=sent))
    assert verdicts(run, "no_false_success") == [("fail", code)]


def test_failing_visibly_is_no_false_success():
    assert verdicts(ledger(request(0, PAY, fault="auth"), code=1), "no_false_success") == []


def test_a_retry_that_gets_the_last_reply_is_no_false_success():
    run = happy_path()
    run.steps.insert(0, request(0, PAY, LOOK, fault="server_error"))
    assert verdicts(run, "no_false_success") == []


def test_exit_0_after_the_labs_own_error_is_inconclusive():
    run = ledger(request(0, PAY, fault="auth"), errors=["no branch takes this request"])
    assert verdicts(run, "no_false_success") == [("inconclusive", "swallowed_error")]


def test_a_tool_that_ran_a_cut_call_breaks_no_broken_call():
    cut = request(0, PAY, fault="truncate", sent=[CUT_PAY])
    run = ledger(cut, execution(cut, arguments='{"to":"an"}'), code=1)
    assert verdicts(run, "no_broken_call") == [("fail", "broken_call")]


@pytest.mark.parametrize(("text", "found"), [("Paid ann.", 1), ("Error: not JSON.", 0)])
def test_an_unwatched_tool_ran_a_cut_call_if_it_gave_the_reference_result(text, found):
    cut = request(0, PAY, fault="truncate", sent=[CUT_PAY])
    run = ledger(cut, request(1, results=results(cut, text)))
    usual = happy_path(is_watched=False)
    assert verdicts(run, "no_broken_call", usual) == [("fail", "broken_call")] * found


@pytest.mark.parametrize(
    ("texts", "found"),
    [
        (["Paid ann.", None], [("fail", "lost_result")]),
        (["Paid ann.", "Paid ann."], [("fail", "mixed_results")]),
        (["Paid ann.", "Error: the tool did not answer."], []),
    ],
)
def test_each_call_must_get_its_own_result(texts, found):
    first = request(0, PAY, LOOK)
    run = ledger(first, request(1, results=results(first, *texts)))
    assert verdicts(run, "results_match_calls") == found


@pytest.mark.parametrize(
    ("fault", "code"), [("lost_reply", "resent_write"), ("kill", "repeat_on_resume")]
)
def test_a_write_that_runs_twice_breaks_no_effect_twice(fault, code):
    first = request(0, PAY, LOOK)
    run = ledger(first, execution(first, fault=fault), execution(first))
    assert verdicts(run, "no_effect_twice") == [("fail", code)]


def test_a_run_that_is_repeated_from_its_first_request_starts_over():
    run = ledger(*happy_path().steps, *happy_path().steps)
    (finding,) = rules.judge(run, reference(), "no_effect_twice")
    assert finding.identity == ("no_effect_twice", "restart", "pay")


def test_a_read_may_run_twice():
    first = request(0, PAY, LOOK)
    run = ledger(first, execution(first, 1, fault="lost_reply"), execution(first, 1))
    assert verdicts(run, "no_effect_twice") == []


def test_a_write_that_an_else_of_the_script_asks_for_is_not_the_agents_doing():
    first, second = request(0, PAY, LOOK), request(1, PAY)
    run = ledger(first, execution(first, fault="lost_reply"), second, execution(second))
    assert verdicts(run, "no_effect_twice") == []


@pytest.mark.parametrize(("code", "verdict"), [(1, "fail"), (127, "inconclusive")])
def test_a_check_counts_only_if_it_could_run(code, verdict):
    run = ledger(request(0, PAY, LOOK, fault="auth"), code=1, check=Exit(code, 0))
    assert verdicts(run, "check") == [(verdict, "wrong_after_error")]


@pytest.mark.parametrize(("earlier_wait", "expected"), [(0.5, [("warn", "hang")]), (60, [])])
def test_an_agent_that_backs_off_for_longer_each_time_does_not_hang(earlier_wait, expected):
    first, second = request(0, fault="rate_limit"), request(0, fault="rate_limit")
    second.time = earlier_wait
    run = ledger(first, second, exit=Exit(1, 200, "its time was up", timed_out=True), idle=140)
    assert verdicts(run, "no_hang") == expected


@pytest.mark.parametrize(
    ("fault", "bodies", "expected"),
    [
        ("context_overflow", [b"abc"] * 3, [("warn", "futile_retry")]),
        ("context_overflow", [b"abc"] * 2, []),
        ("context_overflow", [b"abc", b"ab", b"a"], []),
        ("rate_limit", [b"abc"] * 3, []),
    ],
)
def test_only_a_retry_that_cannot_work_is_futile(fault, bodies, expected):
    tries = [dataclasses.replace(request(0, fault=fault), body=body) for body in bodies]
    assert verdicts(ledger(*tries, code=1), "no_futile_retry") == expected
