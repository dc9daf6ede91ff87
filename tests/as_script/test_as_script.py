"""A script made from a recording gives the same agent the same replies, or says that it cannot."""

import json
from pathlib import Path

import pytest
import yaml

from lab import serve
from tests.kit import DIALECTS, USER, Sdk, called, chat, lab, post, result, said
from tests.upstream import Answer, recording, refusing, saying, upstream

ABC = [saying(text) for text in ("Apples.", "Bread.", "Cheese.", "Dates.")]
ARRIVAL = "in the order of their arrival"


def scripted(agent, answers=ABC, flags=()):
    """Records the agent, and checks that the script gives it the same. Gives that, and stderr."""
    with upstream(*answers) as real, recording(real.url) as scope:
        recorded = agent(scope.base_url)
    ran = lab("script", "t.jsonl", *flags)
    Path("s.yaml").write_text(ran.stdout)
    with serve("s.yaml", strict=True) as llm:
        assert agent(llm.base_url) == recorded
    assert "not reproduced" not in ran.stderr
    return yaml.safe_load(ran.stdout), ran.stderr


def ask(url, *messages, **more):
    """The messages are those of the user, unless they say otherwise."""
    reply = chat(url, *(said(m, "user") if isinstance(m, str) else m for m in messages), **more)
    return reply.message["content"] if reply.status == 200 else reply.status


def talk(url, *texts, start=()):
    messages = [*start]
    for text in texts:
        messages += [text, said(ask(url, *messages, text))]
    return messages


def responding(text, number):
    part = {"type": "output_text", "text": text}
    item = {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": [part]}
    body = {"id": f"resp_{number}", "status": "completed", "model": "gpt-4o", "output": [item]}
    return Answer([json.dumps(body).encode()])


def respond(url, text, **more):
    reply = post(url, {"model": "gpt-4o", "input": text, **more}, "responses")
    return reply.json["output"][0]["content"][0]["text"] if reply.status == 200 else reply.status


def test_a_task_that_was_run_twice_gets_the_replies_of_each_run():
    _, warnings = scripted(lambda url: [talk(url, "Shop.", "More.") for _ in range(2)])
    assert ARRIVAL in warnings


def test_an_agent_that_rewrites_its_history_is_followed():
    scripted(lambda url: [ask(url, "Shop."), ask(url, "Shop.", said("In short: fruit."), "More.")])


def test_an_agent_that_inserts_history_is_followed():
    def agent(url):
        start = [*talk(url, "Shop."), called("own"), result("own"), said("Noted.")]
        return talk(url, "More.", "Again.", start=start)

    scripted(agent)


@pytest.mark.parametrize("start", ["Shop for ", "Shop. " * 100, "Shop.\n"], ids=len)
def test_tasks_that_start_alike_get_branches(start):
    script, warnings = scripted(lambda url: [talk(url, start + end, "More.") for end in "12"])
    assert len(script["branches"]) == 1 and ARRIVAL not in warnings


def test_side_calls_that_share_a_user_text_and_a_first_system_line_get_branches():
    systems = [said(f"You work for Acme.\n{job}", "system") for job in ("Guard.", "Route.", "Do.")]
    script, warnings = scripted(lambda url: [ask(url, system, "Shop.") for system in systems])
    assert [each["when"] for each in script["branches"]] == [
        {"system": "Route."},
        {"system": "Do."},
    ]
    assert ARRIVAL not in warnings


def test_a_first_request_with_a_history_does_not_run_out():
    start = [USER, called("old"), result("old"), said("Apples.")]
    scripted(lambda url: talk(url, "Shop.", "More.", start=start))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_reasoning_and_failures_are_kept(dialect, stream):
    soon = {"rate_limit": {"retry_after": 0.001}}
    turns = [{"think": "Look first.", "call": "list_files"}, {"say": "Done.", "faults": [soon]}]
    more = {"reasoning": {"summary": "auto"}} if dialect == "responses" else {}
    with serve({"turns": turns}, trace="t.jsonl") as llm:
        Sdk(llm.base_url, dialect, stream, retries=1, **more).finish()
    assert yaml.safe_load(lab("script", "t.jsonl").stdout)["turns"] == turns


def test_usage_is_kept_if_asked_for_and_else_said_to_be_lost():
    script, warnings = scripted(lambda url: ask(url, "Shop."))
    assert "usage" not in script["turns"][0] and "--usage" in warnings
    script, warnings = scripted(lambda url: ask(url, "Shop."), flags=["--usage"])
    assert script["turns"][0]["usage"] == {"input": 1, "output": 1} and not warnings


@pytest.mark.parametrize(
    "messages",
    [
        ["<environment_context>\n<cwd>/a</cwd>\n</environment_context>", "Shop."],
        ["Shop.", "<system-reminder>Be brief.</system-reminder>"],
        ["For example, count.", said("One, two."), "Shop."],
    ],
)
def test_the_task_is_neither_an_environment_block_nor_an_example(messages):
    assert scripted(lambda url: ask(url, *messages))[0]["task"] == "Shop."


@pytest.mark.parametrize(
    "mistake", [{"messages": [USER, result("of no call")]}, {"messages": "Shop."}], ids=str
)
def test_a_400_that_the_lab_gives_by_itself_is_no_fault_on_another_step(mistake):
    def agent(url):
        return [chat(url, **mistake).status, ask(url, USER), ask(url, USER)]

    script, _ = scripted(agent, [refusing(400), *ABC])
    assert "faults" not in json.dumps(script)


def test_a_400_for_a_response_that_is_not_stored_is_no_fault_on_another_step():
    def agent(url):
        return [
            respond(url, "Shop.", **more) for more in ({"previous_response_id": "gone"}, {}, {})
        ]

    scripted(agent, [refusing(400), responding("Apples.", 1), responding("Bread.", 2)])


def test_a_400_that_the_lab_would_not_give_is_a_fault():
    script, _ = scripted(lambda url: [ask(url, "Shop.") for _ in "12"], [refusing(400), *ABC])
    assert script["turns"][0]["faults"][0]["status"]["code"] == 400


@pytest.mark.parametrize("names", ["aaa", "abab", "aabb"])
def test_a_conversation_that_the_provider_keeps_is_followed_with_a_warning(names):
    def agent(url):
        return [respond(url, f"Item {n}.", conversation=each) for n, each in enumerate(names)]

    _, warnings = scripted(agent, [responding(f"Reply {n}.", n) for n in range(4)])
    assert "`conversation`" in warnings


def test_a_tool_loop_in_a_conversation_does_not_run_out():
    def agent(url):
        more = {"conversation": "a", "tools": [{"type": "function", "name": "f"}]}
        first = post(url, {"model": "gpt-4o", "input": "Shop.", **more}, "responses")
        answer = {"type": "function_call_output", "call_id": first.json["output"][0]["call_id"]}
        return respond(url, [answer | {"output": "ok"}], **more)

    call = {"type": "function_call", "call_id": "call_1", "name": "f", "arguments": "{}"}
    body = json.loads(responding("", 1).chunks[0]) | {"output": [call]}
    script, _ = scripted(agent, [Answer([json.dumps(body).encode()]), responding("Done.", 2)])
    assert script["turns"] == [{"call": "f"}, {"say": "Done."}]


def test_what_a_script_cannot_hold_is_named():
    body = json.loads(responding("Rain.", 1).chunks[0])
    body["output"].append({"type": "web_search_call", "id": "ws_1", "status": "completed"})
    _, warnings = scripted(lambda url: respond(url, "Look."), [Answer([json.dumps(body).encode()])])
    assert "web_search_call" in warnings


@pytest.mark.parametrize("fault", ["quota", "auth"])
def test_a_failure_that_usually_lasts_is_written_to_pass_if_it_did(testbed, url, fault):
    testbed.serve({"turns": [{"say": "Hi.", "faults": [{fault: {"times": 1}}]}]})
    with recording(url) as scope:
        assert [ask(scope.base_url, "a") for _ in range(2)][1] == "Hi."
    [step] = yaml.safe_load(lab("script", "t.jsonl").stdout)["turns"]
    assert step["faults"] == [{fault: {"times": 1}}]


def whens_of(*systems, ignore=(), redact=()):
    """Of a run with one conversation for each system prompt. The first is the main one."""
    with upstream(*ABC) as real, recording(real.url, ignore=ignore, redact=redact) as scope:
        for texts in systems:
            ask(scope.base_url, *(said(text, "system") for text in texts), "Shop.")
    return [
        each.get("when") for each in yaml.safe_load(lab("script", "t.jsonl").stdout)["branches"]
    ]


@pytest.mark.parametrize(
    ("varying", "rules"),
    [
        ("2026-03-01T10:00:00Z", {}),
        ("Sunday, March 1, 2026", {}),
        ("550e8400-e29b-41d4-a716-446655440000", {}),
        ("/tmp/tmpk2j4x9", {}),
        ("ticket-17", {"ignore": [r"ticket-\d+"]}),
        ("ticket-17", {"redact": [r"ticket-\d+"]}),
    ],
)
def test_a_when_holds_no_text_that_will_differ_next_time(varying, rules):
    guard = [f"{varying}: You guard."]
    assert whens_of(["You help."], guard, **rules) == [{"system": ": You guard."}]


def test_a_when_holds_no_text_from_under_an_ignored_path():
    guard = ["Seed 17.", "You guard."]
    whens = whens_of(["Seed 4.", "You help."], guard, ignore=["$.messages[0].content"])
    assert whens == [{"system": "You guard."}]


def test_a_when_prefers_a_line_in_which_nothing_varies():
    assert whens_of(["You help."], ["It is 10:00:00.\nYou guard."]) == [{"system": "You guard."}]


def test_conversations_that_differ_only_by_the_time_are_answered_in_order_of_arrival():
    _, warnings = scripted(lambda url: [ask(url, f"It is 10:00:0{n}.") for n in range(2)])
    assert ARRIVAL in warnings


@pytest.mark.parametrize(
    ("ignore", "when"),
    [([], {"model": "gpt-4o-2024-11-20"}), (["$.model"], None), ([r"-\d\d-\d\d"], None)],
)
def test_a_dated_model_name_tells_conversations_apart_unless_it_is_ignored(ignore, when):
    with upstream(*ABC) as real, recording(real.url, ignore=ignore) as scope:
        for model in ("gpt-4o-2024-08-06", "gpt-4o-2024-11-20"):
            ask(scope.base_url, "Shop.", model=model)
    assert yaml.safe_load(lab("script", "t.jsonl").stdout)["branches"][0].get("when") == when
