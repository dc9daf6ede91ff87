"""The copy of the user's folder that a run starts in."""

import contextlib
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from lab.errors import LabError

_SOURCES = (".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".sh", ".rb", ".php", ".pl", ".jar")


@contextlib.contextmanager
def copy_of(workspace: Path | None) -> Iterator[Path | None]:
    if workspace is None:
        yield None
        return
    workspace = workspace.resolve()
    with tempfile.TemporaryDirectory(prefix="lab-explore-") as scratch:
        copy = Path(scratch).resolve() / (workspace.name or "workspace")
        try:
            shutil.copytree(workspace, copy, symlinks=True, ignore=shutil.ignore_patterns(".lab"))
        except OSError as error:
            raise LabError(f"cannot copy the workspace {workspace}: {error}") from None
        # A link leads where it did, or to the copy of that, and never back into the original.
        for link in (path for path in copy.rglob("*") if path.is_symlink()):
            target = (workspace / link.relative_to(copy)).resolve()
            link.unlink()
            is_inside = target.is_relative_to(workspace)
            link.symlink_to(copy / target.relative_to(workspace) if is_inside else target)
        yield copy


def anchored(words: Sequence[str], workspace: Path | None) -> list[str]:
    """A program that is beside the workspace, and not in it, is still found from a copy of it."""

    def found(word: str) -> str:
        is_program = word.endswith(_SOURCES) or ("/" in word and os.access(word, os.X_OK))
        is_beside = workspace and os.path.isfile(word) and not os.path.lexists(workspace / word)
        return os.path.abspath(word) if is_program and is_beside else word

    return list(map(found, words))


def in_shell(command: str, workspace: Path | None) -> list[str]:
    word = r"(?<![^\s;&|(])[\w./-]+(?![^\s;&|)])"
    line = re.sub(word, lambda at: shlex.join(anchored([at[0]], workspace)), command)
    return ["/bin/sh", "-c", line]
