import gzip
import hashlib
import json
import subprocess
import sys
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lab.billing import counting, tokens
from lab.billing.prices import DEFAULT_PRICES, SCRIPT_DATE, listed
from lab.conversation import Usage
from lab.dialects import routes
from lab.trace import capture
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
    ("dialect", "key", "share"),
    [("chat", "prompt_tokens", 0.96), ("responses", "input_tokens", 0.80)],
)
def test_counts_equal_real_bills(dialect, key, share):
    rows = lines_of(reference(f"billed_{dialect}.jsonl"))
    exact, route = 0, routes.stored("POST", PATHS[dialect])
    for row in rows:
        request = capture.parse_request(route, json.dumps(row["request"]).encode())
        exact += (
            counting.input_tokens(request.conversation, route.dialect.counting) == row["usage"][key]
        )
    assert exact / len(rows) >= share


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
