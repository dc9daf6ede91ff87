"""Which source answers under which prefix of a scope's base URL."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lab.dialects import routes, vendors
from lab.dialects.wire import Route
from lab.errors import LabError, ScriptError, unknown
from lab.plumbing import limits
from lab.plumbing.memo import Recent
from lab.provider.scripted import Options, Scripted
from lab.provider.source import Source
from lab.provider.store import ScopeStore, SharedRoom
from lab.script import load
from lab.script.model import Script

_built_in_names = functools.cache(load.built_in_names)


class Target(NamedTuple):
    source: Source
    run_id: str  # under which its requests stand in the trace


class Router:
    """With no prefix, `source` answers, or else the first script.

    Each `<script>` or `<script>/<name>` gets that script with a state of its own.
    """

    def __init__(
        self,
        scripts: Sequence[Script] = (),
        options: Options | None = None,
        source: Source | None = None,
    ) -> None:
        self._scripts = {script.name: script for script in scripts}
        if len(self._scripts) < len(scripts):
            names = [script.name for script in scripts]
            raise LabError(f"two scripts are named {max(names, key=names.count)!r}; rename one")
        self._options = options or Options()
        self._room = SharedRoom()
        self._targets: Recent[str, Target] = Recent(limits.SCOPES)
        self._made = 0
        self._is_default_asked = False
        self._first = scripts[0].name if scripts else None
        self.source = self._scripted(scripts[0]) if scripts else source
        self._default = Target(self.source, "r0") if self.source else None

    def resolve(
        self, method: str, path: str, query: str, headers: Mapping[str, str]
    ) -> tuple[str, Route]:
        """The prefix and the route. A script's name wins over a vendor's first segment."""
        vendor = vendors.by_headers(headers)
        prefix, route = routes.resolve(method, path, query, vendor)
        first, slash, rest = path[1:].partition("/")
        if not prefix and first in self._scripts and first != "v1":
            inner, other = routes.resolve(method, slash + rest, query, vendor)
            if other.is_known:
                return f"{first}/{inner}".rstrip("/"), other
        return prefix, route

    def takes_whole_path(self, prefix: str) -> bool:
        """Whether the prefix names no script, and so is part of what a recording is asked for."""
        if self.source is None or not self.source.takes_any_path:
            return False
        return prefix != "v1" and prefix.partition("/")[0] not in _built_in_names()

    def is_gateways(self, prefix: str, route: Route) -> bool:
        """Whether it is what a gateway's client puts before one of the other vendors' paths."""
        first = prefix.partition("/")[0]
        is_script = first in self._scripts or first in _built_in_names()
        return route.vendor in vendors.ON_REQUEST and len(self._scripts) == 1 and not is_script

    def sources_in_use(self) -> list[Source]:
        """The sources to judge. The default one is left out only if all requests went to others."""
        others = [target.source for target in self._targets.values()]
        is_in_use = self._is_default_asked or not others
        return [self.source, *others] if self.source and is_in_use else others

    def target(self, prefix: str) -> Target:
        if not prefix or prefix == self._first:
            if self._default is None:
                message = "a request came before llm.script(...) or llm.replay(...) was called"
                raise ScriptError("lab_no_script", message)
            self._is_default_asked = True
            return self._default
        target = self._targets.get(prefix)
        if target is None:
            source = self._scripted(self._script(prefix.partition("/")[0]))
            self._made += 1
            target = Target(source, f"r{self._made}")
            self._targets.put(prefix, target, 1 + len(prefix) // 200)
        return target

    def _scripted(self, script: Script) -> Scripted:
        return Scripted(script, self._options, ScopeStore(self._room))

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
