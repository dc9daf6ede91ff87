"""Which source answers under which base URL."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from lab import limits
from lab.errors import LabError, ScriptError, unknown
from lab.memo import Recent
from lab.provider.log import Log
from lab.provider.scripted import Memory, Options, Scripted
from lab.provider.source import Source
from lab.script import load
from lab.script.model import Script
from lab.trace.events import FORMAT, Header

_built_in_names = functools.cache(load.built_in_names)


class Scope(NamedTuple):
    source: Source
    run_id: str


def script_header(script: Script) -> Header:
    return Header(
        format=FORMAT,
        source="script",
        script=script.name,
        script_digest=script.digest,
        prices=script.prices,
    )


class Site:
    """`/v1` is answered by `source`, or else by the first script."""

    def __init__(
        self,
        log: Log,
        scripts: Sequence[Script] = (),
        options: Options | None = None,
        *,
        source: Source | None = None,
        max_requests: int | None = None,
    ) -> None:
        self.log = log
        self.requests = 0
        self.max_requests = max_requests
        self._scripts = {script.name: script for script in scripts}
        if len(self._scripts) < len(scripts):
            names = [script.name for script in scripts]
            raise LabError(f"two scripts are named {max(names, key=names.count)!r}; rename one")
        self._options = options or Options()
        self._memory = Memory()
        self._scopes: Recent[str, Scope] = Recent(limits.SCOPES)
        self._made = 0
        self._first = scripts[0].name if scripts else None
        self._default = Scope(source, "r0") if source else None
        if scripts:
            self._default = Scope(Scripted(scripts[0], self._options, self._memory), "r0")

    @property
    def source(self) -> Source | None:
        return self._default.source if self._default else None

    @property
    def is_over_limit(self) -> bool:
        return self.max_requests is not None and self.requests > self.max_requests

    def scope(self, prefix: str) -> Scope:
        """The scope under a prefix: nothing, `script` or `script/scope`."""
        self.requests += 1
        if self.is_over_limit:
            message = f"more than {self.max_requests:,} requests came, so the agent was stopped"
            raise ScriptError("lab_request_limit", message)
        if not prefix or prefix == self._first:
            if self._default is None:
                message = "a request came before llm.script(...) or llm.replay(...) was called"
                raise ScriptError("lab_no_script", message)
            return self._default
        scope = self._scopes.get(prefix)
        if scope is None:
            self._made += 1
            script = self._script(prefix.partition("/")[0])
            scope = Scope(Scripted(script, self._options, self._memory), f"r{self._made}")
            self._scopes.put(prefix, scope, 1 + len(prefix) // 200)
        return scope

    def _script(self, name: str) -> Script:
        if name in self._scripts:
            return self._scripts[name]
        if name in _built_in_names():
            return load.built_in(name)
        if name == "v1":
            message = "the path has /v1 twice. For Anthropic's SDKs, leave /v1 off the base URL."
            raise ScriptError("lab_unknown_route", message)
        known = dict.fromkeys([*self._scripts, *_built_in_names()])
        raise ScriptError("lab_unknown_script", unknown("script", name, known))
