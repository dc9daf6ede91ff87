"""The rules of `--ignore`: a preset's name, a JSON path, or a regex."""

import functools
import os
import re
from collections.abc import Callable, Sequence

from lab.dialects import routes
from lab.errors import LabError
from lab.plumbing.jsontext import Object, as_object, map_strings
from lab.trace.format.redact import folder_pattern, user_pattern
from lab.trace.matching import presets

_BARE_KEYS = "|".join([*routes.HISTORY_KEYS, "tools", "system", "metadata"])  # need no `$.`
_PATH = re.compile(rf"\$[.\[]|(?:{_BARE_KEYS})(?:\[[\d*]+\]|\.\w)")
_PATH_PART = re.compile(r"\.([^.\[\]]+)|\[(\d+|\*)\]")

_STAND_INS = ("folder", "home", "ignored", *(rule[:-1] for rule in presets.PATTERNS))
_STAND_IN = re.compile(f"<(?:{'|'.join(_STAND_INS)})>")


class Ignore:
    def __init__(self, rules: Sequence[str] = (), *recorded_folders: Sequence[str]) -> None:
        """`recorded_folders` are the `folders` of the traces that are compared."""
        self._paths: list[list[str]] = []
        self._patterns: list[Callable[[str], str]] = []
        spelled = dict.fromkeys(
            each for rule in rules for each in presets.BUNDLES.get(rule, [rule])
        )
        self.folders = [os.getcwd(), os.path.expanduser("~")] if presets.FOLDERS in spelled else []
        if self.folders:  # first, since a pattern may match a piece of one
            kinds = [
                zip(each, ("<folder>", "<home>"), strict=False)
                for each in (self.folders, *recorded_folders)
            ]
            names = {folder: name for each in kinds for folder, name in reversed(list(each))}
            pattern = folder_pattern(names)
            self._patterns.append(functools.partial(pattern.sub, lambda found: names[found[0]]))
        for rule in spelled:
            if rule in presets.PATTERNS:
                sub = re.compile(presets.PATTERNS[rule]).sub
                self._patterns.append(functools.partial(sub, f"<{rule[:-1]}>"))
            elif _PATH.match(rule):
                path = rule[1:] if rule.startswith("$") else f".{rule}"
                if _PATH_PART.sub("", path):
                    raise LabError(f"--ignore {rule!r} is not a path like $.messages[*].name")
                self._paths.append([key or index for key, index in _PATH_PART.findall(path)])
            elif rule != presets.FOLDERS:
                replace = user_pattern(rule, "--ignore").replace
                self._patterns.append(functools.partial(replace, stand_in="<ignored>"))

    @property
    def prunes_lists(self) -> bool:
        """Whether `pruned` may make new copies of a list's items."""
        return any(len(path) > 2 for path in self._paths)

    def text(self, text: str) -> str:
        for replace in self._patterns:
            text = replace(text)
        return text

    def around(self, text: str) -> list[str]:
        """The parts of the text that lie between what is ignored."""
        return _STAND_IN.split(self.text(text))

    def value(self, value: object) -> object:
        return map_strings(value, self.text)

    def pruned(self, body: Object) -> Object:
        for path in self._paths:
            body = as_object(_without(body, path))
        return body


def _without(value: object, path: list[str]) -> object:
    head, rest = path[0], path[1:]
    if isinstance(value, list):
        return [
            (_without(item, rest) if rest else None) if head in ("*", str(index)) else item
            for index, item in enumerate(value)
        ]
    if not isinstance(value, dict):
        return value
    return {
        key: _without(item, rest) if head in ("*", key) else item
        for key, item in value.items()
        if rest or head not in ("*", key)
    }
