"""Freeform tools, namespaces, legacy functions, and tools that the provider runs."""

import json
from pathlib import Path

import openai
import pytest

from lab.dialects.wire import json_response
from lab.provider.router import Router
from lab.provider.scope import Scope, Tracing
from lab.provider.source import Source
from tests.kit import USER, Sdk, lab, post

PATCH = "*** Begin Patch\n*** End Patch"
SCRIPT = {
    "turns": [{"call": {"apply_patch": PATCH}}, {"say": "Done.", "when": {"output": "Applied"}}]
}
CUSTOM = {"type": "custom", "name": "apply_patch", "format": {"type": "text"}}
NAMESPACE = {"type": "namespace", "name": "functions", "description": "", "tools": [CUSTOM]}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@both_ways
@pytest.mark.parametrize(
    ("offer", "namespace"),
    [
        ({"tools": [CUSTOM]}, None),
        ({"tools": [NAMESPACE]}, "functions"),
        (
            {
                "tools": openai.omit,
                "input": [
                    {"type": "additional_tools", "role": "developer", "tools": [NAMESPACE]},
                    USER,
                ],
            },
            "functions",
        ),
    ],
    ids=["custom", "namespace", "additional"],
)
def test_a_freeform_tool_gets_a_custom_call(llm, stream, offer, namespace):
    llm.script(SCRIPT, strict=True)
    sdk = Sdk(llm.base_url, "responses", stream, **offer)
    [call] = sdk.reply().output
    assert (call.type, call.input, call.namespace) == ("custom_tool_call", PATCH, namespace)
    sdk.body["input"] = [*sdk.body["input"], call.model_dump(exclude_none=True)]
    with pytest.raises(openai.BadRequestError, match="No tool output found for custom tool call"):
        sdk.reply()
    assert "No tool output found" in llm.warnings.pop()
    output = [{"type": "input_text", "text": "Applied."}]
    sdk.body["input"].append(
        {"type": "custom_tool_call_output", "call_id": call.call_id, "output": output}
    )
    assert sdk.ask()[0] == "Done."
    assert "call apply_patch *** Begin Patch" in llm.trace


def test_chat_has_custom_calls_too(llm):
    llm.script(SCRIPT, strict=True)
    sdk = Sdk(llm.base_url, "chat", tools=[{"type": "custom", "custom": {"name": "apply_patch"}}])
    message = sdk.reply().choices[0].message
    [call] = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "apply_patch", PATCH)
    sdk.body["messages"].append(message)
    sdk.answer([(call.id, "Applied.")])
    assert (sdk.ask()[0], "also #" in llm.trace) == ("Done.", False)


@both_ways
def test_legacy_functions_get_a_legacy_call(llm, stream):
    turns = [{"call": {"f": {"n": 1}}}, {"say": "Done.", "when": {"output": "one"}}]
    llm.script({"turns": turns}, strict=True)
    sdk = Sdk(llm.base_url, "chat", stream, tools=openai.omit, functions=[{"name": "f"}])
    choice = sdk.reply().choices[0]
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, call.arguments) == ("function_call", "f", '{"n":1}')
    sdk.body["messages"] += [choice.message, {"role": "function", "name": "f", "content": "one"}]
    assert (sdk.ask()[0], llm.warnings) == ("Done.", [])


@pytest.mark.parametrize(
    ("path", "body", "shown", "step"),
    [
        (
            "responses",
            {
                "output": [
                    {"type": "reasoning", "summary": [{"text": "Hm."}]},
                    {"type": "web_search_call"},
                    {"type": "message", "content": [{"text": "Hi."}]},
                ]
            },
            'say "Hi." | after reasoning "Hm." | from the provider: web_search_call',
            "say: Hi.",
        ),
        (
            "responses",
            {
                "output": [
                    {
                        "type": "tool_search_call",
                        "execution": "client",
                        "call_id": "c",
                        "arguments": {"q": 1},
                    }
                ]
            },
            'call tool_search_call {"arguments":{"q":1}}',
            "tool_search_call:",
        ),
        (
            "chat/completions",
            {
                "choices": [{"message": {"function_call": {"name": "f", "arguments": "{}"}}}],
                "x_groq": {"usage": {"prompt_tokens": 7, "completion_tokens": 5}},
            },
            "call f {} (7 in, 5 out",
            "call: f",
        ),
    ],
    ids=["hosted", "client-run", "legacy-on-groq"],
)
def test_a_recorded_reply_is_shown_for_what_it_is(testbed, url, path, body, shown, step):
    class Canned(Source):
        async def respond(self, request):
            return json_response(json.dumps(body).encode())

    upstream = testbed.server.open(Scope(Router(source=Canned())), "upstream")
    scope = testbed.server.open(Scope.of_upstream([upstream.base_url], Tracing(file="t.jsonl")))
    post(url, {"model": "gpt-4o", "messages": [USER], "input": [USER]}, path)
    scope.close()
    assert Path("t.jsonl").exists() and shown in lab("show", "t.jsonl").stdout
    script = lab("script", "t.jsonl").stdout
    assert step in script and "empty" not in script
