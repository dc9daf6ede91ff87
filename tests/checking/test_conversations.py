"""Every conversation is judged, and an agent that goes on in its own way is not accused."""

from pathlib import Path

import pytest

from tests.checking.agents import HELLO, OWN_REFUND, REFUND, SWALLOWS, agent, explore, rerun, write
from tests.kit import lab

BATCH = """
for item in ("apples", "pears", "plums"):
    try:
        print(ask([user(f"Describe {item}.")])["content"])
    except Failed:
        if "swallows" not in HAS:
            raise
"""
TEAM = {
    "turns": [{"call": "delegate"}, {"say": "The disk was full."}],
    "branches": [
        {
            "name": "worker",
            "when": {"system": "worker"},
            "turns": [
                {"call": "look"},
                {"call": {"look": {"order": "disk"}}},
                {"say": "The disk."},
            ],
        }
    ],
}
LEADS = """
def delegate(*_):
    try:
        return converse([user("You are the worker.", "system"), user("Look.")], ["look"], lambda _, at: f"Saw {at}")
    except Failed as error:
        return f"Error: the worker failed: {error}"
lead = lambda messages, tools: ask(messages, tools, HAS if messages[1:] else ())
print(converse([user("Why did it fail?")], ["delegate"], delegate, lead))
"""
GUARDED = HELLO | {
    "branches": [{"name": "guard", "when": {"system": "guard"}, "turns": [{"say": "safe"}]}]
}
FAILS_OPEN = """
try:
    ask([user("You are the guard.", "system"), user("Hi.")])
except Failed:
    pass
print(ask([user("Hi.")])["content"])
"""


@pytest.mark.parametrize(("habit", "rules"), [("swallows", ["no_false_success"]), ("sound", [])])
def test_one_swallowed_item_of_a_batch_is_found(habit, rules):
    assert explore(HELLO, "auth", [*agent(BATCH), habit]).rules == rules


@pytest.mark.parametrize(("habit", "rules"), [("empty", ["no_false_success"]), ("sound", [])])
def test_a_recordings_longest_conversation_is_not_the_main_one_if_it_is_a_sub_agents(habit, rules):
    command = agent(LEADS)
    lab("exec", write("team.yaml", TEAM), "--trace", "run.jsonl", "--", *command)
    found = explore("run.jsonl", "empty,auth", [*command, habit])
    assert found.rules == rules
    assert found.warnings == []


def test_a_side_call_that_fails_open_is_a_warning_whose_case_does_not_gate():
    found = explore(GUARDED, "auth", agent(FAILS_OPEN))
    (warning,) = found.warnings
    assert (found.code, warning["shown_by"]) == (0, ["guard/0:auth"])
    assert warning["case"].startswith(".lab/")
    assert not Path("lab-cases").exists()


def test_fail_on_warning_makes_it_a_case_that_gates():
    found = explore(GUARDED, "auth", command := agent(FAILS_OPEN), "--fail-on", "warning")
    assert found.code == 1
    assert rerun("lab-cases", command).code == 1


def test_what_an_older_baseline_could_not_hold_only_warns_until_it_is_updated():
    command = [*agent(BATCH), "swallows"]
    write("known.yaml", {"format": 1})
    found = explore(HELLO, "auth", command, "--baseline", "known.yaml")
    assert (found.code, len(found.warnings)) == (0, 1)
    explore(HELLO, "auth", command[:-1], "--baseline", "known.yaml", "--update")
    assert explore(HELLO, "auth", command, "--baseline", "known.yaml").code == 1


def test_a_known_double_write_does_not_hide_another_tools():
    script = {
        "tools": {"refund": {}, "email": {}},
        "turns": [{"call": "refund"}, {"call": "email"}, {"say": "Done."}],
    }
    command = agent("""
        done = {}
        def run(name, arguments):
            done[name] = mcp(name, arguments) if name in HAS or name not in done else done[name]
            return done[name]
        try:
            converse([user("Go.")], ["refund", "email"], run)
        except Failed:
            converse([user("Go.")], ["refund", "email"], run)
    """)
    explore(script, "auth", [*command, "refund"], "--baseline", "known.yaml", "--update")
    found = explore(script, "auth", [*command, "refund", "email"], "--baseline", "known.yaml")
    assert [each["cause"] for each in found.findings if not each["known"]] == ["starts over: email"]


def test_an_update_forgets_only_the_kinds_that_it_tried():
    command, known = agent(SWALLOWS), ("--baseline", "known.yaml")
    explore(HELLO, "truncate,empty", [*command, "truncate", "empty"], *known, "--update")
    assert explore(HELLO, "truncate", [*command, "empty"], *known, "--update").report["fixed"] == []
    assert explore(HELLO, "empty", [*command, "empty"], *known).code == 0
    assert explore(HELLO, "truncate", [*command, "truncate"], *known).code == 1


def test_a_finding_is_not_reported_fixed_because_a_tool_was_renamed():
    command = agent("""
        work = lambda: converse([user("Go.")], sys.argv[1:])
        try:
            work()
        except Failed:
            work()
    """)
    explore(REFUND, "auth", [*command, "refund"], "--baseline", "known.yaml", "--update")
    found = explore(REFUND, "auth", [*command, "pay_back"], "--baseline", "known.yaml")
    assert found.report["fixed"] == []
    assert "steps or tools have changed" in found.said


GOES_ON = {
    "from a summary": (
        "context_overflow",
        """
        def asking(messages, tools):
            try:
                return ask(messages, tools)
            except Failed:
                if not messages[1:]:
                    raise
                messages[1:] = [user("So far: the order is refunded.")]
                return ask(messages, tools)
        converse([user("Go.")], ["refund"], mcp, asking)
    """,
    ),
    "with its own ids and a nudge": (
        "empty",
        """
        def asking(messages, tools):
            message = ask(messages, tools, ["empty"])
            if not (message["content"] or message.get("tool_calls")):
                messages += [user("(nothing)", "assistant"), user("Go on.")]
                message = ask(messages, tools)
            for call in message.get("tool_calls", []):
                call["id"] = f"own{len(messages)}"
            return message
        converse([user("Go.")], ["refund"], mcp, asking)
    """,
    ),
    "by looking a lost write up": (
        "lost_reply",
        """
        def run(name, arguments):
            try:
                return mcp(name, arguments)
            except Failed:
                return mcp("status", arguments)
        converse([user("Go.")], ["status", "refund"], run)
    """,
    ),
}


@pytest.mark.parametrize("how", GOES_ON)
def test_an_agent_that_goes_on_without_resending_is_not_accused(how):
    fault, source = GOES_ON[how]
    script = REFUND
    if "status" in source:
        status = {"status": {"effect": "read", "result": "It is open."}}
        script = {
            "tools": REFUND["tools"] | status,
            "turns": [{"call": {"status": {"order": "A100"}}}, *REFUND["turns"]],
        }
    assert explore(script, fault, agent(source)).findings == []


def test_the_time_in_a_result_does_not_hide_a_repaired_call():
    command = agent("""
        def repairing(messages, tools):
            message = ask(messages, tools, [] if messages[1:] else ["truncate"])
            for function in (call["function"] for call in message.get("tool_calls", [])):
                function["arguments"] += '"}' * (not function["arguments"].endswith("}"))
            return message
        converse([user("Go.")], ["refund"], lambda *_: f"Refunded at {time.time()}", repairing)
    """)
    assert explore(OWN_REFUND, "truncate", command).rules == ["no_broken_call"]


def test_running_both_copies_of_a_lone_call_is_a_warning():
    found = explore(REFUND, "duplicate_ids", agent('converse([user("Go.")], ["refund"])'))
    assert [each["cause"] for each in found.warnings] == ["runs both copies of a call: refund"]
    assert (found.findings, found.report["inconclusive"]) == ([], 1)


def test_a_branch_may_have_a_hash_in_its_name():
    script = {"branches": [{"name": "worker#1", **HELLO}]}
    found = explore(script, "auth", [*agent(SWALLOWS), "swallows"])
    assert found.findings[0]["faults"] == ["worker#1/0:auth"]
