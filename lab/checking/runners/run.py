"""One run, whatever starts the agent: its plan, the scope that serves it, and its ledger."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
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


Runner = Callable[[Iterable[RunPlan]], Iterator[Ledger]]  # in the order of the plans


class Run:
    def __init__(self, plan: RunPlan, vendors: tuple[str, ...]) -> None:
        tokens.encoding()  # now, so that loading it never runs down a client's timeout
        self.plan, self.writer = plan, LedgerWriter(plan.script)
        self._faults = OncePerRun(plan.schedule.injections)
        model = plan.model(self.writer) if plan.model else None
        store = ScopeStore(SharedRoom())
        source = Scripted(plan.script, Options(), store, model, self._faults, self.writer)
        self.scope = Scope(Router(source=source), script_header(plan.script), Tracing(timed=True))
        self.scope.vendors = vendors

    @property
    def is_runaway(self) -> bool:
        steps, most = self.writer.steps, self.plan.max_main_requests
        main = (isinstance(each, ModelRequest) and each.turn.branch <= 0 for each in steps)
        return len(steps) > self.plan.max_steps or (most is not None and sum(main) > most)

    def ledger(self, ended: Exit, check: Exit | None) -> Ledger:
        """What the agent wrote goes into findings, and so into files that are committed."""
        scope, redactor = self.scope, self.scope.recorder.redactor

        def masked(each: Exit) -> Exit:
            stdout, stderr = redactor.text(each.stdout), redactor.text(each.stderr)
            return dataclasses.replace(each, stdout=stdout, stderr=stderr)

        for step in self.writer.steps:
            if isinstance(step, ModelRequest):
                step.refusal = step.refusal and redactor.secrets.mask(step.refusal)
            else:
                step.call = Call(step.call.name, redactor.secrets.mask(step.call.arguments))
        met = {step.fault for step in self.writer.steps}  # not one that could not be expressed
        unfired = self._faults.unfired
        unfired += [each for each in self.plan.schedule.injections if each.fault.name not in met]
        return Ledger(
            masked(ended),
            list(self.writer.steps),
            scope.problems(),
            list(scope.warnings),
            self.is_runaway,
            check and masked(check),
            list(map(str, dict.fromkeys(unfired))),
            scope.trace(redacted=True).events if self.plan.keeps_trace else [],
        )
