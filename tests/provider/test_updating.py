"""Replays of a program that has changed: every difference, `--update`, and faults laid over."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from lab.provider.proxied import Proxied
from lab.provider.replayed import ReplayOptions
from lab.provider.scope import Scope, Tracing
from lab.script import load
from lab.trace.format import files
from tests.kit import AGENT, DIALECTS, PLAN_ANSWER, ROOT, SCHEMA, USER, Sdk, chat, lab, post, said
from tests.upstream import recording, replaying, run_pytest, saying, served, upstream

TRACE = Path("t.jsonl")
PROGRAM = """
import json, os, sys, urllib.request

def main(changed):
    names = ["list_files", "read_file"]
    names[1:1] = ["refund"] * changed
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    system = "Be brief.\\n" + ("Be kind." if changed else "Be exact.")
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Go."}]
    while True:
        body = json.dumps({"model": "gpt-4o", "messages": messages, "tools": tools}).encode()
        with urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body) as r:
            messages.append(json.load(r)["choices"][0]["message"])
        for call in messages[-1].get("tool_calls") or sys.exit():
            text = "new text" if changed and call["function"]["name"] == "read_file" else "text"
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})

if __name__ == "__main__":
    main("changed" in sys.argv)
"""
BEFORE = ["--", *AGENT[:2], "program.py"]
AFTER = [*BEFORE, "changed"]
CHANGES = ["the system prompt changed", "the tool refund was added", "a tool's result changed"]


@pytest.fixture
def commit():
    """A recording, and a program that has since had three changes. Gives the recording's bytes."""
    Path("program.py").write_text(PROGRAM)
    assert lab("exec", "plan", "--trace", TRACE, *BEFORE).returncode == 0
    return TRACE.read_bytes()


def counts(text):
    return [text.count(change) for change in CHANGES]


def updating(url=None, **rules):
    tracing, options = Tracing(file=TRACE, **rules), ReplayOptions(updates=True)
    return served(Scope.of_recording(TRACE, tracing, options, Proxied([url]) if url else None))


def record(*texts, replies="ABCD", redact=(), **more):
    """One request for each text, each with a reply of its own. Gives the recording's bytes."""
    with upstream(*map(saying, replies)) as real, recording(real.url, redact=redact) as scope:
        for text in texts:
            ask(scope, text, **more)
    return TRACE.read_bytes()


def ask(scope, text, **more):
    reply = chat(scope.base_url, said(text, "user"), **more)
    return reply.message["content"] if reply.status == 200 else reply.error["message"]


def tools(*names):
    return [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in names]


def test_a_miss_names_all_that_differs_in_the_request(commit):
    ran = lab("replay", TRACE, *AFTER)
    assert (ran.returncode, counts(ran.stderr)) == (1, [1, 1, 0])
    assert "- Be exact.\n  + Be kind." in ran.stderr and "read_file" not in ran.stderr


def test_keep_going_shows_each_change_of_a_commit_once_and_still_fails(commit):
    ran = lab("replay", TRACE, "--keep-going", *AFTER)
    assert (ran.returncode, counts(ran.stderr), TRACE.read_bytes()) == (1, [1, 1, 1], commit)


def test_diff_shows_each_change_of_a_commit_once(commit):
    lab("exec", "plan", "--trace", "new.jsonl", *AFTER)
    ran = lab("diff", TRACE, "new.jsonl")
    assert (ran.returncode, counts(ran.stdout)) == (1, [1, 1, 1])
    assert "the response" not in ran.stdout


def test_update_accepts_a_commit_and_keeps_the_replies_and_the_bill(commit):
    bill = files.read(TRACE).bill()
    ran = lab("replay", TRACE, "--update", *AFTER)
    assert (ran.returncode, counts(ran.stderr)) == (0, [1, 1, 1])
    assert files.read(TRACE).header.edited and files.read(TRACE).bill() == bill
    assert [lab("replay", TRACE, *each).returncode for each in (AFTER, BEFORE)] == [0, 1]
    assert not list(Path().glob("*.partial"))


def test_update_leaves_the_trace_of_an_unchanged_or_failing_program(commit):
    assert lab("replay", TRACE, "--update", *BEFORE).returncode == 0
    failing = ["--", "sh", "-c", f"{shlex.join(AFTER[1:])}; exit 3"]
    assert lab("replay", TRACE, "--update", *failing).returncode == 3
    assert TRACE.read_bytes() == commit


@pytest.mark.long
def test_lab_update_writes_only_the_recordings_of_tests_that_pass(commit, tmp_path):
    for name in ("failing", "faulted"):
        shutil.copy(TRACE, f"{name}.jsonl")
    Path("test_it.py").write_text(
        "import program, pytest\n"
        "@pytest.mark.parametrize('name', ['t', 'failing', 'faulted'])\n"
        "def test_it(llm, name):\n"
        "    llm.replay(f'{name}.jsonl', faults=['0:no_usage'] * (name == 'faulted'))\n"
        "    pytest.raises(SystemExit, program.main, name != 'faulted')\n"
        "    assert name != 'failing'\n"
    )
    ran = run_pytest(tmp_path, "--lab-update", "--tb=no")
    assert "1 failed, 2 passed" in ran.stdout and min(counts(ran.stdout)) >= 1
    assert "test_it[t]: updated t.jsonl" in ran.stdout
    assert Path("failing.jsonl").read_bytes() == Path("faulted.jsonl").read_bytes() == commit
    assert lab("replay", TRACE, *AFTER).returncode == 0


def test_a_released_trace_is_updated_to_one_that_replays():
    shutil.copy(ROOT / "tests/stored/format-1/traces/record-chat-plain.jsonl", TRACE)
    bodies = [each.body | {"seed": 1} for each in files.read(TRACE).exchanges.values()]
    for opened in (updating, replaying):
        with opened() as scope:
            for body in bodies:
                chat(scope.base_url, **body)
        assert not scope.verdict.problems


def test_workers_whose_template_changed_keep_their_own_replies_in_any_order(llm):
    record(*(f"Summarise order {n}." for n in (1, 2, 3)))
    llm.script({"turns": [{"say": "A"}]}, trace="n")
    for n in "321":
        ask(llm, f"Sum up order {n}!")
    assert "- Summarise order 1.\n  + Sum up order 1!" in lab("diff", TRACE, "n").stdout
    with updating() as scope:
        assert [ask(scope, f"Please sum up order {n}.") for n in (3, 1, 2)] == ["C", "A", "B"]


FORM = {"type": "json_schema", "json_schema": {"name": "Safe", "schema": {}}}
GOING_ON = [said("one", "user"), said("A"), said("two", "user")]
OUT_OF_LINE = {
    "more than was recorded": [{}, {}, {}],
    "stopped early": [{"seed": 1}],
    "another schema": [{}, {"response_format": FORM}],
    "another form": [{}, {"stream": True}],
    "demands a call": [{}, {"tools": tools("f"), "tool_choice": "required"}],
    "another kind of message": [{}, {"messages": [said("two", "system")]}],
    "goes on from another reply": [{"messages": [said("uno", "user")]}, {"messages": GOING_ON}],
}


@pytest.mark.parametrize("cause", OUT_OF_LINE)
def test_update_is_refused_when_the_turns_no_longer_line_up(cause):
    with upstream(saying("A"), saying("B")) as real, recording(real.url) as scope:
        ask(scope, "one"), ask(scope, "two")
    trace = files.read(TRACE)
    if cause == "goes on from another reply":  # both were asked for at once
        first, answer, second, last = trace.events[1:]
        answer.seq, second.seq, last.request = 3, 2, 2
        TRACE.write_bytes(b"".join(map(files.line, [trace.header, first, second, answer, last])))
    before = TRACE.read_bytes()
    with updating() as scope:
        for text, more in zip(["one", "two", "three"], OUT_OF_LINE[cause], strict=False):
            chat(scope.base_url, said(text, "user"), **more)
    assert cause in scope.verdict.problems[0]
    assert TRACE.read_bytes() == before and not list(Path().glob("*.partial"))


@pytest.mark.parametrize(
    ("offered", "cause"),
    [
        (tools("read_file"), "list_files, which is no longer offered"),
        (
            [
                {
                    "type": "function",
                    "function": {"name": "list_files", "parameters": {"required": ["in"]}},
                }
            ],
            "'in' is a required property",
        ),
    ],
)
def test_update_is_refused_when_a_recorded_call_could_no_longer_be_made(commit, offered, cause):
    with updating() as scope:
        assert cause in ask(scope, "Go.", tools=offered)
    assert TRACE.read_bytes() == commit


def test_update_does_not_give_the_old_vectors_for_a_new_text(llm):
    llm.script({"turns": [{"say": "A", "optional": True}]}, trace=TRACE)
    body = {"model": "text-embedding-3-small", "input": "apples"}
    post(llm.base_url, body, "embeddings")
    with updating() as scope:
        refused = post(scope.base_url, body | {"input": "pears"}, "embeddings")
    assert "only a model's reply can be kept" in refused.error["message"]


@pytest.mark.parametrize("name", ["chat", "responses", "messages", "gemini", "converse"])
def test_a_changed_result_is_named_and_accepted_in_every_dialect(llm, name):
    stored = ROOT / "tests" / "stored" / "format-2"
    shutil.copy(stored / f"{name}.jsonl", TRACE)

    def run(url):
        for sent in json.loads((stored / "traces.json").read_text())[name]["requests"]:
            body = sent["body"].replace('"ok"', '"fine"').encode()
            assert post(url.removesuffix("/v1"), body, sent["path"]).status == sent["status"]

    with updating() as scope:
        run(scope.base_url)
    assert counts("".join(scope.warnings)) == [0, 0, 1]
    llm.replay(TRACE)
    run(llm.base_url)
    assert ["fine" in call.result for call in llm.calls] == [True]


def test_an_example_may_change_in_the_first_request_of_a_later_conversation():
    def run(scope, example):
        ask(scope, "one")
        return chat(scope.base_url, USER, said(example), USER).status

    with upstream(saying("A"), saying("B")) as real, recording(real.url) as scope:
        run(scope, "An example.")
    with updating() as scope:
        assert run(scope, "A better example.") == 200


def test_with_an_upstream_only_what_changed_is_asked_for(commit):
    with upstream(saying("Anew.")) as real:
        Path("program.py").write_text(PROGRAM.replace("changed and call", "call"))
        ran = lab("replay", TRACE, "--update", "--upstream", real.url, *BEFORE)
    assert ran.returncode == 0 and counts(ran.stderr) == [0, 0, 1]
    assert [len(json.loads(each.data)["messages"]) for each in real.seen] == [6]
    trace = files.read(TRACE)
    assert [each.parsed.reply.text for each in trace.exchanges.values()][2:] == ["Anew."]
    assert not trace.header.edited and lab("replay", TRACE, *BEFORE).returncode == 0


@pytest.mark.parametrize("has_upstream", [False, True])
def test_update_never_writes_a_secret_that_was_masked(has_upstream):
    before = record("The password is hunter2.", redact=["hunter2"])
    with upstream() as real, updating(real.url if has_upstream else None) as scope:
        assert "--redact" in ask(scope, "Hello. The password is hunter2.")
    assert [each.read_bytes() for each in Path().iterdir()] == [before]


def test_a_new_request_with_no_secret_goes_upstream_beside_one_that_had_one():
    record("The password is hunter2.", redact=["hunter2"])
    with upstream() as real, updating(real.url) as scope:
        assert ask(scope, "Something else.") == "Hello."


UUIDS = ["0b9c1f0e-5d0a-4c57-9f0e-3c1d2e4f5a6b", "7e2d3c4b-1a09-4f8e-8d7c-6b5a49382716"]
VARYING = {
    "a time": [("At 2026-01-01T10:00:00Z.", {}), ("At 2026-02-02T11:00:00Z.", {})],
    "a serial": [("Do job-1f3a9.", {}), ("Do job-77c01.", {})],
    "a time and an id": [(f"2026-01-0{n}: {UUIDS[n - 1]}", {}) for n in (1, 2)],
    "a field": [("Go.", {"user": name}) for name in "ab"],
    "a key with a dot": [("Go.", {"metadata": {"run.id": name}}) for name in "ab"],
}


@pytest.mark.parametrize("what", VARYING)
def test_the_advised_ignore_rules_make_the_replay_pass(what):
    (old, was), (new, now) = VARYING[what]
    record(old, **was)
    with replaying() as scope:
        advice = ask(scope, new, **now).partition("on every run: ")[2].partition(" (")[0]
    with replaying(ignore=shlex.split(advice)[1::2]) as scope:
        assert ask(scope, new, **now) == "A"


def test_no_ignore_rule_is_advised_for_a_real_change():
    record("On 2026-01-01, refund.")
    with replaying() as scope:
        assert "--ignore" not in ask(scope, "On 2026-01-02, never refund.", temperature=1)


@pytest.mark.parametrize(
    ("names", "headlines"),
    [
        ("axbc", ["the tool x was added"]),
        ("ac", ["the tool b was removed"]),
        ("cab", ["$.tools changed its order"]),
        ("bcxa", ["the tool x was added", "the tool a was moved"]),
    ],
)
def test_a_change_to_the_tools_is_named_for_what_it_is(names, headlines):
    record("Go.", tools=tools(*"abc"))
    with replaying() as scope:
        message = ask(scope, "Go.", tools=tools(*names))
    assert all(each in message for each in headlines)
    assert message.count("\n  + ") == len(headlines)


def test_diff_shows_a_change_in_reasoning():
    for name in "ab":
        Path("s.yaml").write_text(f"turns: [{{think: plan {name}, say: Done.}}]")
        lab("exec", "s.yaml", "--trace", name, "--", *AGENT)
    assert "- plan a\n  + plan b" in lab("diff", "a", "b").stdout


def plan(llm, dialect="chat", stream=False):
    llm.script("plan", trace=TRACE)
    assert Sdk(llm.base_url, dialect, stream).finish("errors.log") == PLAN_ANSWER


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_recorded_reply_follows_the_faults_that_are_laid_over_it(llm, dialect, stream):
    plan(llm, dialect, stream)
    llm.replay(TRACE, faults=["1:{rate_limit: {retry_after: 0.001, times: 2}}"])
    assert Sdk(llm.base_url, dialect, stream, retries=2).finish("errors.log") == PLAN_ANSWER
    assert (len(llm.requests), llm.trace.count("turn 1: 429")) == (5, 2)


def test_a_fault_that_a_recording_has_no_turn_for_is_refused(commit):
    ran = lab("replay", TRACE, "--fault", "3:rate_limit", *BEFORE)
    assert ran.returncode == 2 and "has the turns 0 to 2" in ran.stderr


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("0:auth", 0, ""),
        ("0:refusal", 0, "warning: t.jsonl: the agent stopped early"),
        ("0:{status: {code: 400}}", 1, "error: t.jsonl: the agent stopped early"),
    ],
)
def test_an_agent_may_give_up_only_at_a_fault_that_no_retry_is_sure_to_pass(fault, code, words):
    lab("exec", "plan", "--trace", TRACE, "--", *AGENT)
    ran = lab("replay", TRACE, "--fault", fault, "--", *AGENT, "swallow", "empty_reply")
    assert ran.returncode == code and words in ran.stderr
    assert words or "stopped early" not in ran.stderr


def test_a_reply_with_a_quirk_is_not_given_again_for_the_next_request_like_it(llm):
    record("Toss a coin.", "Toss a coin.")
    llm.replay(TRACE, faults=["0:no_usage"])
    assert [ask(llm, "Toss a coin.") for _ in "AB"] == ["A", "B"]
    assert llm.bill.usd == files.read(TRACE).bill().usd


def test_a_quirk_that_lasts_does_not_excuse_an_agent_that_stops_early():
    record("one", "two")
    options = ReplayOptions(schedule=load.schedule(["all:{no_usage: {times: always}}"]))
    with served(Scope.of_recording(TRACE, options=options)) as scope:
        ask(scope, "one")
    assert "stopped early" in scope.verdict.problems[0]
