"""How a tool is declared."""

import contextlib
import inspect
import threading
import typing
from asyncio import CancelledError
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import overload

import msgspec
import msgspec.inspect

from lab.dialects.client import is_tool_name
from lab.errors import LabError, unknown
from lab.harness.workspace import located
from lab.plumbing.jsontext import Object, as_object
from lab.trace.format.settings import Effect, Settings, ToolSpec, as_stored

Function = Callable[..., object]
Seconds = float | timedelta | None


class ToolError(Exception):
    """The tool did not do what was asked. The message goes back to the model.

    A `transient` error is first retried, as often as the tool allows. A `permanent` one ends
    the run.
    """

    def __init__(self, message: str, *, transient: bool = False, permanent: bool = False) -> None:
        super().__init__(message)
        self.transient = transient
        self.permanent = permanent


@dataclass(frozen=True)
class ToolContext:
    """Given to a parameter of this type. `operation_id` is the same on every resend of a call."""

    workspace: Path
    operation_id: str
    cancelled: threading.Event
    _report: Callable[[str], None]

    def progress(self, message: str) -> None:
        """Reports progress. In a call that was cancelled or timed out, it ends the tool."""
        if self.cancelled.is_set():
            raise CancelledError
        self._report(message)


@dataclass(frozen=True)
class Tool:
    """Made by `tool` or `subagent`."""

    spec: ToolSpec
    function: Function | None = None
    lookup: Function | None = None
    arguments: type[msgspec.Struct] = msgspec.Struct
    context_name: str = ""
    children: Sequence["Tool"] = ()

    def values(self, arguments: object, workspace: Path) -> dict[str, object]:
        """The arguments as the function takes them."""
        values = self._converted(arguments, lambda given: located(workspace, given))
        for name in set(self.spec.paths) - set(as_object(arguments)):
            if isinstance(default := values[name], str | Path):
                values[name] = located(workspace, str(default))
        return values

    def paths_in(self, arguments: object) -> list[str]:
        """Every path that the model gave, at any depth."""
        found: list[str] = []

        def note(given: str) -> Path:
            found.append(given)
            return Path()

        if self.spec.paths:
            with contextlib.suppress(msgspec.ValidationError):  # then the tool will not run
                self._converted(arguments, note)
        return found

    def _converted(self, arguments: object, to_path: Callable[[str], Path]) -> dict[str, object]:
        typed = msgspec.convert(arguments, self.arguments, dec_hook=lambda _, text: to_path(text))
        return msgspec.structs.asdict(typed)

    def with_descendants(self) -> Iterator["Tool"]:
        yield self
        for child in self.children:
            yield from child.with_descendants()


@overload
def tool(function: Function, /) -> Tool: ...
@overload
def tool(
    *,
    effect: Effect = ...,
    approval: bool = ...,
    timeout: Seconds = ...,
    retries: int = ...,
    key_lifetime: Seconds = ...,
    lookup: Function | None = ...,
) -> Callable[[Function], Tool]: ...
def tool(
    function: Function | None = None,
    /,
    *,
    effect: Effect = "unsafe_write",
    approval: bool = False,
    timeout: Seconds = 300,
    retries: int = 0,
    key_lifetime: Seconds = None,
    lookup: Function | None = None,
) -> Tool | Callable[[Function], Tool]:
    """Makes a tool of a typed function, sync or async. Its docstring is the description.

    A `Path`, also in a list or an optional, is confined to the workspace. `lookup` takes the
    same arguments, and gives the result if the write has happened, or None if it has not.
    """
    if effect not in typing.get_args(Effect):
        raise LabError(unknown("effect", effect, typing.get_args(Effect)))

    def make(function: Function) -> Tool:
        hints = typing.get_type_hints(function, include_extras=True)
        parameters = inspect.signature(function).parameters
        if untyped := parameters.keys() - hints.keys():
            raise LabError(f"tool {function.__name__}: give {min(untyped)!r} a type annotation")
        context = next((name for name in parameters if hints[name] is ToolContext), "")
        paths = tuple(name for name in parameters if name != context and _has_path(hints[name]))
        fields = [
            (name, hints[name], _default(parameter))
            for name, parameter in parameters.items()
            if name != context
        ]
        arguments = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
        description = inspect.getdoc(function) or ""
        spec = ToolSpec(
            _checked(function.__name__),
            description,
            _schema(function.__name__, arguments),
            effect,
            bool(approval),
            _seconds(timeout),
            retries,
            paths,
            _seconds(key_lifetime),
            built_in=function.__module__ == "lab.harness.tools.demo",
        )
        return Tool(as_stored(spec, f"tool {spec.name}"), function, lookup, arguments, context)

    return make(function) if function else make


def subagent(
    name: str,
    description: str,
    tools: Sequence[Tool],
    *,
    system: str | None = None,
    max_turns: int | None = 20,
    budget: Decimal | None = None,
) -> Tool:
    """A tool that hands a task to a child run, with its own transcript and limits."""
    schema = _schema(
        name, msgspec.defstruct("Arguments", [("task", str)], forbid_unknown_fields=True)
    )
    settings = Settings(system=system, max_turns=max_turns, budget=budget)
    specs = tuple(each.spec for each in tools)
    spec = ToolSpec(_checked(name), description, schema, "read", agent=settings, agent_tools=specs)
    return Tool(as_stored(spec, f"tool {name}"), children=tuple(tools))


def _checked(name: str) -> str:
    if not is_tool_name(name):
        raise LabError(f"tool {name!r}: a name is up to 64 letters, digits, _ and -")
    return name


def _seconds(length: Seconds) -> float | None:
    return length.total_seconds() if isinstance(length, timedelta) else length


def _path_schema(kind: type) -> Object:
    if kind is not Path:
        raise NotImplementedError
    return {"description": "A path inside the workspace.", "type": "string"}


def _has_path(hint: object) -> bool:
    with contextlib.suppress(TypeError):  # `_schema` says what is wrong with it
        # A schema would not do here, since it leaves out the type of a dict's keys.
        return repr(msgspec.inspect.CustomType(Path)) in repr(msgspec.inspect.type_info(hint))
    return False


def _default(parameter: inspect.Parameter) -> object:
    default: object = parameter.default
    if default is parameter.empty:
        return msgspec.NODEFAULT
    return str(default) if isinstance(default, Path) else default


def _schema(name: str, arguments: type[msgspec.Struct]) -> Object:
    try:
        definitions = as_object(msgspec.json.schema(arguments, schema_hook=_path_schema)["$defs"])
    except TypeError as error:
        raise LabError(f"tool {name}: a parameter's type has no JSON Schema: {error}") from None
    schema = as_object(definitions.pop("Arguments"))
    del schema["title"]
    return schema | {"$defs": definitions} if definitions else schema
