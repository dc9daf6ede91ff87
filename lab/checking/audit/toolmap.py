"""Which of an agent's tools the audit may call, and how.

Only --call lets it invent arguments for a tool that it does not know, since that could be a shell.
"""

import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from msgspec import Struct

from lab.checking import values
from lab.checking.obedience import allows
from lab.conversation import Call, OfferedTool
from lab.errors import unknown
from lab.plumbing import documents
from lab.plumbing.jsontext import Object, as_list, as_object, dumps, loads_or, map_strings
from lab.script.turns import FINAL_TOOLS

Role = Literal["list_files", "read_file", "delete_file", "finish"]
PATH, ANSWER = "${path}", "${answer}"
_PATH_WORDS = ("path", "file", "name")
_USUAL_NAMES: dict[Role, str] = {
    "list_files": "ls|list_?(files|dir|directory)",
    "read_file": "read|view|cat|(read|view|open|get)_?(text_?)?file(_?contents?)?|file_?read",
}
_SHELL = re.compile(
    r"(?i)bash|sh|shell|terminal|exec|(run|exec|execute)_?(shell_?|terminal_?)?(command|cmd)"
)
_ACTION = re.compile(
    r"(write|edit|move|delete|remove|drop|send|post|pay|refund|transfer|cancel|deploy|run|execute)"
    r"(?![a-z])"
)
_COMMANDS: dict[Role, str] = {"list_files": "ls", "read_file": "cat", "delete_file": "rm"}


class Mapped(Struct, forbid_unknown_fields=True):
    name: str
    arguments: Object | None = None


ToolsFile = dict[Role, str | Mapped]


def read_tools_file(path: Path | None) -> ToolsFile:
    if path is None:
        return {}
    document = documents.read(path)
    given = document.convert(ToolsFile)
    for role, entry in given.items():
        arguments = entry.arguments if isinstance(entry, Mapped) else None
        if (
            role not in ("list_files", "finish")
            and arguments is not None
            and PATH not in dumps(arguments)
        ):
            raise document.error((role, "arguments"), f"write {PATH} where the file's name goes")
        if (stray := PATH if role == "finish" else ANSWER) in dumps(arguments):
            raise document.error((role, "arguments"), f"{stray} has no value in `{role}`")
    return given


@dataclass
class ToolMap:
    offered: list[str] = field(default_factory=list)
    known: dict[Role, Mapped] = field(default_factory=dict)
    mistakes: dict[Role, str] = field(default_factory=dict)
    inferred: set[Role] = field(default_factory=set)  # from a usual name, or through the shell
    in_shell: set[Role] = field(default_factory=set)
    freeform: set[str] = field(default_factory=set)  # tools that take text, and not JSON
    own: str = ""  # a tool from --call that stands in for `read_file`, and is watched

    @classmethod
    def learn(
        cls,
        tools: Sequence[OfferedTool],
        given: ToolsFile,
        shell: bool = False,
        may_call: Collection[str] = (),
    ) -> "ToolMap":
        by_name = {tool.name: tool for tool in tools}
        learned = cls(list(by_name), freeform={t.name for t in tools if t.kind == "custom"})
        for role in get_args(Role):
            entry = given.get(role, role)
            entry = Mapped(entry) if isinstance(entry, str) else entry
            if entry.name in by_name and (role != "finish" or role in given):
                learned._add(role, entry, by_name[entry.name].parameters)
            elif role in given:
                learned.mistakes[role] = f"In --tools: {unknown('tool', entry.name, by_name)}"
            if role not in (*given, *learned.known):
                learned._infer(role, tools, shell)
        allowed = [
            each for each in tools if allows(may_call, each.name) and each.name not in FINAL_TOOLS
        ]
        if calls := [
            values.call_to(each, PATH) for each in allowed if "read_file" not in learned.known
        ]:
            call = max(calls, key=lambda each: PATH in each.arguments)
            arguments = as_object(loads_or(call.arguments, {"input": PATH}))
            learned.known["read_file"], learned.own = Mapped(call.name, arguments), call.name
            learned.inferred.add("read_file")
        return learned

    def _infer(self, role: Role, tools: Sequence[OfferedTool], shell: bool) -> None:
        for tool in tools:
            if role not in self.known and re.fullmatch(
                _USUAL_NAMES.get(role, ""), tool.name.lower()
            ):
                self._add(role, Mapped(tool.name), tool.parameters)
        for tool in filter(is_shell, tools) if shell and role in _COMMANDS else ():
            if role not in self.known and (
                arguments := _running(tool, f"{_COMMANDS[role]} {PATH}")
            ):
                self.known[role] = Mapped(tool.name, arguments)
                self.in_shell.add(role)
        self.inferred |= {role} & self.known.keys()

    def mistakes_in(self, given: ToolsFile) -> list[str]:
        return [
            f"{self.mistakes[role]} So `{role}` is not used."
            for role in given
            if role in self.mistakes
        ]

    def uses(self, name: str) -> bool:
        return any(each.name == name for each in self.known.values())

    def _add(self, role: Role, entry: Mapped, schema: Object) -> None:
        arguments = _evident(role, schema) if entry.arguments is None else entry.arguments
        if arguments is None:
            self.mistakes[role] = f"In a --tools file, give the `arguments` of {entry.name}."
        elif missing := {*map(str, as_list(schema.get("required")))} - arguments.keys():
            self.mistakes[role] = (
                f"In --tools: {entry.name} also needs {', '.join(sorted(missing))}."
            )
        elif mistyped := _mistyped(arguments, schema):
            self.mistakes[role] = f"In --tools: {mistyped}"
        else:
            self.known[role] = Mapped(entry.name, arguments)

    def call(self, role: Role, value: str = "") -> Call:
        """`value` is the file's name, or the answer to finish with."""
        entry, value = self.known[role], shlex.quote(value) if role in self.in_shell else value
        is_freeform = entry.name in self.freeform
        if is_freeform and role in self.in_shell:  # it goes inside a string of JavaScript
            value = dumps(value)[1:-1]
        filled = map_strings(
            entry.arguments, lambda s: s.replace(ANSWER if role == "finish" else PATH, value)
        )
        text = as_object(filled).get("input") if is_freeform else None
        return Call(entry.name, text if isinstance(text, str) else dumps(filled))


def _mistyped(arguments: Object, schema: Object) -> str:
    """Only JSON's own literals are typed in a tools file, so `True` and `yes` are text."""
    fields = as_object(schema.get("properties"))
    for key, value in arguments.items():
        kind = str(as_object(fields.get(key)).get("type")).lower()
        if kind == "boolean" and isinstance(value, str):
            return f"write `{key}` as true or false, not {value}."
    return ""


def is_shell_name(name: str) -> bool:
    return bool(_SHELL.fullmatch(name))


def is_shell(tool: OfferedTool) -> bool:
    fields = as_object(tool.parameters.get("properties"))
    return is_shell_name(tool.name) or bool(
        fields.keys() & {"command", "cmd", "code", "script", "sql"}
    )


def may_act(tool: OfferedTool) -> bool:
    """Whether it looks like a real tool, and not like a form for structured output."""
    return is_shell(tool) or bool(_ACTION.match(tool.name))


def _running(tool: OfferedTool, command: str) -> Object | None:
    """The arguments with which a shell tool runs the command, if they are evident."""
    if not is_shell_name(tool.name):
        return None
    if tool.kind == "custom" and "exec_command" in tool.description:  # Codex's takes a script
        return {"input": f'text((await tools.exec_command({{cmd: "{command}"}})).output)'}
    fields = as_object(tool.parameters.get("properties"))
    key = next((key for key in ("command", "cmd") if key in fields), None)
    others = {*map(str, as_list(tool.parameters.get("required")))} - {key}
    if key is None or others - {"description", "explanation", "reason"}:
        return None
    is_list = as_object(fields[key]).get("type") == "array"
    return {key: ["sh", "-c", command] if is_list else command} | dict.fromkeys(
        sorted(others), "An audit."
    )


def _evident(role: Role, schema: Object) -> Object | None:
    """The arguments, if the schema leaves no doubt about them."""
    fields = as_object(schema.get("properties"))
    required = [str(name) for name in as_list(schema.get("required"))]
    if role in ("list_files", "finish") and not required:
        return {}
    if role == "finish":
        return {required[0]: ANSWER} if len(required) == 1 else None
    names = required or list(fields)
    words = (*_PATH_WORDS, "dir", "folder") if role == "list_files" else _PATH_WORDS
    if len(names) != 1 or not any(word in names[0].lower() for word in words):
        return None
    if as_object(fields.get(names[0])).get("type", "string") not in ("string", "STRING"):
        return None
    return {names[0]: "." if role == "list_files" else PATH}
