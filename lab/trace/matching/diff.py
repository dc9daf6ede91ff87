"""Every place where two traces differ."""

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise, zip_longest

import msgspec
from msgspec.structs import replace

from lab.conversation import Reasoning
from lab.errors import clip
from lab.plumbing.jsontext import Object, as_list, as_object, canonical
from lab.trace.format import bodies, delta, events
from lab.trace.format.exchanges import Exchange, Trace
from lab.trace.matching import advice, effects, lineage
from lab.trace.matching.compare import (
    ANY_WORD,
    MOST_CANDIDATES,
    Difference,
    differences,
    in_lists,
    words,
    words_apart,
)
from lab.trace.matching.ignore import Ignore

# Ids, times and padding differ between two real runs that did the same thing.
_INCIDENTAL = ("run_id", "seq", "time", "parent", "operation_id", "record")


def divergences(old: Trace, new: Trace, ignore: Sequence[str] = ()) -> list[str]:
    rules = Ignore(
        [*old.header.ignore, *new.header.ignore, *ignore], old.header.folders, new.header.folders
    )
    comparison = _Comparison(old, new, rules)
    both_harness = old.header.source == new.header.source == "harness"
    found = comparison.in_order() if both_harness else comparison.by_conversation()
    return [*found, *dict.fromkeys(comparison.of_tools())]


class _Comparison:
    def __init__(self, old: Trace, new: Trace, rules: Ignore) -> None:
        self._old, self._new, self._rules = old, new, rules
        self._is_exact = min(old.header.format, new.header.format) > 1
        self._unseen = advice.Unseen()
        self._compared: set[tuple[int | None, int | None]] = set()  # the numbers of requests

    def in_order(self) -> Iterator[str]:
        """Event by event, for as long as both have the same kinds."""
        old, new, turn = self._old, self._new, 0
        for a, b in zip_longest(old.events[1:], new.events[1:]):
            if a is None or b is None:
                shorter, event = (old, b) if a is None else (new, a)
                yield _ends(turn, shorter, event.type)
                return
            if a.type != b.type:
                yield f"at turn {turn}, {old.name} has a {a.type} where {new.name} has a {b.type}"
                return
            if isinstance(a, events.Request):
                turn = old.exchanges[a.seq].turn
                yield from self._described(
                    "request", turn, self._requests(old.exchanges[a.seq], new.exchanges[b.seq])
                )
            elif isinstance(a, events.Response) and isinstance(b, events.Response):
                yield from self._responses(old.exchanges[a.request], new.exchanges[b.request])
            else:
                yield from self._described(a.type, turn, self._values(comparable(a), comparable(b)))

    def by_conversation(self) -> Iterator[str]:
        """Each conversation against the one that is most like it."""
        pairs, is_same = self._paired(_threads(self._old), _threads(self._new)), True
        for was, now in pairs:
            for at, (a, b) in enumerate(zip_longest(was, now)):
                if a is None or b is None:
                    is_same = False
                    yield self._alone(a or b, is_old=b is None, is_first=not at)
                    break
                of_request = self._described("request", a.turn, self._requests(a, b))
                found = [*of_request, *self._responses(a, b)]
                is_same = is_same and not found
                yield from found
        if not (_overlaps(self._old) or _overlaps(self._new)):
            # Then nothing raced, so the order of single requests was the program's choice too.
            pairs = [([a], [b]) for was, now in pairs for a, b in zip(was, now, strict=False)]
        if is_same and _has_swap(pairs):
            yield "the requests and responses are the same, but they came in another order"

    def of_tools(self) -> Iterator[str]:
        was, now, rules = effects.calls_in(self._old), effects.calls_in(self._new), self._rules
        if was is not None and now is not None:
            comparison = effects.Comparison(
                self._old.name, self._new.name, lambda each: rules.value(rules.pruned(each))
            )
            yield from comparison.of_effects(was, now)
            yield from comparison.of_failures(was, now)

    def _alone(self, exchange: Exchange, is_old: bool, is_first: bool) -> str:
        has, lacks = (self._old, self._new) if is_old else (self._new, self._old)
        if is_first:
            last = exchange.conversation().messages[-1:]
            what = (
                f"a conversation on {clip(last[0].text, 80)!r}"
                if last
                else f"a request for {exchange.request.path}"
            )
            return f"at turn {exchange.turn}, only {has.name} has {what}"
        return _ends(max(exchange.turn - 1, 0), lacks, "request")

    def _paired(
        self, olds: list[list[Exchange]], news: list[list[Exchange]]
    ) -> list[tuple[list[Exchange], list[Exchange]]]:
        """Those that start alike are paired first, and then those that have the most in common."""
        left, partners = dict(enumerate(news)), {}
        starts = [[self._start(thread[0]) for thread in each] for each in (olds, news)]
        words_of = functools.cache(lambda other: words(news[other][0].body))
        course_of = functools.cache(lambda other: self._course(news[other]))
        for must_be_same in (True, False):
            for index, start in enumerate(starts[0]):
                scores = {
                    other: len(start & starts[1][other]) / len(start | starts[1][other])
                    for other in (() if index in partners else islice(left, MOST_CANDIDATES))
                    if news[other][0].is_for_model == olds[index][0].is_for_model
                }
                top = max(scores.values(), default=0)
                best = [other for other, score in scores.items() if score == top]
                if best[1:] and top == 1:  # the same request, sent several times at once
                    own_course = self._course(olds[index])
                    best.sort(key=lambda other: course_of(other) != own_course)
                elif best[1:] and not must_be_same:
                    own = words(olds[index][0].body)
                    best.sort(key=lambda other: words_apart(own, words_of(other)))
                if best and (top == 1 or not must_be_same):
                    partners[index] = left.pop(best[0])
        pairs = [(thread, partners.get(index, [])) for index, thread in enumerate(olds)]
        return pairs + [([], thread) for thread in left.values()]

    def _course(self, thread: list[Exchange]) -> tuple[object, ...]:
        return _response(thread[0]), _response(thread[-1]), self._start(thread[-1])

    def _start(self, exchange: Exchange) -> set[str]:
        body = self._rules.value(self._target(exchange) | self._rules.pruned(exchange.body))
        return {
            f"{key} {canonical(item)}"
            for key, value in as_object(body).items()
            for item in as_list(value) or [value]
        }

    def _target(self, exchange: Exchange) -> Object:
        request = exchange.request
        if not self._is_exact:
            return {"path": request.path}
        body = request.text or request.base64
        return {
            "path": request.path,
            "(method)": exchange.method,
            "(query)": request.query,
            "(not a JSON object)": body,
        }

    def _requests(self, a: Exchange, b: Exchange) -> Iterator[Difference]:
        """Where both only add to requests that were compared, only what they add is looked at."""
        is_next = (a.request.after, b.request.after) in self._compared
        self._compared.add((a.request.seq, b.request.seq))
        was, now = (self._target(each) | self._rules.pruned(each.body) for each in (a, b))
        lists = []
        for key in a.request.lists.keys() & b.request.lists.keys() & was.keys() & now.keys():
            kept = [delta.kept(each.request, key) for each in (a, b)]
            if is_next and all(kept) and kept[0] - kept[1] == self._shift(a, b, key):
                old, new = as_list(was[key]), as_list(now[key])
                was[key], now[key] = old[:1], new[:1]
                old, new = (as_list(self._rules.value(e)) for e in (old[kept[0] :], new[kept[1] :]))
                lists.append(in_lists(old, new, ANY_WORD, f"$.{key}", skipped=kept[1]))
        return chain(self._values(was, now), *lists)

    def _responses(self, a: Exchange, b: Exchange) -> Iterator[str]:
        """Token counts follow from all else, so they are named only while nothing else differs."""
        was, now = _response(a), _response(b)
        if not self._is_exact:
            was["reasoning"] = now["reasoning"] = None
        if self._unseen.has_seen_any:
            was["usage"] = now["usage"] = None
        return self._described("response", a.turn, self._values(was, now))

    def _shift(self, a: Exchange, b: Exchange, key: str) -> int:
        """By how many entries the earlier requests' lists differed in length."""
        was, now = (
            trace.exchanges[each.request.after or 0].body
            for trace, each in ((self._old, a), (self._new, b))
        )
        return len(as_list(was.get(key))) - len(as_list(now.get(key)))

    def _values(self, was: Object, now: Object) -> Iterator[Difference]:
        if msgspec.json.encode(was) == msgspec.json.encode(now):
            return iter(())
        return differences(self._rules.value(was), self._rules.value(now))

    def _described(self, what: str, turn: int, found: Iterator[Difference]) -> Iterator[str]:
        if fresh := self._unseen.of(list(found)):
            explained = advice.explained(fresh, self._old.name, self._new.name)
            yield f"the {what} of turn {turn} differs {explained}"


def _ends(turn: int, trace: Trace, kind: str) -> str:
    return f"after turn {turn}, {trace.name} ends; the other goes on with a {kind}"


def _end(exchange: Exchange) -> float:
    return exchange.response.seq if exchange.response else math.inf


def _overlaps(trace: Trace) -> bool:
    return any(b.request.seq < _end(a) for a, b in pairwise(trace.exchanges.values()))


def _has_swap(pairs: list[tuple[list[Exchange], list[Exchange]]]) -> bool:
    """Whether one thread was over before another began, and in the new trace the reverse."""
    ended = sorted((max(map(_end, was)), now[0].request.seq) for was, now in pairs)[::-1]
    last_start = -1  # in the new trace, of those that have ended in the old
    for was, now in sorted(pairs, key=lambda pair: pair[0][0].request.seq):
        while ended and ended[-1][0] < was[0].request.seq:
            last_start = max(last_start, ended.pop()[1])
        if max(map(_end, now)) < last_start:
            return True
    return False


def _threads(trace: Trace) -> list[list[Exchange]]:
    """Each conversation's attempts. Any other request stands alone."""
    threads = [
        [each for node in thread for each in node.attempts]
        for thread in lineage.threads(lineage.nodes(trace))
    ]
    alone = [
        [each] for each in trace.exchanges.values() if not each.is_for_model or each.is_negotiation
    ]
    return sorted(threads + alone, key=lambda thread: thread[0].request.seq)


def _response(exchange: Exchange) -> Object:
    event, parsed = exchange.response, exchange.parsed
    if event is None:
        return {"status": None}
    if not exchange.is_for_model:
        text = bodies.of_response(event).decode(errors="backslashreplace")
        return {"status": event.status, "body": event.body or text}
    return {
        "status": event.status,
        "error": parsed.error and parsed.error.message,
        "text": parsed.reply.text,
        "reasoning": "".join(p.text for p in parsed.reply.parts if isinstance(p, Reasoning)),
        "calls": [{"name": c.name, "arguments": c.arguments} for c in parsed.reply.calls],
        "finish": parsed.reply.finish if parsed.whole else event.end,
        "usage": msgspec.to_builtins(event.usage and replace(event.usage, estimated=False)),
    }


def comparable(event: events.Event) -> Object:
    fields = as_object(msgspec.json.decode(msgspec.json.encode(event)))
    return {key: value for key, value in fields.items() if key not in _INCIDENTAL}
