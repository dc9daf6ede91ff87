"""A list of differences in words, with the ignore rule that would cover one, where one fits."""

import re
import shlex
from collections.abc import Sequence

from lab.trace.matching import presets
from lab.trace.matching.compare import Difference

_MOST_SHOWN = 30
_INCIDENTAL_KEY = re.compile(
    r"(?i)[._](id|user|key|seed|metadata|labels|nonce|identifier)(_[^.]*)?(?=$|\.)"
)
_SERIAL = re.compile(r"\b([A-Za-z]+[-_:#])(?=[a-f]*\d)[0-9a-f]{4,}\b")


def _rules_for(difference: Difference) -> list[str]:
    old, new, path = difference.old, difference.new, difference.path
    if isinstance(old, str) and isinstance(new, str):
        labels = {found[1] for found in _SERIAL.finditer(old)}
        serials = {f"{label}[0-9a-f]+": f"{label}[0-9a-f]+" for label in sorted(labels)[:20]}
        rules = []
        for rule, pattern in (presets.PATTERNS | serials).items():
            if re.findall(pattern, old) != re.findall(pattern, new):
                rules.append(rule)
                old, new = re.sub(pattern, "<>", old), re.sub(pattern, "<>", new)
                if old == new:
                    return rules
    found = None if "[" in path else _INCIDENTAL_KEY.search(path)
    if found is None:
        return []
    # A rule cannot name a key that has a dot in it, so a deep path is cut back to what holds it.
    return [path[: found.end()] if path.count(".", found.end()) > 1 else path]


def explained(found: Sequence[Difference], old_name: str, new_name: str) -> str:
    """The differences in words, written to follow the word "differs"."""
    lines = [found[0].explain(old_name, new_name), *_hint(found[0])]
    if found[1:]:
        lines = [f"at {found[0].path} and {len(found) - 1} more (- {old_name}, + {new_name})"]
        for each in found[:_MOST_SHOWN]:
            where = f", at {each.path}" if each.subject else ""
            lines += [f"{each.headline}{where}", *each.lines(), *_hint(each)]
        lines += [f"and {len(found) - _MOST_SHOWN} more"] if found[_MOST_SHOWN:] else []
    return "\n".join(lines)


def _hint(difference: Difference) -> list[str]:
    rules = _rules_for(difference)
    flags = " ".join(f"--ignore {shlex.quote(rule)}" for rule in rules)
    # pytest has an --ignore of its own, which would take the rule for a path and say nothing.
    return [f"  If that differs on every run: {flags} (in a test, ignore={rules})"] if rules else []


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
