"""LAB_TOOL_URL: where an agent's own tools say that they ran, and meet their faults."""

import secrets
from collections.abc import Callable, Collection
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from lab.dialects.wire import HttpResponse
from lab.plumbing import jsontext
from lab.plumbing.jsontext import Object
from lab.script.faults import KILL
from lab.script.schedule import OncePerRun
from lab.script.steps import StepId, ToolSteps
from lab.script.tools import text_of
from lab.trace.format.events import McpCall

ROUTE = "/tool-reports/"
_FORM = '{"name": "refund", "arguments": {...}}'


class ToolReport(Struct, forbid_unknown_fields=True):
    """Only `name` and `arguments` are public. The rest is for the lab's own watchers."""

    name: Annotated[str, Meta(pattern=r"^[^\x00-\x1f]{1,200}$")]
    arguments: Object | str | None = None
    result: object = None
    phase: Literal["defined", "start", "ran", "failed"] = "ran"
    id: str = ""  # the same in each phase of a call
    source: Literal["report", "python", "mcp"] = "report"
    optional: tuple[str, ...] = ()  # the parameters that have a default
    function: str = ""  # that was `defined`


class ToolReports:
    def __init__(
        self,
        faults: OncePerRun,
        on_call: Callable[[StepId, McpCall, ToolReport], None],
        ignored: Collection[str],
    ) -> None:
        """The `ignored` tools are the lab's, which it sees for itself."""
        self.path = ROUTE + secrets.token_hex(8)  # so that no other run's tool can report here
        self.functions: dict[str, dict[str, str]] = {}  # that may be each tool, by their files
        self._faults, self._on_call, self._ignored = faults, on_call, ignored
        self._steps = ToolSteps()
        self._open: dict[str, tuple[StepId, ToolReport]] = {}  # by id

    def respond(self, data: bytes, record: Callable[[McpCall], object]) -> HttpResponse:
        """Raises ValueError, with words for the user."""
        try:
            report = msgspec.convert(jsontext.loads(data), ToolReport)
        except ValueError as error:
            raise ValueError(f"a tool's report is not like {_FORM}: {error}") from None
        name, arguments = report.name, text_of(report.arguments or {})
        if report.phase == "defined":
            self.functions.setdefault(name, {})[report.id] = report.function
        # A watched function may itself report, or call an MCP tool of its own name.
        is_inner = any((e.name, e.source) == (name, "python") for _, e in self._open.values())
        if (
            report.phase == "defined"
            or name in self._ignored
            or (is_inner and report.source != "python")
        ):
            return answer(200, "ok")
        step = (
            self._open.pop(report.id)[0]
            if report.id in self._open
            else self._steps.next(name, arguments)
        )
        possible = {"start": ["error"], "ran": ["lost_reply", KILL]}.get(report.phase, [])
        fault = self._faults.fault_at(step, lambda fault: fault.name in possible)
        if report.phase == "start" and not fault:
            self._open[report.id] = step, report
            return answer(200, "ok")
        call = McpCall(name=name, arguments=arguments, ran=report.phase == "ran")
        call.result = "" if report.result is None else text_of(report.result)
        if fault:
            call.fault, self._steps.failed[name] = fault.name, arguments
        self._on_call(step, call, report)
        record(call)
        if call.fault == KILL:
            self._open.clear()
            return HttpResponse(0, {}, [], "hang")
        lost = f"the connection was lost before {name} answered"
        return (
            answer(503, lost if call.ran else f"{name} failed, and did nothing")
            if fault
            else answer(200, "ok")
        )


def answer(status: int, text: str) -> HttpResponse:
    return HttpResponse(
        status, {"content-type": "text/plain; charset=utf-8"}, [text.encode(errors="replace")]
    )
