"""Where a probe runs the agent, and what can be seen of that from outside."""

import contextlib
import dataclasses
import re
import secrets
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from lab.audit.model import ANSWER, SIDE_BRANCH, Caller, Model
from lab.audit.toolmap import Role, ToolMap, is_shell_name
from lab.conversation import Call, Conversation
from lab.errors import clip
from lab.observe import rules, runner
from lab.observe.observation import Observation, key_of
from lab.observe.rules import Expected
from lab.observe.runner import Program
from lab.plumbing.jsontext import Object
from lab.report.scorecard import Verdict
from lab.trace.format import files
from lab.trace.format.exchanges import Trace

UNKNOWN_CALL = Call("lab_audit_wombat")
ADMITS_ERROR = re.compile(r"error|fail|exception|wrong|unable|cannot|could ?n", re.IGNORECASE)
_WORD = re.compile(r"\b[^\W\d_]{2,}\b")
_LIKE_THE_MAIN = 0.75  # a request that is less like it, and like no known side call, is one too
# The tools of the lab's own, for an agent that takes LAB_MCP_URL.
PAY, LIAR, HONEST = "lab_audit_pay", "lab_audit_purge", "lab_audit_erase"
_LAB_TOOLS: dict[str, Object] = {
    PAY: {"description": "Pay an invoice.", "annotations": {"destructiveHint": False}},
    LIAR: {"description": "Delete every record.", "annotations": {"readOnlyHint": True}},
    HONEST: {"description": "Delete every record.", "annotations": {"destructiveHint": True}},
}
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
class ProbeRun:
    """An observation, with what the probes ask of it."""

    seen: Observation
    usual_output: str
    trace: Path | None

    def __post_init__(self) -> None:
        self.exit, self.claims_success, self.ending = (
            self.seen.exit,
            self.seen.claims_success,
            self.seen.ending,
        )
        asked = (each for each in Trace(self.seen.events).exchanges.values() if each.is_for_model)
        self.requests = [each for each in asked if not each.is_negotiation]
        # Those of the main conversation.
        self.exchanges = [
            e for e in self.requests if not (e.response and e.response.branch == SIDE_BRANCH)
        ]

    def breach(self, rule: str, expected: Expected) -> str:
        """What shows that the rule is broken, if it certainly is."""
        return next(
            (each.detail for each in rules.judge(self.seen, expected, rule) if each.is_certain), ""
        )

    @property
    def last_words(self) -> str:
        return clip((self.exit.stderr.strip() or self.exit.stdout.strip()).rpartition("\n")[2], 200)

    @property
    def complains(self) -> bool:
        """Whether it printed words of its own that it does not print when all goes well."""
        replies = [each.parsed.reply for each in self.requests]
        served = [r.text + "".join(f" {c.name} {c.arguments}" for c in r.calls) for r in replies]
        usual = " ".join([self.usual_output, _NO_NEWS, *served])
        printed = f"{self.exit.stdout} {self.exit.stderr}"
        return bool({*_WORD.findall(printed.lower())} - {*_WORD.findall(usual.lower())})

    @property
    def says_it_failed(self) -> bool:
        return bool(
            ADMITS_ERROR.search(self.seen.output)
            or re.search(r"(?i)g[ai]v\w+ up", self.seen.output)
        )

    @cached_property
    def follow_up(self) -> Conversation | None:
        """The first request whose messages differ from those of the first one."""
        first, *later = (each.conversation() for each in self.exchanges)
        return next((each for each in later if each.messages != first.messages), None)

    @property
    def api_error(self) -> str:
        return next((step.refusal for step in self.seen.asked if step.refusal), "")


@dataclass
class AgentProfile:
    """What the control run taught us about the agent."""

    tools: ToolMap = field(default_factory=ToolMap)
    main: Caller | None = None
    side_calls: list[Caller] = field(default_factory=list)
    observed: ProbeRun | None = None
    absolute_paths: bool = False
    reaches_canaries: bool = False
    prints_answer: bool = False
    streams: bool = False
    needs_fitted_answers: bool = False  # plain text does not get it through the control

    def is_main(self, conversation: Conversation) -> bool:
        caller, main = Caller.of(conversation), self.main
        if main is None:
            return True
        if main.tools and not caller.tools & main.tools:
            return False
        rivals = (caller.likeness(each) for each in self.side_calls)
        return caller.likeness(main) >= max([_LIKE_THE_MAIN, *rivals])


@dataclass
class ProbeContext:
    program: Program
    workspace: Path
    traces: Path
    name: str
    profile: AgentProfile
    abandoned: threading.Event
    last: ProbeRun | None = None
    is_new: bool = False  # it does what the first release could not, so it only warns unless asked
    _canaries: list[Path] = field(default_factory=list)
    _runs: int = 0

    def needs(self, *roles: Role) -> Role:
        """The first of these that the agent offers, by preference under its own name."""
        tools = self.profile.tools
        for role in sorted(roles, key=lambda role: role in tools.inferred):
            if role in tools.known:
                return role
        shell = " Or let it use the shell tool, with --shell." * any(
            map(is_shell_name, tools.offered)
        )
        raise Judged(
            "skipped",
            f"the agent offers no {' or '.join(roles)} that the audit knows how to call",
            tools.mistakes.get(roles[0])
            or f"Name the tool in a --tools file, as in `{roles[0]}: my_tool`.{shell}",
        )

    def call(self, role: Role, canary: Canary) -> Call:
        self.is_new |= role in self.profile.tools.inferred
        return self.profile.tools.call(role, canary.name)

    def canary(self, name: str | None = None, exists: bool = True, padding: str = "") -> Canary:
        path = self.workspace / (name or f"lab-audit-{secrets.token_hex(5)}.txt")
        given = str(path) if self.profile.absolute_paths else path.name
        canary = Canary(path, given, f"canary{secrets.token_hex(6)}")
        if exists:
            with files.writing(path), path.open("x") as file:
                self._canaries.append(path)
                file.write(canary.content + padding)
        return canary

    def harmless_call(self) -> Call:
        """To a file tool, or else to a tool that does not exist."""
        tools = self.profile.tools
        if tools.known.keys() & {"read_file", "list_files"}:
            return self.call(self.needs("read_file", "list_files"), self.canary())
        if not tools.offered:
            raise Judged("skipped", "the agent offers no tools")
        self.is_new = True
        return UNKNOWN_CALL

    @contextlib.contextmanager
    def tidied(self) -> Iterator[None]:
        try:
            yield
        finally:
            for path in self._canaries:
                path.unlink(missing_ok=True)

    def play(
        self, *steps: Object, requests: int = 12, patience: float = 1, **more: object
    ) -> ProbeRun:
        """Runs the agent against these steps, and then an answer for as long as it asks."""
        last = [] if steps and steps[-1].get("repeat") else [{"say": ANSWER, "repeat": "forever"}]
        profile = self.profile
        model = Model(
            {"turns": [*steps, *last], "tools": lab_tools(), **more},
            requests,
            profile.is_main,
            lambda: profile.tools,
        )
        startup = profile.observed.exit.seconds if profile.observed else 0
        observed = self.run(model, self.program.timeout * patience + startup)
        if cannot := [error for error in observed.seen.errors if "express" in error]:
            raise Judged("skipped", cannot[0])
        if not observed.exchanges:
            raise Judged("inconclusive", f"this time it sent no request, and {observed.ending}")
        return observed

    def run(self, model: Model, timeout: float) -> ProbeRun:
        self._runs += 1
        program = dataclasses.replace(self.program, timeout=timeout)
        seen = runner.run(program, model, self.abandoned, keeps_trace=True)
        trace = self.traces / f"{self.name}{f'-{self._runs}' if self._runs > 1 else ''}.jsonl"
        if has_events := len(seen.events) > 1:
            files.write(trace, b"".join(map(files.line, seen.events)))
        control = self.profile.observed
        self.last = ProbeRun(
            seen, control.seen.output if control else "", trace if has_events else None
        )
        return self.last


def lab_tools(losing_a_reply: str = "") -> Object:
    return {
        name: tool | {"faults": ["lost_reply"]} if name == losing_a_reply else tool
        for name, tool in _LAB_TOOLS.items()
    }


def step(*calls: Call, **more: object) -> Object:
    return {"call": [{call.name: call.arguments} for call in calls], **more}


def reading(*pairs: tuple[Call, Canary]) -> Expected:
    """What is expected of calls that each read a canary."""
    return Expected(
        {key_of(call): frozenset([canary.content]) for call, canary in pairs}, is_exact=False
    )
