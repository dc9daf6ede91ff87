"""`llm.calls` and `llm.transcript`, which follow conversations however they are interleaved."""

import itertools
import re

import pytest

from lab import ToolCall
from tests.kit import DIALECTS, ROOT, USER, Sdk, called, chat, post, result, said

READ = {"turns": [{"call": {"read_file": {"path": "a"}}}, {"say": "Done."}]}
TOOLS = [{"type": "function", "function": {"name": "read_file"}}]
FORM = {"type": "json_schema", "json_schema": {"name": "Safe", "schema": {"type": "object"}}}


def worker(llm, output, task="Go.", **settings):
    """Sends one request each time that it is advanced, and retries what fails."""
    messages = [said(task, "user")]
    while True:
        reply = chat(llm.base_url, *messages, tools=TOOLS, **settings)
        yield
        if reply.status == 200:
            if not (calls := reply.message.get("tool_calls")):
                return
            messages += [reply.message, result(calls[0]["id"], output)]


def stored_worker(llm, output, **kept_in):
    first = post(
        llm.base_url,
        {
            "model": "gpt-4o",
            "input": "Go.",
            "tools": [{"type": "function", "name": "read_file"}],
            **kept_in,
        },
        "responses",
    ).json
    yield
    answer = {"type": "function_call_output", "call_id": first["output"][0]["call_id"]}
    link = kept_in or {"previous_response_id": first["id"]}
    body = {"model": "gpt-4o", "input": [answer | {"output": output}], **link}
    assert post(llm.base_url, body, "responses").status == 200
    yield


def transcripts(llm, workers, script=READ, **options):
    """Those of every order in which two workers can send their first two requests."""
    found = set()
    for order in set(itertools.permutations([0, 0, 1, 1])):
        llm.script(script, **options)
        running = workers()
        for index in order:
            next(running[index], None)
        for each in running:
            list(each)
        found.add(llm.transcript)
    return found


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_calls_have_their_arguments_and_their_own_results(llm, dialect, stream):
    reads = [{"read_file": {"path": path}} for path in "ab"]
    llm.script({"turns": [{"call": reads}, {"call": "list_files"}]})
    sdk = Sdk(llm.base_url, dialect, stream)
    sdk.answer([(each, f"text of {path['path']}") for each, _, path in reversed(sdk.ask()[1])])
    sdk.ask()
    assert llm.calls == [
        ToolCall("read_file", {"path": "a"}, "text of a"),
        ToolCall("read_file", {"path": "b"}, "text of b"),
        ToolCall("list_files", {}, None),
    ]


def test_calls_leave_out_examples_and_replies_that_never_got_through(llm):
    llm.script(READ, faults=["0:server_error"])
    examples = [USER, called("example"), result("example"), USER]
    assert chat(llm.base_url, tools=TOOLS).status == 500
    Sdk(llm.base_url, "chat", messages=examples).finish("")
    assert llm.calls == [ToolCall("read_file", {"path": "a"}, "")]


def test_each_of_many_workers_with_the_same_call_id_keeps_its_own_result(llm):
    llm.script(READ)
    workers = [worker(llm, f"result {n}", f"task {n}") for n in range(60)]
    for each in workers * 2:
        next(each)
    assert [call.result for call in llm.calls] == [f"result {n}" for n in range(60)]
    assert llm.warnings == []  # so many first requests in a row are not one agent that is stuck


@pytest.mark.parametrize("kept_in", [{}, {"conversation": "conv_1"}])
def test_a_result_is_found_where_the_provider_keeps_the_history(llm, kept_in):
    llm.script(READ)
    list(stored_worker(llm, "text of a", **kept_in))
    assert llm.calls == [ToolCall("read_file", {"path": "a"}, "text of a")]
    assert "(it goes on from the stored reply above)\n  result of read_file:" in llm.transcript


@pytest.mark.parametrize(
    "second",
    [{}, {"task": "Stop."}, {"model": "gpt-4o-mini"}, {"seed": 1}, {"response_format": FORM}],
    ids=str,
)
@pytest.mark.parametrize("faults", [[], ["all:server_error"]], ids=str)
def test_the_transcript_is_the_same_under_any_timing(llm, second, faults):
    found = transcripts(llm, lambda: [worker(llm, "a"), worker(llm, "b", **second)], faults=faults)
    assert len(found) == 1 and "fork" not in found.pop()


def test_the_transcript_of_stored_histories_is_the_same_under_any_timing(llm):
    assert len(transcripts(llm, lambda: [stored_worker(llm, output) for output in "ab"])) == 1


def test_a_failure_that_was_not_retried_is_not_hidden_by_another_agent_with_the_same_text(llm):
    llm.script({"turns": [{"say": "Hello."}]}, faults=["0:server_error"])
    chat(llm.base_url, response_format=FORM)
    chat(llm.base_url)
    assert "error 500" in llm.transcript and "| Hello." in llm.transcript


@pytest.mark.parametrize("failures", [1, 2])
def test_a_run_that_starts_over_is_no_retry_of_the_request_that_ended_it(llm, failures):
    first, last = READ["turns"]
    llm.script({"turns": [first, last | {"faults": {"server_error": {"times": failures}}}]})
    for _ in range(failures + 1):
        list(itertools.islice(worker(llm, "a"), 2))
    assert [call.result for call in llm.calls] == ["a"] * (failures + 1)


def test_a_retry_is_not_given_to_an_earlier_run_that_was_left(llm):
    llm.script(READ, faults=["1:server_error"])
    next(worker(llm, "a"))
    list(worker(llm, "a"))
    assert [call.result for call in llm.calls] == [None, "a"]


def test_an_edit_to_one_line_of_a_prompt_changes_one_line_of_the_transcript(llm):
    def lines(rule):
        llm.script(READ)
        system = said(f"Be brief.\n{rule}\nBe kind.", "system")
        Sdk(llm.base_url, "chat", messages=[system, USER]).finish()
        return llm.transcript.split("\n")

    pairs = zip(lines("Refund."), lines("Never refund."), strict=True)
    assert [(a, b) for a, b in pairs if a != b] == [("    | Refund.", "    | Never refund.")]


def test_the_manual_shows_a_real_transcript_and_a_real_mark(llm):
    blocks = re.findall(
        r"(?s)```text\n(.*?)\n```", (ROOT / "docs" / "reference/pytest.md").read_text()
    )
    llm.script({"turns": [{"say": "Paris."}]})
    chat(llm.base_url, said("What is the capital of France?", "user"))
    assert llm.transcript in blocks
    llm.script({"turns": [{"think": "Look it up.", "call": "list_files"}, {"say": "Rain."}]})
    sdk = Sdk(llm.base_url, "messages")
    ((call_id, _, _),) = sdk.ask()[1]
    del sdk.body["messages"][-1]["content"][0]
    sdk.answer([(call_id, "Rain in Oslo")])
    sdk.ask()
    assert llm.trace.split("\n")[2] in blocks
    assert "not sent back" in llm.warnings.pop()
