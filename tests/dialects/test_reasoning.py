"""`think` in each dialect, and the vendors' checks on what comes back."""

import anthropic
import openai
import pytest

import lab
from lab.billing import tokens
from tests.kit import DIALECTS, PATHS, USER, Sdk, first_request, post

THOUGHT = "I need the list first."
SCRIPT = {"turns": [{"think": THOUGHT, "call": "list_files"}, {"think": "Now.", "say": "Done."}]}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


def after_one_turn(url, dialect, stream=False, **body):
    sdk = Sdk(url, dialect, stream, **body)
    sdk.answer([(sdk.ask()[1][0][0], "ok")])
    return sdk, sdk.body["input"] if dialect == "responses" else sdk.body["messages"][1]["content"]


@both_ways
@pytest.mark.parametrize("dialect", DIALECTS)
def test_an_agent_that_keeps_it_passes_and_pays_for_it(dialect, stream):
    with lab.serve(SCRIPT, strict=True) as llm:
        asked = {"reasoning": {"summary": "auto"}} if dialect == "responses" else {}
        assert Sdk(llm.base_url, dialect, stream, **asked).finish() == "Done."
    assert llm.warnings == []
    assert ("also #" in llm.trace) == (dialect == "chat")  # this agent drops chat's, as many do
    bare = {"turns": [{k: v for k, v in step.items() if k != "think"} for step in SCRIPT["turns"]]}
    with lab.serve(bare) as plain:
        Sdk(plain.base_url, dialect, stream).finish()
    extra = llm.bill.output_tokens - plain.bill.output_tokens
    assert extra == tokens.count(THOUGHT) + tokens.count("Now.")


@both_ways
def test_the_sdks_see_the_text_and_its_tokens(testbed, url, stream):
    testbed.serve(SCRIPT)
    response = Sdk(url, "responses", stream).reply()
    assert response.output[0].summary[0].text == THOUGHT
    assert response.usage.output_tokens_details.reasoning_tokens == tokens.count(THOUGHT)
    assert Sdk(url, "messages", stream).reply().content[0].thinking == THOUGHT
    assert Sdk(url, "chat", stream).reply().choices[0].message.reasoning_content == THOUGHT


@pytest.mark.parametrize(
    "alter",
    [lambda s: s[:-6], lambda s: "A" + s[1:], lambda s: s[:30] + "x" + s[31:], lambda _: "x"],
)
@pytest.mark.parametrize("dialect", ["responses", "messages"])
def test_an_altered_signature_gets_the_vendors_400(testbed, url, dialect, alter):
    testbed.serve(SCRIPT)
    sdk, sent = after_one_turn(url, dialect)
    holder, key = (
        (sent[1], "encrypted_content") if dialect == "responses" else (sent[0], "signature")
    )
    holder[key] = alter(holder[key])
    with pytest.raises(
        (openai.BadRequestError, anthropic.BadRequestError),
        match="could not be verified|Invalid `signature` in `thinking` block",
    ):
        sdk.ask()


def test_a_call_that_keeps_its_id_and_lost_its_reasoning_gets_a_400(testbed, url):
    testbed.serve(SCRIPT)
    sdk, sent = after_one_turn(url, "responses")
    with pytest.raises(
        openai.BadRequestError, match=f"required 'reasoning' item: '{sent.pop(1)['id']}"
    ):
        sdk.ask()


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("how", ["responses", "messages", "edited"])
def test_reasoning_that_the_vendor_may_do_without_is_a_warning_or_under_strict_an_error(
    llm, how, strict
):
    llm.script(SCRIPT, strict=strict)
    sdk, sent = after_one_turn(llm.base_url, "responses" if how == "responses" else "messages")
    if how == "responses":
        del sent[1], sent[1]["id"]
    elif how == "messages":
        del sent[0]
    else:
        sent[0]["thinking"] = "Something else."
    assert post(llm.base_url, sdk.body, PATHS[sdk.dialect]).status == (400 if strict else 200)
    words = "came back changed" if how == "edited" else "the reasoning of turn 0 was not sent back"
    assert words in (llm.errors if strict else llm.warnings).pop()
    if strict:  # let the script be played to its end
        Sdk(llm.base_url, sdk.dialect).finish()


@both_ways
def test_unstored_reasoning_is_sent_encrypted_unasked_and_must_come_back_so(testbed, url, stream):
    testbed.serve(SCRIPT)
    assert Sdk(url, "responses", stream, store=False).finish() == "Done."
    sdk, sent = after_one_turn(url, "responses", stream, store=False)
    del sent[1]["encrypted_content"]
    with pytest.raises(openai.NotFoundError, match="not persisted when `store` is set to false"):
        sdk.ask()


def test_the_histories_of_two_conversations_can_be_joined(llm):
    llm.script(SCRIPT)
    (sdk, first), (_, second) = (after_one_turn(llm.base_url, "responses") for _ in range(2))
    sdk.body["input"] = first + second
    assert sdk.ask()[0] == "Done."
    assert any("came twice" in each for each in llm.warnings)


def test_an_item_of_the_labs_that_is_twice_in_one_reply_gets_a_400(testbed, url):
    testbed.serve(SCRIPT)
    sdk, sent = after_one_turn(url, "responses")
    sent.insert(2, sent[2])
    with pytest.raises(openai.BadRequestError, match="Duplicate item"):
        sdk.ask()


def test_an_item_of_openais_gets_a_400_wherever_it_is_repeated(testbed, url):
    testbed.serve(SCRIPT)
    item = {"role": "assistant", "content": "Hi.", "id": "msg_1"}
    with pytest.raises(openai.BadRequestError, match="Duplicate item"):
        Sdk(url, "responses", input=[USER, item, USER, item, USER]).ask()


def test_stored_reasoning_need_not_be_sent_back(llm):
    llm.script(SCRIPT, strict=True)
    sdk, _ = after_one_turn(llm.base_url, "responses")
    sdk.body |= {"input": sdk.body["input"][-1:], "previous_response_id": sdk.last.id}
    assert sdk.ask()[0] == "Done."


@pytest.mark.parametrize("dialect", DIALECTS)
def test_reasoning_can_use_up_the_limit(testbed, url, dialect):
    scope = testbed.serve(SCRIPT)
    key = "max_output_tokens" if dialect == "responses" else "max_tokens"
    post(url, first_request(dialect, **{key: 2}), PATHS[dialect])
    reply = scope.trace().exchanges[1].parsed.reply
    assert (reply.calls, reply.finish, reply.usage.output) == ((), "length", 2)


@both_ways
def test_a_paused_turn_goes_on_with_no_user_message(testbed, url, stream):
    testbed.serve({"turns": [{"say": "Searching.", "finish": "pause"}, {"say": "Found."}]})
    sdk = Sdk(url, "messages", stream)
    assert (sdk.ask()[0], sdk.last.stop_reason, sdk.ask()[0]) == (
        "Searching.",
        "pause_turn",
        "Found.",
    )
    assert post(url, {"model": "m", "messages": [USER]}).error["code"] == "lab_cannot_express"
