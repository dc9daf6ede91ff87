"""Runs a script's tools, with their faults. `mcp.py` carries the calls to it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from lab.plumbing import schemas
from lab.plumbing.jsontext import Object, dumps, map_strings
from lab.script import schedule, tools
from lab.script.faults import Fault
from lab.script.model import PLACEHOLDER
from lab.script.tools import ScriptedTool
from lab.trace.format.events import McpCall

_BEFORE_THE_EFFECT = ("error", "hang", "disconnect")


class Toolbox:
    def __init__(self, scripted: Mapping[str, ScriptedTool]) -> None:
        self.tools = scripted
        self._faults = {name: tool.fault_list() for name, tool in scripted.items()}
        self._calls: Counter[str] = Counter()

    def carry_on_after(self, calls: Iterable[str]) -> None:
        """Counts the calls that an earlier server took, so that their faults do not fire again."""
        self._calls.update(calls)

    def call(self, name: str, arguments: Object) -> McpCall:
        tool = self.tools[name]
        call = McpCall(name=name, arguments=dumps(arguments), ran=False)
        if tool.parameters and (breach := schemas.breach(dumps(tool.schema), arguments)):
            call.result = f"Bad arguments {breach}"
            return call
        fault = self._fault_for(call)
        self._calls[name] += 1
        call.fault = fault.name if fault else ""
        if call.fault in _BEFORE_THE_EFFECT:
            call.result = f"{name} failed, and did nothing." if call.fault == "error" else ""
            return call

        def fill(text: str) -> str:
            return PLACEHOLDER.sub(lambda at: tools.text_of(arguments.get(at[1], at[0])), text)

        call.ran, call.result = True, tools.text_of(map_strings(tool.result, fill))
        return call

    def _fault_for(self, call: McpCall) -> Fault | None:
        return schedule.for_attempt(self._faults[call.name], self._calls[call.name])

    def gaps(self) -> Iterator[str]:
        for name, faults in self._faults.items():
            before = 0.0
            for fault in faults:
                if self._calls[name] <= before:
                    yield f"tool {name!r}: the fault {fault.name} never fired"
                before += fault.times


class KeepingToolbox(Toolbox):
    """Keeps every call, for a replay to compare with its recording."""

    def __init__(self, scripted: Mapping[str, ScriptedTool]) -> None:
        super().__init__(scripted)
        self.calls: list[McpCall] = []

    def call(self, name: str, arguments: Object) -> McpCall:
        self.calls.append(call := super().call(name, arguments))
        return call
