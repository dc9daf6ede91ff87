"""One use of the server, from Python: the object behind `lab.serve`, the fixture and `lab exec`."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from lab import limits, process
from lab.billing import tokens
from lab.errors import LabError
from lab.jsontext import Object
from lab.provider import environment
from lab.provider.log import Log
from lab.provider.proxied import Proxied, upstreams
from lab.provider.replayed import Replayed
from lab.provider.scripted import Options
from lab.provider.server import Server
from lab.provider.site import Site, script_header
from lab.script import load
from lab.script.model import Script
from lab.script.respond import Overlay
from lab.trace import files, story
from lab.trace.compare import Ignore
from lab.trace.events import FORMAT, Header
from lab.trace.playback import Playback
from lab.trace.record import Bill, Trace
from lab.trace.redact import Redactor

PathLike = str | os.PathLike[str]
NO_REQUEST = "no request reached the lab"


def idle_site() -> Site:
    return Site(Log(Header(format=FORMAT, source="script"), keep=False))


def options_of(
    faults: Sequence[str] = (),
    chaos: float = 0,
    seed: int = 0,
    lenient: bool = False,
    cache: bool = False,
) -> Options:
    return Options(Overlay(tuple(map(load.overlay, listed(faults))), chaos, seed), lenient, cache)


class Session:
    """Puts one source behind the server, and says afterwards what went wrong."""

    def __init__(
        self,
        server: Server,
        *,
        max_requests: int | None = limits.SESSION_REQUESTS,
        timed: bool = False,
        report: Callable[[str], None] | None = None,
    ) -> None:
        self.server = server
        self.site = server.site = idle_site()
        self.ignore: list[str] = []
        self._max_requests = max_requests
        self._timed = timed
        self._report = report

    def _log(self, header: Header, redactor: Redactor, trace: PathLike | None) -> Log:
        Ignore(self.ignore)  # a bad rule is refused before anything is written
        header.redact, header.ignore = redactor.storable_rules(), self.ignore
        file = files.TraceFile(Path(trace)) if trace else None
        # With no limit on requests, keeping them would have no limit either.
        keep = self._max_requests is not None
        return Log(
            header, redactor=redactor, file=file, keep=keep, timed=self._timed, report=self._report
        )

    def script(
        self,
        sources: Sequence[load.ScriptSource | Script],
        options: Options,
        trace: PathLike | None = None,
        ignore: Sequence[str] = (),
        redact: Sequence[str] = (),
    ) -> None:
        scripts = [script for source in sources for script in load.load_all(source)]
        for turn, _ in options.overlay.faults:
            if turn and not any(s.function or s.branches[0].move_at(turn) for s in scripts):
                last = int(scripts[0].branches[0].ends[-1]) - 1
                raise LabError(
                    f"a fault on turn {turn} would never fire: the turns are 0 to {last}"
                )
        tokens.encoding()  # now, so that loading it never runs down a client's timeout
        self.ignore = list(ignore)
        log = self._log(script_header(scripts[0]), Redactor(redact), trace)
        self.site = self.server.site = Site(log, scripts, options, max_requests=self._max_requests)

    def replay(
        self, path: PathLike, ignore: Sequence[str] = (), redact: Sequence[str] = ()
    ) -> None:
        recording = files.read(Path(path))
        redactor = Redactor([*recording.header.redact, *redact])
        self.ignore = [*recording.header.ignore, *ignore]
        source = Replayed(Playback(recording, redactor, ignore))
        log = self._log(Header(format=FORMAT, source="replay"), redactor, None)
        self.site = self.server.site = Site(log, source=source, max_requests=self._max_requests)

    def record(
        self,
        upstream: Sequence[str],
        path: PathLike,
        ignore: Sequence[str] = (),
        redact: Sequence[str] = (),
    ) -> None:
        source = Proxied(upstreams(upstream))
        self.ignore = list(ignore)
        log = self._log(Header(format=FORMAT, source="record"), Redactor(redact), path)
        self.site = self.server.site = Site(log, source=source, max_requests=self._max_requests)

    def run(
        self,
        command: Sequence[str],
        *,
        timeout: float | None,
        real_keys: bool = False,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        capture: bool = False,
        stop: Callable[[], str] = str,
    ) -> process.Exit:
        """Runs a program against the lab, and stops it if it goes over the limit on requests."""
        too_many = f"it sent more than {self._max_requests or 0:,} requests"
        ended = process.run(
            command,
            env=environment.variables(self.server.root, real_keys=real_keys) | dict(env or {}),
            cwd=cwd,
            timeout=timeout,
            capture=capture,
            stop=lambda: too_many if self.site.is_over_limit else stop(),
        )
        return dataclasses.replace(ended, stopped=too_many) if self.site.is_over_limit else ended

    def trace(self, redacted: bool = False) -> Trace:
        log = self.site.log
        header, *rest = list(log.events) or [Header(format=FORMAT, source="script")]
        return Trace([header, *(map(log.redactor.event, rest) if redacted else rest)])

    def problems(self) -> list[str]:
        """What fails the run, even if the agent swallowed it."""
        errors, source = self.site.log.errors, self.site.source
        left = source.playback.unplayed() if isinstance(source, Replayed) else ""
        return list(errors) or ([left] if left else [])

    def close(self, *, whole: bool = True) -> str:
        """Ends the trace. Says where it is, if it did not take the place of an older one."""
        log = self.site.log
        if log.unanswered:
            self.server.hang_up()
        file, log.file = log.file, None
        if file is None:
            return ""
        if not self.site.requests:
            file.discard()
            return "no trace was written, because no request came"
        if whole and not (log.errors and isinstance(self.site.source, Proxied)):
            file.commit()
            return ""
        file.close()
        return f"the recording is not whole; what there is of it is in {file.path}"


class LLM:
    """A provider that a test controls. docs/pytest.md shows it in use."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.base_url = session.server.base_url

    def script(
        self,
        script: load.ScriptSource,
        *,
        faults: Sequence[str] = (),
        lenient: bool = False,
        cache: bool = False,
        trace: PathLike | None = None,
        ignore: Sequence[str] = (),
    ) -> None:
        """Answers from a script: a built-in name, a path, a mapping or a function."""
        options = options_of(faults, lenient=lenient, cache=cache)
        self._finish()
        self._session.script([script], options, trace, listed(ignore))

    def replay(
        self, trace: PathLike, *, ignore: Sequence[str] = (), redact: Sequence[str] = ()
    ) -> None:
        """Answers from a recording. A request that was not recorded is an error."""
        self._finish()
        self._session.replay(trace, listed(ignore), listed(redact))

    @property
    def requests(self) -> list[Object]:
        """The JSON body of every request so far, as it was sent."""
        return copy.deepcopy([each.body for each in self._session.trace().exchanges.values()])

    @property
    def bill(self) -> Bill:
        return self._session.trace().bill()

    @property
    def trace(self) -> str:
        """One line for each event, with nothing in it that changes between runs."""
        return story.snapshot(self._session.trace(redacted=True), self._session.ignore)

    @property
    def errors(self) -> list[str]:
        """The lab's own errors. They fail the test; clear the list if they were expected."""
        return self._session.site.log.errors

    @property
    def warnings(self) -> list[str]:
        return self._session.site.log.warnings

    def _finish(self) -> None:
        self._session.close()
        if problems := self._session.problems():
            raise LabError("\n".join(problems))


def listed(rules: Sequence[str]) -> list[str]:
    """One string is one rule, and not a rule for each of its characters."""
    return [rules] if isinstance(rules, str) else list(rules)


@contextlib.contextmanager
def serve(
    script: load.ScriptSource = "plan",
    *,
    faults: Sequence[str] = (),
    lenient: bool = False,
    cache: bool = False,
    trace: PathLike | None = None,
    ignore: Sequence[str] = (),
    env: bool = True,
) -> Iterator[LLM]:
    """Serves a script on a free port, with the base URL variables set unless `env` is false.

    Raises LabError at the end if the lab saw an error that the agent swallowed.
    """
    with Server(idle_site()) as server:
        session = Session(server)
        llm = LLM(session)
        llm.script(script, faults=faults, lenient=lenient, cache=cache, trace=trace, ignore=ignore)
        try:
            with environment.applied(environment.variables(server.root) if env else {}):
                yield llm
        except BaseException:
            session.close(whole=False)
            raise
        llm._finish()
