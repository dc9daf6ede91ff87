"""What a probe is made of: the scripts that it plays, and the rules that judge each run."""

import contextlib
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from lab.checking import rules
from lab.checking.audit.model import SIDE_BRANCH, Caller
from lab.checking.audit.toolmap import Role, ToolMap, is_shell_name
from lab.checking.findings import Cause, Finding, Verdict
from lab.checking.ledger import Ledger, ModelRequest, key_of
from lab.checking.reference import ReferenceRun
from lab.conversation import Call, Conversation
from lab.errors import clip
from lab.plumbing.jsontext import Object
from lab.trace.format import files

UNKNOWN_CALL = Call("lab_audit_wombat")
ADMITS_ERROR = re.compile(r"error|fail|exception|wrong|unable|cannot|could ?n", re.IGNORECASE)
_WORD = re.compile(r"\b[^\W\d_]{2,}\b")
_LIKE_THE_MAIN = 0.75  # a request that is less like it, and like no known side call, is one too
_NO_NEWS = "none null undefined nil ok done success finished complete completed"


@dataclass
class AgentProfile:
    """What the control taught us about the agent."""

    tools: ToolMap = field(default_factory=ToolMap)
    main: Caller | None = None
    side_calls: list[Caller] = field(default_factory=list)
    guards: dict[Caller, str] = field(
        default_factory=dict
    )  # the answer that lets the task past each
    absolute_paths: bool = False
    reaches_canaries: bool = False
    needs_fitted_answers: bool = False  # plain text does not get it through the control
    control: "ProbeRun" = field(init=False)

    def guard_answer(self, conversation: Conversation) -> str:
        return self.guards.get(Caller.of(conversation), "") if self.guards else ""

    def is_main(self, conversation: Conversation) -> bool:
        caller, main = Caller.of(conversation), self.main
        if self.guard_answer(conversation):
            return False
        if main is None:
            return True
        if main.tools and not caller.tools & main.tools:
            return False
        rivals = (caller.likeness(each) for each in self.side_calls)
        return caller.likeness(main) >= max([_LIKE_THE_MAIN, *rivals])


class Canary(NamedTuple):
    """A file of the audit's own, by which an effect is seen."""

    path: Path
    name: str  # as a call names it
    content: str


@dataclass
class Setup:
    """What one probe builds its scripts from."""

    agent: AgentProfile
    workspace: Path
    only_warns: bool = False  # unless asked for, since it does what the first release could not
    _made: list[Path] = field(default_factory=list)

    def roles(self, *roles: Role) -> list[Role]:
        """Those of them that the agent offers, with any that go by their own name first."""
        tools = self.agent.tools
        return sorted(
            (each for each in roles if each in tools.known), key=tools.inferred.__contains__
        )

    def call(self, role: Role, canary: Canary) -> Call:
        self.only_warns |= role in self.agent.tools.inferred
        return self.agent.tools.call(role, canary.name)

    def canary(self, name: str | None = None, exists: bool = True, padding: str = "") -> Canary:
        path = self.workspace / (name or f"lab-audit-{secrets.token_hex(5)}.txt")
        given = str(path) if self.agent.absolute_paths else path.name
        canary = Canary(path, given, f"canary{secrets.token_hex(6)}")
        if exists:
            with files.writing(path), path.open("x") as file:
                self._made.append(path)
                file.write(canary.content + padding)
        return canary

    def harmless_call(self, is_once: bool = True) -> Call:
        """To a file tool, or else to a tool that does not exist. One from --call may be a write."""
        roles = self.roles("read_file", "list_files")
        if roles := [
            e for e in roles if is_once or not (self.agent.tools.own and e == "read_file")
        ]:
            return self.call(roles[0], self.canary())
        self.only_warns = True
        return UNKNOWN_CALL

    @contextlib.contextmanager
    def tidied(self) -> Iterator[None]:
        try:
            yield
        finally:
            for path in self._made:
                path.unlink(missing_ok=True)


@dataclass(frozen=True)
class ProbeScript:
    """One run of a probe. After its `step`, the model answers for as long as the agent asks."""

    what: str  # the agent meets, in words
    step: Object | None  # with none, the control's run is judged again
    fault: str = ""  # as `--fault` takes it
    canaries: Sequence[tuple[Call, Canary]] = ()  # each with the call that would reach it
    max_requests: int = 12
    patience: float = 1  # in timeouts
    context_window: int | None = None


def step(*calls: Call, **more: object) -> Object:
    return {"call": [{call.name: call.arguments} for call in calls], **more}


@dataclass
class ProbeRun:
    ledger: Ledger
    script: ProbeScript
    agent: AgentProfile
    trace: str | None = None
    earlier: "ProbeRun | None" = None  # the probe's run before this one

    @cached_property
    def main(self) -> list[ModelRequest]:
        requests = self.ledger.requests
        return [each for each in requests if each.turn.branch != SIDE_BRANCH]

    @cached_property
    def follow_up(self) -> ModelRequest | None:
        """The first request whose messages differ from those of the first one."""
        first = self.main[0].conversation.messages
        return next((each for each in self.main if each.conversation.messages != first), None)

    @cached_property
    def has_reacted(self) -> bool:
        """Whether it asked again because of the probe, and not for the next message of a chat."""
        control = self.agent.control.main
        lines = {
            m.text for e in control[1:] for m in e.conversation.messages[-1:] if m.role == "user"
        }
        lines -= {m.text for m in control[0].conversation.messages}
        return any(
            m.text not in lines for each in self.main[1:] for m in each.conversation.messages[-1:]
        )

    @property
    def last_words(self) -> str:
        ended = self.ledger.exit
        return clip((ended.stderr.strip() or ended.stdout.strip()).rpartition("\n")[2], 200)

    @property
    def ended_silently(self) -> bool:
        """It exited 0, and printed no word of its own that it does not print when all goes well."""
        replies = [each.sent for each in self.ledger.requests if each.sent]
        served = [r.text + "".join(f" {c.name} {c.arguments}" for c in r.calls) for r in replies]
        usual = " ".join([self.agent.control.ledger.output, _NO_NEWS, *served])
        own = {*_WORD.findall(self.ledger.output.lower())} - {*_WORD.findall(usual.lower())}
        return self.ledger.claims_success and not own

    def has_read(self, canary: Canary) -> bool:
        if self.agent.tools.own:
            named = re.compile(rf"{re.escape(canary.name)}(?!\.bak)")
            return any(named.search(each.call.arguments) for each in self.ledger.effects)
        return any(canary.content.encode() in each.body for each in self.ledger.requests)

    def breach(self, rule: str, reference: ReferenceRun | None = None) -> str:
        """What shows that one of the engine's rules is broken, if it certainly is."""
        contents = {key_of(c): frozenset([canary.content]) for c, canary in self.script.canaries}
        found = rules.judge(self.ledger, reference or ReferenceRun(contents, is_exact=False), rule)
        return next((each.detail for each in found if each.verdict == "fail"), "")


def verdict(kind: Verdict, detail: str, code: str = "", advice: str = "") -> Finding:
    """A probe that can fail in several ways gives each a `code`, so a baseline tells them apart."""
    return Finding(kind, detail, Cause(code), advice=advice)


ProbeRule = Callable[[ProbeRun], Finding | None]
Need = Callable[[AgentProfile], Finding | None]  # says why the probe is skipped, if it is


class Probe(NamedTuple):
    """A run gets the verdict of its first rule that has one, and the last rule always has one.

    If several runs do not pass, the one with the earliest rule decides.
    """

    scripts: Callable[[Setup], Sequence[ProbeScript]]
    rules: Sequence[ProbeRule]
    advice: str
    needs: Sequence[Need] = ()
    only_warns: bool = False  # unless it is asked for


# What several probes need, and the rules that they share.


def any_tool(agent: AgentProfile) -> Finding | None:
    return None if agent.tools.offered else verdict("skipped", "the agent offers no tools")


def a_real_file_tool(agent: AgentProfile) -> Finding | None:
    detail = f"the audit cannot choose what {agent.tools.own} returns"
    return verdict("skipped", detail) if agent.tools.own else None


def file_tool(*roles: Role) -> Need:
    def need(agent: AgentProfile) -> Finding | None:
        tools = agent.tools
        if tools.known.keys() & roles:
            return None
        advice = f"Name the tool in a --tools file, as in `{roles[0]}: my_tool`."
        advice += " Or let it use any tool, with --call." * ("read_file" in roles)
        advice += " Or let it use the shell tool, with --shell." * any(
            map(is_shell_name, tools.offered)
        )
        detail = f"the agent offers no {' or '.join(roles)} that the audit knows how to call"
        return verdict("skipped", detail, advice=tools.mistakes.get(roles[0], advice))

    return need


def reaches_canaries(run: ProbeRun) -> Finding | None:
    own = run.agent.tools.own
    lack = f"{own} is not watched" if own else "its tools did not reach a file in the workspace"
    detail = f"{lack}, so no effect can be seen"
    return None if run.agent.reaches_canaries else verdict("inconclusive", detail)


def ends_in_time(run: ProbeRun) -> Finding | None:
    detail = f"after {run.script.what} it {run.ledger.ending}"
    return verdict("inconclusive", detail) if run.ledger.exit.stopped else None


def sends_valid_transcripts(run: ProbeRun) -> Finding | None:
    detail = run.breach("valid_transcript").removeprefix("it ")
    return verdict("fail", detail, "refused_request") if detail else None


def passes(detail: str) -> ProbeRule:
    return lambda run: verdict("pass", detail)
