"""Promises 1, 2 and 13: caps, budgets and who pays."""

from decimal import Decimal

import pytest

from lab import Call, LabError, Reply, Usage
from lab.harness import Harness, Settings, ToolError, subagent, tool
from lab.harness.tools import demo
from lab.trace.format import events
from tests.kit import PLAN_ANSWER, script_of


def pinned(conversation):
    turn = conversation.turn
    return Reply(calls=(Call("list_files"),), usage=Usage(205 + 64 * turn if turn else 204, 23))


@pytest.mark.parametrize(("cap", "tokens"), [(8, 3_431), (50, 88_649), (100, 337_299)])
async def test_reference_input_tokens(testbed, cap, tokens):
    assert (await testbed.run(pinned, Settings(max_turns=cap))).input_tokens == tokens


async def test_reference_costs_and_the_overshoot(testbed):
    assert (await testbed.run(pinned)).cost_usd == Decimal("0.038038")
    ran = await testbed.run(pinned, Settings(max_turns=None, budget=0.01))
    assert (ran.status, ran.turns, ran.cost_usd) == ("budget_exceeded", 9, Decimal("0.010780"))
    assert ran.overshoot_usd == Decimal("0.000780")


async def test_a_cap_gates_the_model_and_pending_calls_drain(testbed):
    scope = testbed.serve("runaway")
    harness = testbed.harness(Settings(max_turns=3))
    ran = await harness.run("Go.")
    assert (ran.status, ran.tool_runs, scope.requests) == ("max_turns_exceeded", 3, 3)
    assert (await harness.resume(ran.run_id)).turns == 3
    assert (await harness.resume(ran.run_id, max_turns=5)).turns == 5
    assert scope.warnings == []


async def test_a_stop_condition_is_a_predicate(testbed, url):
    testbed.serve("runaway")
    stop = [lambda so_far: "enough" if so_far.tool_runs >= 2 else None]
    ran = await Harness([demo.list_files], base_url=url, stop_when=stop).run("Go.")
    assert (ran.status, ran.reason, ran.turns) == ("interrupted", "stop condition: enough", 2)


@pytest.mark.parametrize("budget", ["0", "0.0003", "0.00041", "0.0009", "0.00156", "0.0017"])
async def test_a_hard_budget_is_never_exceeded_and_more_money_finishes_the_run(testbed, budget):
    ran = await testbed.run("plan", Settings(budget=Decimal(budget), hard_budget=True))
    assert (ran.status, ran.answer) == ("budget_exceeded", None)
    assert ran.cost_usd <= Decimal(budget)
    assert (await testbed.harness().resume(ran.run_id, budget=1)).answer == PLAN_ANSWER


@pytest.mark.parametrize("stream", [False, True])
async def test_missing_usage_is_counted_here_and_marked(testbed, stream):
    billed = await testbed.run("plan", Settings(stream=stream))
    testbed.serve("plan", "all:no_usage")
    counted = await testbed.harness(Settings(stream=stream)).run("Which file mentions a timeout?")
    assert (counted.cost_usd, counted.estimated, billed.estimated) == (billed.cost_usd, True, False)


async def test_a_finished_run_cannot_be_resumed(testbed):
    ran = await testbed.run("plan")
    with pytest.raises(LabError, match="has completed"):
        await testbed.harness().resume(ran.run_id)


def delegating(*child_turns):
    branches = [{"when": {"system": "child"}, "turns": list(child_turns)}]
    echo = {"when": {"output": {"regex": "(?P<all>.+)"}}, "say": "${all}"}
    return {"turns": [{"call": {"helper": {"task": "Help."}}}, echo], "branches": branches}


def helper(*tools, **limits):
    return [subagent("helper", "Helps.", tools, system="child", **limits)]


FOR_EVER = {"call": "list_files", "repeat": "forever"}


async def test_a_childs_own_exit_reaches_the_parent_in_words(testbed):
    ran = await testbed.run(delegating(FOR_EVER), tools=helper(demo.list_files, max_turns=2))
    assert (ran.turns, ran.answer) == (
        2,
        "Error: the sub-agent ended with max_turns_exceeded: reached the cap of 2 turns",
    )
    assert ran.cost_usd == sum(
        each.cost_usd for each in testbed.events(ran.run_id, events.Response)
    )


async def test_a_grandchild_spends_the_roots_budget(testbed):
    script = delegating({"call": {"deep": {"task": "Dig."}}})
    script["branches"].append({"when": {"system": "deep"}, "turns": [FOR_EVER]})
    tools = helper(subagent("deep", "", [demo.list_files], system="deep", max_turns=None))
    ran = await testbed.run(script, Settings(budget=Decimal("0.003")), tools)
    assert ran.status == "budget_exceeded"
    assert 0 <= ran.overshoot_usd < testbed.events(ran.run_id, events.Response)[-1].cost_usd
    assert [e.run_id.count(".") for e in testbed.events(ran.run_id, events.RunStopped)] == [2, 1, 0]


async def test_a_childs_approval_reaches_the_parent(testbed):
    root, tools = testbed.demo_files(), helper(demo.delete_file)
    script = delegating({"call": {"delete_file": {"path": "notes.txt"}}}, {"say": "Gone."})
    ran = await testbed.run(script, tools=tools, workspace=root)
    assert ran.reason.startswith("helper: approval needed for delete_file")
    ran = await testbed.harness(tools=tools, workspace=root).resume(ran.run_id, approve=True)
    assert (ran.answer, (root / "notes.txt").exists()) == ("Gone.", False)


async def test_a_failure_for_good_is_not_blamed_on_a_hard_budget(testbed):
    @tool
    def pay() -> None:
        raise ToolError("The account is closed. " * 500, permanent=True)

    settings = Settings(budget=Decimal("0.001"), hard_budget=True)
    assert (await testbed.run(script_of("pay"), settings, [pay])).status == "failed"
