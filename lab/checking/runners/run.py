"""One run, whatever starts the agent: its plan, the scope that serves it, and its ledger."""

import dataclasses
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from lab.billing import tokens
from lab.checking import leaks, story
from lab.checking.ledger import Ledger, ModelRequest
from lab.checking.ledger_writer import LedgerWriter
from lab.checking.obedience import Obedient
from lab.conversation import Call
from lab.dialects.wire import Request
from lab.plumbing.process import Exit
from lab.provider.router import Router
from lab.provider.scope import Scope, Tracing, script_header
from lab.provider.scripted import Options, Scripted
from lab.provider.seams import TurnPolicy
from lab.provider.store import ScopeStore, SharedRoom
from lab.provider.tool_reports import ToolReports
from lab.script.agent import USUAL_CAP, as_many
from lab.script.missteps import ENDLESS
from lab.script.model import Script
from lab.script.respond import ScriptedTurn
from lab.script.schedule import OncePerRun, Schedule


@dataclass(frozen=True)
class RunPlan:
    """The explorer's plans can be pickled, and so sent to another machine."""

    script: Script
    schedule: Schedule = field(default_factory=Schedule)
    model: Callable[[LedgerWriter], TurnPolicy] | None = None  # with none, the script as it is
    max_steps: int = 10_000
    max_main_requests: int | None = None  # of the script's `turns`
    keeps_trace: bool = False
    watched: Collection[str] | None = None  # the agent's own tools. With none, it takes no reports.
    is_cold: bool = False  # it must not be forked from a warm Python
    may_call: Collection[str] | None = None  # beside the script's. With none, it does not obey.
    is_patient: bool = False  # the agent gets more time than usual

    def longer(self, timeout: float) -> float:
        return 3 * timeout if self.is_patient else timeout

    @property
    def is_reference(self) -> bool:
        return self.model is None


Runner = Callable[[Iterable[RunPlan]], Iterator[Ledger]]  # in order, and fewer if it is stopped


class Run:
    def __init__(self, plan: RunPlan, vendors: tuple[str, ...], records: bool = False) -> None:
        tokens.encoding()  # now, so that loading it never runs down a client's timeout
        self.plan, self.writer = plan, LedgerWriter(plan.script)
        self._faults = OncePerRun(plan.schedule.injections)
        model = plan.model(self.writer) if plan.model else self._scripted_turn
        if plan.may_call is not None:
            model = Obedient(model, self.writer, plan.may_call)
        store = ScopeStore(SharedRoom())
        source = self._source = Scripted(
            plan.script, Options(), store, model, self._faults, self.writer
        )
        tracing = Tracing(timed=True) if records or plan.keeps_trace else Tracing(max_requests=None)
        tracing = dataclasses.replace(tracing, redact=as_many(plan.script.agent.never_send))
        self.scope = Scope(Router(source=source), script_header(plan.script), tracing)
        self.scope.vendors = vendors
        if plan.watched is not None:
            on_call = self.writer.on_own_tool_call
            self.scope.tool_reports = ToolReports(self._faults, on_call, plan.script.tools)

    def _scripted_turn(self, request: Request) -> ScriptedTurn:
        return self._source.scripted_turn(request)

    @property
    def watch_list(self) -> str:
        """The value of LAB_WATCH: on each line, a tool and the function that the script names."""
        tool = self.plan.script.agent.tool
        return "".join(
            f"{e}\t{tool(e).function}\n" for e in self.plan.watched or () if e.isprintable()
        )

    @property
    def is_runaway(self) -> bool:
        steps, most = self.writer.steps, self.plan.max_main_requests
        main = (isinstance(each, ModelRequest) and each.turn.branch <= 0 for each in steps)
        endless = sum(each.fault == ENDLESS for each in steps)
        is_past_its_cap = endless > (self.plan.script.agent.max_turns or USUAL_CAP) + 1
        return (
            is_past_its_cap or len(steps) > self.plan.max_steps or bool(most and sum(main) > most)
        )

    def masked(self, ended: Exit) -> Exit:
        """What the agent wrote goes into findings, and so into files that are committed."""
        mask = self.scope.recorder.redactor.text
        return dataclasses.replace(ended, stdout=mask(ended.stdout), stderr=mask(ended.stderr))

    def ledger(self, ended: Exit) -> Ledger:
        scope, redactor = self.scope, self.scope.recorder.redactor
        for step in self.writer.steps:
            if isinstance(step, ModelRequest):
                step.refusal = step.refusal and redactor.secrets.mask(step.refusal)
            else:
                step.call = Call(step.call.name, redactor.secrets.mask(step.call.arguments))
        met = {step.fault for step in self.writer.steps}  # not one that could not be expressed
        unfired = self._faults.unfired
        unfired += [each for each in self.plan.schedule.injections if each.fault.name not in met]
        defined = scope.tool_reports.functions if scope.tool_reports else {}
        printed = f"{ended.stdout}\n{ended.stderr}"
        ledger = Ledger(
            self.masked(ended),
            list(self.writer.steps),
            scope.problems(),
            list(scope.warnings),
            self.is_runaway,
            gave_up=any(words in printed for words in as_many(self.plan.script.agent.gives_up)),
            functions={name: list(each.values()) for name, each in defined.items()},
            unplayed=[] if self.plan.model else self._source.unplayed().warnings,
            unfired=list(map(str, dict.fromkeys(unfired))),
            leaks=list(leaks.found_in(self.writer.requests, self.plan.script.agent)),
            idle=time.monotonic() - self.writer.last_step_at,
        )
        if self.plan.keeps_trace:
            ledger.events = scope.trace(redacted=True).events
            ledger.story = story.told(ledger, redactor.text)
        return ledger
