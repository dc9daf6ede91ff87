import json
import signal
from pathlib import Path

import pytest

import lab
from tests import kit
from tests.kit import AGENT, DIALECTS, Sdk, chat, started

HI, BYE = {"say": "Hi."}, {"say": "Bye."}
READ = {"call": {"read_file": {"path": "a"}}}
TO_BRANCH = {"when": {"user": "timeout"}, "turns": [HI]}
ELSEWHERE = {"when": {"system": "title"}, "turns": [HI]}
OPTIONAL = {"optional": True}
FORCED = {"type": "function", "function": {"name": "list_files"}}


def once(url, **body):
    return kit.post(url, kit.first_request("chat", **body))


def case(name, script, words="", faults=(), **body):
    return pytest.param(script, faults, body, words, id=name)


def turns(*steps, **more):
    return {"turns": list(steps), **more}


# What one request leaves unplayed, or shows to be a reply that no model could give.
GAPS = [
    case(
        "fault-while-all-goes-to-a-branch",
        turns(HI | OPTIONAL, branches=[TO_BRANCH]),
        "turn 0: the fault auth never fired",
        ["0:auth"],
    ),
    case("later-step", turns(HI, BYE | {"when": {"user": "never"}}), "turn 1 was never played"),
    case("main-turns", turns(BYE, branches=[TO_BRANCH]), "turn 0 was never played"),
    case("branch", turns(HI, branches=[ELSEWHERE]), "no request met its `when`"),
    case("rest-of-a-repeat", turns(HI | {"repeat": 2}), "turn 1 was never played"),
    case("no-retry", turns(HI | {"faults": ["server_error"]}), "its reply never got through"),
    case("second-fault", turns(HI | {"faults": ["empty", "refusal"]}), "refusal never fired"),
    case("same-fault-again", turns(HI | {"faults": ["empty", "empty"]}), "empty never fired"),
    case("fault-for-calls", turns(HI), "bad_arguments never fired", ["all:bad_arguments"]),
    case("fault-on-a-function", lambda _: "Hi.", "turn 3: the fault auth never", ["3:auth"]),
    case(
        "fault-of-an-endless-step",
        turns(HI, BYE | {"repeat": "forever", "faults": ["overloaded"]}),
        "turn 1: the fault overloaded never fired",
    ),
    case("schema", turns({"call": {"read_file": {"path": 7}}}), "at $.path, 7 is not of type"),
    case(
        "required-argument",
        turns({"call": "f"}),
        "'city' is a required property",
        tools=[
            {"type": "function", "function": {"name": "f", "parameters": {"required": ["city"]}}}
        ],
    ),
    case("not-offered", turns({"call": "format_disk"}), "calls format_disk, but the agent offers"),
    case("calls-forbidden", turns(READ), "`tool_choice` forbids calls", tool_choice="none"),
    case("call-demanded", turns(HI), "`tool_choice` demands a call", tool_choice="required"),
    case("another-demanded", turns(READ), "`tool_choice` demands list_files", tool_choice=FORCED),
]
WHOLE = [
    case("every-step", turns(READ)),
    case("optional-step", turns(HI, BYE | OPTIONAL)),
    case("optional-step-with-a-fault", turns(HI, BYE | OPTIONAL | {"faults": ["overloaded"]})),
    case("optional-branch", turns(HI, branches=[ELSEWHERE | {"turns": [HI | OPTIONAL]}])),
    case("forever", turns(HI, BYE | {"repeat": "forever"})),
    case("else", turns(HI | {"when": {"user": "never"}, "else": BYE})),
    case("lasting-fault", turns(HI | {"faults": ["auth"]})),
    case("content-fault", turns(HI | {"faults": ["truncate"]})),
    case("fault-that-fired-once", turns(HI | {"faults": [{"empty": {"times": 3}}]})),
    case("broken-on-purpose", turns(READ | {"faults": ["bad_arguments"]})),
    case("demanded-call", turns({"call": "list_files"}), tool_choice=FORCED),
]


@pytest.mark.parametrize(("script", "faults", "body", "words"), GAPS)
def test_a_gap_is_a_warning_and_under_strict_an_error(script, faults, body, words, capsys):
    with lab.serve(script, faults=faults) as llm:
        once(llm.base_url, **body)
    [warning] = llm.warnings
    assert words in warning and f"looplab warning: {warning}" in capsys.readouterr().err
    with pytest.raises(lab.LabError) as error, lab.serve(script, faults=faults, strict=True) as llm:
        once(llm.base_url, **body)
    assert words in str(error.value)


@pytest.mark.parametrize(("script", "faults", "body", "words"), WHOLE)
def test_strict_passes_a_script_of_which_all_that_is_needed_was_played(script, faults, body, words):
    with lab.serve(script, faults=faults, strict=True) as llm:
        once(llm.base_url, **body)
    assert (llm.errors, llm.warnings, llm.bill.requests) == ([], [], 1)


def test_an_optional_step_does_not_excuse_the_one_after_it():
    with lab.serve(turns(HI, BYE | OPTIONAL, READ)) as llm:
        once(llm.base_url)
    [warning] = llm.warnings
    assert "turn 2 was never played" in warning


def test_a_step_whose_retry_got_through_is_played():
    with lab.serve(turns(HI | {"faults": ["server_error"]}), strict=True) as llm:
        assert [once(llm.base_url).status for _ in "ab"] == [500, 200]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_schema_is_checked_in_every_dialect_and_the_warning_stays_out_of_traces(dialect):
    with lab.serve(turns({"call": {"read_file": {"path": 7}}}, BYE), trace="t.jsonl") as llm:
        assert Sdk(llm.base_url, dialect).ask()[1][0][2] == {"path": 7}
    assert "breaks the tool's schema" in llm.warnings[0] and "never played" in llm.warnings[1]
    kept = llm.trace + Path("t.jsonl").read_text()
    assert "tool's schema" not in kept and "never played" not in kept


def test_thinking_that_is_not_sent_back_is_a_gap():
    script = turns(READ | {"think": "First, a."}, BYE)
    lost = pytest.raises(lab.LabError, match="the reasoning of turn 0 was not sent back")
    with lost, lab.serve(script, strict=True) as llm:
        sdk = Sdk(llm.base_url, "messages")
        sdk.answer([(sdk.ask()[1][0][0], "ok")])
        del sdk.body["messages"][1]["content"][0]
        kit.post(llm.base_url, sdk.body, "messages")


def test_the_key_in_a_script_makes_it_strict():
    played_half = pytest.raises(lab.LabError, match="turn 1 was never played")
    with played_half, lab.serve(turns(HI, BYE, strict=True)) as llm:
        assert once(llm.base_url).status == 200


def test_a_strict_script_that_got_no_request_fails():
    with pytest.raises(lab.LabError, match="turn 0 was never played"), lab.serve(strict=True):
        pass


@pytest.mark.parametrize(
    ("key", "flags", "code", "kind"),
    [(False, [], 0, "warning"), (False, ["--strict"], 1, "error"), (True, [], 1, "error")],
)
def test_exec_fails_on_a_gap_only_if_strict(key, flags, code, kind):
    Path("s.yaml").write_text(json.dumps(turns(HI, BYE, strict=key)))
    ran = kit.lab("exec", "s.yaml", *flags, "--", *AGENT)
    [line] = [line for line in ran.stderr.split("\n") if "turn 1 was never played" in line]
    assert (ran.returncode, line.split(":")[0]) == (code, f"lab {kind}")


@pytest.mark.long
@pytest.mark.parametrize(("flags", "code"), [([], 0), (["--strict"], 1)])
def test_serve_sums_up_a_lab_error_and_fails_only_if_strict(flags, code):
    Path("s.yaml").write_text(json.dumps(turns(HI | {"when": {"user": "pear"}})))
    with started("serve", "s.yaml", "--port", 0, *flags) as child:
        chat(child.stdout.readline().strip())
        child.send_signal(signal.SIGINT)
        stderr = child.communicate(timeout=30)[1]
    assert "expected `user` to contain 'pear'" in stderr
    assert (child.returncode, stderr.split("\n")[-2]) == (
        code,
        "lab: 1 request, 1 error, 0 warnings",
    )


@pytest.mark.parametrize(("allowed", "status"), [("read_file", 200), ("delete_file", 400)])
@pytest.mark.parametrize("dialect", ["chat", "responses", "gemini"])
def test_a_call_must_be_among_the_allowed_tools(testbed, url, dialect, allowed, status):
    scope, names = testbed.serve(turns(READ, strict=True)), ["list_files", allowed]
    if dialect == "gemini":
        body = {
            "contents": [{"parts": [{"text": "Go."}]}],
            "tools": [{"functionDeclarations": [{"name": name} for name in kit.NAMES]}],
            "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": names}},
        }
    elif dialect == "chat":
        tools = [{"type": "function", "function": {"name": name}} for name in names]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools}}
        body = kit.first_request(dialect, tool_choice=choice)
    else:
        tools = [{"type": "function", "name": name} for name in names]
        choice = {"type": "allowed_tools", "mode": "auto", "tools": tools}
        body = kit.first_request(dialect, tool_choice=choice)
    assert kit.post(url, body, kit.PATHS.get(dialect, "models/m:generateContent")).status == status
    assert all("allows only list_files, delete_file" in each for each in scope.errors)


@pytest.mark.parametrize("source", [["exec", "runaway"], ["replay", "t.jsonl"]])
def test_a_program_that_sends_no_request_fails_only_under_strict(source):
    Path("t.jsonl").write_text('{"type":"header","seq":0,"format":2,"source":"record"}\n')
    plain, strict = (kit.lab(*source, *flags, "--", "true") for flags in ([], ["--strict"]))
    assert (plain.returncode, strict.returncode) == (0, 1)
    assert ("--vendor" in plain.stderr) == (source[0] == "exec")


def test_a_capitalised_true_is_told_how_to_be_written():
    Path("s.yaml").write_text("strict: True\nturns: [{say: Hi.}]\n")
    with pytest.raises(lab.LabError, match="line 1: strict: .* Write `true`"), lab.serve("s.yaml"):
        pass
