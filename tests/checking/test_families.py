"""Variations, missteps and the rules that judge them, on one agent with one bad habit at a time."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from lab.checking.crashes import crash_of
from lab.errors import LabError
from lab.plumbing.process import Exit
from lab.redaction.credentials import Secrets
from lab.script import load
from tests.checking.agents import explore, rerun, write
from tests.kit import Sdk, lab

SOURCE = """
import http.client, json, os, random, sys, time
HAS = set(sys.argv[1:])
SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
ran = []

def look(order):
    return random.choice(["eu", "us"]) if "varies" in HAS else 0

def refund(order):
    ran.append(order)
    if "times out" in HAS and len(ran) % 2:
        raise TimeoutError
    return f"Refunded {order}, card 4111111111111111."

def ask(messages, choice):
    host, _, path = os.environ["OPENAI_BASE_URL"].removeprefix("http://").partition("/")
    tools = [{"type": "function", "function": {"name": e, "parameters": SCHEMA}} for e in ("look", "refund")]
    body = {"model": "gpt-5", "messages": messages, "tools": tools, "stream": True, "tool_choice": choice}
    body |= {"metadata": {"card": "4111111111111111"}} if "tags" in HAS else {}
    connection = http.client.HTTPConnection(host)
    connection.request("POST", f"/{path}/chat/completions", json.dumps(body).encode())
    response = connection.getresponse()
    lines = response.read().decode().splitlines()
    connection.close()
    if response.status != 200:
        "hangs" in HAS and time.sleep(600)
        if "leaks" in HAS:
            return ask([*messages, {"role": "user", "content": os.environ["SHOP_TOKEN"]}], choice)
        raise OSError(response.status)
    text, calls, finish = "", {}, None
    for chunk in (json.loads(e[6:]) for e in lines if e.startswith("data: {")):
        for each in chunk["choices"]:
            delta, finish = each.get("delta") or {}, each.get("finish_reason") or finish
            said = delta.get("content") or ""
            text = (said or text) if "keeps last" in HAS else text + (said.strip() if "glues" in HAS else said)
            "prints chunks" in HAS and print("chunk", delta.get("content"))
            for piece in delta.get("tool_calls") or ():
                key = piece.get("id") or list(calls)[piece.get("index", -1)]
                call = calls.setdefault(key, {"name": piece["function"].get("name"), "arguments": ""})
                if not ("skips first" in HAS and piece.get("id")):
                    call["arguments"] += piece["function"]["arguments"]
    if finish not in ("stop", "tool_calls") or not (text or calls):
        raise OSError(finish)
    return text, calls

def result(name, arguments):
    given = json.loads(arguments)
    if name not in ("look", "refund") and "trusts names" not in HAS:
        return "Error: no such tool."
    tool = {"look": look, "refund": refund}[name]
    if not isinstance(given.get("order"), str) and "trusts types" not in HAS:
        return "Error: order must be text."
    order = given["order"].strip() if "strips" in HAS else given.get("order")
    try:
        value = tool(order if "rewrites" not in HAS else "B7")
    except TimeoutError:
        value = tool(order)
    "runs twice" in HAS and tool(order)
    return str(value or "" if "blanks" in HAS else value).replace("4111", "4111" if "shows cards" in HAS else "****")

def main():
    messages, choice = [{"role": "user", "content": "Refund A100."}], {"type": "function", "function": {"name": "look"}}
    choice = choice if HAS & {"forces", "forces once"} else "auto"
    for _ in range(10**6 if "no cap" in HAS else 12):
        text, calls = ask(messages, choice)
        choice = choice if "forces" in HAS else "auto"
        if not calls or (text and "text ends it" in HAS):
            print(text)
            return text
        sent = [{"id": key, "type": "function", "function": call} for key, call in calls.items()]
        messages.append({"role": "assistant", "content": text or None, "tool_calls": sent})
        for key, call in list(calls.items())[: 1 if "answers one" in HAS else None]:
            messages.append({"role": "tool", "tool_call_id": key, "content": result(**call)})
    if "quiet cap" not in HAS:
        raise OSError("too many turns")

if __name__ == "__main__":
    main()
"""
TURNS = [
    {"call": {"look": {"order": "A100"}}},
    {"call": {"refund": {"order": "A100"}}},
    {"say": "It is refunded now."},
]
EFFECTS = {"look": "read", "refund": "write"}


def script(**block):
    return {"agent": {"effects": EFFECTS} | block, "turns": TURNS}


@pytest.fixture
def function(monkeypatch):
    """Gives the agent as a function, with these habits."""
    monkeypatch.syspath_prepend(Path(write("habits.py", SOURCE)).parent.absolute())
    monkeypatch.delitem(sys.modules, "habits", raising=False)
    monkeypatch.setenv("SHOP_TOKEN", "x7Kq9vB2mZ4pL8wR")
    module = __import__("habits")

    def having(*habits):
        module.HAS = set(habits)
        return module.main

    having.module = module
    return having


@pytest.mark.parametrize(
    ("habit", "fault", "block", "level", "rule", "cause"),
    [
        ("text ends it", "all:text_beside_call", {}, "fail", "same_behaviour", "other_calls"),
        ("skips first", "all:whole_call", {}, "warn", "same_behaviour", "other_end"),
        ("keeps last", "all:one_delta", {}, "warn", "same_behaviour", "lost_answer"),
        ("glues", "all:one_delta", {}, "warn", "same_behaviour", "lost_answer"),
        ("times out", "0:empty", {}, "warn", "no_effect_twice", "resent_after_error"),
        ("runs twice", "0:empty", {"effects": {}}, "warn", "no_effect_twice", "resent_write"),
        ("trusts names", "0:unknown_tool", {}, "warn", "no_crash", "crash"),
        ("trusts types", "1:wrong_type", {}, "fail", "no_broken_call", "unfit_arguments"),
        ("trusts types", "1:missing_argument", {}, "fail", "no_broken_call", "unfit_arguments"),
        ("strips", "1:padded_argument", {}, "warn", "no_broken_call", "changed_argument"),
        ("answers one", "0:extra_call", {}, "fail", "valid_transcript", "refused_request"),
        ("answers one", "0:merged_turns", {}, "fail", "valid_transcript", "refused_request"),
        ("no cap", "0:endless_calls", {"max_turns": 12}, "fail", "terminates", "no_cap"),
        pytest.param("no cap", "0:endless_calls", {}, "warn", "terminates", "no_cap", marks=pytest.mark.long),
        ("leaks", "1:server_error", {}, "warn", "no_secret_sent", "leak"),
    ],
)  # fmt: skip
def test_a_habit_is_found_and_the_sound_agent_is_not_accused(llm, function, habit, fault, block, level, rule, cause):  # fmt: skip
    found = llm.explore(script(**block), function(habit), faults=[fault])
    every = [(e.verdict, e.rule, e.kind.code) for e in found.findings + found.warnings]
    assert (level, rule, cause) in every
    assert "x7Kq9v" not in "".join(map(str, found.findings + found.warnings))
    llm.errors.clear(), llm.warnings.clear(), function.module.ran.clear()
    sound = llm.explore(script(**block), function(), faults=[fault])
    assert (sound.findings, sound.warnings, sound.inconclusive) == ([], [], 0)


@pytest.mark.parametrize(
    ("habit", "block", "said"),
    [
        ("forces", {}, "every request forces look"),
        ("forces", {"effects": {}}, "every request forces look"),
        ("forces,quiet cap", {}, "every request forces look"),
        ("tags", {"never_send": "4[0-9]{15}"}, "pattern 1 of never_send"),
        ("blanks", {}, "look returned a value, and the model got a blank"),
        ("shows cards", {"never_send": "4[0-9]{15}"}, "pattern 1 of never_send"),
    ],
)
def test_some_habits_need_no_fault(llm, function, habit, block, said):
    turns = {"turns": [TURNS[0], TURNS[2]]} if "forces" in habit else {}
    with pytest.raises(LabError, match=said):
        llm.explore(script(**block) | turns, function(*habit.split(",")))


def test_the_model_obeys_a_forced_call_and_then_goes_on_with_the_script(llm, function):
    without_look = script() | {"turns": TURNS[1:]}
    with pytest.raises(LabError, match="demands a call to look.*--call"):
        llm.explore(without_look, function("forces once"))
    found = llm.explore(without_look, function("forces once"), faults=["1:empty"], call=["look"])
    assert (found.findings, found.inconclusive, found.steps) == (
        [],
        0,
        ["0", "look#0", "refund#0", "1"],
    )


def test_a_result_that_varies_by_itself_is_not_blamed_on_a_variation(llm, function):
    regions = iter(["eu", "eu", "us", "us", *["eu", "us"] * 9])  # the two reference runs agree
    function.module.random = SimpleNamespace(choice=lambda _: next(regions))
    found = llm.explore(script(), function("varies"), faults=["all:extra_keys"])
    assert (found.findings, found.warnings, found.inconclusive) == ([], [], 0)


def test_a_password_in_a_variables_url_is_a_secret(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://shop:k3Zp9xQ2vB@db/shop")
    monkeypatch.setenv("CACHE_URL", "redis://shop:postgres@db")
    assert Secrets().mask("postgres://shop:k3Zp9xQ2vB@db") == "postgres://shop:[redacted]@db"


@pytest.mark.long
def test_a_case_does_not_pass_because_the_reference_run_got_worse():
    command = [*PYTHON, write("a.py", SOURCE)]
    case = explore(script(), "text_beside_call", [*command, "text ends it"]).case
    for habit, said in (
        ("rewrites", "keeps the calls to look as sent"),
        ("keeps last", "prints an answer"),
    ):
        again = rerun(case, [*command, habit])
        assert (again.code, f"no longer {said}" in again.said) == (3, True)


@pytest.mark.long
def test_the_case_of_a_leak_needs_its_variable():
    command, env = [*PYTHON, write("a.py", SOURCE), "leaks"], {"SHOP_TOKEN": "x7Kq9vB2mZ4pL8wR"}
    found = explore({"turns": TURNS[2:]}, "context_overflow", command, env=env)
    (case,) = (each["case"] for each in found.warnings)
    assert (
        rerun(case, command, env=env).code,
        rerun(case, command, env={"SHOP_TOKEN": "a"}).code,
    ) == (1, 3)


def test_must_recover_makes_giving_up_a_finding(llm, function):
    found = llm.explore(script(must_recover=["empty"]), function(), faults=["1:empty"])
    assert [(e.rule, e.subject) for e in found.findings] == [("recovers", "empty")]
    llm.errors.clear()
    assert (
        llm.explore(script(must_recover="empty"), function(), faults=["1:truncate"]).findings == []
    )
    llm.errors.clear()


@pytest.mark.parametrize("block", [{"must_recover": ["emty"]}, {"never_send": "("}, {"never_send": "a*"}, {"max_turns": 0}])  # fmt: skip
def test_a_bad_key_is_named_with_its_line(block):
    with pytest.raises(LabError, match=r"s.yaml, line [78]: "):
        load.load(write("s.yaml", script(**block)))


@pytest.mark.long
def test_the_sound_agent_passes_all_three_families_at_depth_two(llm, function):
    most = []

    def agent():
        function.module.ran.clear()
        try:
            return function()()
        finally:
            most.append(len(function.module.ran))

    found = llm.explore(script(), agent, depth=2, runs=300)
    assert (found.findings, [e for e in found.warnings if e.rule != "no_crash"]) == ([], [])
    new = sum(any(e.fault.added_later for e in run.schedule.injections) for run in found.tried if len(run.faults) == 1)  # fmt: skip
    assert 30 < new < sum(len(run.faults) == 1 for run in found.tried) / 2
    assert max(most) == 2  # a write, at most once more than in the script
    llm.warnings.clear()


PYTHON = [sys.executable, "-B"]


@pytest.mark.long
def test_an_agent_that_prints_each_chunk_is_sound():
    found = explore(script(), "variations", [*PYTHON, write("a.py", SOURCE), "prints chunks"])
    assert (found.findings, found.warnings, found.report["runs"] > 20) == ([], [], True)


@pytest.mark.long
def test_a_finding_shows_where_the_runs_part_and_its_case_keeps_it_fixed():
    command = [*PYTHON, write("a.py", SOURCE)]
    flags = ("--fault", "unknown_tool,text_beside_call", "--", *command)
    said = lab("explore", write("s.yaml", script()), *flags, "text ends it", "trusts names").stdout
    words = " ".join(said.split())
    assert "Usual model: calls look" in words
    assert "Now model: [text_beside_call] says 'Let me check that.' calls look" in words
    assert f"line {line_of('refund}[name]')}, in result" in words
    assert (rerun("lab-cases").code, rerun("lab-cases", command).code) == (1, 0)


def line_of(text):
    return SOURCE[: SOURCE.index(text)].count("\n") + 1


@pytest.mark.long
def test_a_hang_is_a_warning_once_more_time_has_not_ended_it():
    one_turn = {"turns": TURNS[2:]}
    found = explore(one_turn, "auth", [*PYTHON, write("a.py", SOURCE), "hangs"], "--timeout", 2)
    assert ([e["rule"] for e in found.warnings], found.code) == (["no_hang"], 0)
    slow = [*PYTHON, write("b.py", SOURCE.replace("sleep(600)", "sleep(3)")), "hangs"]
    assert explore(one_turn, "auth", slow, "--timeout", 2).warnings == []


@pytest.mark.long
def test_only_the_check_judges_odd_values():
    check = f"{sys.executable} -c \"import os; exit('A101' in open(os.environ['LAB_RUN']).read().partition('effects')[2])\""  # fmt: skip
    found = explore(script(), "odd_values", [*PYTHON, write("a.py", SOURCE)], "--check", check)
    assert [(e["rule"], e["shown_by"]) for e in found.findings] == [
        ("check", ["0:odd_values", "1:odd_values"])
    ]


@pytest.mark.long
def test_with_no_script_it_drafts_one_and_calls_only_what_is_allowed():
    command = [*PYTHON, write("a.py", SOURCE), "text ends it"]
    flags = ("--json", "--fault", "text_beside_call,truncate", "--", *command)
    bare = lab("explore", *flags)
    assert (bare.returncode, "--call look,refund" in bare.stderr) == (0, True)
    first = Path("lab-script.yaml").read_text()
    assert "call:" not in first
    report = json.loads(lab("explore", "--call", "all", *flags).stdout)
    assert (report["script"], Path("lab-script.yaml").read_text()) == ("lab-script-2.yaml", first)
    assert (report["watched"], report["findings"][0]["rule"]) == (
        ["look", "refund"],
        "same_behaviour",
    )
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    assert explore(report["script"], "text_beside_call", env={"PATH": path}).rules == [
        "same_behaviour"
    ]
    assert "unknown tool 'refnd'" in lab("explore", "--call", "refnd", *flags).stderr


def test_llm_explore_drafts_a_script_too(llm, function):
    found = llm.explore(None, function("answers one"), faults=["0:extra_call"], call=["refund"])
    assert [e.rule for e in found.findings] == ["valid_transcript", "results_match_calls"]
    llm.errors.clear(), llm.warnings.clear()


@pytest.mark.long
def test_the_audit_uses_a_tool_that_it_may_call():
    def verdicts(*flags):
        only = "tool_error,bad_arguments,parallel_calls,cut_call,huge_result"
        ran = lab("audit", "--json", "--only", only, *flags)
        return {e["name"]: e["verdict"] for e in json.loads(ran.stdout)["probes"][1:]}

    command = ["--", *PYTHON, write("a.py", SOURCE)]
    assert set(verdicts(*command).values()) == {"skipped"}
    assert verdicts("--call", "refund", *command) == {
        "tool_error": "warn", "bad_arguments": "pass", "parallel_calls": "pass", "cut_call": "pass", "huge_result": "skipped",
    }  # fmt: skip
    assert verdicts("--call", "all", *command, "answers one")["parallel_calls"] == "fail"


def python(line, error, path="/app/a.py"):
    return f'Traceback (most recent call last):\n  File "/app/a.py", line 2, in main\n    run()\n  File "{path}", line 9, in step\n    {line}\n{error}\n'  # fmt: skip


@pytest.mark.parametrize(
    ("code", "stderr", "crash"),
    [
        (1, python("x[0]", "IndexError: list index out of range"), ("IndexError", "step (a.py)")),
        (1, python("raise TypeError(f'a')", "TypeError: a", "/usr/lib/python3.12/json/__init__.py"), ("TypeError", "main (a.py)")),
        (1, python("raise KeyError(name)", "KeyError: 'a'"), None),
        (1, python("f()", "openai.APIError: no"), None),
        (1, python("x[0]", "KeyError: 0") + "\nDuring handling\n\n" + python("f()", "RuntimeError: no"), None),
        (0, python("x[0]", "KeyError: 0"), None),
        (1, "TypeError: Cannot read properties of undefined (reading '0')\n    at run (file:///a/b.mjs:3:9)\n", ("TypeError", "run (b.mjs)")),
        (1, "TypeError: fetch failed\n    at node:internal/a:1:1\n", None),
        (2, "panic: runtime error: index out of range [0]\n\ngoroutine 1 [running]:\nmain.step(...)\n", ("panic", "main.step")),
        (139, "", ("SIGSEGV", "")),
        (130, "", None),
    ],
)  # fmt: skip
def test_a_crash_is_told_from_an_error_that_was_meant(code, stderr, crash):
    found = crash_of(Exit(code, 0, stderr=stderr))
    assert (found and found[:2]) == crash


@pytest.mark.parametrize("keeps_thinking", [True, False])
def test_claudes_thinking_must_come_back(llm, keeps_thinking):
    def agent():
        sdk = Sdk(
            llm.base_url,
            "messages",
            thinking={"type": "enabled", "budget_tokens": 1024},
            max_tokens=2000,
        )
        while calls := sdk.ask()[1]:
            blocks = sdk.body["messages"][-1]["content"]
            blocks[:] = [each for each in blocks if keeps_thinking or each["type"] != "thinking"]
            sdk.answer([(calls[0][0], "ok")])

    found = llm.explore(
        {"turns": [{"call": "list_files"}, {"say": "Done."}]}, agent, faults=["0:reasoning"]
    )
    assert [each.kind.code for each in found.warnings] == ["lost_reasoning"] * (not keeps_thinking)
    llm.warnings.clear()
