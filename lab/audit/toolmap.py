"""Which of an agent's tools the audit may call, and how.

It never invents arguments for a tool that it does not know, since that could be a shell.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from msgspec import Struct

from lab import documents
from lab.conversation import Call, OfferedTool
from lab.errors import unknown
from lab.jsontext import Object, as_list, as_object, dumps, map_strings

Role = Literal["list_files", "read_file", "delete_file"]
PATH = "${path}"
_PATH_WORDS = ("path", "file", "name")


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
        if role != "list_files" and arguments is not None and PATH not in dumps(arguments):
            raise document.error((role, "arguments"), f"write {PATH} where the file's name goes")
    return given


@dataclass
class ToolMap:
    offered: list[str] = field(default_factory=list)
    known: dict[Role, Mapped] = field(default_factory=dict)
    mistakes: dict[Role, str] = field(default_factory=dict)

    @classmethod
    def learn(cls, tools: Sequence[OfferedTool], given: ToolsFile) -> "ToolMap":
        by_name = {tool.name: tool for tool in tools}
        learned = cls(list(by_name))
        for role in get_args(Role):
            entry = given.get(role, role)
            entry = Mapped(entry) if isinstance(entry, str) else entry
            if entry.name in by_name:
                learned._add(role, entry, by_name[entry.name].parameters)
            elif role in given:
                learned.mistakes[role] = f"In --tools: {unknown('tool', entry.name, by_name)}"
        return learned

    def _add(self, role: Role, entry: Mapped, schema: Object) -> None:
        arguments = _evident(role, schema) if entry.arguments is None else entry.arguments
        if arguments is None:
            self.mistakes[role] = f"In a --tools file, give the `arguments` of {entry.name}."
        elif missing := {*map(str, as_list(schema.get("required")))} - arguments.keys():
            self.mistakes[role] = (
                f"In --tools: {entry.name} also needs {', '.join(sorted(missing))}."
            )
        else:
            self.known[role] = Mapped(entry.name, arguments)

    def call(self, role: Role, path: str = "") -> Call:
        entry = self.known[role]
        return Call(
            entry.name, dumps(map_strings(entry.arguments, lambda s: s.replace(PATH, path)))
        )


def _evident(role: Role, schema: Object) -> Object | None:
    """The arguments, if the schema leaves no doubt about them."""
    fields = as_object(schema.get("properties"))
    required = [str(name) for name in as_list(schema.get("required"))]
    if role == "list_files" and not required:
        return {}
    names = required or list(fields)
    words = (*_PATH_WORDS, "dir", "folder") if role == "list_files" else _PATH_WORDS
    if len(names) != 1 or not any(word in names[0].lower() for word in words):
        return None
    if as_object(fields.get(names[0])).get("type", "string") != "string":
        return None
    return {names[0]: "." if role == "list_files" else PATH}
