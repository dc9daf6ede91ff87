"""Each request repeats the history before it. These skip what is the same as last time."""

import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, count
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_STRIDE = 256  # items that are compared at once


def common_start(old: Sequence[object], new: Sequence[object]) -> int:
    """How many items are equal at the start. It compares slices, for speed."""
    if not (old and new):
        return 0
    # Usually all are equal but perhaps the last, off which a client has moved its cache mark.
    start, last = 0, min(len(old), len(new)) - 1
    if old[:last] == new[:last]:
        return last + (old[last] == new[last])
    while old[start : start + _STRIDE] == new[start : start + _STRIDE]:
        start += _STRIDE
    differs = map(operator.ne, old[start : start + _STRIDE], new[start : start + _STRIDE])
    return next(compress(count(start), differs))


def identical_start(old: Sequence[object], new: Sequence[object]) -> int:
    """The same by identity, for JSON values: to Python, `1` equals `true`."""
    return next(compress(count(), map(operator.is_not, old, new)), min(len(old), len(new)))


class PrefixCache(Generic[T, R]):
    """Computes a result for each item of a list, and reuses those of the last list's start."""

    def __init__(
        self,
        compute: Callable[[Sequence[T]], Iterable[R]],
        shared: Callable[[Sequence[T], Sequence[T]], int] = common_start,
    ) -> None:
        """`compute` takes all new items at once, so that it can be a `map` that runs no Python."""
        self._compute, self._shared = compute, shared
        self._latest: tuple[Sequence[T], list[R]] = ((), [])  # one value, since threads share it

    def results(self, items: Sequence[T]) -> list[R]:
        """Both lists are kept, so neither may be changed afterwards."""
        old, known = self._latest
        results = known[: self._shared(old, items)]
        results += self._compute(items[len(results) :])
        self._latest = items, results
        return results
