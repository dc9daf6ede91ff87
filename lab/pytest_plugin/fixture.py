"""The provider behind the pytest fixture: one server for a worker, and a scope for each test."""

import contextlib
import dataclasses
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lab.api import LLM
from lab.dialects.vendors import checked, cloud_hint
from lab.errors import LabError
from lab.plumbing import limits
from lab.plumbing.memo import Recent
from lab.plumbing.threads import is_any_at_work
from lab.provider import environment
from lab.provider.proxied import Proxied
from lab.provider.replayed import ReplayOptions
from lab.provider.scope import NO_REQUEST, Scope, Tracing
from lab.provider.server import Server

_NOTHING_CAME = (
    f"{NO_REQUEST}. The usual cause is a client that was made at import time, before the base URL "
    "was set: add `lab_env = true` to the pytest settings, or give the client `llm.base_url`."
)


class PluginSettings(NamedTuple):
    """From pytest's command line and configuration."""

    upstream: Sequence[str] = ()
    strict: bool = False
    vendors: Sequence[str] = ()
    updates: bool = False
    keeps_going: bool = False


class _EndedTest(NamedTuple):
    title: str
    threads: set[threading.Thread]  # that it started, and left running
    root: str

    def is_still_at_work(self) -> bool:
        import psutil

        if is_any_at_work(self.threads):
            return True
        with contextlib.suppress(psutil.Error):
            # A process that has the test's own URL in its environment was started by that test.
            children = psutil.Process().children(recursive=True)
            return any(self.root in each.environ().values() for each in children)
        return False


class Worker:
    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self.server = cleanup.enter_context(Server())
        self.server.stand_in = self._for_an_ended_test
        self.late: dict[str, None] = {}  # warnings about requests that came after their test
        self.real_keys = environment.real_keys()
        self.written: dict[Path, str] = {}  # the recordings of this run, with the test of each
        self._tests = 0
        self._ended: Recent[str, _EndedTest] = Recent(limits.SCOPES)
        self._current: Fixture | None = None

    def point_at(self, root: str, settings: PluginSettings) -> environment.Applied:
        # While recording, a client may be made before the test says what it wants.
        changes = environment.variables(root, checked(settings.vendors))
        return environment.Applied(changes | self.real_keys if settings.upstream else changes)

    def begin(self, title: str, settings: PluginSettings) -> "Fixture":
        self._tests += 1
        self._current = Fixture(self, f"test-{self._tests}", title, settings)
        return self._current

    def end(self, name: str, test: _EndedTest) -> None:
        self._current = None
        self._ended.put(name, test)
        self.server.remove(name)
        self.server.open(Scope(tracing=Tracing(max_requests=None)))

    def _for_an_ended_test(self, name: str) -> Scope | None:
        """A client that was kept goes on with the current test. A request that is late does not."""
        test = self._ended.get(name)
        if test and self._current and not test.is_still_at_work():
            return self._current._scope
        if test:
            self.late[f"a request came after {test.title} had ended, and was refused"] = None
        return None


class Fixture(LLM):
    def __init__(self, worker: Worker, name: str, title: str, settings: PluginSettings) -> None:
        super().__init__(worker.server, name, settings.strict)
        self._worker, self._title, self._settings = worker, title, settings
        self._threads = set(threading.enumerate())
        self._writes: list[Path] = []
        self._variables.append(worker.point_at(self._scope.root, settings))
        self._server.serve_at_root(self._scope)

    def _replaying(self, path: Path, tracing: Tracing, options: ReplayOptions) -> Scope:
        """A test only reads a recording that it lays faults over, or that another has just made."""
        settings = self._settings
        author = self._worker.written.get(path.resolve(), self._title)
        may_write = author == self._title and not options.schedule.injections
        upstream = (
            Proxied(settings.upstream, self._worker.real_keys)
            if settings.upstream and may_write
            else None
        )
        updates = settings.updates and may_write and path.exists()
        if upstream or updates:
            tracing = dataclasses.replace(tracing, file=path)
            self._writes.append(path.resolve())
        if upstream and not updates:
            return Scope.of_upstream(settings.upstream, tracing, self._worker.real_keys)
        if not path.exists():
            raise LabError(f"{path} does not exist. Record it with: pytest --lab-record=URL")
        options = dataclasses.replace(options, updates=updates, keeps_going=settings.keeps_going)
        scope = Scope.of_recording(path, tracing, options, upstream)
        if author != self._title:
            scope.recorder.warn(
                f"{path} is the recording of {author}, so this test only replays it. If their "
                "requests differ, give each test a path of its own."
            )
        return scope

    def _open(self, scope: Scope) -> None:
        super()._open(scope)
        self._server.serve_at_root(scope)  # for a client that was made at import time

    def _reassert_variables(self) -> None:
        for applied in self._variables:
            applied.apply()

    def _restore_variables(self, only_untouched: bool = True) -> None:
        """Another fixture may already have put back what it found before this one began."""
        super()._restore_variables(only_untouched)

    def _problems(self, is_final: bool) -> list[str]:
        """What fails the test. Unless it `is_final`, more requests may yet come."""
        problems = []
        for scope in (*self._earlier, self._scope):
            if scope.errors or (scope is self._scope and not is_final):
                problems += scope.errors
            else:
                replaced = f"{NO_REQUEST} before the next llm.script(...) or llm.replay(...)"
                asked = [*checked(self._settings.vendors), *scope.vendors]
                cloud = "" if scope.was_used else cloud_hint(asked, 'vendors=["{}"]')
                problems += scope.problems_of_test(
                    _NOTHING_CAME + cloud if scope is self._scope else replaced
                )
        return problems

    def _close(self, passed: bool) -> tuple[list[str], list[str]]:
        """Takes the verdict. Gives what fails the test, and what became of its traces."""
        self._restore_variables()
        left = set(threading.enumerate()) - self._threads
        self._worker.end(self._name, _EndedTest(self._title, left, self._scope.root))
        self._scope.end()
        problems = self._problems(is_final=True)
        scopes = (*self._earlier, self._scope)
        verdicts = [scope.close(passed=passed and not problems) for scope in scopes]
        problems = problems or [each for verdict in verdicts for each in verdict.problems]
        if passed and not problems:
            self._worker.written |= dict.fromkeys(self._writes, self._title)
        return problems, [verdict.note for verdict in verdicts if verdict.note]

    def _all_warnings(self) -> list[str]:
        late, self._worker.late = self._worker.late, {}
        warnings = (each for scope in (*self._earlier, self._scope) for each in scope.warnings)
        return list(dict.fromkeys([*warnings, *late]))
