"""The variables that point a program at the lab."""

import os
from collections.abc import Mapping, Sequence
from typing import ClassVar

from lab.dialects.vendors import ALWAYS, ON_REQUEST

DUMMY_KEY = "sk-lab-dummy-key-that-is-no-secret"
_NO_CALL_OUTS = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "DO_NOT_TRACK": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def variables(root: str, vendors: Sequence[str] = (), *, real_keys: bool = False) -> dict[str, str]:
    """The base URLs under `root`, and unless `real_keys`, dummy keys and no call-outs."""
    chosen = [*ALWAYS, *(ON_REQUEST[name] for name in vendors)]
    found = {name: root + each.url_suffix for each in chosen for name in each.url_variables}
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if direct != "*":
        hosts = dict.fromkeys(filter(None, [*(direct or "").split(","), "127.0.0.1"]))
        found["NO_PROXY"] = found["no_proxy"] = ",".join(hosts)
    if real_keys:
        return found
    keys = [name for each in chosen for name in each.key_variables]
    keys += [name for each in chosen for name in each.token_variables if name in os.environ]
    found |= {k: os.environ.get(k, v) for each in chosen for k, v in each.defaults.items()}
    return found | dict.fromkeys(keys, DUMMY_KEY) | _NO_CALL_OUTS


class Applied:
    """Sets variables until `undo`. Several may overlap, and end in any order."""

    _open: ClassVar[list["Applied"]] = []

    def __init__(self, changes: Mapping[str, str]) -> None:
        self.changes = changes
        self._before = {name: os.environ.get(name) for name in changes}
        self._open.append(self)
        os.environ.update(changes)

    def undo(self, only_untouched: bool = False) -> None:
        later = self._open[self._open.index(self) + 1 :]
        self._open.remove(self)
        for name, value in self._before.items():
            if heir := next((each for each in later if name in each._before), None):
                heir._before[name] = value
            elif only_untouched and os.environ.get(name) != self.changes[name]:
                continue
            elif value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
