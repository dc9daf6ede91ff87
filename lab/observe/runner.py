"""Runs a program once against an observed script, and leaves nothing of the run behind."""

import contextlib
import dataclasses
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lab.billing import tokens
from lab.errors import LabError
from lab.observe.observation import Observation, Step, Used
from lab.observe.observer import Observer
from lab.plumbing import process
from lab.plumbing.process import Exit
from lab.provider.router import Router
from lab.provider.scope import Scope, Tracing, script_header
from lab.provider.server import Server

_KILLED = "the lab killed it"
_NEVER = threading.Event()
_NOT_COPIED = shutil.ignore_patterns(".lab")


@dataclass(frozen=True)
class Program:
    command: Sequence[str]
    timeout: float
    vendors: tuple[str, ...] = ()
    workspace: Path | None = None  # each run starts in a copy of it; with none, in this folder
    check: str = ""  # shell commands
    resume: str = ""


def scope_of(source: Observer, vendors: tuple[str, ...] = ()) -> Scope:
    tokens.encoding()  # now, so that loading it never runs down a client's timeout
    scope = Scope(Router(source=source), script_header(source.script), Tracing(timed=True))
    scope.vendors = vendors
    return scope


def run(
    program: Program,
    source: Observer,
    abandoned: threading.Event = _NEVER,
    keeps_trace: bool = False,
) -> Observation:
    def interrupted() -> str:
        return "the lab was interrupted" if abandoned.is_set() else ""

    def stop() -> str:
        if source.is_runaway:
            return f"it sent more than {source.most_steps} requests"
        return _KILLED if source.wants_kill else interrupted()

    with _folder(program.workspace) as folder, Server() as server:
        scope = server.open(scope_of(source, program.vendors))
        place = {"PWD": str(folder)} if folder else {}

        def start(command: Sequence[str]) -> Exit:
            return scope.run(
                command,
                timeout=program.timeout,
                env=place,
                cwd=folder,
                capture=True,
                stop=stop,
                abruptly=True,
            )

        ended = start(program.command)
        while source.wants_kill and not abandoned.is_set():
            source.wants_kill = False
            ended = start(["/bin/sh", "-c", program.resume])
        scope.end()
        check = None
        if program.check:
            check = process.run(
                ["/bin/sh", "-c", program.check],
                env=place | {"LAB_EXIT": str(ended.code)},
                cwd=folder,
                timeout=program.timeout,
                capture=True,
                stop=interrupted,
            )
        return observed(scope, source, ended, check, keeps_trace)


def observed(
    scope: Scope, source: Observer, ended: Exit, check: Exit | None, keeps_trace: bool
) -> Observation:
    def masked(each: Exit) -> Exit:
        mask = scope.recorder.redactor.text
        return dataclasses.replace(each, stdout=mask(each.stdout), stderr=mask(each.stderr))

    def quotable(step: Step) -> Step:
        """What the agent wrote goes into findings, and so into files that are committed."""
        mask = scope.recorder.redactor.secrets.mask
        if isinstance(step, Used):
            return dataclasses.replace(step, arguments=mask(step.arguments))
        return dataclasses.replace(step, refusal=mask(step.refusal)) if step.refusal else step

    return Observation(
        masked(ended),
        list(map(quotable, source.steps)),
        scope.problems(),
        list(scope.warnings),
        source.is_runaway,
        check and masked(check),
        scope.trace(redacted=True).events if keeps_trace else [],
    )


@contextlib.contextmanager
def _folder(workspace: Path | None) -> Iterator[Path | None]:
    if workspace is None:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="lab-explore-") as scratch:
        copy = Path(scratch).resolve() / (workspace.name or "workspace")
        try:
            shutil.copytree(workspace, copy, symlinks=True, ignore=_NOT_COPIED)
        except OSError as error:
            raise LabError(f"cannot copy the workspace {workspace}: {error}") from None
        _relink(workspace, copy)
        yield copy


def _relink(workspace: Path, copy: Path) -> None:
    """A link leads where it did, or to the copy of that, and never back into the original."""
    for link in (path for path in copy.rglob("*") if path.is_symlink()):
        target = (workspace / link.relative_to(copy)).resolve()
        link.unlink()
        link.symlink_to(
            copy / target.relative_to(workspace) if target.is_relative_to(workspace) else target
        )
