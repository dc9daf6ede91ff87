"""Regexes that users write. One that backtracks without end is given up, and says so."""

import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from lab.errors import ScriptError, clip
from lab.plumbing import limits

if TYPE_CHECKING:
    import regex

T = TypeVar("T")


class UserPattern:
    """Matching releases the interpreter's lock, so other threads go on meanwhile."""

    def __init__(self, source: str) -> None:
        """Raises ValueError if it is not a regex of Python's own syntax."""
        import regex  # most runs have no pattern

        try:
            re.compile(source)
            self._compiled = regex.compile(source)
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            raise ValueError(f"not a valid regex: {error}") from None
        self.source = source

    def search(self, text: str) -> "regex.Match[str] | None":
        return self._timed(text, lambda t: self._compiled.search(text, concurrent=True, timeout=t))

    def spans(self, text: str) -> list[tuple[int, int]]:
        find = functools.partial(self._compiled.finditer, text, concurrent=True)
        return self._timed(text, lambda t: [found.span() for found in find(timeout=t)])

    def replace(self, text: str, stand_in: str) -> str:
        sub = functools.partial(self._compiled.sub, stand_in, text, concurrent=True)
        return self._timed(text, lambda t: sub(timeout=t))

    def _timed(self, text: str, match: Callable[[float], T]) -> T:
        seconds = limits.REGEX_SECONDS * (1 + len(text) // limits.MIB)
        try:
            return match(seconds)
        except TimeoutError:
            raise ScriptError(
                "lab_slow_regex",
                f"a regex took over {seconds} s on a text of {len(text):,} characters, and was "
                f"given up: {clip(self.source, 60)}. A repeat inside a repeat, as in (a+)+, is the "
                "usual cause.",
            ) from None


compiled = functools.lru_cache(maxsize=512)(UserPattern)
