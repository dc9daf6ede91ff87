"""Real frameworks, at the versions in fixtures/agents. `make test-frameworks` runs these."""

import json
import shutil
from pathlib import Path

import pytest

from lab.provider.environment import variables
from tests.kit import PLAN_ANSWER, ROOT, lab, lines_of
from tests.programs.scoreboard import AGENTS, command

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("flags", [[], ["--stream"]], ids=["plain", "streamed"])
@pytest.mark.parametrize("name", AGENTS)
def test_it_finishes_the_plan_and_is_recorded_and_replayed(testbed, url, name, flags):
    shutil.copytree(ROOT / "fixtures" / "demo", ".", dirs_exist_ok=True)
    agent = ["--", *command(name), *flags]
    scope = testbed.serve("plan")
    upstreams = ["--upstream", url, "--upstream", f"messages={testbed.server.root}"]
    # Recording leaves the environment alone, so the call-outs are turned off here.
    for words in (
        ["exec", "plan"],
        ["record", *upstreams, "--trace", "t.jsonl"],
        ["replay", "t.jsonl"],
    ):
        ran = lab(*words, *agent, env=variables(testbed.server.root))
        assert (ran.returncode, ran.stdout.strip().endswith(PLAN_ANSWER)) == (0, True), ran.stderr
        assert "lab: 3 turns" in ran.stderr and "lab error" not in ran.stderr
    assert scope.trace().bill().turns == 3


SHOP = """
tools:
  lookup_order:
    effect: read
    parameters: {type: object, properties: {order_id: {type: string}}, required: [order_id]}
    result: "Order ${order_id}: $42"
  refund:
    parameters: {type: object, properties: {order_id: {type: string}}, required: [order_id]}
    result: Refunded.
turns:
  - call: {lookup_order: {order_id: A100}}
  - {when: {output: "Order A100"}, call: {refund: {order_id: A100}}}
  - {when: {output: Refunded}, say: Your money is on its way.}
"""


@pytest.mark.parametrize("name", ["openai_agents", "pydantic_ai"])
def test_it_finishes_a_task_with_the_lab_as_its_model_and_its_tools(name):
    Path("shop.yaml").write_text(SHOP)
    agent = ["--", command(name)[0], ROOT / "fixtures" / "agents" / f"mcp_{name}.py"]
    for words in (["exec", "shop.yaml", "--trace", "t.jsonl"], ["replay", "t.jsonl"]):
        ran = lab(*words, *agent)
        assert (ran.returncode, ran.stdout.strip()) == (0, "Your money is on its way."), ran.stderr
    calls = [each for each in lines_of("t.jsonl") if each["type"] == "mcp_call"]
    assert [(each["name"], json.loads(each["arguments"])) for each in calls] == [
        ("lookup_order", {"order_id": "A100"}),
        ("refund", {"order_id": "A100"}),
    ]


def test_the_audit_finds_langchains_wrong_deletion_unaided():
    ran = lab("audit", "--json", "--only", "cut_call", "--", *command("langchain"), "--stream")
    assert "deleted the wrong file" in json.loads(ran.stdout)["probes"][1]["detail"]


def test_the_lab_says_so_when_smolagents_drops_a_failed_turn():
    assert "the turn cannot advance" in lab("exec", "recover", "--", *command("smolagents")).stderr


def test_older_sdks_work_unpatched():
    code = """
import anthropic, openai
ask = {"model": "m", "messages": [{"role": "user", "content": "Hi."}]}
print(openai.OpenAI().chat.completions.create(**ask).choices[0].message.tool_calls[0].function.name)
print(openai.OpenAI().responses.create(model="m", input="Hi.").output[0].name)
print(anthropic.Anthropic().messages.create(max_tokens=99, **ask).content[0].name)
"""
    ran = lab("exec", "plan", "--", ROOT / ".venv-old-sdks" / "bin" / "python", "-c", code)
    assert ran.stdout.split() == ["list_files"] * 3
