import datetime
import json
import sys
from decimal import Decimal
from pathlib import Path

import genai_prices  # noqa: F401  so that its clock can be set too
import pytest

import lab
from lab.billing import prices
from lab.dialects.wire import HttpResponse
from lab.harness import Settings
from lab.harness.runs import tariff_of
from lab.provider.router import Router
from lab.provider.scope import Scope, Tracing
from lab.provider.server import Server
from lab.provider.source import Source
from tests import kit
from tests.kit import DIALECTS, USER, Sdk, chat, post
from tests.upstream import Answer, served, upstream

LONG = {"input": 300_000, "output": 1_000}
LONG_ANSWER = {"turns": [{"say": "Done.", "usage": LONG}]}
LONG_LOOP = {"turns": [{"call": "list_files", "usage": LONG, "repeat": "forever"}]}


class Upstream(Source):
    """Answers any request with the next of its replies."""

    takes_any_path = True

    def __init__(self, replies):
        self.replies = iter(replies)

    async def respond(self, request):
        data = json.dumps(next(self.replies)).encode()
        return HttpResponse(200, {"content-type": "application/json"}, [data])


@pytest.fixture
def record(testbed):
    """Records these exchanges, and gives the bill and the warnings, once a replay agrees."""

    def play(scope, exchanges):
        testbed.server.open(scope)
        for method, path, reply in exchanges:
            body = {"model": reply.get("model", ""), "messages": [USER], "input": "Hi."}
            sent = post(scope.base_url, body if method == "POST" else None, path, method=method)
            assert sent.json == reply
        assert scope.close().problems == []
        return scope.trace().bill()

    def record(*exchanges):
        with Server() as upstream:
            upstream.open(Scope(Router(source=Upstream(reply for *_, reply in exchanges))))
            flags = [upstream.base_url, f"messages={upstream.root}"]
            scope = Scope.of_upstream(flags, Tracing(file="t.jsonl"))
            bill = play(scope, exchanges)
        assert play(Scope.of_recording("t.jsonl"), exchanges) == bill
        return bill, scope.warnings

    return record


def completion(model, tokens=10_000, **more):
    choice = {"message": {"role": "assistant", "content": "Hi."}, "finish_reason": "stop"}
    usage = {"prompt_tokens": tokens, "completion_tokens": 1_000}
    return "POST", "chat/completions", {"model": model, "choices": [choice], "usage": usage, **more}


def response(**more):
    usage = {"input_tokens": 10_000, "output_tokens": 1_000}
    body = {"id": "resp_1", "model": "gpt-4o", "status": "completed", "output": [], "usage": usage}
    return body | more


def message(for_minutes=0, for_an_hour=0, **more):
    usage = {
        "input_tokens": 1_000,
        "output_tokens": 100,
        "cache_creation_input_tokens": for_minutes + for_an_hour,
        "cache_creation": {
            "ephemeral_5m_input_tokens": for_minutes,
            "ephemeral_1h_input_tokens": for_an_hour,
        },
    }
    content = [{"type": "text", "text": "Hi."}]
    return (
        "POST",
        "messages",
        {"model": "claude-sonnet-4-5", "content": content, "usage": usage | more},
    )


def embedding(**more):
    return "POST", "embeddings", {"model": "text-embedding-3-small", "data": [], **more}


QUEUED = "POST", "responses", response(background=True, status="queued", usage=None)
RUNNING = "GET", "responses/resp_1", response(background=True, status="in_progress", usage=None)
FETCHED = "GET", "responses/resp_1", response(background=True)
KNOWN = {
    "long-prompt": ([completion("gpt-5.4", 300_000)], "1.5225"),
    "at-the-tiers-bound": ([completion("gpt-5.4", 272_000)], "0.695"),
    "default-tier": ([completion("gpt-5.4", service_tier="default")], "0.04"),
    "priority": ([completion("gpt-5.4", service_tier="priority")], "0.08"),
    "flex": ([completion("gpt-5.4", service_tier="flex")], "0.02"),
    "priority-response": ([("POST", "responses", response(service_tier="priority"))], "0.0595"),
    "write-for-minutes": ([message(for_minutes=100_000)], "0.3795"),
    "write-for-an-hour": ([message(for_an_hour=100_000)], "0.6045"),
    "both-writes": ([message(60_000, 40_000)], "0.4695"),
    "embeddings": ([embedding(usage={"prompt_tokens": 500_000, "total_tokens": 500_000})], "0.01"),
    "vendors-prefix": ([completion("openai/gpt-4o")], "0.035"),
    "gateways-prefix": ([completion("azure/eu/gpt-4o")], "0.035"),
    "background": ([QUEUED, RUNNING, FETCHED], "0.035"),
    "background-fetched-twice": ([QUEUED, FETCHED, FETCHED], "0.035"),
}
GUESSED = {
    "model": ([completion("house-model")], "0.032", "no prices are known for 'house-model'"),
    "tier": ([completion("gpt-4o", service_tier="gold")], "0.035", "the service tier 'gold'"),
    "never-fetched": ([QUEUED], "0", "never fetched"),
    "uncounted-embeddings": ([embedding()], "0", "no token count"),
    "route": ([("POST", "images/generations", {"data": []})], "0", "cannot price images/"),
    "hosted-tool": (
        [("POST", "responses", response(output=[{"type": "web_search_call", "id": "ws_1"}]))],
        "0.035",
        "hosted tools",
    ),
}


@pytest.mark.parametrize("case", KNOWN)
def test_a_recording_is_billed_at_list_prices(record, case):
    exchanges, usd = KNOWN[case]
    bill, warnings = record(*exchanges)
    assert (bill.usd, bill.guessed, warnings) == (Decimal(usd), False, [])


@pytest.mark.parametrize("case", GUESSED)
def test_a_price_that_is_not_known_is_marked_as_a_guess(record, case):
    exchanges, usd, _ = GUESSED[case]
    bill, _ = record(*exchanges)
    assert (bill.usd, bill.guessed) == (Decimal(usd), True)
    assert "(a guess)" in str(bill)


def test_a_background_response_that_was_only_polled_stays_a_guess(record):
    assert record(QUEUED, RUNNING)[0].guessed


@pytest.mark.parametrize("case", GUESSED)
def test_a_guess_comes_with_a_warning_that_says_why(record, case):
    exchanges, _, words = GUESSED[case]
    [warning] = record(*exchanges)[1]
    assert words in warning


def test_a_script_prices_a_long_prompt_by_its_tier():
    with lab.serve(LONG_ANSWER | {"prices": "gpt-5.4"}) as llm:
        chat(llm.base_url)
    assert llm.bill.usd == Decimal("1.5225")


def test_the_harness_prices_a_long_prompt_by_its_tier_and_stops_at_the_budget(testbed, url):
    testbed.serve(LONG_LOOP)
    ran = kit.lab("run", "--model", "gpt-5.4", "--budget", 1, "--json", env={"LLM_BASE_URL": url})
    result = json.loads(ran.stdout)
    assert (ran.returncode, result["status"], result["turns"]) == (4, "budget_exceeded", 1)
    assert Decimal(str(result["cost_usd"])) == Decimal("1.5225")


def test_the_harness_takes_the_tiers_of_its_script():
    Path("s.yaml").write_text(json.dumps(LONG_ANSWER | {"prices": "gpt-5.4"}))
    result = json.loads(kit.lab("run", "--script", "s.yaml", "--json").stdout)
    assert Decimal(str(result["cost_usd"])) == Decimal("1.5225")


async def test_a_resumed_run_keeps_its_tiers(testbed):
    testbed.serve(LONG_LOOP)
    harness = testbed.harness(Settings(model="gpt-5.4", max_turns=1))
    first = await harness.run("List the files.")
    assert (await harness.resume(first.run_id, max_turns=2)).cost_usd == Decimal("3.045")


@pytest.mark.parametrize(
    ("model", "now", "usd"),
    [
        ("o3", "2025-05-01T12:00Z", "0.608"),
        ("deepseek-chat-v3-0324", "2026-12-25T20:00Z", "0.0821"),
    ],
    ids=["before-a-price-cut", "in-the-cheap-hours"],
)
def test_a_scripts_prices_do_not_follow_the_clock(monkeypatch, model, now, usd):
    class Clock(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.datetime.fromisoformat(now)

    for name, module in list(sys.modules.items()):
        is_pricing = name.startswith(("lab.", "genai_prices"))
        if is_pricing and vars(module).get("datetime") is datetime.datetime:
            monkeypatch.setattr(module, "datetime", Clock)
    with lab.serve(LONG_ANSWER | {"prices": model}) as llm:
        chat(llm.base_url)
    assert llm.bill.usd == Decimal(usd)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    "script",
    [
        lambda _: lab.Reply("Hi.", usage=lab.Usage(1_000, 10, cached=800)),
        {"turns": [{"say": "Hi.", "usage": {"input": 1_000, "output": 10, "cached": 800}}]},
    ],
    ids=["function", "step"],
)
def test_cached_tokens_that_a_script_gives_are_sent_and_billed(script, dialect):
    with lab.serve(script) as llm:
        usage = Sdk(llm.base_url, dialect).reply().usage.model_dump()
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    assert (details["cached_tokens"] if details else usage["cache_read_input_tokens"]) == 800
    assert (llm.bill.cached_tokens, llm.bill.usd) == (800, Decimal("0.00068"))


def test_a_functions_cache_write_is_billed():
    with lab.serve(lambda _: lab.Reply("Hi.", usage=lab.Usage(1_000, 10, written=800))) as llm:
        assert Sdk(llm.base_url, "messages").reply().usage.cache_creation_input_tokens == 800
    assert llm.bill.usd == Decimal("0.00252")


SONNET = "anthropic.claude-sonnet-4-5-20250929-v1:0"


def recorded_from(vendor, path, reply):
    with (
        upstream(Answer([json.dumps(reply).encode()])) as real,
        served(Scope.of_upstream([f"{vendor}={real.root}"], Tracing())) as scope,
    ):
        post(scope.root, {"messages": [USER]}, path)
    return scope.trace().bill()


@pytest.mark.parametrize(("profile", "usd"), [("us", "0.00495"), ("global", "0.0045")])
def test_claude_on_bedrock_costs_what_its_profile_does(profile, usd):
    reply = message()[2] | {"model": "claude-sonnet-4-5-20250929"}
    bill = recorded_from("converse", f"model/{profile}.{SONNET}/invoke", reply)
    assert bill.usd == Decimal(usd)
    assert not bill.guessed


def test_a_script_prices_a_name_of_bedrocks_as_bedrock_does():
    step = {"say": "Hi.", "usage": {"input": 100_000, "output": 0}}
    with lab.serve({"turns": [step], "prices": "by_model"}) as llm:
        chat(llm.base_url, model=f"us.{SONNET}")
    assert llm.bill.usd == Decimal("0.33")


def test_a_model_that_its_cloud_does_not_list_is_a_guess():
    assert recorded_from(
        "converse", "via/converse/v1/chat/completions", completion("o3")[2]
    ).guessed


def test_an_open_model_costs_what_its_host_charges_or_is_a_guess(record):
    at_cerebras = tariff_of(Settings(model="gpt-oss-120b"), "https://api.cerebras.ai/v1")
    assert at_cerebras.prices.input == Decimal("0.35")
    assert not at_cerebras.guess
    assert record(completion("gpt-oss-120b"))[0].guessed


def test_the_prompt_of_geminis_hosted_tools_is_input():
    counts = {"promptTokenCount": 32, "toolUsePromptTokenCount": 4_610}
    reply = {"candidates": [{"finishReason": "STOP"}], "usageMetadata": counts}
    bill = recorded_from("gemini", "v1beta/models/gemini-2.5-flash:generateContent", reply)
    assert bill.input_tokens == 4_642


def test_a_recording_is_priced_by_the_host_in_its_upstreams_url(monkeypatch):
    with upstream(Answer([json.dumps(completion("gpt-oss-120b")[2]).encode()])) as real:
        monkeypatch.setattr(prices, "host_at", {real.url: "cerebras"}.get)
        with served(Scope.of_upstream([real.url], Tracing())) as scope:
            chat(scope.base_url)
    assert scope.trace().bill().usd == Decimal("0.00425")
