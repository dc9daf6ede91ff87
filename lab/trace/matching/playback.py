"""Matches live requests to recorded ones."""

import hashlib
import operator
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, groupby, islice
from typing import NamedTuple
from urllib.parse import unquote_plus

import msgspec

from lab.plumbing import jsontext
from lab.plumbing.jsontext import Object, as_list, map_strings
from lab.plumbing.memo import Memo
from lab.plumbing.prefixes import PrefixCache, identical_start
from lab.redaction.credentials import MASK
from lab.trace.format import bodies
from lab.trace.format.events import McpCall, Response
from lab.trace.format.exchanges import Exchange, Trace, counted
from lab.trace.format.redact import Mover, Redactor
from lab.trace.matching import advice, effects
from lab.trace.matching.compare import (
    ANY_WORD,
    MOST_CANDIDATES,
    VALUE_WORD,
    Difference,
    differences,
    first_difference,
    words,
    words_apart,
)
from lab.trace.matching.ignore import Ignore


class ComparableRequest(NamedTuple):
    """All of a request that counts in a match."""

    target: str  # the method, path and query, as far as the trace's format holds them
    body: Object


def _readable(query: str) -> str:
    """Unescaped, so that ignore rules fit it, but for what would then read as another query."""
    return unquote_plus(re.sub("%(25|26|3D)", r"%25\1", query))


class Playback:
    def __init__(
        self, trace: Trace, redactor: Redactor, ignore: Sequence[str] = (), strict: bool = False
    ) -> None:
        self.trace = trace
        self.unplayed = dict(trace.exchanges)
        self._format = trace.header.format
        self._redactor = redactor
        self._ignore = Ignore([*trace.header.ignore, *ignore], trace.header.folders)
        moves = zip(trace.header.folders, self._ignore.folders, strict=False)
        self._moves = {old: new for old, new in reversed(list(moves)) if old != new}
        self._digests = Memo(self._digest, len)
        self._of_recorded: dict[int, tuple[bytes, object]] = {}  # by the id of an item, with it
        self._lists: defaultdict[str, PrefixCache[object, bytes]] = defaultdict(
            lambda: PrefixCache(self._of_items, identical_start)
        )
        self._keys: dict[int, bytes] = {}
        self._queues: defaultdict[bytes, deque[int]] = defaultdict(deque)
        self._shapes: defaultdict[object, list[int]] = defaultdict(list)
        for seq, exchange in trace.exchanges.items():
            recorded = self._as_recorded(exchange)
            self._keys[seq] = _key(self._parts(recorded, is_recorded=True))
            self._queues[self._keys[seq]].append(seq)
            self._shapes[_shape(recorded)].append(seq)
        self._masked_turn: int | None = None  # the first whose reply was played with a mask in it
        # A secret may be known only while recording, and then its mask must match a live word.
        has_masks = any(each.request.masked for each in trace.exchanges.values())
        # A stored rule masks the live request too, so under `strict` nothing else will do.
        has_masks = has_masks or bool(trace.header.redact and not strict)
        self._word = ANY_WORD if self._format == 1 else VALUE_WORD if has_masks else None

    def comparable(self, method: str, path: str, query: str, data: bytes) -> ComparableRequest:
        body = jsontext.loads_or(data, None)
        if isinstance(body, dict) and self._format > 1:
            lists = {key: value for key, value in body.items() if isinstance(value, list)}
            body |= {key: self._redactor.history(key, items) for key, items in lists.items()}
        return self._comparable(method, path, query, body if isinstance(body, dict) else data)

    def find(self, request: ComparableRequest) -> Exchange | None:
        """The first unplayed exchange with this request."""
        if queue := self._queues.get(_key(self._parts(request))):
            return self.unplayed[queue[0]]
        alike = [
            self.unplayed[seq]
            for seq in self._shapes.get(_shape(request), ())
            if seq in self.unplayed
        ]
        live = self._normal(request) if alike else None
        for each in alike:  # it may differ only under a mask, or as 1 does from 1.0
            if not first_difference(self._normal(self._as_recorded(each)), live, self._word):
                return each
        return None

    def play(self, exchange: Exchange) -> Response | None:
        """Marks it as played. The response names this run's folders, if folders are ignored."""
        seq, response = exchange.request.seq, exchange.response
        self._queues[self._keys[seq]].remove(seq)
        del self.unplayed[seq]
        if response and self._masked_turn is None and MASK.encode() in bodies.of_response(response):
            self._masked_turn = exchange.turn
        return Mover(self._moves).event(response) if response and self._moves else response

    def put_last(self, exchange: Exchange) -> None:
        """The same request gets any other reply that was recorded for it before this one."""
        queue = self._queues[self._keys[exchange.request.seq]]
        queue.remove(exchange.request.seq)
        queue.append(exchange.request.seq)

    def nearest(self, request: ComparableRequest, played_too: bool = False) -> Iterator[Exchange]:
        """The exchanges that may have been meant, the most alike first."""
        parts = self._parts(request)
        key, own = _key(parts), set(parts)
        candidates = list(islice(self.unplayed, MOST_CANDIDATES))
        if played_too:
            played = [seq for seq in self._keys if seq not in self.unplayed]
            candidates += [seq for seq in played if self._keys[seq] == key]
            candidates += played[-MOST_CANDIDATES:]

        def distance(seq: int) -> tuple[bool, bool, bool, int]:
            other = self._parts(self._as_recorded(self.trace.exchanges[seq]), is_recorded=True)
            apart = len(own.symmetric_difference(other)) + abs(len(parts) - len(other))
            return self._keys[seq] != key, seq not in self.unplayed, other[0] != parts[0], apart

        def in_words(exchange: Exchange) -> int:
            return words_apart(words(self._normal(self._as_recorded(exchange))), own_words)

        own_words = words(self._normal(request))
        ranked = sorted((distance(seq), place, seq) for place, seq in enumerate(candidates))
        for _, tied in groupby(ranked, operator.itemgetter(0)):
            exchanges = [self.trace.exchanges[seq] for _, _, seq in tied]
            yield from sorted(exchanges, key=in_words) if exchanges[1:] else exchanges

    def differences(self, recorded: Exchange, request: ComparableRequest) -> list[Difference]:
        (was, old), (now, new) = self._normal(self._as_recorded(recorded)), self._normal(request)
        return [
            *differences(was, now, self._word, "(the path)"),
            *differences(old, new, self._word),
        ]

    def miss(self, request: ComparableRequest, remedy: str) -> str:
        """Why a request was not found."""
        recorded = next(self.nearest(request, played_too=True), None)
        if recorded is None:
            return "the recording holds no request"
        turn, found = recorded.turn, self.differences(recorded, request)
        if not found:
            times = counted(
                list(self._keys.values()).count(self._keys[recorded.request.seq]), "time"
            )
            return f"the recording is used up: the request of turn {turn} was recorded {times}"
        if not found[0].path.startswith("$"):
            was = self._as_recorded(recorded).target
            return f"turn {turn} was recorded for {was}, and this request is for {request.target}"
        lead = "" if self.unplayed else "the recording is used up, and "
        if self._masked_turn is not None:
            remedy = (
                f"The reply of turn {self._masked_turn} held a secret, so the agent got {MASK} in "
                "its place. If that is the cause, record with a stand-in that does not look like "
                "a key, or ignore what differs."
            )
        explained = advice.explained(found, "recorded", "sent")
        return f"{lead}the request differs from recorded turn {turn} {explained}\n{remedy}"

    def normalised(self, value: Object) -> object:
        """With its secrets masked, and without what is ignored."""
        return self._plain(self._ignore.pruned(value))

    def unmasks(self, call: McpCall) -> bool:
        return effects.unmasks(effects.calls_in(self.trace) or (), self._redactor.event(call))

    def masks_in(self, request: ComparableRequest) -> int:
        return jsontext.dumps(self._redactor.value(request.body)).count(MASK)

    def masks_recorded(self, exchange: Exchange) -> int:
        return jsontext.dumps(self._as_recorded(exchange).body).count(MASK)

    def masks_gone(self, recorded: Exchange, request: ComparableRequest) -> int:
        """How many masks stood in text which the request no longer has."""
        found = self.differences(recorded, request)
        return sum(str(each.old).count(MASK) - str(each.new).count(MASK) for each in found)

    def left_over(self, is_spared: Callable[[Exchange], bool]) -> str:
        """Says what was never played, if anything was that is not spared."""
        left = [each for each in self.unplayed.values() if not is_spared(each)]
        if not left:
            return ""
        return (
            f"{self.trace.name}: the agent stopped early, before turn {left[0].turn}. "
            f"{len(left)} of {counted(len(self._keys), 'request')} never came."
        )

    def _as_recorded(self, exchange: Exchange) -> ComparableRequest:
        request, data = exchange.request, bodies.of_request(exchange.request)
        body = exchange.body if data is None else data
        return self._comparable(exchange.method, request.path, request.query, body)

    def _comparable(
        self, method: str, path: str, query: str, body: Object | bytes
    ) -> ComparableRequest:
        if self._format == 1:  # it knew no method, no query, and no body but a JSON object
            return ComparableRequest(
                path, self._ignore.pruned(body) if isinstance(body, dict) else {}
            )
        target = f"{method} {path}{'?' if query else ''}{_readable(query)}"
        if isinstance(body, dict):
            return ComparableRequest(target, self._ignore.pruned(body))
        # A byte that is not UTF-8 is shown as an escape, so text that looks like one must differ.
        data = self._redactor.body(body).replace(b"\\x", b"\\x5cx")
        text = data.decode(errors="backslashreplace")
        return ComparableRequest(target, {"(not a JSON object)": text})

    def _normal(self, request: ComparableRequest) -> list[object]:
        return [self._plain(each) for each in request]

    def _plain(self, value: object) -> object:
        return map_strings(value, lambda text: self._ignore.text(self._redactor.text(text)))

    def _digest(self, data: bytes) -> bytes:
        normal = msgspec.json.encode(self._plain(msgspec.json.decode(data)), order="sorted")
        return hashlib.sha256(normal).digest()[:16]

    def _parts(self, request: ComparableRequest, is_recorded: bool = False) -> list[bytes]:
        """A digest for each message, so that only what is new has to be normalised."""
        parts = [self._digests[jsontext.encode(request.target)]]
        for name, value in sorted(request.body.items()):
            items = value if isinstance(value, list) else [value]
            parts.append(self._digests[jsontext.encode([name, items is value])])
            if is_recorded and not self._ignore.prunes_lists:  # its requests share their items
                parts += self._lists[name].results(items)
            else:
                parts += map(self._digests.__getitem__, map(jsontext.encode, items))
        return parts

    def _of_items(self, items: Sequence[object]) -> list[bytes]:
        known, ids = self._of_recorded, list(map(id, items))
        is_new = map(operator.not_, map(known.__contains__, ids))
        for item in list(compress(items, is_new)):
            known[id(item)] = self._digests[jsontext.encode(item)], item
        return list(map(operator.itemgetter(0), map(known.__getitem__, ids)))


def _key(parts: list[bytes]) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()


def _shape(request: ComparableRequest) -> object:
    return len(request.body), sum(len(as_list(value)) for value in request.body.values())
