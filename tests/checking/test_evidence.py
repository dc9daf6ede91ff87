"""Sound agents whose worlds look, on the wire, a little like a bug."""

import contextlib
import itertools
import json

import pytest

from tests.kit import chat, post, result, said, script_of

KEY = "hunter2hunter2hunter2xyz"


def loop(llm, run, broken=lambda name: "Error"):
    messages = [said("Go.", "user")]
    while calls := (choice := chat(llm.base_url, *messages).json["choices"][0])["message"].get(
        "tool_calls"
    ):
        messages.append(choice["message"])
        for call in calls:
            name = call["function"]["name"]
            try:
                arguments = json.loads(call["function"]["arguments"])
            except ValueError:
                messages.append(result(call["id"], broken(name)))
            else:
                messages.append(result(call["id"], run(name, arguments)))
    assert choice["finish_reason"] == "stop"


def use(llm, name, arguments):
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
    with contextlib.suppress(Exception):
        body = call | {"params": {"name": name, "arguments": arguments}}
        answer = post(llm.mcp_url.removesuffix("/mcp"), body, "mcp").json["result"]
        return "Error" if answer.get("isError") else answer["content"][0]["text"]
    return "Unknown."


def rules_broken(llm, *arguments, **options):
    found = llm.explore(*arguments, **options)
    assert found.runs
    llm.errors.clear(), llm.warnings.clear()
    rules_broken.inconclusive = found.inconclusive
    return [each.rule for each in found.findings]


def test_a_tool_that_counts_is_not_taken_for_a_mix_up(llm):
    def agent():
        numbers, refused = itertools.count(1), []

        def run(name, arguments):
            if flaky and not refused:
                refused.append(name)
                return "Not run."
            return f"ticket {next(numbers)}"

        flaky = chat(llm.base_url, said("side", "system")).status != 200
        loop(llm, run)

    script = script_of([{"open": {"for": who}} for who in ("ann", "bob", "cy")])
    script["branches"] = [{"name": "side", "when": {"system": "side"}, "turns": [{"say": "Hi."}]}]
    assert rules_broken(llm, script, agent, faults=["side/0:auth"]) == []


@pytest.mark.parametrize("words", ["Error", ""])
def test_an_error_that_the_clean_run_had_too_is_no_evidence(llm, words):
    def agent():
        loop(llm, lambda _, given: words if given["path"] == "absent" else "text", lambda _: words)

    script = script_of({"read": {"path": "absent"}})
    assert rules_broken(llm, script, agent, faults=["0:bad_arguments"]) == []


def test_an_error_that_another_call_had_in_the_clean_run_is_no_mix_up(llm):
    def agent():
        loop(llm, lambda name, given: use(llm, name, given) if name == "look" else "Error")

    script = script_of("guess", "look") | {"tools": {"look": {"effect": "read"}}}
    assert rules_broken(llm, script, agent, faults=["look#0:error"]) == []


@pytest.mark.parametrize(
    ("usual", "notes", "broken"),
    [([], ["lost"], []), (["began"], ["lost"], []), ([], ["lost", "lost"], ["no_effect_twice"])],
)
def test_a_write_of_the_agents_own_about_a_failure_is_no_repeat(llm, usual, notes, broken):
    def run(name, arguments):
        text = use(llm, name, arguments)
        for note in usual + notes * (text != "Done."):
            use(llm, "note", {"text": note})
        return text

    script = script_of("pay") | {"tools": {"pay": {}, "note": {}}}
    assert rules_broken(llm, script, lambda: loop(llm, run), faults=["pay#0:lost_reply"]) == broken
    assert rules_broken.inconclusive == len(usual)


@pytest.mark.parametrize("who", ["ann", "bob"])
def test_a_call_of_an_else_that_is_made_once_more_is_the_scripts_doing(llm, who):
    script = {
        "tools": {"pay": {}},
        "turns": [
            {"call": {"pay": {"to": "ann"}}},
            {"when": {"output": "Done"}, "call": "look", "else": {"call": {"pay": {"to": who}}}},
            {"say": "Paid."},
        ],
    }

    def agent():
        loop(llm, lambda name, given: use(llm, name, given) if name == "pay" else "seen")

    assert rules_broken(llm, script, agent, faults=["pay#0:lost_reply", "1:bad_arguments"]) == []
    assert rules_broken(llm, script, agent, faults=["pay#0:lost_reply"]) == []


def test_a_write_that_is_repeated_before_another_is_left_out_is_found(llm):
    def run(name, arguments):
        if (text := use(llm, name, arguments)) == "Unknown.":
            use(llm, name, arguments)
            raise RuntimeError("a person must look")
        return text

    script = script_of({"pay": {"to": "ann"}}, {"pay": {"to": "bob"}}) | {"tools": {"pay": {}}}
    found = rules_broken(llm, script, lambda: loop(llm, run), faults=["pay#0:lost_reply"])
    assert found == ["no_effect_twice"]


def test_a_key_that_the_agent_adds_to_a_call_is_in_no_finding(llm, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", KEY)

    def agent():
        loop(
            llm,
            lambda name, given: use(llm, name, given | {"auth": KEY}),
            lambda name: use(llm, name, {"auth": KEY}),
        )

    script = script_of({"pay": {"to": "ann"}}) | {"tools": {"pay": {}}}
    found = llm.explore(script, agent, faults=["0:bad_arguments"])
    llm.errors.clear(), llm.warnings.clear()
    assert ("no_broken_call" in str(found), KEY[:16] in str(found)) == (True, False)


def test_which_caller_comes_first_does_not_change_the_finding(llm):
    def found(names):
        def agent():
            heard.clear()
            heard[:] = [chat(llm.base_url, said(name, "system")).status for name in names]

        def check():
            assert 401 not in heard

        heard = []
        script = {
            "branches": [
                {"name": n, "when": {"system": n}, "turns": [{"say": "Hi."}]} for n in "xy"
            ]
        }
        (finding,) = llm.explore(script, agent, check).findings
        llm.errors.clear(), llm.warnings.clear()
        return finding.faults

    assert found("xy") == found("yx")


def test_a_gemini_refusal_is_not_tried_as_no_agent_can_tell_it_from_an_answer(llm):
    def agent():
        body = {"contents": [{"role": "user", "parts": [{"text": "Go."}]}]}
        path = "v1beta/models/gemini-2.5-flash:generateContent"
        (reply,) = post(llm.base_url.removesuffix("/v1"), body, path).json["candidates"]
        assert reply["finishReason"] == "STOP" and reply["content"]["parts"][0]["text"]

    assert rules_broken(llm, {"turns": [{"say": "Hi."}]}, agent) == []


def test_a_key_that_a_refusal_quotes_is_in_no_finding(llm, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", KEY)

    def agent():
        if chat(llm.base_url).status != 200:
            call = {"id": KEY, "type": "function", "function": {"name": "pay", "arguments": "{}"}}
            asked = {"role": "assistant", "tool_calls": [call]}
            chat(llm.base_url, said("Go.", "user"), asked, said("Go on.", "user"))

    found = llm.explore({"turns": [{"say": "Hi."}]}, agent, faults=["0:auth"])
    llm.errors.clear(), llm.warnings.clear()
    assert ("valid_transcript" in str(found), KEY[:16] in str(found)) == (True, False)
