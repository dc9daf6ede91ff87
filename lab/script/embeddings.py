"""Vectors that are a pure function of a text, and nearer for texts that share words."""

import hashlib
import math
import re
import struct
from collections import Counter
from collections.abc import Iterator

from lab.billing import tokens

_WORD = re.compile(r"[\u3040-\u9fff\uac00-\ud7af]|[^\W_\u3040-\u9fff\uac00-\ud7af]+")
_ENDING = re.compile(r"(?<=\w{3})(?:ing|ed|es|e|(?<!s)s)$")
_PLACES = 8  # of the vector, over which one word is spread
_COMMON, _RARE = 250, 20_000  # token ids
_FAINT = 0.05


def vector(source: str | list[int], dimensions: int) -> list[float]:
    """A unit vector, at the precision of float32 so that both encodings give the same values."""
    values = [0.0] * dimensions
    # The whole input adds a trace of its own, so that no vector is zero and no two are the same.
    for feature, weight in (*_features(source), (f"all {source}", _FAINT)):
        digest = hashlib.blake2b(feature.encode(), digest_size=4 * _PLACES).digest()
        for place, number in enumerate(struct.unpack(f"<{_PLACES}I", digest)):
            values[number // 2 % dimensions] += (weight if number % 2 else -weight) * 1.01**place
    length = math.hypot(*values)
    layout = f"<{dimensions}f"
    return list(struct.unpack(layout, struct.pack(layout, *(each / length for each in values))))


def _features(source: str | list[int]) -> Iterator[tuple[str, float]]:
    if isinstance(source, str):
        for word, times in Counter(_WORD.findall(source.casefold())).items():
            ids = tokens.encode(f" {word}")
            rarity = _rarity(ids[0] if len(ids) == 1 else _RARE)
            yield _ENDING.sub("", word), rarity * (1 + math.log(times))
    else:
        for token, times in Counter(source).items():
            yield f"#{token}", _rarity(token) * (1 + math.log(times))


def _rarity(token: int) -> float:
    """A vocabulary is in order of frequency, so a low id is a word that says little."""
    return _FAINT + math.log(min(max(token, _COMMON), _RARE) / _COMMON)
