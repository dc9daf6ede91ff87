import gzip
import hashlib
import json
import subprocess
import sys
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from lab.billing import counting, tokens
from lab.billing.prices import DEFAULT_PRICES, SCRIPT_DATE, listed
from lab.conversation import Call, Conversation, Message, OfferedTool, Reply, Usage
from lab.dialects import routes
from lab.trace.format import capture
from tests.kit import PATHS, USER, called, chat, lines_of, reference, result, said


def test_the_vocabulary_is_the_one_that_openai_published():
    digest = hashlib.sha256(gzip.decompress(tokens.VOCABULARY.read_bytes())).hexdigest()
    assert digest == "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"


def test_the_pattern_is_tiktokens_own(monkeypatch):
    from tiktoken_ext import openai_public

    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: {})
    assert openai_public.o200k_base()["pat_str"] == tokens._PATTERN


def test_counting_opens_no_socket(tmp_path):
    code = (
        "import sys\n"
        "sys.addaudithook(lambda event, _: event.startswith('socket.') and sys.exit(event))\n"
        "from lab.billing import tokens; print(tokens.encode('hello world'))"
    )
    ran = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        env={"TIKTOKEN_CACHE_DIR": str(tmp_path)},
    )
    assert (ran.stdout, ran.stderr) == ("[24912, 2375]\n", "")


@pytest.mark.parametrize(
    ("dialect", "keys", "figures"),
    [
        ("chat", ("prompt_tokens", "completion_tokens"), (460, 446, 336, 374)),
        ("responses", ("input_tokens", "output_tokens"), (304, 250, 207, 230)),
    ],
)
def test_counts_equal_real_bills(dialect, keys, figures):
    """The figures are the rows, exact inputs, exact outputs, and rows without reasoning."""
    route, rows = routes.stored("POST", PATHS[dialect]), []
    for row in lines_of(reference(f"billed_{dialect}.jsonl")):
        asked = capture.parse_request(route, json.dumps(row["request"]).encode()).conversation
        body = {"choices": [row], "output": row["message"], "status": row["finish_reason"]}
        body["incomplete_details"] = (
            {"reason": "max_output_tokens"} if body["status"] == "incomplete" else None
        )
        reply, rule, billed = (
            route.dialect.parse_response(body).reply,
            route.dialect.counting,
            row["usage"],
        )
        rows.append(
            (
                1,
                counting.input_tokens(asked, rule) == billed[keys[0]],
                counting.output_tokens(asked, reply, rule) == billed[keys[1]],
                not (billed.get(f"{keys[1]}_details") or {}).get("reasoning_tokens"),
            )
        )
    assert tuple(map(sum, zip(*rows, strict=True))) == figures


def counts(dialect, model):
    """The input of seven requests, and the output of seven replies, which use every constant."""
    tool = OfferedTool(
        "weather", "The weather.", '{"type":"object","properties":{"city":{"type":"string"}}}'
    )
    one, two = (Call("weather", f'{{"city": "{city}"}}', city) for city in ("Oslo", "Rome"))
    start = (Message("system", "Be brief."), Message("user", "Weather?"))
    results = [Message("tool", "Rain", call_id=call.id) for call in (one, two)]
    plain = Conversation((*start, Message("assistant", "Where?")), model=model)
    tooled = replace(plain, messages=start, tools=(tool,))
    forced, formed = replace(tooled, forced_tool="weather"), replace(tooled, response_format=tool)
    requests = [
        *(plain, tooled, forced, formed, replace(plain, response_format=tool)),
        replace(tooled, messages=(*start, Message("assistant", calls=(one,)), results[0])),
        replace(tooled, messages=(*start, Message("assistant", calls=(one, two)), *results)),
    ]
    replies = [(each, Reply("Rain.")) for each in (plain, tooled, formed)]
    replies += [
        (tooled, each) for each in (Reply("", (one,)), Reply("So.", (one,)), Reply("", (one, two)))
    ]
    rule = routes.DIALECTS[dialect].counting
    return (
        [counting.input_tokens(each, rule) for each in requests],
        [counting.output_tokens(*each, rule) for each in [*replies, (forced, Reply("", (one,)))]],
    )


@pytest.mark.parametrize(
    ("dialect", "model", "inputs", "outputs"),
    [
        ("chat", "gpt-4o", [22, 44, 52, 70, 53, 66, 103], [2, 3, 7, 15, 20, 43, 7]),
        ("chat", "gpt-5", [23, 128, 128, 154, 48, 156, 193], [11, 11, 14, 24, 29, 52, 24]),
        ("chat", "gpt-5.4", [23, 128, 128, 154, 48, 156, 193], [5, 5, 8, 18, 23, 46, 18]),
        ("chat", "o3", [21, 43, 51, 69, 46, 65, 102], [15, 15, 15, 28, 33, 56, 28]),
        ("responses", "gpt-4o", [22, 42, 50, 68, 48, 66, 89], [3, 4, 8, 16, 21, 44, 8]),
        ("responses", "gpt-5", [23, 47, 47, 72, 48, 77, 106], [8, 8, 11, 21, 26, 49, 21]),
        ("responses", "gpt-5.4", [23, 47, 47, 72, 48, 77, 106], [6, 6, 9, 19, 24, 47, 19]),
        ("responses", "o3", [21, 41, 49, 66, 46, 65, 88], [3, 3, 3, 16, 21, 44, 16]),
        ("messages", "gpt-5", [22, 44, 52, 70, 53, 66, 103], [2, 3, 7, 15, 20, 43, 7]),
    ],
)
def test_the_fitted_rule_stays_as_it_is(dialect, model, inputs, outputs):
    assert counts(dialect, model) == (inputs, outputs)


def test_a_message_costs_four_tokens_and_a_request_three(testbed, url):
    testbed.serve("plan")
    assert chat(url, said("hello world", "user")).json["usage"]["prompt_tokens"] == 2 + 4 + 3
    assert chat(url, said("hello world", "user"), model="gpt-5").json["usage"]["prompt_tokens"] == 8


@pytest.mark.parametrize(
    ("text", "count"),
    [("<|endoftext|>", 7), ("a" * 100_000, 12_500), (" " * 1_000_000, 7813)],
    ids=["special-token", "long-run", "million-spaces"],
)
def test_hostile_text_is_counted_as_text(testbed, url, text, count):
    testbed.serve("runaway")
    hostile, empty = (chat(url, USER, called("c"), result("c", each)).json for each in (text, ""))
    assert hostile["usage"]["prompt_tokens"] - empty["usage"]["prompt_tokens"] == count


def test_long_text_counts_as_it_would_in_one_piece():
    text = 'The worker\'s 1234 jobs,  timed out.\n\n 日本語の文、です。 a/b+c"x" ' * 4000
    assert tokens.encode(text) == tokens.encoding().encode_ordinary(text)


@given(st.text())
def test_pieces_join_to_the_text(text):
    assert "".join(tokens.pieces(text)) == text


def test_a_schema_that_multiplies_is_counted_quickly(testbed, url):
    testbed.serve("plan")
    levels = {
        f"d{i}": {"type": "object", "properties": {k: {"$ref": f"#/$defs/d{i + 1}"} for k in "abc"}}
        for i in range(40)
    }
    tool = {"name": "deep", "parameters": {**levels["d0"], "$defs": levels}}
    assert chat(url, tools=[{"type": "function", "function": tool}]).status == 200


def test_money_is_exact():
    assert DEFAULT_PRICES.cost(Usage(1000, 10, cached=400, written=100)) == Decimal("0.00145")
    assert listed("gpt-4o-2024-08-06", SCRIPT_DATE).prices.input == Decimal("2.5")
    assert listed("no-such-model", SCRIPT_DATE) is None
