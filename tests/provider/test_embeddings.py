import math
import operator
from decimal import Decimal

import openai
import pytest

from lab import LabError
from lab.billing import tokens
from tests.kit import post

PASSAGES = [
    "Refunds are paid to the original card within five days of the return.",
    "The warehouse ships all orders on the day after they are placed.",
    "To reset the password, open the settings and follow the link in the mail.",
]


def embed(url, given, **more):
    with openai.OpenAI(base_url=url, api_key="k", max_retries=0) as client:
        return client.embeddings.create(model="text-embedding-3-small", input=given, **more)


@pytest.mark.parametrize("form", [str, tokens.encode], ids=["text", "token-ids"])
@pytest.mark.parametrize("more", [{}, {"dimensions": 256}])
def test_a_question_is_nearest_to_its_passage(testbed, url, form, more):
    testbed.serve("plan")
    passages = [each.embedding for each in embed(url, [*map(form, PASSAGES)], **more).data]
    questions = ["When is the return paid?", "When are the orders sent?", "I lost the password"]
    for index, question in enumerate(questions):
        [asked] = embed(url, form(question), **more).data
        scores = [sum(map(operator.mul, asked.embedding, each)) for each in passages]
        assert scores.index(max(scores)) == index


def test_vectors_have_length_one_are_pure_and_are_the_same_in_both_encodings(llm):
    llm.script({"turns": [{"say": "Unused.", "optional": True}]})
    packed, listed = (
        embed(llm.base_url, ["hello", "?"], **m) for m in ({}, {"encoding_format": "float"})
    )
    assert [each.embedding for each in packed.data] == [each.embedding for each in listed.data]
    assert [(len(e.embedding), round(math.hypot(*e.embedding), 5)) for e in packed.data] == [
        (1536, 1)
    ] * 2
    assert (packed.usage.prompt_tokens, llm.bill.input_tokens, llm.bill.embeddings) == (2, 4, 2)
    assert float(llm.bill.usd) == 4 * 0.02 / 1e6


@pytest.mark.parametrize(
    "more",
    [
        {"input": ""},
        {"input": []},
        {"input": [1, "a"]},
        {"input": ["a"] * 2049},
        {"dimensions": 0},
        {"input": ["a"] * 2000, "dimensions": 8000},
    ],
)
def test_bad_input_gets_a_400(testbed, url, more):
    testbed.serve("plan")
    assert post(url, {"model": "m", "input": "a", **more}, "embeddings").status == 400


def test_embeddings_meet_their_own_faults_once(testbed, url):
    script = {
        "turns": [{"say": "x", "optional": True}],
        "embeddings": {"faults": ["rate_limit", "disconnect"]},
    }
    scope = testbed.serve(script | {"strict": True})
    with pytest.raises(openai.RateLimitError):
        embed(url, "a")
    assert scope.problems() == ["script 'script', embeddings: the fault disconnect never fired"]
    with pytest.raises(openai.APIConnectionError):
        embed(url, "a")
    assert (embed(url, "a") == embed(url, "a"), scope.problems()) == (True, [])
    with pytest.raises(LabError, match="embeddings cannot have it"):
        testbed.serve(script | {"embeddings": {"faults": "truncate"}})


def test_by_model_prices_embeddings_by_their_model(llm):
    llm.script({"prices": "by_model", "turns": [{"say": "x", "optional": True}]})
    post(llm.base_url, {"model": "text-embedding-3-large", "input": "hello"}, "embeddings")
    assert llm.bill.usd * 10**6 == Decimal("0.13")
