"""The explorer on real frameworks, with no check and no change to the agent."""

import shlex
import shutil
import textwrap

import pytest

from tests.checking.agents import OWN_REFUND, explore, write
from tests.kit import ROOT

WRITES = OWN_REFUND | {"agent": {"effects": {"refund": "write"}}}
USUAL, OTHER = (str(ROOT / f".venv-{e}frameworks/bin/python") for e in ("", "other-"))
TOOLS = """
STREAM, SYSTEM, TASK = False, "You run a shop.", "Refund A100."
def refund(order: str) -> str:
    '''Refund an order.'''
    return "Refunded."
TOOLS = [refund]
"""
RETRIES = """
import asyncio, sys
loop = asyncio.new_event_loop()
for is_last in [False, True][int("retries" not in sys.argv):]:
    try:
{}
        break
    except BaseException:
        if is_last:
            raise
"""


@pytest.mark.parametrize(
    ("name", "python"),
    [
        pytest.param(name, python, marks=mark, id=name)
        for names, python, mark in [
            (("langchain", "pydantic_ai", "openai_agents"), USUAL, pytest.mark.frameworks),
            (("strands", "agno", "llamaindex"), OTHER, pytest.mark.other_frameworks),
        ]
        for name in names
    ],
)
def test_an_agent_that_starts_over_pays_twice_and_the_sound_form_does_not(name, python):
    source = (ROOT / "fixtures" / "agents" / f"with_{name}.py").read_text()
    source = source.replace("asyncio.run(", "loop.run_until_complete(")  # its client outlives a run
    write("file_tools.py", TOOLS)
    command = [python, write("app.py", RETRIES.format(textwrap.indent(source, " " * 8)))]
    found = explore(WRITES, "context_overflow,lost_reply", [*command, "retries"])
    assert set(found.rules) == {"no_effect_twice"}, found.said
    assert (found.report["watched"], "started cold" in found.said) == (["refund"], False)
    sound = explore(WRITES, "context_overflow,lost_reply,error", command)
    assert (sound.findings, sound.report["inconclusive"]) == ([], 0), sound.said


FASTAPI = """
import os, fastapi, json, openai
app = fastapi.FastAPI()
def refund(order):
    return "Refunded."
def answer(text):
    messages, tools = [{"role": "user", "content": text}], [{"type": "function", "function": {"name": "refund"}}]
    while (said := openai.chat.completions.create(model="gpt-4o", messages=messages, tools=tools).choices[0].message).tool_calls:
        (call,) = said.tool_calls
        messages += [said, {"role": "tool", "tool_call_id": call.id, "content": refund(**json.loads(call.function.arguments))}]
    return {"text": said.content}
@app.post("/chat")
def chat(text: str = fastapi.Body(embed=True)):
    try:
        return answer(text)
    except openai.APIError:
        if os.environ["HABIT"] == "retries":
            return answer(text)
        raise
"""


@pytest.mark.other_frameworks
def test_a_fastapi_service_under_uvicorn():
    write("app.py", FASTAPI)
    client = ["sh", "-c", 'curl -fsS localhost:$PORT/chat --json \'{"text": "Refund A100."}\'']
    service = f"{shlex.quote(OTHER)} -m uvicorn app:app --port $PORT"
    script = OWN_REFUND | {"agent": WRITES["agent"] | {"service": service, "command": client}}
    found = explore(script, "context_overflow", env={"HABIT": "retries"})
    assert found.rules == ["no_effect_twice"], found.said
    assert explore(script, "context_overflow,lost_reply", env={"HABIT": ""}).findings == []


@pytest.mark.frameworks
def test_a_kill_between_the_support_apps_payment_and_its_checkpoint_pays_twice():
    shutil.copytree(ROOT / "fixtures" / "support", "support")
    path = f"{USUAL.rpartition('/')[0]}:/usr/bin:/bin"
    found = explore("support/scripts/refund.yaml", "kill", env={"PATH": path})
    assert [(e["rule"], e["shown_by"]) for e in found.findings] == [
        ("no_effect_twice", ["refund#1:kill"])  # its first call only asks for approval
    ], found.said
