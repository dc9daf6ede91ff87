import sys

import openai
import pytest

from tests.kit import PLAN_ANSWER, lab

AZURE = """
import sys, openai
client, messages = openai.AzureOpenAI(), [{"role": "user", "content": "Go."}]
tools = [{"type": "function", "function": {"name": n}} for n in ("list_files", "read_file")]
assert len(client.embeddings.create(model="small", input="a").data[0].embedding) == 1536
assert client.responses.create(model="mine", input="a").output[0].name == "list_files"
for stream in (False, True):
    history = list(messages)
    while True:
        if stream:
            with client.chat.completions.stream(model="mine", messages=history, tools=openai.omit) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = client.chat.completions.create(model="mine", messages=history, tools=tools).choices[0].message
        if not message.tool_calls:
            break
        history += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"}]
    print(message.content)
"""


@pytest.mark.long
def test_azures_client_finishes_and_is_recorded_and_replayed(testbed):
    testbed.serve("plan")
    agent, real = (
        ["--", sys.executable, "-c", AZURE],
        {"AZURE_OPENAI_API_KEY": "k", "OPENAI_API_VERSION": "2025-04-01-preview"},
    )
    for words, env in (
        (["exec", "plan", "--vendor", "azure"], {}),
        (["record", "--upstream", f"azure={testbed.server.root}", "--trace", "t.jsonl"], real),
        (["replay", "t.jsonl"], {}),
    ):
        ran = lab(*words, *agent, env=env)
        assert (ran.returncode, ran.stdout) == (0, f"{PLAN_ANSWER}\n" * 2), ran.stderr
        assert "7 turns in 7 requests and 1 for embeddings" in ran.stderr


def test_another_vendors_variables_are_set_only_when_asked_for():
    ran = lab("exec", "plan", "--", "sh", "-c", 'echo "[$AZURE_OPENAI_ENDPOINT$GEMINI_API_KEY]"')
    assert (ran.stdout, "--vendor azure, --vendor gemini" in ran.stderr) == ("[]\n", True)
    assert "Did you mean 'gemini'" in lab("exec", "plan", "--vendor", "gemni", "--", "true").stderr


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        ("rate_limit", openai.RateLimitError),
        ("auth", openai.AuthenticationError),
        ("overloaded", openai.InternalServerError),
        ("context_overflow", openai.BadRequestError),
        ("disconnect", openai.APIConnectionError),
    ],
)
def test_a_fault_raises_in_azures_client(testbed, fault, raised):
    testbed.serve("plan", f"0:{fault}")
    client = openai.AzureOpenAI(
        azure_endpoint=testbed.server.root, api_key="k", api_version="v", max_retries=0
    )
    with client, pytest.raises(raised):
        client.chat.completions.create(model="mine", messages=[{"role": "user", "content": "Go."}])
