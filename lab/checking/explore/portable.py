"""An `agent` block that works in any clone: it holds no key and no absolute path."""

import os
import re
from pathlib import Path

from msgspec.structs import replace

from lab.checking.runners.program import Command, Program, as_line, with_paths
from lab.dialects.vendors import KEY_VARIABLES
from lab.redaction.credentials import edited
from lab.script.agent import AgentForm


class PortableAgent:
    def __init__(self, program: Program, block: AgentForm, folder: Path) -> None:
        """`folder` is where the file goes that will hold the block."""
        self._program, self._secrets = program, program.secrets()
        self._names: dict[str, str] = {}  # of the variable that stands for each key
        self.notes: dict[str, None] = {}
        portable = program.with_commands(
            lambda each: self._keyless(with_paths(each, self._relative))
        )

        def written(command: Command) -> str | list[str | int] | None:
            return command if isinstance(command, str) else list(command) or None

        self.block = replace(
            block,
            command=written(portable.command),
            cwd=os.path.relpath(program.cwd, folder.resolve()),
            workspace=program.workspace and os.path.relpath(program.workspace, folder.resolve()),
            check=list(map(as_line, portable.checks)),
            service=written(portable.service),
            resume=written(portable.resume),
        )
        # The lab itself gives a run the vendors' keys, as dummies.
        self.variables = [name for name in self._names.values() if name not in KEY_VARIABLES]

    def _relative(self, word: str) -> str:
        program, path = self._program, Path(word)
        if not path.is_absolute() or "\0" in word or word.startswith("/dev/"):
            return word
        path = Path(os.path.realpath(path.parent), path.name)
        workspace = program.workspace
        start = (
            workspace if workspace and not program.cwd.is_relative_to(workspace) else program.cwd
        )
        for inside, base in (
            (workspace, start),
            (program.cwd, program.cwd),
            (Path.cwd(), program.cwd),
        ):
            if inside and inside != inside.parent and path.is_relative_to(inside):
                return os.path.join(".", os.path.relpath(path, base))
        if not (os.path.lexists(path) or (len(path.parts) > 2 and path.parent.exists())):
            return word  # such as the path of a URL
        self.notes[f"{path.name} is outside this folder, so the case has only its name."] = None
        return path.name

    def _keyless(self, command: Command) -> Command:
        line = as_line(command)
        edits = [(a, b, self._variable(line[a:b], line[:a])) for a, b in self._secrets.spans(line)]
        return edited(line, edits) if edits else command

    def _variable(self, key: str, before: str) -> str:
        holding = (name for name, value in sorted(os.environ.items()) if value.strip() == key)
        name = self._names.setdefault(key, next(holding, f"LAB_SECRET_{len(self._names) + 1}"))
        self.notes[f"The case takes a key from ${name}."] = None
        unclosed = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|[^'"]""", "", before)[:1]
        return f'{unclosed}"${name}"{unclosed}'
