"""The provider behind the pytest fixture: one server for a worker, and a scope for each test."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from lab.errors import LabError
from lab.provider import environment
from lab.provider.server import Server
from lab.provider.session import LLM, NO_REQUEST, PathLike, Session, idle_site, listed
from lab.trace.redact import KEY_VARIABLES


class Worker:
    def __init__(self, upstream: Sequence[str], cleanup: contextlib.ExitStack) -> None:
        self.upstream = upstream
        self.server = cleanup.enter_context(Server(idle_site()))
        self.real_keys = {name: os.environ[name] for name in KEY_VARIABLES if name in os.environ}

    def pointed_at(self) -> contextlib.AbstractContextManager[None]:
        # While recording, a client may be made before the test says what it wants.
        changes = environment.variables(self.server.root)
        return environment.applied(changes | self.real_keys if self.upstream else changes)

    @contextlib.contextmanager
    def for_test(self) -> Iterator["Fixture"]:
        llm = Fixture(Session(self.server), self.upstream)
        try:
            with self.pointed_at():
                yield llm
        finally:
            llm.verdict(passed=False)
            self.server.site = idle_site()


class Fixture(LLM):
    def __init__(self, session: Session, upstream: Sequence[str]) -> None:
        super().__init__(session)
        self._upstream = upstream

    def replay(
        self, trace: PathLike, *, ignore: Sequence[str] = (), redact: Sequence[str] = ()
    ) -> None:
        if self._upstream:
            self._finish()
            self._session.record(self._upstream, trace, listed(ignore), listed(redact))
        elif Path(trace).exists():
            super().replay(trace, ignore=ignore, redact=redact)
        else:
            raise LabError(f"{trace} does not exist. Record it with: pytest --lab-record=URL")

    def verdict(self, passed: bool) -> list[str]:
        """Ends the test's use of the lab, and gives what fails it."""
        site = self._session.site
        note = self._session.close(whole=passed)
        if site.source and not site.requests and not self.errors:
            return [
                f"{NO_REQUEST}. The usual cause is a client that was made at import time, before "
                "the base URL was set: add `lab_env = true` to the pytest settings, or give the "
                "client `llm.base_url`."
            ]
        return self._session.problems() + ([note] if note else [])
