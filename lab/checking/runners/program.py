"""The commands of an agent, from a script's `agent` block and the flags that replace its keys."""

import dataclasses
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lab.errors import LabError
from lab.redaction.credentials import Secrets
from lab.script.agent import as_many
from lab.script.model import Script

Command = str | Sequence[str]  # a line for the shell, or the words themselves
_LITERAL = re.compile(r"""(?:'[^']*'|"[^"$`\\]*"|[^\s'"$`\\*?~])+""")


@dataclass(frozen=True)
class Program:
    command: Command = ()
    timeout: float = 0  # with 0, it follows from how long the reference runs took
    vendors: tuple[str, ...] = ()
    workspace: Path | None = None  # each run starts in a copy of it
    checks: Sequence[Command] = ()
    resume: Command = ()
    cwd: Path = field(default_factory=Path.cwd)  # what the commands' paths are relative to
    service: Command = ()
    input: Sequence[str] = ()
    is_cold: bool = False  # no run may start warm

    @property
    def commands(self) -> list[Command]:
        return [each for each in (self.command, self.service, self.resume, *self.checks) if each]

    @property
    def commands_as_text(self) -> str:
        return " ".join(map(as_line, self.commands))

    def is_same_agent(self, other: "Program") -> bool:
        return (self.command, self.service, self.cwd) == (other.command, other.service, other.cwd)

    def with_commands(self, change: Callable[[Command], Command]) -> "Program":
        return dataclasses.replace(
            self,
            command=change(self.command),
            resume=self.resume and change(self.resume),
            service=self.service and change(self.service),
            checks=list(map(change, self.checks)),
        )

    def secrets(self) -> Secrets:
        known = Secrets()
        for each in self.commands:
            known.learn_command(argv(each))
        return known

    @property
    def shown(self) -> str:
        return self.secrets().mask(as_line(self.command))


def of_script(
    script: Script, folder: Path, flags: Program, may_lack_workspace: bool = False
) -> Program:
    """`folder` holds the file. A command from the command line starts in the current folder."""
    agent, document = script.agent, script.document

    def existing(key: str, written: str, may_lack: bool = False) -> Path:
        path = (folder / written).resolve()
        if not (path.is_dir() or may_lack):
            cause = (
                f"{key}: {written} is not a folder. It is relative to this file, so it is {path}."
            )
            raise document.error(("agent", key), cause)
        return path

    def words(given: str | list[str | int] | None) -> Command:
        return given if isinstance(given, str) else [str(each) for each in given or ()]

    if flags.workspace and not flags.workspace.is_dir():
        raise LabError(f"the workspace {flags.workspace} is not a folder")
    workspace = flags.workspace and flags.workspace.resolve()
    if agent.workspace and not workspace:
        workspace = existing("workspace", agent.workspace, may_lack_workspace)
    if not (flags.command or agent.command):
        cause = "no agent is named. Add `-- COMMAND`, or `agent: {command: ...}` to the script."
        raise document.error(("agent",) if document.lines else (), cause)
    cwd = flags.cwd if flags.command else existing("cwd", agent.cwd or ".")
    if workspace and cwd.is_relative_to(workspace) and not (flags.command or agent.cwd):
        cwd = workspace
    return dataclasses.replace(
        flags,
        command=flags.command or words(agent.command),
        workspace=workspace,
        checks=flags.checks or as_many(agent.check),
        resume=flags.resume or words(agent.resume),
        service=words(agent.service),
        input=agent.input.splitlines() if isinstance(agent.input, str) else words(agent.input),
        cwd=cwd,
    )


def argv(command: Command) -> list[str]:
    return ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)


def as_line(command: Command) -> str:
    return command if isinstance(command, str) else shlex.join(command)


def with_paths(command: Command, change: Callable[[str], str]) -> Command:
    """Changes each word that could be a path, also after `=` and inside `sh -c`."""

    def changed(word: str, before: str) -> str:
        if re.fullmatch(r"-[a-z]*c", before) and " " in word and _has_shell(command):
            return as_line(with_paths(word, change))
        name = re.match(r"[-\w]+=", word)
        start = name.end() if name else 0
        return word[:start] + change(word[start:]) if word[start:] else word

    if not isinstance(command, str):
        return list(map(changed, command, ["", *command]))
    line, end, before = "", 0, ""
    for found in re.finditer(r"""(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|[^\s;&|()<>'"\\])+""", command):
        written = found[0]
        if _LITERAL.fullmatch(written) and (word := "".join(shlex.split(written))):
            new, before = changed(word, before), word
            name = re.match(r"\w+=", written)  # an assignment's name must stay unquoted
            start = name.end() if name else 0
            written = written if new == word else new[:start] + shlex.quote(new[start:])
        line, end = line + command[end : found.start()] + written, found.end()
    return line + command[end:]


def _has_shell(command: Command) -> bool:
    return bool(re.search(r"(?:^|[/\s])(?:ba|z|da)?sh\s", as_line(command)))
