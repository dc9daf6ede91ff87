"""One run, whatever starts the agent: its plan, the scope that serves it, and its ledger."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from lab.billing import tokens
from lab.checking.ledger import Ledger, ModelRequest
from lab.checking.ledger_writer import LedgerWriter
from lab.conversation import Call
from lab.plumbing.process import Exit
from lab.provider.router import Router
from lab.provider.scope import Scope, Tracing, script_header
from lab.provider.scripted import Options, Scripted
from lab.provider.seams import TurnPolicy
from lab.provider.store import ScopeStore, SharedRoom
from lab.provider.tool_reports import ToolReports
from lab.script.agent import as_many
from lab.script.model import Script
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

    @property
    def is_reference(self) -> bool:
        return self.model is None


Runner = Callable[[Iterable[RunPlan]], Iterator[Ledger]]  # in order, and fewer if it is stopped


class Run:
    def __init__(self, plan: RunPlan, vendors: tuple[str, ...], records: bool = False) -> None:
        tokens.encoding()  # now, so that loading it never runs down a client's timeout
        self.plan, self.writer = plan, LedgerWriter(plan.script)
        self._faults = OncePerRun(plan.schedule.injections)
        model = plan.model(self.writer) if plan.model else None
        store = ScopeStore(SharedRoom())
        source = self._source = Scripted(
            plan.script, Options(), store, model, self._faults, self.writer
        )
        tracing = Tracing(timed=True) if records or plan.keeps_trace else Tracing(max_requests=None)
        self.scope = Scope(Router(source=source), script_header(plan.script), tracing)
        self.scope.vendors = vendors
        if plan.watched is not None:
            on_call = self.writer.on_own_tool_call
            self.scope.tool_reports = ToolReports(self._faults, on_call, plan.script.tools)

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
        return len(steps) > self.plan.max_steps or (most is not None and sum(main) > most)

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
        return Ledger(
            self.masked(ended),
            list(self.writer.steps),
            scope.problems(),
            list(scope.warnings),
            self.is_runaway,
            gave_up=any(words in printed for words in as_many(self.plan.script.agent.gives_up)),
            functions={name: list(each.values()) for name, each in defined.items()},
            unplayed=[] if self.plan.model else self._source.unplayed().warnings,
            unfired=list(map(str, dict.fromkeys(unfired))),
            events=scope.trace(redacted=True).events if self.plan.keeps_trace else [],
        )
