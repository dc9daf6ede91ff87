"""A replay compares only what a request adds, and must still find a change anywhere in it."""

import pytest
from msgspec.structs import replace

from lab.harness.replay import divergence
from lab.trace.format import files
from lab.trace.format.events import New, Request, Response
from lab.trace.format.exchanges import Trace
from lab.trace.matching.ignore import Ignore
from tests.kit import ROOT, said


def with_last_request(change):
    events = files.read(ROOT / "traces" / "runaway.jsonl").events
    last = [each for each in events if isinstance(each, Request)][-1]
    return Trace(change(each) if each is last else each for each in events)


@pytest.mark.parametrize("at", [0, 1, 5, 13])
def test_an_old_message_that_changes_in_a_late_request_is_found(at):
    def change(request):
        (_, stop), *added = request.lists["messages"]
        pieces = [(0, at), New(said("Changed.")), (at + 1, stop)]
        kept = [each for each in pieces if isinstance(each, New) or each[0] < each[1]]
        return replace(request, lists={"messages": kept + added})

    assert f"$.messages[{at}]" in divergence(with_last_request(change), Ignore())


def test_a_setting_that_changes_in_a_late_request_is_found():
    trace = with_last_request(lambda request: replace(request, body={"model": "other"}))
    assert "$.model" in divergence(trace, Ignore())


def test_a_recorded_cost_is_not_believed_but_worked_out_again():
    events = files.read(ROOT / "traces" / "runaway.jsonl").events
    first = next(each for each in events if isinstance(each, Response))
    dearer = replace(first, cost_usd=first.cost_usd * 2)
    trace = Trace(dearer if each is first else each for each in events)
    assert f"seq {first.seq}: the bill differs at $.cost_usd" in divergence(trace, Ignore())
