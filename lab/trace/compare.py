"""Where two JSON values first differ, after what may change between runs is set aside."""

import difflib
import os
import re
from typing import NamedTuple

from lab.credentials import MASK
from lab.errors import clip
from lab.jsontext import dumps

_ABSENT = object()
_MOST_MASKS = 1000
ANY_WORD = re.compile(r"\S{1,4096}")
VALUE_WORD = re.compile(r'[^\s"]{1,4096}')  # it cannot run on into the next field of compact JSON


class Difference(NamedTuple):
    path: str
    old: object
    new: object

    def explain(self, old_name: str, new_name: str) -> str:
        return "\n".join([f"at {self.path} (- {old_name}, + {new_name})", *self._lines()])

    def _lines(self) -> list[str]:
        if isinstance(self.old, str) and isinstance(self.new, str):
            same = len(os.path.commonprefix([self.old, self.new]))
            start = max(self.old.rfind("\n", 0, same) + 1, same - 50)
            lead = "…" if start and self.old[start - 1] != "\n" else ""
            old, new = (
                (lead + text[start:][:4000]).replace("\r", "\\r").split("\n")
                for text in (self.old, self.new)
            )
            changes = list(difflib.unified_diff(old, new, lineterm="", n=1))[3:]
            return [f"  {line[0]} {clip(line[1:], 160)}" for line in changes[:8] if line[0] != "@"]
        shown = ("(nothing)" if v is _ABSENT else clip(dumps(v), 300) for v in (self.old, self.new))
        return [f"  {sign} {text}" for sign, text in zip("-+", shown, strict=True)]


def first_difference(
    old: object, new: object, path: str = "$", word: re.Pattern[str] | None = ANY_WORD
) -> Difference | None:
    """The order of keys does not count. A mask in `old` stands for one `word`, if that is given."""
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(f".{key}", old.get(key, _ABSENT), new.get(key, _ABSENT)) for key in old | new]
    elif isinstance(old, list) and isinstance(new, list):
        pairs = [
            (f"[{i}]", old[i] if i < len(old) else _ABSENT, new[i] if i < len(new) else _ABSENT)
            for i in range(max(len(old), len(new)))
        ]
    elif old == new and isinstance(old, bool) == isinstance(new, bool):
        return None
    elif isinstance(old, str) and isinstance(new, str) and word and MASK in old:
        return (
            None
            if _fits(old.split(MASK), new, word)
            else Difference(path, old, _masked_like(old, new))
        )
    else:
        return Difference(path, old, new)
    return next(
        filter(None, (first_difference(a, b, path + part, word) for part, a, b in pairs)), None
    )


def _fits(parts: list[str], text: str, word: re.Pattern[str]) -> bool:
    """Whether the text is these parts with a word between each two. The first fit is the best."""
    first, *middle, last = parts
    if not (text.startswith(first) and text.endswith(last)):
        return False
    at, end = len(first), len(text) - len(last)
    for part in middle:
        found = text.find(part, at + 1, end)
        if found < 0 or not word.fullmatch(text, at, found):
            return False
        at = found + len(part)
    return at < end and bool(word.fullmatch(text, at, end))


def _masked_like(old: str, new: str) -> str:
    """Hides the word after what stood before each mask, so that a diff does not print it."""
    befores = {before[-12:] for before in old.split(MASK)[:-1]}
    lead = "|".join(re.escape(before) or r"\A" for before in sorted(befores)[:_MOST_MASKS])
    return re.sub(rf"({lead})[^\s\"',]+", rf"\1{MASK}", new)
