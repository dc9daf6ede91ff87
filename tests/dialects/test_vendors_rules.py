"""Limits and shapes that a vendor enforces, each on both sides of its edge."""

import anthropic
import openai
import pytest
from google import genai

from tests.kit import USER, Sdk, post, said

HELLO = {"turns": [{"say": "Hello.", "repeat": "forever"}]}
TWO_CALLS = {"turns": [{"call": ["list_files", "read_file"]}, {"say": "Done."}]}
MARK = {"cache_control": {"type": "ephemeral"}}
MARKED = {"type": "text", "text": "a", **MARK}
THINKING = {"type": "enabled", "budget_tokens": 1024}
POINT = {"cachePoint": {"type": "default"}}


def marked(in_last_message):
    """With three marks before the last message: on a tool, and on two blocks of one reply."""
    last = [MARKED] * in_last_message + [{"type": "text", "text": "b"}] * (not in_last_message)
    return {
        "tools": [{"name": "f", "input_schema": {}, **MARK}],
        "messages": [USER, said([MARKED] * 2), said(last, "user")],
    }


REFUSED = [
    ({"thinking": THINKING | {"budget_tokens": 1023}}, "greater than or equal to 1024"),
    ({"thinking": THINKING, "temperature": 0}, "may only be set to 1"),
    ({"thinking": {"type": "adaptive"}, "temperature": 0.5}, "may only be set to 1"),
    (marked(2), "Found 5"),
    (marked(1) | {"system": [MARKED]}, "Found 5"),
    (marked(0) | {"system": [MARKED]} | MARK, "Found 5"),
]


def ask_claude(url, body, model="claude-sonnet-4-5"):
    return Sdk(url, "messages", model=model, max_tokens=2000, extra_body=body).ask()[0]


@pytest.mark.parametrize(("body", "words"), REFUSED)
def test_claude_refuses_settings_over_its_limits(testbed, url, body, words):
    testbed.serve(HELLO)
    with pytest.raises(anthropic.BadRequestError, match=words) as raised:
        ask_claude(url, body)
    assert raised.value.body["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(("body", "words"), REFUSED)
def test_for_another_model_those_settings_only_warn(llm, body, words):
    llm.script(HELLO)
    assert ask_claude(llm.base_url, body, "deepseek-chat") == "Hello."
    assert any(words in each for each in llm.warnings)


@pytest.mark.parametrize(
    "body",
    [
        {"thinking": THINKING, "temperature": 1},
        {"thinking": {"type": "disabled"}, "temperature": 0},
        marked(1),
        marked(1) | MARK,
    ],
)
def test_claude_accepts_settings_at_its_limits(testbed, url, body):
    testbed.serve(HELLO)
    assert ask_claude(url, body) == "Hello."


def tool_round(arguments, given):
    use = {"toolUseId": "a", "name": "f", "input": arguments}
    result = {"toolUseId": "a", "content": [{"json": given}]}
    turns = [[{"text": "Go."}], [{"toolUse": use}], [{"toolResult": result}]]
    return {
        "messages": list(map(said, turns, ["user", "assistant", "user"])),
        "toolConfig": {"tools": [{"toolSpec": {"name": "f", "inputSchema": {"json": {}}}}]},
    }


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (tool_round("{}", {}), "messages.1.content.0.toolUse.input is invalid"),
        (tool_round({}, [1]), "messages.2.content.0.toolResult.content.0.json is invalid"),
        ({"system": [{"text": "a"}, POINT] * 5}, "Found 5"),
        (
            {
                "additionalModelRequestFields": {"thinking": THINKING},
                "inferenceConfig": {"temperature": 0},
            },
            "may only be set to 1",
        ),
    ],
)
def test_converse_refuses_what_bedrock_does(testbed, body, words):
    testbed.serve(HELLO)
    path = "model/anthropic.claude-sonnet-4-5/converse"
    assert post(testbed.server.root, tool_round({}, {}), path).status == 200
    refused = post(testbed.server.root, tool_round({}, {}) | body, path)
    assert refused.headers["x-amzn-errortype"] == "ValidationException"
    assert words in refused.json["message"]


def gemini_round(arguments, given):
    parts = [
        {"text": ""},
        {"functionCall": {"name": "f", "args": arguments}},
        {"function_response": {"name": "f", "response": given}},
    ]
    roles = ["user", "model", "user"]
    return {"contents": [{"role": r, "parts": [p]} for r, p in zip(roles, parts, strict=True)]}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"contents": [{"parts": [{"text": "a"}, {}]}]}, "contents[0].parts[1].data: required"),
        ({"contents": [{"parts": [{"text": None}]}]}, "contents[0].parts[0].data: required"),
        ({"systemInstruction": {"parts": [{}]}}, "system_instruction.parts[0].data: required"),
        (gemini_round({}, "ok"), "contents[2].parts[0].function_response.response"),
        (gemini_round("{}", {}), "contents[1].parts[0].function_call.args"),
    ],
)
def test_gemini_refuses_a_malformed_part(testbed, body, words):
    testbed.serve(HELLO)
    path = "v1beta/models/gemini-2.5-flash:generateContent"
    assert post(testbed.server.root, gemini_round({}, {}), path).status == 200
    error = post(testbed.server.root, gemini_round({}, {}) | body, path).error
    assert error["status"] == "INVALID_ARGUMENT"
    assert words in error["message"]


@pytest.mark.parametrize("nullable", [True, False])
@pytest.mark.parametrize(
    "choices", [{"type": "STRING", "enum": ["a"]}, {"any_of": [{"type": "STRING"}]}]
)
def test_null_fits_a_gemini_schema_that_is_nullable(llm, choices, nullable):
    llm.script({"turns": [{"call": {"f": {"x": None}}}]})
    schema = {"type": "OBJECT", "properties": {"x": choices | {"nullable": nullable}}}
    tools = [{"function_declarations": [{"name": "f", "parameters": schema}]}]
    unverified = {"verify": False}  # which saves loading every root certificate
    options = {"client_args": unverified, "async_client_args": unverified}
    options["base_url"] = llm.base_url.removesuffix("/v1")
    with genai.Client(api_key="k", http_options=options) as client:
        client.models.generate_content(model="gemini", contents="Go.", config={"tools": tools})
    assert any("breaks the tool's schema" in each for each in llm.warnings) != nullable


def after_a_call_to_gemini(llm, stream=False, model="gemini-3-pro", base="/v1beta/openai"):
    """The conversation, and its first call as it will be sent back."""
    llm.script(TWO_CALLS)
    sdk = Sdk(llm.base_url.removesuffix("/v1") + base, "chat", model=model)
    if stream:
        with sdk.endpoint.stream(**sdk.body | {"tools": openai.omit}) as events:
            reply = events.get_final_completion()
    else:
        reply = sdk.reply()
    message = reply.choices[0].message.model_dump(exclude_none=True)
    sdk.body["messages"].append(message)
    sdk.answer([(call["id"], "ok") for call in message["tool_calls"]])
    return sdk, message["tool_calls"][0]


@pytest.mark.parametrize("stream", [False, True])
def test_gemini_3_signs_a_call_in_openais_format(llm, stream):
    sdk, call = after_a_call_to_gemini(llm, stream)
    assert call["extra_content"]["google"]["thought_signature"]
    assert sdk.ask()[0] == "Done."
    assert "came back changed" not in llm.trace


def test_gemini_3_demands_that_signature_back_or_the_documented_stand_in(llm):
    sdk, call = after_a_call_to_gemini(llm)
    google = call["extra_content"]["google"]
    google["thought_signature"] = google["thought_signature"][:-6]
    with pytest.raises(openai.BadRequestError, match="Corrupted thought signature"):
        sdk.ask()
    google.clear()
    with pytest.raises(openai.BadRequestError, match="missing a thought_signature"):
        sdk.ask()
    google["thought_signature"] = "skip_thought_signature_validator"
    assert sdk.ask()[0] == "Done."


@pytest.mark.parametrize("other", [{"model": "gemini-2.5-pro"}, {"base": "/v1"}])
def test_an_older_gemini_or_a_gateway_signs_nothing(llm, other):
    sdk, call = after_a_call_to_gemini(llm, **other)
    assert "extra_content" not in call
    assert sdk.ask()[0] == "Done."


def embed(url, inputs, model="text-embedding-3-small"):
    return Sdk(url, "chat").client.embeddings.create(model=model, input=inputs, dimensions=2)


def test_openai_refuses_an_input_of_over_8192_tokens(testbed, url):
    testbed.serve(HELLO)
    assert embed(url, ["a", " a" * 8192]).usage.prompt_tokens == 8193
    with pytest.raises(openai.BadRequestError, match="maximum context length is 8192"):
        embed(url, ["a", " a" * 8193])


def test_openai_refuses_over_300_000_tokens_in_all(testbed, url):
    testbed.serve(HELLO)
    with pytest.raises(openai.BadRequestError, match="Requested 300001 tokens"):
        embed(url, [" a" * 7500] * 40 + ["a"])


def test_a_long_input_only_warns_for_another_makers_model(llm):
    llm.script(HELLO)
    embed(llm.base_url, " a" * 8193, "voyage-3")
    assert "may refuse this" in llm.warnings[0]


def test_a_lenient_script_embeds_a_long_input(llm):
    llm.script(HELLO, lenient=True)
    embed(llm.base_url, " a" * 8193)
    assert "maximum context length" in llm.warnings[0]


@pytest.mark.parametrize(
    ("step", "body", "warns"),
    [
        ({"think": "Hm."}, {"reasoning": {"effort": "low"}}, True),
        ({"think": "Hm."}, {"reasoning": {"summary": "auto"}}, False),
        ({}, {}, False),
    ],
)
def test_a_summary_that_was_not_asked_for_is_warned_of(llm, step, body, warns):
    llm.script({"turns": [step | {"say": "Hello."}]})
    Sdk(llm.base_url, "responses", **body).ask()
    assert any("`reasoning.summary`" in each for each in llm.warnings) == warns
