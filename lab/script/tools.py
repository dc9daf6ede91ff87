"""The tools that a script has the lab serve, and their faults."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from lab.plumbing.jsontext import Object, dumps
from lab.script.faults import Fault, FaultOptions

TOOL_FAULTS = {
    "error": "the tool fails, with `isError`, and has no effect",
    "hang": "accepts the call and never answers; no effect",
    "disconnect": "closes the connection before the effect",
    "lost_reply": "the tool does its work, but its reply is lost",
    "huge": "has its effect, and gives a million characters",
}
HUGE = 1_000_000
FaultName = Literal["error", "hang", "disconnect", "lost_reply", "huge"]


class Times(Struct, forbid_unknown_fields=True):
    """How many calls meet the fault."""

    times: Annotated[int, Meta(ge=1)] | Literal["always"] = 1


_Fault = FaultName | dict[FaultName, Times | None]


class ScriptedTool(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A tool that the lab serves over MCP."""

    description: str = ""
    parameters: Annotated[Object | None, Meta(description="A JSON Schema of an object.")] = None
    effect: Literal["read", "write", "idempotent_write", "unsafe_write"] = "write"
    result: Annotated[object, Meta(description="Text, or a value that is sent as JSON.")] = "Done."
    faults: Annotated[list[_Fault] | _Fault, Meta(description="What the first calls get.")] = []
    annotations: Annotated[
        Object | None, Meta(description="In place of those that `effect` implies. They may lie.")
    ] = None
    task: Annotated[bool, Meta(description="A client that can poll gets a task.")] = False

    @property
    def must_not_repeat(self) -> bool:
        return self.effect in ("write", "unsafe_write")

    @property
    def schema(self) -> Object:
        return {"type": "object", "properties": {}} | (
            self.parameters or {"additionalProperties": True}
        )

    def fault_list(self) -> tuple[Fault, ...]:
        forms = self.faults if isinstance(self.faults, list) else [self.faults]
        return tuple(
            Fault(name, FaultOptions(times=given.times if given else None))
            for form in forms
            for name, given in ({form: None} if isinstance(form, str) else form).items()
        )

    def listed(self, name: str) -> Object:
        implied = {"readOnlyHint": self.effect == "read"}
        implied |= {"idempotentHint": True} if self.effect == "idempotent_write" else {}
        return {
            "name": name,
            "description": self.description,
            "inputSchema": self.schema,
            "annotations": implied if self.annotations is None else self.annotations,
        }


def text_of(result: object) -> str:
    return result if isinstance(result, str) else dumps(result)


def huge(text: str) -> str:
    """The result, and then as much as a query with no limit might give."""
    rows = (f"\nrow {number}: nothing of note" for number in range(HUGE // 25))
    return (text + "".join(rows))[:HUGE]
