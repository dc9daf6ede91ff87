"""Shortens a tool's result, and tells the model so."""

import re

from lab.errors import clip, clip_start

LEAST = 2000  # characters that a result can always keep
_NOTE = "\n[The result was too large, so {:,} characters are left out here.]\n"
_EARLIER_NOTE = re.compile(r"\n\[The result was too large, so ([\d,]{1,20}) characters are left")


def shorten(text: str, width: int) -> str:
    """The start and the end of a longer text, in at most `width` characters."""
    if len(text) <= width:
        return text
    room = width - len(_NOTE) - 20
    start, end = clip(text, room * 3 // 4).removesuffix("…"), clip_start(text, room // 4)
    left_out = len(text) - len(start) - len(end)
    if earlier := _EARLIER_NOTE.search(text, len(start), len(text) - len(end)):
        count = int(earlier[1].replace(",", "") or 0)
        left_out += count - len(_NOTE.format(count))
    return start + _NOTE.format(left_out) + end
