"""Matches live requests to recorded ones."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Sequence

import msgspec

from lab import jsontext
from lab.errors import ScriptError
from lab.jsontext import Object, map_strings
from lab.memo import Memo
from lab.trace.compare import Ignore, first_difference
from lab.trace.exchanges import Exchange, Trace, counted
from lab.trace.redact import Redactor

_Key = tuple[object, ...]
_CANDIDATES = 16


class Playback:
    def __init__(self, trace: Trace, redactor: Redactor, ignore: Sequence[str] = ()) -> None:
        self._name = trace.name
        self._redactor = redactor
        self._ignore = Ignore([*trace.header.ignore, *ignore])
        self._digests = Memo(self._digest, len)
        self._recorded = trace.exchanges
        self._keys = {seq: self._key(e.request.path, e.body) for seq, e in trace.exchanges.items()}
        self._unplayed = dict(trace.exchanges)
        self._queues: defaultdict[_Key, deque[int]] = defaultdict(deque)
        for seq, key in self._keys.items():
            self._queues[key].append(seq)

    def take(self, path: str, body: Object) -> Exchange:
        """The first unplayed exchange with this request. Raises ScriptError on a miss."""
        key = self._key(path, body)
        if self._queues.get(key):
            return self._unplayed.pop(self._queues[key].popleft())
        live = self._normal(self._ignore.pruned(body))
        nearest = self._nearest(key)
        for exchange in nearest:
            seq = exchange.request.seq
            same_path = exchange.request.path == path
            if (
                same_path
                and seq in self._unplayed
                and not first_difference(self._of(exchange), live)
            ):
                self._queues[self._keys[seq]].remove(seq)  # it differed only under a mask
                return self._unplayed.pop(seq)
        raise ScriptError(
            "lab_replay_miss", f"{self._name}: {self._miss(path, key, live, nearest)}"
        )

    def unplayed(self) -> str:
        """Says what is left, if anything is."""
        if not self._unplayed:
            return ""
        first = next(iter(self._unplayed.values()))
        return (
            f"{self._name}: the agent stopped early, before turn {first.turn}. "
            f"{len(self._unplayed)} of {counted(len(self._recorded), 'request')} never came."
        )

    def _miss(self, path: str, key: _Key, live: object, nearest: list[Exchange]) -> str:
        if not nearest:
            return "the recording holds no request"
        turn, recorded_path = nearest[0].turn, nearest[0].request.path
        difference = first_difference(self._of(nearest[0]), live)
        if recorded_path != path:
            return f"turn {turn} was recorded for {recorded_path}, and this request is for {path}"
        if difference is None:
            times = counted(list(self._keys.values()).count(key) or 1, "time")
            return f"the recording is used up: the request of turn {turn} was recorded {times}"
        lead = "" if self._unplayed else "the recording is used up, and "
        return (
            f"{lead}the request differs from recorded turn {turn} "
            f"{difference.explain('recorded', 'sent')}\n"
            "If the change is meant, record again. If it differs on every run, ignore it."
        )

    def _nearest(self, key: _Key) -> list[Exchange]:
        parts = set(key)

        def distance(seq: int) -> tuple[bool, bool, int]:
            other = self._keys[seq]
            apart = len(parts.symmetric_difference(other)) + 2 * abs(len(key) - len(other))
            return other != key, seq not in self._unplayed, apart

        return [self._recorded[seq] for seq in sorted(self._keys, key=distance)[:_CANDIDATES]]

    def _of(self, exchange: Exchange) -> object:
        return self._normal(self._ignore.pruned(exchange.body))

    def _normal(self, value: object) -> object:
        return map_strings(value, lambda text: self._ignore.text(self._redactor.text(text)))

    def _digest(self, data: bytes) -> bytes:
        normal = msgspec.json.encode(self._normal(msgspec.json.decode(data)), order="sorted")
        return hashlib.sha256(normal).digest()

    def _key(self, path: str, body: Object) -> _Key:
        """A digest for each message, so that only what is new has to be normalised."""
        key: list[object] = [path]
        for name, value in sorted(self._ignore.pruned(body).items()):
            items = value if isinstance(value, list) else [value]
            key += [name, items is value]
            key += map(self._digests.__getitem__, map(jsontext.encode, items))
        return tuple(key)
