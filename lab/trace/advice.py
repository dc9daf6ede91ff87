"""A list of differences in words, with the ignore rule that would cover one, where one fits."""

import re
import shlex
from collections.abc import Sequence

from lab.trace import presets
from lab.trace.compare import Difference

_MOST_SHOWN = 30
_INCIDENTAL_KEY = re.compile(
    r"(?i)(^|[._])(id|user|key|seed|metadata|labels|nonce|identifier)($|[._])"
)
_SERIAL = re.compile(r"\b([A-Za-z]+[-_:#])(?=[a-f]*\d)[0-9a-f]{4,}\b")


def rule_for(difference: Difference) -> str:
    old, new, path = difference.old, difference.new, difference.path
    if isinstance(old, str) and isinstance(new, str):
        labels = {found[1] for found in _SERIAL.finditer(old)}
        serials = {f"{label}[0-9a-f]+": f"{label}[0-9a-f]+" for label in sorted(labels)[:20]}
        for rule, pattern in (presets.PATTERNS | serials).items():
            if re.sub(pattern, "", old) == re.sub(pattern, "", new):
                return rule
    return path if "[" not in path and _INCIDENTAL_KEY.search(path) else ""


def explained(found: Sequence[Difference], old_name: str, new_name: str) -> str:
    """To follow the word "differs"."""
    lines = [found[0].explain(old_name, new_name), *_hint(found[0])]
    if found[1:]:
        lines = [f"at {found[0].path} and {len(found) - 1} more (- {old_name}, + {new_name})"]
        for each in found[:_MOST_SHOWN]:
            where = f", at {each.path}" if each.subject else ""
            lines += [f"{each.headline}{where}", *each.lines(), *_hint(each)]
        lines += [f"and {len(found) - _MOST_SHOWN} more"] if found[_MOST_SHOWN:] else []
    return "\n".join(lines)


def _hint(difference: Difference) -> list[str]:
    rule = rule_for(difference)
    return [f"  If that differs on every run: --ignore {shlex.quote(rule)}"] if rule else []


class Unseen:
    """A change stays in every later request of its conversation. This lets it through once."""

    def __init__(self) -> None:
        self._seen: set[object] = set()

    def of(self, found: Sequence[Difference]) -> list[Difference]:
        keys = [(re.sub(r"\[\d+\]", "", each.path), *each.lines()) for each in found]
        fresh = [each for each, key in zip(found, keys, strict=True) if key not in self._seen]
        self._seen.update(keys)
        return fresh

    @property
    def has_seen_any(self) -> bool:
        return bool(self._seen)
