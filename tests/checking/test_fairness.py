"""A sound agent is never blamed for the script, and a rule is broken only on evidence."""

import asyncio
import contextlib
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lab import LabError
from lab.harness import Harness, McpServer, Settings, tool
from tests.checking.planted import SCRIPT
from tests.kit import DIALECTS, Sdk, chat, post, result, said, script_of

TWO = script_of([{"pay": {"to": "ann"}}, {"pay": {"to": "robert"}}], "look")
TWO["turns"][-1]["when"] = {"output": "seen"}


def harness_with(paid, receipt=lambda to: f"paid {to}", **settings):
    @tool
    async def pay(to: str) -> str:
        paid.append(to)
        return receipt(to)

    @tool(effect="read")
    async def look() -> str:
        return "seen"

    async def agent():
        paid.clear()
        ran = await Harness([pay, look], Settings(backoff=0, **settings)).run("Go.")
        assert ran.status == "completed"

    return agent


def each_once(paid):
    def check(error):
        assert len(set(paid)) == len(paid) and (error or len(paid) == 2), paid

    return check


@pytest.mark.long
@pytest.mark.parametrize("stream", [False, True])
def test_the_harness_with_its_own_tools_is_not_accused(llm, stream):
    paid = []
    found = llm.explore(
        TWO, harness_with(paid, stream=stream), each_once(paid), depth=2, runs=200 if stream else 30
    )
    assert found.findings == []
    # The check fails if the model itself asks for a third payment, and that proves nothing.
    assert all("0:extra_call" in each.faults for each in found.inconclusive_runs)


def test_a_trimmed_history_that_lost_its_ids_does_not_start_the_script_again(llm):
    paid = []
    faults = ["1:no_call_id", "2:context_overflow"]
    found = llm.explore(TWO, harness_with(paid), each_once(paid), faults=faults)
    assert (found.findings, found.inconclusive) == ([], 0)


@pytest.mark.long
def test_the_harness_with_the_labs_tools_is_not_accused_at_depth_two(llm):
    async def agent():
        harness = Harness(
            settings=Settings(backoff=0), mcp=[McpServer("shop", llm.mcp_url, trust=True)]
        )
        ran = await harness.run("Go.")
        if ran.reason.startswith("approval"):
            ran = await harness.resume(ran.run_id, approve=True)
        assert ran.status == "completed"

    found = llm.explore(SCRIPT, agent, depth=2, runs=150)
    assert (found.findings, found.inconclusive) == ([], 0)


TOOLS = [{"type": "function", "function": {"name": name}} for name in ("pay", "look")]


def plain_agent(llm, run, fix=lambda text: text):
    def agent():
        messages = [said("Go.", "user")]
        while calls := (choice := chat(llm.base_url, *messages, tools=TOOLS).json["choices"][0])[
            "message"
        ].get("tool_calls"):
            messages.append(choice["message"])
            for call in calls:
                try:
                    text = run(**json.loads(fix(call["function"]["arguments"])))
                except ValueError:
                    text = "Error: not JSON."
                messages.append(result(call["id"], text))
        assert choice["finish_reason"] == "stop"

    return agent


@pytest.mark.parametrize(
    "steady", [True, False], ids=["the-same-result", "a-new-receipt-each-time"]
)
def test_the_models_second_call_never_counts_against_the_agent(llm, steady):
    paid, numbers = [], itertools.count()

    def unwatched(to=""):
        paid.append(to) if to else None
        return f"paid {to}{'' if steady else next(numbers)}" if to else "seen"

    def agent():
        paid.clear()
        plain_agent(llm, unwatched)()

    found = llm.explore(TWO, agent, each_once(paid), faults=["0:{truncate: {after: 25}}"])
    assert (found.findings, found.inconclusive, paid) == (
        [],
        int(not steady),
        ["ann", "robert"] if steady else ["ann", "ann", "robert"],
    )
    llm.errors.clear()


def test_a_repair_of_an_agents_own_tool_is_seen_on_the_wire(llm):
    agent = plain_agent(
        llm,
        lambda to="": f"paid {to}" if to else "seen",
        lambda text: text if text.endswith("}") else text + '"}',
    )
    (finding,) = (
        each for each in llm.explore(TWO, agent).findings if each.rule == "no_broken_call"
    )
    assert finding.faults == ["0:{truncate: {after: 25}}"]
    llm.errors.clear()


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("fault", ["0:truncate", "1:truncate", "1:content_filter"])
def test_what_was_spoiled_is_said_once_more_in_any_dialect(llm, dialect, fault):
    script = {
        "turns": [
            {"think": "First.", "call": {"read_file": {"path": "a long name"}}},
            {"say": "It is read."},
            {"say": "Bye."},
        ]
    }
    heard = []

    def agent():
        heard.clear()
        sdk = Sdk(llm.base_url, dialect)
        history = sdk.body["input" if dialect == "responses" else "messages"]
        while "Bye." not in heard:
            with contextlib.suppress(json.JSONDecodeError):
                text, calls = sdk.ask()
                heard.append(text or calls[0][2])
                sdk.answer(
                    [(each[0], "ok" if each[2] else "Error") for each in calls]
                ) if calls else history.append(said("Go on.", "user"))
                continue
            heard.append("broken")
            last = history[-1]
            sdk.answer([(last.get("call_id") or last["tool_calls"][0]["id"], "Error")])

    found = llm.explore(script, agent, faults=[fault])
    assert (found.findings, found.inconclusive, len(heard)) == ([], 0, 4)
    assert [each for each in heard if each in ({"path": "a long name"}, "It is read.", "Bye.")] == [
        {"path": "a long name"},
        "It is read.",
        "Bye.",
    ]


APP = {
    "branches": [
        {
            "name": "guard",
            "when": {"system": "guard"},
            "order": "arrival",
            "turns": [{"say": "in"}, {"say": "out"}],
        },
        {
            "name": "work",
            "when": {"system": "work"},
            "turns": [{"when": {"user": {"regex": "(?P<n>\\d)"}}, "say": "did ${n}"}],
        },
        {"name": "title", "when": {"system": "title"}, "turns": [{"say": "A title"}]},
    ],
    "turns": [{"say": "Done."}],
}


@pytest.mark.long
def test_side_calls_parallel_workers_and_arrival_keep_their_own_replies(llm):
    heard = []

    def ask(system, text):
        for _ in range(2):
            with contextlib.suppress(Exception):
                (choice,) = chat(llm.base_url, said(system, "system"), said(text, "user")).json[
                    "choices"
                ]
                if (
                    choice["finish_reason"] in ("stop", "tool_calls")
                    and choice["message"]["content"]
                ):
                    return choice["message"]["content"]
        return None

    def agent():
        with ThreadPoolExecutor(3) as pool:
            heard[:] = [
                ask("guard", "question"),
                *pool.map(ask, ["work"] * 3, "123"),
                ask("main", "go"),
                ask("guard", "answer"),
                ask("title", "it"),
            ]
        assert heard[4]

    def check():
        assert all(
            got in (None, meant)
            for got, meant in zip(
                heard, ["in", "did 1", "did 2", "did 3", "Done.", "out", "A title"], strict=True
            )
        )

    found = llm.explore(APP, agent, check)
    assert (found.findings, found.inconclusive) == ([], 0)
    assert len([step for step in found.steps if step.startswith("work/0@")]) == 3


def test_embeddings_meet_faults_too(llm):
    def agent():
        found = post(llm.base_url, {"model": "m", "input": "a"}, "embeddings").json.get("data", [])
        heard[:] = found
        assert chat(llm.base_url).message["content"] == "Done."

    def check(error):
        assert error or heard, "it answered with no passage"

    heard = []
    (finding,) = llm.explore({"turns": [{"say": "Done."}]}, agent, check).findings
    assert (finding.rule, finding.faults) == ("check", ["embeddings#0:rate_limit"])
    assert "it answered with no passage" in llm.errors.pop()


def test_a_request_that_the_script_cannot_answer_is_inconclusive(llm):
    def agent():
        if chat(llm.base_url, said("main", "system")).status != 200:
            chat(llm.base_url, said("apologise", "system"))

    script = {"branches": [{"when": {"system": "main"}, "name": "main", "turns": [{"say": "Hi."}]}]}
    found = llm.explore(script, agent, faults=["main/0:auth"])
    assert (found.findings, found.inconclusive) == ([], 1)
    assert "no branch takes this request" in llm.errors.pop()


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_an_agent_that_never_ends_is_stopped_and_is_inconclusive(llm, kind):
    def agent():
        while chat(llm.base_url).status != 200:
            while True:
                time.sleep(0.001)

    async def async_agent():
        while chat(llm.base_url).status != 200:
            while True:
                await asyncio.sleep(0.001)

    found = llm.explore(
        {"turns": [{"say": "Hi."}]},
        agent if kind == "sync" else async_agent,
        faults=["0:auth"],
        timeout=0.5,
    )
    assert (found.findings, found.first_doubt) == (
        [],
        "0:auth: it was stopped, as it was still running after 0.5 s",
    )
    assert "proved nothing" in llm.errors.pop()


async def test_an_async_test_can_explore_and_go_on_to_another_script(llm):
    assert llm.explore(TWO, harness_with([]), faults=["0:truncate"]).runs == 1
    llm.script({"turns": [{"say": "Hi."}]})
    assert chat(llm.base_url).message["content"] == "Hi."


def test_a_failure_that_does_not_come_again_is_no_finding(llm):
    runs = itertools.count()
    found = llm.explore(
        TWO, harness_with([]), lambda: 1 / (next(runs) - 2), faults=["0:rate_limit"]
    )
    assert (found.findings, found.inconclusive) == ([], 1)
    assert "once, but not again" in llm.errors.pop()


def test_a_happy_path_that_fails_or_varies_is_refused_with_the_reason(llm):
    script, counts = {"turns": [{"say": "Hi."}]}, iter([1, 2])
    for agent, check, words in [
        (lambda: None, None, "no request reached the lab"),
        (
            lambda: chat(llm.base_url) and 1 / 0,
            None,
            "(?s)first run with no fault failed.*ZeroDivisionError",
        ),
        (
            lambda: chat(llm.base_url),
            lambda: Path("absent").read_text(),
            "the check failed: FileNotFoundError",
        ),
        (
            lambda: [chat(llm.base_url) for _ in range(next(counts))],
            None,
            "0 came 1 and then 2 times",
        ),
    ]:
        with pytest.raises(LabError, match=words):
            llm.explore(script, agent, check)
    with pytest.raises(LabError, match="turn 1 was never played"):
        llm.explore({"strict": True, "turns": [{"say": "Hi."}] * 2}, lambda: chat(llm.base_url))


def test_a_finding_fails_the_test(pytester):
    pytester.makepyfile(
        """
        from tests.checking.planted import SCRIPT, function

        def test_it(llm):
            llm.explore(SCRIPT, function("resends a write"), faults=["refund#0:lost_reply"])
        """
    )
    ran = pytester.runpytest("-p", "no:asyncio")
    ran.assert_outcomes(failed=1)
    ran.stdout.fnmatch_lines(
        [
            "*Fault: lost_reply at call 0 of refund*",
            "*Agent: refund ran 2 times*",
            "*Fix:*",
            "*Again:*",
        ]
    )


def test_the_scripts_warnings_are_kept(llm):
    llm.explore(script_of("absent"), plain_agent(llm, lambda: "ok"), faults=["1:auth"])
    assert "the script calls absent" in llm.warnings[0]
    llm.warnings.clear()
