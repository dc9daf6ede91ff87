"""Matches live requests to recorded ones."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote_plus

import msgspec

from lab import jsontext
from lab.credentials import MASK
from lab.errors import ScriptError
from lab.jsontext import Object, map_strings
from lab.memo import Memo
from lab.trace import bodies
from lab.trace.compare import ANY_WORD, VALUE_WORD, first_difference
from lab.trace.events import Response
from lab.trace.exchanges import Exchange, Trace, counted
from lab.trace.ignore import Ignore
from lab.trace.redact import Mover, Redactor

_Key = tuple[object, ...]


class _Asked(NamedTuple):
    """All of a request that counts in a match."""

    target: str  # the method, path and query, as far as the trace's format holds them
    body: Object


class Playback:
    def __init__(self, trace: Trace, redactor: Redactor, ignore: Sequence[str] = ()) -> None:
        self.format = trace.header.format
        self._name = trace.name
        self._redactor = redactor
        self._ignore = Ignore([*trace.header.ignore, *ignore], trace.header.folders)
        moves = zip(trace.header.folders, self._ignore.folders, strict=False)
        self._moves = {old: new for old, new in reversed(list(moves)) if old != new}
        self._digests = Memo(self._digest, len)
        self._recorded = trace.exchanges
        self._asked = {seq: self._as_recorded(each) for seq, each in trace.exchanges.items()}
        self._keys = {seq: self._key(asked) for seq, asked in self._asked.items()}
        self._unplayed = dict(trace.exchanges)
        self._queues: defaultdict[_Key, deque[int]] = defaultdict(deque)
        for seq, key in self._keys.items():
            self._queues[key].append(seq)
        self._masked_turn: int | None = None  # the first whose reply was played with a mask in it
        # A secret may be known only while recording, and then its mask must match a live word.
        has_masks = any(each.request.masked for each in trace.exchanges.values())
        self._word = ANY_WORD if self.format == 1 else VALUE_WORD if has_masks else None

    def take(self, method: str, path: str, query: str, data: bytes) -> Exchange:
        """The first unplayed exchange with this request. Raises ScriptError on a miss."""
        body = jsontext.loads_or(data, None)
        asked = self._asking(method, path, query, body if isinstance(body, dict) else data)
        key = self._key(asked)
        if self._queues.get(key):
            return self._play(self._queues[key][0])
        live, nearest = self._normal(asked), self._nearest(key)
        for seq in nearest:
            is_like = len(self._keys[seq]) == len(key) and seq in self._unplayed
            if is_like and not first_difference(
                self._normal(self._asked[seq]), live, word=self._word
            ):
                return self._play(seq)  # it differed only under a mask, or as 1 does from 1.0
        raise ScriptError("lab_replay_miss", f"{self._name}: {self._miss(asked, key, nearest)}")

    def _play(self, seq: int) -> Exchange:
        self._queues[self._keys[seq]].remove(seq)
        exchange = self._unplayed.pop(seq)
        if exchange.response and self._masked_turn is None:
            has_mask = MASK.encode() in bodies.of_response(exchange.response)
            self._masked_turn = exchange.turn if has_mask else None
        return exchange

    def moved(self, response: Response) -> Response:
        """The response with this run's folders for the recorded ones, if those are ignored."""
        return Mover(self._moves).event(response) if self._moves else response

    def _as_recorded(self, exchange: Exchange) -> _Asked:
        request, data = exchange.request, bodies.of_request(exchange.request)
        body = exchange.body if data is None else data
        return self._asking(request.method, request.path, request.query, body)

    def _asking(self, method: str, path: str, query: str, body: Object | bytes) -> _Asked:
        if self.format == 1:  # it knew no method, no query, and no body but a JSON object
            return _Asked(path, self._ignore.pruned(body) if isinstance(body, dict) else {})
        target = f"{method} {path}{'?' if query else ''}{unquote_plus(query)}"
        if isinstance(body, dict):
            return _Asked(target, self._ignore.pruned(body))
        text = self._redactor.body(body).decode(errors="backslashreplace")
        return _Asked(target, {"(not a JSON object)": text})

    def unplayed(self) -> str:
        """Says what is left, if anything is."""
        if not self._unplayed:
            return ""
        first = next(iter(self._unplayed.values()))
        return (
            f"{self._name}: the agent stopped early, before turn {first.turn}. "
            f"{len(self._unplayed)} of {counted(len(self._recorded), 'request')} never came."
        )

    def _miss(self, asked: _Asked, key: _Key, nearest: list[int]) -> str:
        if not nearest:
            return "the recording holds no request"
        turn, recorded = self._recorded[nearest[0]].turn, self._asked[nearest[0]]
        (was, old), (now, new) = self._normal(recorded), self._normal(asked)
        if first_difference(was, now, word=self._word):
            now = f"this request is for {asked.target}"
            return f"turn {turn} was recorded for {recorded.target}, and {now}"
        difference = first_difference(old, new, word=self._word)
        if difference is None:
            times = counted(list(self._keys.values()).count(key) or 1, "time")
            return f"the recording is used up: the request of turn {turn} was recorded {times}"
        lead = "" if self._unplayed else "the recording is used up, and "
        advice = "If the change is meant, record again. If it differs on every run, ignore it."
        if self._masked_turn is not None:
            advice = (
                f"The reply of turn {self._masked_turn} held a secret, so the agent got {MASK} in "
                "its place. If that is the cause, record with a stand-in that does not look like "
                "a key, or ignore what differs."
            )
        return (
            f"{lead}the request differs from recorded turn {turn} "
            f"{difference.explain('recorded', 'sent')}\n{advice}"
        )

    def _nearest(self, key: _Key) -> list[int]:
        parts = set(key)

        def distance(seq: int) -> tuple[bool, bool, bool, int]:
            other = self._keys[seq]
            apart = len(parts.symmetric_difference(other)) + 2 * abs(len(key) - len(other))
            return other != key, seq not in self._unplayed, other[0] != key[0], apart

        return sorted(self._keys, key=distance)

    def _normal(self, asked: _Asked) -> list[object]:
        return [self._plain(each) for each in asked]

    def _plain(self, value: object) -> object:
        return map_strings(value, lambda text: self._ignore.text(self._redactor.text(text)))

    def _digest(self, data: bytes) -> bytes:
        normal = msgspec.json.encode(self._plain(msgspec.json.decode(data)), order="sorted")
        return hashlib.sha256(normal).digest()

    def _key(self, asked: _Asked) -> _Key:
        """A digest for each message, so that only what is new has to be normalised."""
        key = [self._plain(asked.target)]
        for name, value in sorted(asked.body.items()):
            items = value if isinstance(value, list) else [value]
            key += [name, items is value]
            key += map(self._digests.__getitem__, map(jsontext.encode, items))
        return tuple(key)
