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
