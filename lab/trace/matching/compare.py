"""Every place where two JSON values differ, as a person would describe it."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from lab.errors import clip, clip_start
from lab.plumbing.jsontext import as_list, as_object, as_text, canonical, dumps
from lab.plumbing.prefixes import common_start
from lab.redaction.credentials import MASK

ABSENT = object()
MOST_CANDIDATES = 200  # that are tried in looking for the most similar
_MOST_MASKS = 1000
_MOST_LINES = 40
_MOST_ALIGNED = 2000  # items of a list. Longer ones are compared place by place.
ANY_WORD = re.compile(r"\S{1,4096}")
VALUE_WORD = re.compile(r'[^\s"]{1,4096}')  # it cannot run on into the next field of compact JSON

Word = re.Pattern[str] | None  # what a mask in the old value stands for, if anything


class Difference(NamedTuple):
    path: str
    old: object
    new: object
    subject: str = ""  # what stands there, in words, such as "the tool refund"
    change: str = "changed"

    @property
    def headline(self) -> str:
        return f"{self.subject or self.path} {self.change}"

    def explain(self, old_name: str, new_name: str) -> str:
        said = [f"  ({self.headline})"] if self.subject or self.change != "changed" else []
        return "\n".join([f"at {self.path} (- {old_name}, + {new_name})", *self.lines(), *said])

    def lines(self) -> list[str]:
        if isinstance(self.old, str) and isinstance(self.new, str):
            lines = list(_changed_lines(self.old, self.new))
            more = [f"  and {len(lines) - _MOST_LINES} more lines"] if lines[_MOST_LINES:] else []
            return lines[:_MOST_LINES] + more
        shown = ("(nothing)" if v is ABSENT else clip(dumps(v), 300) for v in (self.old, self.new))
        return [f"  {sign} {text}" for sign, text in zip("-+", shown, strict=True)]


def _changed_lines(old: str, new: str) -> Iterator[str]:
    was, now = (text.replace("\r", "\\r").split("\n") for text in (old, new))
    for old_lines, new_lines in _unequal_runs(was, now):
        removed, added = [was[i] for i in old_lines], [now[i] for i in new_lines]
        for sign, lines, others in (("-", removed, added), ("+", added, removed)):
            for line, other in zip(lines, [*others, *[""] * len(lines)], strict=False):
                start = max(len(os.path.commonprefix([line, other])) - 50, 0)
                shown = clip_start(line, len(line) - start) if start else line
                yield f"  {sign} {'…' if start else ''}{clip(shown, 160)}"


def _unequal_runs(old: list[str], new: list[str]) -> Iterator[tuple[range, range]]:
    start = common_start(old, new)
    end = common_start(old[start:][::-1], new[start:][::-1])
    was, now = old[start : len(old) - end], new[start : len(new) - end]
    if len(was) + len(now) > _MOST_ALIGNED:
        yield range(start, start + len(was)), range(start, start + len(now))
        return
    for kind, a, b, c, d in difflib.SequenceMatcher(None, was, now, autojunk=False).get_opcodes():
        if kind != "equal":
            yield range(start + a, start + b), range(start + c, start + d)


def words(value: object) -> Counter[str]:
    return Counter(re.findall(r"\\.|\w+", dumps(value)))


def words_apart(old: Counter[str], new: Counter[str]) -> int:
    """Tells which of several values was edited, where each differs in as many places."""
    return (old - new).total() + (new - old).total()


def first_difference(old: object, new: object, word: Word = ANY_WORD) -> Difference | None:
    return next(differences(old, new, word), None)


def differences(
    old: object, new: object, word: Word = ANY_WORD, path: str = "$", subject: str = ""
) -> Iterator[Difference]:
    """Every place where the values differ. The order of keys does not count."""
    if old is ABSENT or new is ABSENT:
        inner = _subject(new if old is ABSENT else old, path)
        change = "was added" if old is ABSENT else "was removed"
        yield Difference(
            path, old, new, inner or subject, change if inner or not subject else "changed"
        )
    elif isinstance(old, dict) and isinstance(new, dict):
        subject = _subject(old, path) or subject
        for key in old | new:
            was, now = old.get(key, ABSENT), new.get(key, ABSENT)
            yield from differences(was, now, word, f"{path}.{key}", subject)
    elif isinstance(old, list) and isinstance(new, list):
        yield from in_lists(old, new, word, path, subject)
    elif isinstance(old, str) and isinstance(new, str) and word and MASK in old:
        if old != new and not _fits(old.split(MASK), new, word):
            yield Difference(path, old, _masked_like(old, new), subject)
    elif old != new or isinstance(old, bool) != isinstance(new, bool):
        yield Difference(path, old, new, subject)


def in_lists(
    old: list[object], new: list[object], word: Word, path: str, subject: str = "", skipped: int = 0
) -> Iterator[Difference]:
    """Items are paired by what they are, so one that was added is not taken for a change.

    `skipped` items before these are the same.
    """
    was, now = list(map(canonical, old)), list(map(canonical, new))
    if was != now and sorted(was) == sorted(now):
        before, after = ([_name(item) or item for item in each] for each in (old, new))
        yield Difference(path, before, after, subject, "changed its order")
        return
    pairs = list(_pairs(old, new, was, now))
    if len(old) == len(new) and any(None in pair for pair in pairs):
        # Masks and the spelling of numbers may make items look unlike that are the same.
        places = zip(old, new, strict=True)
        if not any(first_difference(a, b, word) for a, b in places):
            return
    gone = {was[i]: i for i, j in pairs if i is not None and j is None}
    moved = {
        j: gone.pop(now[j]) for i, j in pairs if i is None and j is not None and now[j] in gone
    }
    sources = set(moved.values())
    for i, j in pairs:
        place = f"{path}[{skipped + ((i or 0) if j is None else j)}]"
        if j is not None and j in moved:
            origin = f"{path}[{skipped + moved[j]}]"
            yield Difference(place, origin, place, _subject(new[j], place) or subject, "was moved")
            continue
        if i in sources:
            continue
        a, b = ABSENT if i is None else old[i], ABSENT if j is None else new[j]
        yield from differences(a, b, word, place, subject)


def _pairs(
    old: list[object], new: list[object], was: list[str], now: list[str]
) -> Iterator[tuple[int | None, int | None]]:
    """The places of the items that differ. Among those, items of one kind belong together."""
    for olds, news in _unequal_runs(was, now):
        kinds = [_kind(old[i]) for i in olds], [_kind(new[j]) for j in news]
        i = j = 0
        for removed, added in (*_unequal_runs(*kinds), (range(len(olds), 0), range(len(news), 0))):
            yield from zip(olds[i : removed.start], news[j : added.start], strict=True)
            yield from zip_longest(olds[removed.start : removed.stop], ())
            yield from zip_longest((), news[added.start : added.stop])
            i, j = removed.stop, added.stop


def _name(item: object) -> str:
    """A tool's or a call's name, which may stand one level down."""
    fields = as_object(item)
    names = (as_object(each).get("name") for each in (fields, *fields.values()))
    return as_text(next(filter(None, names), ""))


def _kind(item: object) -> str:
    fields = as_object(item)
    return f"{fields.get('role')} {fields.get('type')} {_name(item)}"


def _subject(item: object, path: str) -> str:
    """An entry of a list of tools or of messages, in words."""
    fields = as_object(item)
    if not (fields and path.endswith("]")):
        return ""
    if re.search(r"(?i)(tools|declarations|functions)\[\d+\]$", path):
        name = _name(item) or as_text(fields.get("type"))
        return f"the tool {clip(name, 64)}" if name else ""
    if path.count("[") > 1:
        return ""
    inner = [each for value in fields.values() for each in map(as_object, as_list(value))]
    marks = " ".join(f"{each.get('type')} {' '.join(each)}" for each in (fields, *inner))
    role = as_text(fields.get("role"))
    if role == "tool" or re.search(r"(?i)call_output|tool_?result|function_?response", marks):
        return "a tool's result"
    if role in ("system", "developer"):
        return "the system prompt"
    return f"the {clip(role, 20)}'s message" if role else ""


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
