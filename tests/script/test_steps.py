"""One grammar names a step and its fault, for `--fault`, probes, cases and baselines."""

import pytest

from lab import LabError
from lab.script import load
from lab.script.steps import StepId
from tests.kit import chat, post, script_of


@pytest.mark.parametrize(
    ("written", "step"),
    [
        ("2:truncate", StepId(2)),
        ("all:no_usage", StepId(None)),
        ("guard/0:{server_error: {times: always}}", StepId(0, "guard")),
        ("worker#1/0:{truncate: {after: 25}}", StepId(0, "worker#1")),
        ("work/0@3f9a1c:empty", StepId(0, "work", "3f9a1c")),
        ("refund#0:lost_reply", StepId(0, tool="refund")),
        ("shop/pay#3:kill", StepId(3, tool="shop/pay")),
        ("embeddings#1:rate_limit", StepId(1, tool="embeddings")),
    ],
)
def test_an_injection_is_printed_as_it_is_read(written, step):
    (injection,) = load.schedule([written]).injections
    assert injection.step == step
    assert str(injection) == written


@pytest.mark.parametrize("written", ["0:lost_reply", "refund#0:truncate", "embeddings#0:empty"])
def test_a_fault_that_its_step_cannot_meet_is_refused(written):
    with pytest.raises(LabError, match=written):
        load.schedule([written])


def test_only_the_explorer_can_kill(llm):
    with pytest.raises(LabError, match="only `lab explore` can kill"):
        llm.script("plan", faults=["0:kill"])


def test_a_tools_fault_can_be_laid_over_any_script(llm):
    llm.script(script_of() | {"tools": {"pay": {}}}, faults=["pay#1:error"])
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "pay"}}
    answers = [post(llm.mcp_url.removesuffix("/mcp"), call, "mcp").json for _ in range(3)]
    chat(llm.base_url)
    assert [each["result"]["isError"] for each in answers] == [False, True, False]
