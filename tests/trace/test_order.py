"""When the order of requests is a difference, and when it is only timing."""

import contextlib

import pytest

from lab import Reply
from lab.provider.scope import Scope, Tracing
from lab.trace.format.exchanges import Trace
from lab.trace.matching.diff import divergences
from tests.kit import said, send
from tests.upstream import served

SCRIPT = {"turns": [{"say": "Hello."}, {"say": "Bye."}]}


def trace_of(*groups, script=SCRIPT):
    """The requests of a group overlap: they begin in its order, and are answered after that.

    A capital letter is the second turn of that letter's conversation.
    """
    with served(Scope.of_scripts([script], tracing=Tracing())) as scope:
        for text in "".join(groups):
            messages = [said(text.lower(), "user")]
            messages += [said("Hello."), said("More.", "user")] * text.isupper()
            body = {"model": "m", "messages": messages}
            with contextlib.closing(send(scope.base_url, body)) as connection:
                connection.getresponse().read()
    header, *rest = scope.recorder.events
    events = [header]
    for group in groups:
        own, rest = rest[: 2 * len(group)], rest[2 * len(group) :]
        events += own[::2] + own[1::2]
    places = {event.seq: place for place, event in enumerate(events)}
    for event in events:
        event.seq = places[event.seq]
        for link in ("request", "after"):
            if getattr(event, link, None) is not None:
                setattr(event, link, places[getattr(event, link)])
    return Trace(events)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["ab"], ["ba"]),
        (["a", "b"], ["ba"]),
        (["abc", "d"], ["cab", "d"]),
        (["ab", *"AB"], ["ab", *"BA"]),
    ],
)
def test_requests_that_overlap_are_equal_in_any_order(old, new):
    assert divergences(trace_of(*old), trace_of(*new)) == []


@pytest.mark.parametrize(
    ("old", "new"), [(["a", "b"], ["b", "a"]), (["ab", "c"], ["c", "ab"]), ("abAB", "abBA")]
)
def test_requests_that_waited_for_each_other_differ_by_their_order(old, new):
    [found] = divergences(trace_of(*old), trace_of(*new))
    assert "another order" in found


def test_equal_requests_that_overlap_may_get_their_replies_in_any_order():
    def answering(*texts):
        replies = iter(texts)
        return trace_of("aa", script=lambda _: Reply(next(replies)))

    assert divergences(answering("Yes.", "No."), answering("No.", "Yes.")) == []
    assert divergences(answering("Yes.", "No."), answering("No.", "No.")) != []
