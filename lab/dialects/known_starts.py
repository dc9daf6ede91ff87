"""Decodes a long request without reading the part of its history that an earlier one had."""

import collections
import contextlib
import secrets
from collections.abc import Callable
from typing import Generic, TypeVar

from msgspec import Raw, Struct

from lab.plumbing import limits

T = TypeVar("T")

LONG = range(32 * 1024, limits.JSON_VALUES)  # bytes. A longer body must have its values counted.
_MARK = f'"{secrets.token_hex(16)}"'.encode()  # stands for the entries that were cut out
_UNSETTLED = 2  # entries at the end, which a client may yet change
_MOST_GROWTH = 1.25


class _Start(Struct, frozen=True):
    data: bytes  # of a request, up to the end of `entries`
    shortened: bytes  # the same, with the mark in their place
    entries: list[Raw]


class KnownStarts(Generic[T]):
    """It gives just what `decode` gives, which is a struct with its history under `key`."""

    def __init__(self, decode: Callable[[bytes], T], key: str) -> None:
        self._decode, self._key = decode, key
        self._starts: collections.deque[_Start] = collections.deque(maxlen=4)

    def decode(self, data: bytes) -> T:
        for start in self._starts.copy():  # threads share it
            is_near = len(data) < _MOST_GROWTH * len(start.data) and data.startswith(start.data)
            if is_near and (body := self._after(start, data)) is not None:
                return body
        body = self._decode(data)
        history = getattr(body, self._key)
        if isinstance(history, list) and (entries := history[:-_UNSETTLED]):
            first, last = bytes(entries[0]), bytes(entries[-1])
            known = data[: data.rfind(last) + len(last)]
            start = _Start(known, data[: data.find(first)] + _MARK, entries)
            if self._after(start, data) == body:  # else those bytes were found in another place
                self._starts.appendleft(start)
        return body

    def _after(self, start: _Start, data: bytes) -> T | None:
        with contextlib.suppress(ValueError):  # to be told with its place in the whole body
            body = self._decode(start.shortened + data[len(start.data) :])
            history = getattr(body, self._key)
            if isinstance(history, list) and history[:1] == [Raw(_MARK)]:
                history[:1] = start.entries
                return body
        return None
