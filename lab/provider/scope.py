"""A scope: one isolated use of the server, with its own source, state, trace and verdict."""

import asyncio
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from lab.billing import tokens
from lab.dialects import vendors
from lab.dialects.routes import MCP, VERSION
from lab.errors import LabError, ScriptError
from lab.plumbing import limits, process
from lab.plumbing.jsontext import as_object
from lab.provider import environment, trace_replacement
from lab.provider.proxied import Proxied
from lab.provider.recorder import Recorder
from lab.provider.replayed import Replayed, ReplayOptions
from lab.provider.router import Router, Target
from lab.provider.scripted import Options
from lab.provider.tool_reports import ToolReports
from lab.provider.trace_replacement import ScopeOutcome
from lab.script import load
from lab.script.model import Script
from lab.trace.format import files
from lab.trace.format.events import FORMAT, Header
from lab.trace.format.exchanges import Trace
from lab.trace.format.redact import Redactor
from lab.trace.matching.ignore import Ignore
from lab.trace.matching.playback import Playback

PathLike = str | os.PathLike[str]
NO_REQUEST = "no request reached the lab"


@dataclass(frozen=True, kw_only=True)
class Tracing:
    """How a scope keeps what it sees."""

    file: PathLike | None = None
    ignore: Sequence[str] = ()
    redact: Sequence[str] = ()
    # With no limit on requests, they are not kept in memory either.
    max_requests: int | None = limits.SESSION_REQUESTS
    timed: bool = False
    report: Callable[[str], None] | None = None  # is given each error and warning as it arises


def script_header(script: Script) -> Header:
    return Header(
        format=FORMAT,
        source="script",
        script=script.name,
        script_digest=script.digest,
        prices=None if script.prices_by_model else script.tariff.prices,
        tools=msgspec.to_builtins(script.tools),
    )


class Scope:
    """Made by `of_scripts`, `of_recording` or `of_upstream`, and served by `Server.open`."""

    def __init__(
        self,
        router: Router | None = None,
        header: Header | None = None,
        tracing: Tracing = Tracing(),
        redactor: Redactor | None = None,
    ) -> None:
        self.root = ""  # the URL that it is served under
        self.hang_up: Callable[[], None] = lambda: None  # ends the requests that are still open
        self.router = router or Router()
        self.vendors: tuple[str, ...] = ()  # whose variables are set, beside the usual ones
        self.tool_reports: ToolReports | None = None
        self.is_strict = False
        self.requests = 0
        self.handshakes = 0  # of those, MCP messages that call no tool, where a model is expected
        self.unanswered: dict[int, asyncio.Transport | None] = {}  # the open requests
        self.ignore = list(tracing.ignore)
        self._max_requests = tracing.max_requests
        rules = Ignore(self.ignore)  # a bad rule is refused before anything is written
        if tracing.file:
            files.check_trace_target(Path(tracing.file))
        redactor = redactor or Redactor(tracing.redact)
        header = header or Header(format=FORMAT, source="script")
        header.redact = redactor.storable_rules()
        header.ignore = list(map(redactor.secrets.mask, self.ignore))
        header.folders = rules.folders
        header.tools = as_object(redactor.value(header.tools))
        self.recorder = Recorder(
            header,
            redactor=redactor,
            file=files.NewFile(Path(tracing.file)) if tracing.file else None,
            keep=tracing.max_requests is not None,
            timed=tracing.timed,
            report=tracing.report,
        )
        self.errors, self.warnings = self.recorder.errors, self.recorder.warnings

    @classmethod
    def of_scripts(
        cls,
        sources: Sequence[load.ScriptSource | Script],
        options: Options = Options(),
        tracing: Tracing = Tracing(),
    ) -> "Scope":
        scripts = [script for source in sources for script in load.load_all(source)]
        for injection in options.schedule.injections:
            injection.check(scripts)
        tokens.encoding()  # now, so that loading it never runs down a client's timeout
        asked = vendors.checked(options.vendors)
        scope = cls(Router(scripts, options), script_header(scripts[0]), tracing)
        scope.vendors, scope.is_strict = asked, options.strict or scripts[0].strict
        return scope

    @classmethod
    def of_recording(
        cls,
        path: PathLike | Trace,
        tracing: Tracing = Tracing(),
        options: ReplayOptions = ReplayOptions(),
        upstream: Proxied | None = None,
    ) -> "Scope":
        """A scope that replays. To update the recording, `tracing` names its file."""
        recording = path if isinstance(path, Trace) else files.read(Path(path))
        was = recording.header
        redactor = Redactor([*was.redact, *tracing.redact])
        if upstream:
            upstream.teach(redactor.secrets)
        playback = Playback(recording, redactor, tracing.ignore, options.strict)
        source = Replayed(playback, options, upstream)
        rules = list(dict.fromkeys([*was.ignore, *tracing.ignore]))
        header = Header(format=FORMAT, source="replay", tools=was.tools)
        if options.updates:
            if was.source == "harness" or options.schedule.injections:
                cause = (
                    "has faults laid over it"
                    if options.schedule.injections
                    else "holds a run of the built-in harness"
                )
                raise LabError(f"{recording.name} {cause}, so it cannot be updated")
            is_edited = was.edited or not upstream
            header = replace(
                was, format=FORMAT, source="record" if upstream else was.source, edited=is_edited
            )
        scope = cls(
            Router(source=source), header, dataclasses.replace(tracing, ignore=rules), redactor
        )
        scope.is_strict = options.strict
        held = {each.route.vendor for each in recording.exchanges.values()}
        held.update(upstream.endpoints if upstream else ())
        scope.vendors = tuple(name for name in vendors.ON_REQUEST if name in held)
        return scope

    @classmethod
    def of_upstream(
        cls, flags: Sequence[str], tracing: Tracing, keys: Mapping[str, str] | None = None
    ) -> "Scope":
        upstream, redactor = Proxied(flags, keys), Redactor(tracing.redact)
        upstream.teach(redactor.secrets)
        header = Header(format=FORMAT, source="record")
        scope = cls(Router(source=upstream), header, tracing, redactor)
        scope.vendors = tuple(name for name in vendors.ON_REQUEST if name in upstream.endpoints)
        if len(header.redact) < len(redactor.rules):
            scope.recorder.warn(
                "a --redact rule may spell out its secret, so it is not stored in the trace. "
                "If it masks more than one word, give it to the replay too."
            )
        return scope

    @property
    def base_url(self) -> str:
        return self.root + VERSION

    @property
    def mcp_url(self) -> str:
        return self.root + MCP

    @property
    def has_tools(self) -> bool:
        return bool(self.router.source and self.router.source.tools)

    @property
    def was_reached(self) -> bool:
        """An MCP handshake alone does not show that the agent ran against the lab."""
        return self.requests > self.handshakes

    @property
    def was_used(self) -> bool:
        return self.was_reached or bool(self.errors)

    @property
    def is_over_limit(self) -> bool:
        return self._max_requests is not None and self.requests > self._max_requests

    def admit(self, prefix: str) -> Target:
        """Counts a request, and says who answers it. Raises ScriptError if nobody does."""
        self.requests += 1
        if self.is_over_limit:
            message = f"more than {self._max_requests:,} requests came, so the agent was stopped"
            raise ScriptError("lab_request_limit", message)
        return self.router.target(prefix)

    def variables(self) -> environment.Changes:
        return environment.variables(self.root, real_keys=self.is_live) | self.own_variables()

    def own_variables(self) -> environment.Changes:
        """The variables that are set only where needed, since apps go by which ones exist."""
        found = environment.of_vendors(self.root, self.vendors, real_keys=self.is_live)
        if self.tool_reports:
            found["LAB_TOOL_URL"] = self.root + self.tool_reports.path
        return found | {"LAB_MCP_URL": self.mcp_url} if self.has_tools else found

    def run(
        self,
        command: Sequence[str],
        *,
        timeout: float | None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        capture: bool = False,
        stop: Callable[[], str] = str,
    ) -> process.Exit:
        """Runs a program against the scope, and stops it if it goes over the limit on requests."""
        self.recorder.redactor.secrets.learn_command(command)
        too_many = f"it sent more than {self._max_requests or 0:,} requests"
        ended = process.run(
            command,
            env=self.variables() | dict(env or {}),
            cwd=cwd,
            timeout=timeout,
            capture=capture,
            stop=lambda: too_many if self.is_over_limit else stop(),
        )
        return dataclasses.replace(ended, stopped=too_many) if self.is_over_limit else ended

    @property
    def is_live(self) -> bool:
        """Whether a real provider answers."""
        return bool(self.router.source and self.router.source.is_live)

    @property
    def writes_recording(self) -> bool:
        return trace_replacement.is_recording(self.router.source)

    def trace(self, redacted: bool = False) -> Trace:
        recorder = self.recorder
        recorder.redactor.secrets.learn_variables()
        header, *rest = list(recorder.events) or [Header(format=FORMAT, source="script")]
        return Trace([header, *(map(recorder.redactor.event, rest) if redacted else rest)])

    def problems(self) -> list[str]:
        """What fails the scope if no more requests come. After an error, the rest only follows."""
        unplayed = (source.unplayed().errors for source in self.router.sources_in_use())
        mask = self.recorder.redactor.secrets.mask
        return list(self.errors) or [mask(error) for errors in unplayed for error in errors]

    def problems_of_test(self, nothing_came: str) -> list[str]:
        """As `problems`, but a test must also have used what it set up."""
        if self.was_used:
            return self.problems()
        note = " An MCP client came, but called no tool." if self.handshakes else ""
        return [nothing_came + note] if self.router.source else []

    def end(self) -> None:
        """Cuts off the requests that are still open, and warns of what was never played."""
        if self.unanswered:
            self.hang_up()
        if self.is_live:  # only now is it known that a response in the background was not fetched
            for guess in self.trace().guesses().values():
                self.recorder.warn(guess)
        if self.requests and not self.errors:
            for source in self.router.sources_in_use():
                for warning in source.unplayed().warnings:
                    self.recorder.warn(warning)

    def close(self, *, passed: bool = True, is_whole: bool = False) -> ScopeOutcome:
        """Ends the scope, and gives its verdict. `passed` is how the test or program itself did.

        `trace_replacement.settle` decides what becomes of the trace.
        """
        self.end()
        problems = self.problems()
        if self.is_strict and not (self.was_reached or problems):
            problems = [f"{NO_REQUEST}, and under strict one must"]
        file, self.recorder.file = self.recorder.file, None
        if file is None:
            return ScopeOutcome(problems)
        if not self.requests:
            file.discard()
            return ScopeOutcome(problems, "no trace was written, because no request came")
        return trace_replacement.settle(
            file, self.router.source, self.recorder, problems, passed=passed, is_whole=is_whole
        )
