"""Scripts for several agents: named branches, order of arrival, and callers that run at once."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from lab import LabError, serve
from tests.kit import AGENT, DIALECTS, SCHEMA, Sdk, chat, lab, post, said

GUARD = {
    "name": "guard",
    "when": {"schema": "Safe"},
    "order": "arrival",
    "turns": [{"say": {"safe": True}}, {"say": {"safe": False}}],
}
APP = {"branches": [GUARD], "turns": [{"say": "Hello."}]}
SOON = "{rate_limit: {retry_after: 0.001}}"


def asking_for(name, dialect="chat"):
    schema = {"title": name, "type": "object", "properties": {"safe": {"type": "boolean"}}}
    form = {"name": name, "schema": schema}
    return {
        "chat": {"response_format": {"type": "json_schema", "json_schema": form}},
        "responses": {"text": {"format": {"type": "json_schema", **form}}},
        "messages": {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
    }[dialect]


def guard(llm, text="Is this safe?"):
    return chat(llm.base_url, said(text, "user"), **asking_for("Safe"))


def attempt(llm, text, retries=None):
    headers = {} if retries is None else {"x-stainless-retry-count": str(retries)}
    body = {"model": "gpt-4o", "messages": [said(text, "user")]}
    return post(llm.base_url, body, headers=headers).status


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_guardrail_with_no_history_gets_its_second_answer(llm, dialect):
    llm.script(APP, strict=True)
    names = ["Safe", "SafeEnough", "Safe"]
    answers = [Sdk(llm.base_url, dialect, **asking_for(name, dialect)).finish() for name in names]
    assert answers == ['{"safe":true}', "Hello.", '{"safe":false}']


@pytest.mark.parametrize("on", ["branch", "step"])
def test_an_answer_for_a_schema_goes_through_the_tool_that_is_forced(llm, on):
    step, when = {"say": {"path": "a"}}, {"when": {"schema": "Safe"}}
    branch = {"branches": [when | {"turns": [step]}]}
    llm.script(branch if on == "branch" else {"turns": [step | when]}, strict=True)
    tools = [{"name": name, "input_schema": SCHEMA} for name in ("final_answer", "Safe")]
    sdk = Sdk(llm.base_url, "messages", tools=tools, tool_choice={"type": "tool", "name": "Safe"})
    assert [call[1:] for call in sdk.ask()[1]] == [("Safe", {"path": "a"})]


def test_a_fault_on_a_named_branch_meets_that_turn_alone_and_uses_up_no_answer(llm):
    llm.script(APP, faults=["guard/1:rate_limit", "0:server_error"], strict=True)
    replies = [guard(llm), chat(llm.base_url), chat(llm.base_url), guard(llm), guard(llm)]
    assert [each.status for each in replies] == [200, 500, 200, 429, 200]
    assert replies[-1].message["content"] == '{"safe":false}'


@pytest.mark.parametrize(
    ("fault", "words"),
    [("gaurd/1:rate_limit", "'guard'"), ("guard/2:rate_limit", "the turns are 0 to 1")],
)
def test_a_fault_on_a_place_that_the_script_lacks_is_refused(fault, words):
    with pytest.raises(LabError, match=words), serve(APP, faults=[fault]):
        pass


def test_a_skipped_guardrail_and_its_fault_fail_a_strict_run_by_name(tmp_path):
    (tmp_path / "app.yaml").write_text(
        "branches: [{name: guard, when: {schema: Safe}, turns: [{say: a, repeat: 2}]}]\n"
        "turns: [{say: Hello.}]"
    )
    ran = lab("exec", "app.yaml", "--strict", "--fault", "guard/1:rate_limit", "--", *AGENT)
    assert ran.returncode == 1
    assert "branch 'guard' was never played" in ran.stderr
    assert "guard/1: the fault rate_limit never fired" in ran.stderr


def test_a_branch_that_runs_out_is_named(llm):
    llm.script({"branches": [GUARD]})
    assert [guard(llm).status for _ in range(3)] == [200, 200, 400]
    assert "branch 'guard', turn 2: the script ends after turn 1" in llm.errors.pop()


@pytest.mark.parametrize("when", [{"user": "job"}, {"user": {"regex": "j.b"}}])
@pytest.mark.parametrize("jobs", [["job"] * 8, [f"job {n}" for n in range(8)]])
def test_parallel_callers_get_each_answer_once_and_need_only_one_retry(llm, when, jobs):
    turns = [{"say": str(n)} for n in range(8)]
    script = {"branches": [{"when": when, "order": "arrival", "turns": turns}]}
    llm.script(script, faults=[f"all:{SOON}"], strict=True)
    sdks = [Sdk(llm.base_url, "chat", retries=1, messages=[said(job, "user")]) for job in jobs]
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(Sdk.finish, sdks)) == list("01234567")


def test_a_retry_known_by_its_body_does_not_meet_the_fault_again(llm):
    llm.script({"turns": [{"say": "Hello.", "faults": ["rate_limit"]}]})
    assert [attempt(llm, text) for text in "aba"] == [429, 200, 200]


def test_a_retry_known_by_its_header_does_not_meet_the_fault_again(llm):
    llm.script({"turns": [{"say": "Hello.", "faults": ["rate_limit"]}]})
    assert [attempt(llm, "a", retries) for retries in (0, 0, 1)] == [429, 200, 200]


def test_a_retry_does_not_fall_back_to_where_another_caller_with_its_body_stands(llm):
    llm.script({"turns": [{"say": "Hello.", "faults": ["rate_limit", "server_error"]}]})
    first = [attempt(llm, "a", retries) for retries in (0, 1)]
    others = [attempt(llm, "a", 0) for _ in range(2)]
    assert (first, others, attempt(llm, "a", 2)) == ([429, 500], [200, 429], 200)


def test_by_model_bills_each_request_at_its_own_models_price(llm):
    usage = {"input": 1_000_000, "output": 0}
    llm.script({"prices": "by_model", "turns": [{"say": "Hello.", "usage": usage}]})
    for model in ("gpt-4o-mini", "gpt-4o"):
        chat(llm.base_url, model=model)
    assert (float(llm.bill.usd), llm.bill.guessed) == (0.15 + 2.5, False)
    chat(llm.base_url, model="our-own")
    assert llm.bill.guessed and "our-own" in llm.warnings.pop()
