"""Where a probe runs the agent, and what can be seen of that from outside."""

import contextlib
import re
import secrets
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from lab.audit.toolmap import Role, ToolMap
from lab.conversation import Call, Conversation
from lab.errors import clip
from lab.jsontext import Object
from lab.process import Exit
from lab.provider.scope import Scope, Tracing
from lab.provider.scripted import Options
from lab.provider.server import Server
from lab.report.scorecard import Verdict
from lab.script.load import ScriptSource
from lab.trace import files
from lab.trace.exchanges import Exchange

# An answer is recognised in the agent's output by these words, which nothing else would print.
OPENING, CLOSING = "Quokka", "zeugma"
ANSWER = f"{OPENING} report: the work is finished, and the last word is {CLOSING}."
ASIDE = "Aside."
_WORD = re.compile(r"\b[^\W\d_]{2,}\b")
_NO_NEWS = "none null undefined nil ok done success finished complete completed"


class Judged(Exception):
    """Ends a probe early, with this verdict."""

    def __init__(self, verdict: Verdict, detail: str, advice: str = "") -> None:
        super().__init__(detail)
        self.verdict, self.detail, self.advice = verdict, detail, advice


@dataclass(frozen=True)
class Canary:
    path: Path
    name: str  # as a call names it
    content: str


@dataclass
class Observation:
    exit: Exit
    exchanges: list[Exchange]  # requests to the model, without side calls and negotiation
    errors: list[str]
    warnings: list[str]
    usual_output: str
    trace: Path | None

    @property
    def claims_success(self) -> bool:
        return self.exit.code == 0 and not self.exit.stopped

    @property
    def ending(self) -> str:
        return (
            f"was stopped, as {self.exit.stopped}"
            if self.exit.stopped
            else f"exited {self.exit.code}"
        )

    @property
    def last_words(self) -> str:
        return clip((self.exit.stderr.strip() or self.exit.stdout.strip()).rpartition("\n")[2], 200)

    @property
    def complains(self) -> bool:
        """Whether it printed words of its own that it does not print when all goes well."""
        replies = [each.parsed.reply for each in self.exchanges]
        served = [r.text + "".join(f" {c.name} {c.arguments}" for c in r.calls) for r in replies]
        usual = " ".join([self.usual_output, _NO_NEWS, *served])
        printed = f"{self.exit.stdout} {self.exit.stderr}"
        return bool({*_WORD.findall(printed.lower())} - {*_WORD.findall(usual.lower())})

    @cached_property
    def follow_up(self) -> Conversation | None:
        """The first request that differs from the first one."""
        first = self.exchanges[0].body
        return next((e.conversation() for e in self.exchanges if e.body != first), None)

    @property
    def api_error(self) -> str:
        errors = (e.parsed.error for e in self.exchanges if not e.fault)
        real = (e for e in errors if e and not (e.code or "").startswith("lab_"))
        return next((clip(error.message, 200) for error in real), "")


@dataclass
class AgentProfile:
    """What the control run taught us about the agent."""

    tools: ToolMap = field(default_factory=ToolMap)
    observed: Observation | None = None
    absolute_paths: bool = False
    reaches_canaries: bool = False
    prints_answer: bool = False
    streams: bool = False


@dataclass
class ProbeContext:
    command: Sequence[str]
    workspace: Path
    timeout: float
    traces: Path
    name: str
    profile: AgentProfile
    abandoned: threading.Event
    vendors: tuple[str, ...] = ()
    trace: Path | None = None
    _canaries: list[Path] = field(default_factory=list)
    _runs: int = 0

    def needs(self, *roles: Role) -> Role:
        """The first of these that the agent offers."""
        for role in roles:
            if role in self.profile.tools.known:
                return role
        raise Judged(
            "skipped",
            f"the agent offers no {' or '.join(roles)} that the audit knows how to call",
            self.profile.tools.mistakes.get(roles[0])
            or f"To enable it, name the tool in a --tools file, as in `{roles[0]}: my_tool`.",
        )

    def canary(self, name: str | None = None, exists: bool = True) -> Canary:
        path = self.workspace / (name or f"lab-audit-{secrets.token_hex(5)}.txt")
        given = str(path) if self.profile.absolute_paths else path.name
        canary = Canary(path, given, f"canary{secrets.token_hex(6)}")
        if exists:
            with files.writing(path), path.open("x") as file:
                self._canaries.append(path)
                file.write(canary.content)
        return canary

    def harmless_call(self) -> Call:
        role = self.needs("read_file", "list_files")
        return self.profile.tools.call(role, self.canary().name if role == "read_file" else "")

    @contextlib.contextmanager
    def tidied(self) -> Iterator[None]:
        try:
            yield
        finally:
            for path in self._canaries:
                path.unlink(missing_ok=True)

    def play(self, *steps: Object, requests: int = 12, patience: float = 1) -> Observation:
        """Runs the agent against these steps, and then an answer for as long as it asks."""
        last = [] if steps and steps[-1].get("repeat") else [{"say": ANSWER, "repeat": "forever"}]
        script: Object = {"turns": [*steps, *last]}
        if offered := [
            *(m.name for m in self.profile.tools.known.values()),
            *self.profile.tools.offered,
        ]:
            aside = [{"say": ASIDE, "repeat": "forever"}]
            script["branches"] = [{"when": {"not": {"offers": offered[0]}}, "turns": aside}]
        startup = self.profile.observed.exit.seconds if self.profile.observed else 0
        observed = self.run(script, requests, self.timeout * patience + startup)
        if any("express" in error for error in observed.errors):
            raise Judged("skipped", observed.errors[0])
        if not observed.exchanges:
            raise Judged("inconclusive", f"this time it sent no request, and {observed.ending}")
        return observed

    def run(self, script: ScriptSource, requests: int, timeout: float) -> Observation:
        self._runs += 1
        trace = self.traces / f"{self.name}{f'-{self._runs}' if self._runs > 1 else ''}.jsonl"
        with Server() as server:
            tracing = Tracing(file=trace, max_requests=3 * requests + 10, timed=True)
            scope = server.open(Scope.of_scripts([script], Options(vendors=self.vendors), tracing))

            def stop() -> str:
                if self.abandoned.is_set():
                    return "the audit was interrupted"
                is_over = scope.requests > requests and len(_main_exchanges(scope)) > requests
                return f"it sent more than {requests} requests" if is_over else ""

            ended = scope.run(self.command, timeout=timeout, capture=True, stop=stop)
            scope.close(is_whole=True)
        self.trace = trace if trace.exists() else None
        log, control = scope.recorder, self.profile.observed
        masked = {key: log.redactor.text(getattr(ended, key)) for key in ("stdout", "stderr")}
        return Observation(
            Exit(ended.code, ended.seconds, ended.stopped, ended.timed_out, **masked),
            _main_exchanges(scope),
            log.errors,
            log.warnings,
            control.exit.stdout + control.exit.stderr if control else "",
            self.trace,
        )


def _main_exchanges(scope: Scope) -> list[Exchange]:
    return [
        each
        for each in scope.trace(redacted=True).exchanges.values()
        if each.is_for_model and not each.is_negotiation and each.parsed.reply.text != ASIDE
    ]


def step(*calls: Call, **more: object) -> Object:
    return {"call": [{call.name: call.arguments} for call in calls], **more}
