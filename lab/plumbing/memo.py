"""Containers that forget, so that a server can run for ever."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from lab.plumbing import limits

K = TypeVar("K")
V = TypeVar("V")

_ENTRY_BYTES = 400


class Memo(dict[K, V]):
    """Results of a pure function. It starts afresh when full.

    A dict rather than `lru_cache`, so that it is bounded by size, and so that
    `map(memo.__getitem__, keys)` over a long transcript runs no Python for what was seen before.
    """

    def __init__(self, compute: Callable[[K], V], size: Callable[[K], int]) -> None:
        self._compute = compute
        self._size = size
        self._held = 0

    def __missing__(self, key: K) -> V:
        value = self._compute(key)
        size = self._size(key) + _ENTRY_BYTES
        if size <= limits.MEMO_BYTES:
            if self._held + size > limits.MEMO_BYTES:
                self.clear()
                self._held = 0
            self._held += size
            self[key] = value
        return value


class Recent(Generic[K, V]):
    """The values that were put last, up to a total weight."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._lock = threading.Lock()  # several servers may run in one process
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()

    def get(self, key: K) -> V | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def values(self) -> list[V]:
        with self._lock:
            return [value for value, _ in self._entries.values()]

    def put(self, key: K, value: V, weight: int = 1) -> None:
        with self._lock:
            if key in self._entries:
                self._room += self._entries.pop(key)[1]
            self._entries[key] = (value, weight)
            self._room -= weight
            while self._room < 0 and len(self._entries) > 1:
                self._room += self._entries.popitem(last=False)[1][1]
