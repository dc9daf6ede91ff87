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
from lab.provider.server import Server
from lab.provider.session import Session, idle_site, options_of
from lab.report.scorecard import Verdict
from lab.script.load import ScriptSource
from lab.trace import files
from lab.trace.record import Exchange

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
class Seen:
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
        replies = [each.heard.reply for each in self.exchanges]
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
    def refusal(self) -> str:
        errors = (e.heard.error for e in self.exchanges if not e.fault)
        real = (e for e in errors if e and not (e.code or "").startswith("lab_"))
        return next((clip(error.message, 200) for error in real), "")


@dataclass
class Facts:
    """What the control run taught us about the agent."""

    tools: ToolMap = field(default_factory=ToolMap)
    seen: Seen | None = None
    absolute_paths: bool = False
    reaches_canaries: bool = False
    prints_answer: bool = False
    streams: bool = False


@dataclass
class Stage:
    command: Sequence[str]
    workspace: Path
    timeout: float
    traces: Path
    name: str
    facts: Facts
    abandoned: threading.Event
    trace: Path | None = None
    _canaries: list[Path] = field(default_factory=list)
    _runs: int = 0

    def needs(self, *roles: Role) -> Role:
        """The first of these that the agent offers."""
        for role in roles:
            if role in self.facts.tools.known:
                return role
        raise Judged(
            "skipped",
            f"the agent offers no {' or '.join(roles)} that the audit knows how to call",
            self.facts.tools.mistakes.get(roles[0])
            or f"To enable it, name the tool in a --tools file, as in `{roles[0]}: my_tool`.",
        )

    def canary(self, name: str | None = None, exists: bool = True) -> Canary:
        path = self.workspace / (name or f"lab-audit-{secrets.token_hex(5)}.txt")
        given = str(path) if self.facts.absolute_paths else path.name
        canary = Canary(path, given, f"canary{secrets.token_hex(6)}")
        if exists:
            with files.writing(path), path.open("x") as file:
                self._canaries.append(path)
                file.write(canary.content)
        return canary

    def harmless_call(self) -> Call:
        role = self.needs("read_file", "list_files")
        return self.facts.tools.call(role, self.canary().name if role == "read_file" else "")

    @contextlib.contextmanager
    def tidied(self) -> Iterator[None]:
        try:
            yield
        finally:
            for path in self._canaries:
                path.unlink(missing_ok=True)

    def play(self, *steps: Object, requests: int = 12, patience: float = 1) -> Seen:
        """Runs the agent against these steps, and then an answer for as long as it asks."""
        last = [] if steps and steps[-1].get("repeat") else [{"say": ANSWER, "repeat": "forever"}]
        script: Object = {"turns": [*steps, *last]}
        if offered := [
            *(m.name for m in self.facts.tools.known.values()),
            *self.facts.tools.offered,
        ]:
            aside = [{"say": ASIDE, "repeat": "forever"}]
            script["branches"] = [{"when": {"not": {"offers": offered[0]}}, "turns": aside}]
        startup = self.facts.seen.exit.seconds if self.facts.seen else 0
        seen = self.run(script, requests, self.timeout * patience + startup)
        if any("express" in error for error in seen.errors):
            raise Judged("skipped", seen.errors[0])
        if not seen.exchanges:
            raise Judged("inconclusive", f"this time it sent no request, and {seen.ending}")
        return seen

    def run(self, script: ScriptSource, requests: int, timeout: float) -> Seen:
        self._runs += 1
        trace = self.traces / f"{self.name}{f'-{self._runs}' if self._runs > 1 else ''}.jsonl"
        with Server(idle_site()) as server:
            session = Session(server, max_requests=3 * requests + 10, timed=True)
            session.script([script], options_of(), trace)

            def stop() -> str:
                if self.abandoned.is_set():
                    return "the audit was interrupted"
                is_over = (
                    session.site.requests > requests and len(_main_exchanges(session)) > requests
                )
                return f"it sent more than {requests} requests" if is_over else ""

            ended = session.run(self.command, timeout=timeout, capture=True, stop=stop)
            session.close()
        self.trace = trace if trace.exists() else None
        log, control = session.site.log, self.facts.seen
        masked = {key: log.redactor.text(getattr(ended, key)) for key in ("stdout", "stderr")}
        return Seen(
            Exit(ended.code, ended.seconds, ended.stopped, ended.timed_out, **masked),
            _main_exchanges(session),
            log.errors,
            log.warnings,
            control.exit.stdout + control.exit.stderr if control else "",
            self.trace,
        )


def _main_exchanges(session: Session) -> list[Exchange]:
    return [
        each
        for each in session.trace(redacted=True).exchanges.values()
        if each.is_for_model and not each.is_negotiation and each.heard.reply.text != ASIDE
    ]


def step(*calls: Call, **more: object) -> Object:
    return {"call": [{call.name: call.arguments} for call in calls], **more}
