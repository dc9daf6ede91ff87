import pytest

from tests.kit import PATHS, USER, chat, first_request, post, said

RULES = "\n".join(f"Rule {n}: be brief and exact." for n in range(200))


def cached(reply):
    return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_stable_prefix_hits_in_steps_of_128(testbed, url):
    scope = testbed.serve("runaway", cache=True)
    first, second = (chat(url, said(f"{RULES}\nAsk {n}.", "system"), USER) for n in range(2))
    assert cached(first) == 0
    assert cached(second) % 128 == 0
    assert 0 <= second.json["usage"]["prompt_tokens"] - cached(second) < 150
    assert second.json["choices"] == first.json["choices"]
    assert scope.trace().bill().cached_tokens == cached(second)


def test_a_clock_at_the_top_misses_and_the_bill_says_where(testbed, url):
    scope = testbed.serve("runaway", cache=True)
    replies = [chat(url, said(f"It is 09:0{n}.\n{RULES}", "system"), USER) for n in range(2)]
    assert [*map(cached, replies)] == [0, 0]
    assert "system prompt, line 1: 'It is 09:00.' became 'It is 09:01.'" in str(
        scope.trace().bill()
    )


def test_shuffled_tools_miss(testbed, url):
    scope = testbed.serve("runaway", cache=True)
    tools = first_request("chat")["tools"]
    replies = [chat(url, said(RULES, "system"), USER, tools=each) for each in (tools, tools[::-1])]
    assert [*map(cached, replies)] == [0, 0]
    assert "order of the tools" in str(scope.trace().bill())


@pytest.mark.parametrize(
    ("cache", "system", "scope"),
    [(False, RULES, ""), (True, "Short.", ""), (True, RULES, "/runaway/other")],
    ids=["off", "short", "other-scope"],
)
def test_nothing_is_cached(testbed, url, cache, system, scope):
    testbed.serve("runaway", cache=cache)
    chat(url, said(system, "system"), USER)
    assert cached(chat(f"{testbed.server.root}{scope}/v1", said(system, "system"), USER)) == 0


def test_anthropic_caches_only_what_is_marked(testbed, url):
    testbed.serve("runaway", cache=True)

    def usage(**mark):
        body = first_request("messages", system=[{"type": "text", "text": RULES, **mark}])
        return post(url, body, PATHS["messages"]).json["usage"]

    plain = [usage(), usage()][1]
    written, read = (usage(cache_control={"type": "ephemeral"}) for _ in range(2))
    assert plain["cache_read_input_tokens"] == plain["cache_creation_input_tokens"] == 0
    assert written["cache_creation_input_tokens"] == read["cache_read_input_tokens"] > 1024
    assert read["input_tokens"] + read["cache_read_input_tokens"] == plain["input_tokens"]


def _read_after(testbed, url, first, second):
    testbed.serve("runaway", cache=True)
    post(url, first_request("messages", **first), "messages")
    reply = post(url, first_request("messages", **second), "messages")
    return reply.json["usage"]["cache_read_input_tokens"]


def _marked(text, *before):
    return said(
        [*before, {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}], "user"
    )


def test_the_cache_looks_back_twenty_blocks_and_a_run_of_results_is_one(testbed, url):
    def read_after(*more):
        later = {"messages": [said(RULES, "user"), *more]}
        return _read_after(testbed, url, {"messages": [_marked(RULES)]}, later)

    ids = [f"c{n}" for n in range(30)]
    uses = said([{"type": "tool_use", "id": i, "name": "f", "input": {}} for i in ids])
    results = [{"type": "tool_result", "tool_use_id": i, "content": "ok"} for i in ids]
    assert read_after(uses, _marked("Go on.", *results)) > 1024
    assert read_after(*[USER] * 19, _marked("Go on.")) > 1024
    assert read_after(*[USER] * 20, _marked("Go on.")) == 0


def test_another_image_or_tool_choice_misses(testbed, url):
    def asking(image, **more):
        block = {"type": "image", "source": {"type": "url", "url": image}}
        return {"messages": [_marked(RULES, block)], **more}

    assert _read_after(testbed, url, asking("a"), asking("a")) > 1024
    assert _read_after(testbed, url, asking("a"), asking("b")) == 0
    assert _read_after(testbed, url, asking("a"), asking("a", tool_choice={"type": "any"})) == 0
