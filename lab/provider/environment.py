"""The variables that point a program at the lab."""

import os
from collections.abc import Sequence
from typing import ClassVar

from lab.dialects.vendors import ALWAYS, KEY_VARIABLES, ON_REQUEST, Vendor
from lab.redaction import credentials

Changes = dict[str, str | None]  # None takes a variable away

DUMMY_KEY = "sk-lab-dummy-key-that-is-no-secret"
_NO_CALL_OUTS = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "DO_NOT_TRACK": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def variables(root: str, vendors: Sequence[str] = (), *, real_keys: bool = False) -> Changes:
    """The base URLs under `root`, and unless `real_keys`, dummy keys and no call-outs."""
    found = _of(ALWAYS, root, real_keys) | of_vendors(root, vendors, real_keys=real_keys)
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if direct != "*":
        hosts = dict.fromkeys(filter(None, [*(direct or "").split(","), "127.0.0.1"]))
        found["NO_PROXY"] = found["no_proxy"] = ",".join(hosts)
    return found if real_keys else found | _NO_CALL_OUTS


def of_vendors(root: str, vendors: Sequence[str], *, real_keys: bool = False) -> Changes:
    """Only the variables of the vendors that have to be asked for."""
    return _of([ON_REQUEST[name] for name in vendors], root, real_keys)


def _of(chosen: Sequence[Vendor], root: str, real_keys: bool) -> Changes:
    found: Changes = {name: None for each in chosen for name in (*each.withheld, *each.unset)}
    found |= {name: root + each.url_suffix for each in chosen for name in each.url_variables}
    found |= {name: root + suffix for each in chosen for name, suffix in each.other_urls.items()}
    found |= {k: os.environ.get(k, v) for each in chosen for k, v in each.defaults().items()}
    keys = [name for each in chosen for name in each.key_variables]
    keys += [name for each in chosen for name in each.token_variables if name in os.environ]
    return found if real_keys else found | dict.fromkeys(keys, DUMMY_KEY)


def real_keys() -> dict[str, str]:
    return {name: os.environ[name] for name in KEY_VARIABLES if name in os.environ}


class Applied:
    """Sets variables until `undo`. Several may overlap, and end in any order."""

    _open: ClassVar[list["Applied"]] = []

    def __init__(self, changes: Changes) -> None:
        self.changes = changes
        self._before = {name: os.environ.get(name) for name in changes}
        self._open.append(self)
        credentials.covered[self] = {name: old for name, old in self._before.items() if old}
        self.apply()

    def apply(self) -> None:
        for name, value in self.changes.items():
            _set(name, value)

    def undo(self, only_untouched: bool = False) -> None:
        later = self._open[self._open.index(self) + 1 :]
        self._open.remove(self)
        uncovered = credentials.covered.pop(self)
        for each in later:
            credentials.covered[each] = credentials.covered[each] | uncovered
        for name, value in self._before.items():
            if heir := next((each for each in later if name in each._before), None):
                heir._before[name] = value
            elif not only_untouched or os.environ.get(name) == self.changes[name]:
                _set(name, value)


def _set(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
