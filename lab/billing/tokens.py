"""Text to o200k_base tokens, from the vocabulary in the package."""

import binascii
import functools
import gzip
import re
import threading
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import tiktoken

from lab.plumbing.memo import Memo

VOCABULARY = Path(__file__).with_name("o200k_base.tiktoken.gz")

_LOADING = threading.Lock()

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PATTERN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# tiktoken panics on a very long run of one character, so long text is encoded in windows.
# No token spans a letter or digit and one of these marks, so cutting there changes no count.
_WINDOW = 32768
_SEAM = re.compile(r"(?<=[^\W_])[ \n,.\"/+。，]")


@functools.cache
def encoding() -> tiktoken.Encoding:
    with _LOADING:  # so that threads that arrive together share one load
        return _load()


@functools.cache
def _load() -> tiktoken.Encoding:
    words = gzip.decompress(VOCABULARY.read_bytes()).split()[::2]  # each line ends in its number
    ranks = dict(zip(map(binascii.a2b_base64, words), range(len(words)), strict=True))
    return tiktoken.Encoding(
        "o200k_base", pat_str=_PATTERN, mergeable_ranks=ranks, special_tokens={}
    )


def windows(text: str) -> Iterator[list[int]]:
    start = 0
    while len(text) - start > _WINDOW:
        seam = _SEAM.search(text, start + _WINDOW // 2, start + _WINDOW)
        end = seam.start() if seam else start + _WINDOW
        yield encoding().encode_ordinary(text[start:end])
        start = end
    yield encoding().encode_ordinary(text[start:])


def encode(text: str) -> list[int]:
    return [token for window in windows(text) for token in window]


def _pieces(text: str) -> tuple[str, ...]:
    _, offsets = encoding().decode_with_offsets(encode(text))
    return tuple(text[a:b] for a, b in pairwise([*offsets, len(text)]) if a < b)


def count_once(text: str) -> int:
    """For a caller that remembers the result itself."""
    if len(text) <= _WINDOW:
        return len(encoding().encode_ordinary(text))
    return sum(map(len, windows(text)))


count = Memo(count_once, len).__getitem__

# The text cut at its tokens. Tokens that share a character stay in one piece.
pieces = Memo(_pieces, lambda text: 20 * len(text)).__getitem__
