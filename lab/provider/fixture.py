"""The provider behind the pytest fixture: one server for a worker, and a scope for each test."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from lab.dialects.vendors import KEY_VARIABLES
from lab.errors import LabError
from lab.provider import environment
from lab.provider.llm import LLM, listed
from lab.provider.scope import NO_REQUEST, PathLike, Scope, Tracing
from lab.provider.server import Server


class Worker:
    def __init__(self, upstream: Sequence[str], cleanup: contextlib.ExitStack) -> None:
        self.upstream = upstream
        self.server = cleanup.enter_context(Server())
        self.real_keys = {name: os.environ[name] for name in KEY_VARIABLES if name in os.environ}

    def pointed_at(self) -> contextlib.AbstractContextManager[None]:
        # While recording, a client may be made before the test says what it wants.
        changes = environment.variables(self.server.root)
        return environment.applied(changes | self.real_keys if self.upstream else changes)

    @contextlib.contextmanager
    def for_test(self) -> Iterator["Fixture"]:
        llm = Fixture(self.server, self.upstream)
        try:
            with self.pointed_at():
                yield llm
        finally:
            llm.verdict(passed=False)
            self.server.open(Scope())


class Fixture(LLM):
    def __init__(self, server: Server, upstream: Sequence[str]) -> None:
        super().__init__(server)
        self._upstream = upstream

    def replay(
        self, trace: PathLike, *, ignore: Sequence[str] = (), redact: Sequence[str] = ()
    ) -> None:
        if self._upstream:
            self._finish()
            tracing = Tracing(file=trace, ignore=listed(ignore), redact=listed(redact))
            self._scope = self._server.open(Scope.of_upstream(self._upstream, tracing))
        elif Path(trace).exists():
            super().replay(trace, ignore=ignore, redact=redact)
        else:
            raise LabError(f"{trace} does not exist. Record it with: pytest --lab-record=URL")

    def verdict(self, passed: bool) -> list[str]:
        """Ends the test's use of the lab, and gives what fails it."""
        verdict = self._scope.close(whole=passed)
        if self._scope.router.source and not self._scope.requests and not self.errors:
            return [
                f"{NO_REQUEST}. The usual cause is a client that was made at import time, before "
                "the base URL was set: add `lab_env = true` to the pytest settings, or give the "
                "client `llm.base_url`."
            ]
        return verdict.problems + ([verdict.note] if verdict.note else [])
