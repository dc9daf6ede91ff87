"""Skipping the known start of a request never changes what is read."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lab.dialects.known_starts import KnownStarts


class Body(msgspec.Struct):
    messages: list[msgspec.Raw]
    before: object = None
    after: object = None


DECODER = msgspec.json.Decoder(Body)
HISTORY = [{"n": n, "text": "x" * 40} for n in range(30)]


def outcome(decode, data):
    try:
        return decode(data)
    except ValueError as error:
        return str(error)


def test_only_the_end_of_a_longer_request_is_decoded():
    sizes = []
    starts = KnownStarts(lambda data: sizes.append(len(data)) or DECODER.decode(data), "messages")
    starts.decode(json.dumps({"messages": HISTORY[:-1]}).encode())
    data = json.dumps({"messages": HISTORY, "after": 1}).encode()
    sizes.clear()
    assert starts.decode(data) == DECODER.decode(data)
    assert sum(sizes) < len(data) / 5


@pytest.mark.parametrize("end", ['], "messages": [1, 2]}', ', {"broken": ]}', "]", "]}"])
def test_whatever_follows_a_known_start_is_read_as_usual(end):
    starts = KnownStarts(DECODER.decode, "messages")
    first = json.dumps({"messages": HISTORY})
    starts.decode(first.encode())
    data = (first[:-2] + end).encode()
    assert outcome(starts.decode, data) == outcome(DECODER.decode, data)


decoys = st.sampled_from([None, HISTORY[:1], HISTORY[25:28], [*HISTORY[25:28], 0]])


@given(decoys, decoys, st.lists(st.integers(26, 30), min_size=2), st.sampled_from([None, 1]))
def test_copies_of_entries_in_other_fields_do_not_mislead(before, after, lengths, indent):
    starts = KnownStarts(DECODER.decode, "messages")
    for length in lengths:
        body = {"before": before, "messages": HISTORY[:length], "after": after}
        data = json.dumps(body, indent=indent).encode()
        assert starts.decode(data) == DECODER.decode(data)
