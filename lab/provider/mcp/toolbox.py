"""Runs a script's tools, with their faults. `endpoint.py` carries the calls to it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from lab.plumbing import schemas
from lab.plumbing.jsontext import Object, dumps, map_strings
from lab.script import tools
from lab.script.model import PLACEHOLDER
from lab.script.schedule import OncePerRun, for_attempt
from lab.script.steps import StepId, ToolSteps
from lab.script.tools import ScriptedTool
from lab.trace.format.events import McpCall

_BEFORE_THE_EFFECT = ("error", "hang", "disconnect")


class Toolbox:
    def __init__(
        self,
        scripted: Mapping[str, ScriptedTool],
        laid_over: OncePerRun | None = None,
        on_call: Callable[[StepId, McpCall], None] | None = None,
    ) -> None:
        self.tools, self._laid_over, self._on_call = scripted, laid_over, on_call
        self._faults = {name: tool.fault_list() for name, tool in scripted.items()}
        self._calls: Counter[str] = Counter()
        self._steps = ToolSteps()

    def carry_on_after(self, calls: Iterable[str]) -> None:
        """Counts the calls that an earlier server took, so that their faults do not fire again."""
        self._calls.update(calls)

    def call(self, name: str, arguments: Object) -> McpCall:
        tool = self.tools[name]
        call = McpCall(name=name, arguments=dumps(arguments), ran=False)
        step = self._steps.next(name, call.arguments)
        if tool.parameters and (breach := schemas.breach(dumps(tool.schema), arguments)):
            call.result = f"Bad arguments {breach}"
        else:
            self._run(step, call, arguments)
        if self._on_call:
            self._on_call(step, call)
        return call

    def _run(self, step: StepId, call: McpCall, arguments: Object) -> None:
        name = call.name
        fault = self._laid_over.fault_at(step) if self._laid_over else None
        if fault := fault or for_attempt(self._faults[name], self._calls[name]):
            call.fault, self._steps.failed[name] = fault.name, call.arguments
        self._calls[name] += 1
        if call.fault in _BEFORE_THE_EFFECT:
            call.result = f"{name} failed, and did nothing." if call.fault == "error" else ""
            return

        def fill(text: str) -> str:
            return PLACEHOLDER.sub(lambda at: tools.text_of(arguments.get(at[1], at[0])), text)

        call.ran, call.result = True, tools.text_of(map_strings(self.tools[name].result, fill))

    def gaps(self) -> Iterator[str]:
        for name, faults in self._faults.items():
            before = 0.0
            for fault in faults:
                if self._calls[name] <= before:
                    yield f"tool {name!r}: the fault {fault.name} never fired"
                before += fault.times
