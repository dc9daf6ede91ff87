"""Keeps a run away from the user's files: what it can name is a copy.

Copies stand under a temporary folder at their own absolute paths, so relative paths and links keep
their meaning. What is copied is the workspace, the folder of a program that is beside it, and what
the commands and the workspace's links name.
"""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from lab.checking.runners.program import Program, with_paths
from lab.errors import LabError
from lab.plumbing import limits

PREFIX = "lab-explore-"
_SOURCES = (".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".sh", ".rb", ".php", ".pl", ".jar")
_SYSTEM = (
    "/bin",
    "/dev",
    "/etc",
    "/lib",
    "/nix",
    "/proc",
    "/sbin",
    "/sys",
    "/usr",
    sys.base_prefix,
)
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "NODE_PATH")
_GIT = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")
_SMALL = 300, 10 * limits.MIB  # the files and bytes of a tree that is worth copying for each run


def _is_venv(folder: Path) -> bool:
    return os.path.isfile(folder / "pyvenv.cfg")


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


class Workspace:
    """Plans the copies once, before any run. It raises LabError for what cannot be copied."""

    def __init__(self, program: Program) -> None:
        assert program.workspace
        self._program, self._root, self._cwd = program, program.workspace, _real(program.cwd)
        self._start = self._cwd if self._cwd.is_relative_to(self._root) else self._root
        self._shared_root: Path | None = None
        self._trees: dict[Path, list[Path]] = {}  # each with what is in it, parents first
        self._large: set[Path] = set()  # trees that all runs can share one copy of
        self._paths: dict[str, Path] = {}  # by the word of a command that names it
        self._files = self._bytes = 0
        self._add(self._root, is_workspace=True)
        for command in program.commands:
            with_paths(command, self._plan_word)

    def _plan_word(self, word: str) -> str:
        is_absolute = os.path.isabs(word)
        if "\0" in word or not (is_absolute or os.path.lexists(self._cwd / word)):
            return word
        is_inside = ".." not in word or _real(self._start / word).is_relative_to(self._root)
        if not is_absolute and is_inside and os.path.lexists(self._start / word):
            return word
        written = Path(os.path.abspath(self._cwd / word))
        path = _real(written.parent) / written.name
        is_program = os.path.isfile(path) and (
            word.endswith(_SOURCES) or ("/" in word and os.access(path, os.X_OK))
        )
        is_ours = path.is_relative_to(self._cwd) and self._cwd != self._cwd.parent
        if path.is_relative_to(self._root):
            self._paths[word] = path
        elif any(map(_is_venv, path.parents)) or (is_absolute and not is_ours):
            return word if is_absolute else self._keep(word, written)
        elif is_program or is_absolute:
            self._add(path.parent if is_program else path)
            self._paths[word] = path
        return word

    def _keep(self, word: str, original: Path) -> str:
        """An interpreter beside the workspace is run where it is."""
        self._program = self._program.with_commands(
            lambda command: with_paths(command, lambda e: str(original) if e == word else e)
        )
        return word

    def _add(self, tree: Path, is_workspace: bool = False) -> None:
        if tree in self._trees or any(tree in entries for entries in self._trees.values()):
            return
        entries = self._trees[tree] = [tree]
        before = self._bytes
        for path in entries:  # it grows as folders are read
            if path.is_symlink():
                target = _real(path)
                is_installed = any(map(_is_venv, path.parents))
                if not (is_installed or _is_system(target) or target.is_relative_to(tree)):
                    self._add(target)
            elif path.is_dir():
                entries += self._children(path, is_workspace)
            elif path.is_file():
                self._files, self._bytes = self._files + 1, self._bytes + path.stat().st_size
            if self._files > limits.COPIED_FILES or self._bytes > limits.COPIED_BYTES:
                raise LabError(
                    f"runs work on a copy of {tree}, which is over the limit of "
                    f"{limits.COPIED_FILES:,} files or {limits.COPIED_BYTES // limits.MIB:,} MiB. "
                    "Give the agent a smaller folder, with its program in it and no link out of it."
                )
        if not is_workspace and (len(entries) > _SMALL[0] or self._bytes - before > _SMALL[1]):
            self._large.add(tree)

    def _children(self, folder: Path, is_workspace: bool) -> Iterator[Path]:
        try:
            children = sorted(folder.iterdir())
        except OSError as error:
            raise LabError(f"cannot copy {folder} for a run: {error.strerror}") from None
        for path in children:
            is_labs = path.name == ".lab" or path.name.startswith(PREFIX)
            is_others = folder.name == ".git" and path.name == "worktrees"
            if is_labs or is_others or path in self._trees:
                continue
            if not is_workspace and (path.name == ".git" or _is_venv(path)):
                continue
            if (
                is_workspace
                and not path.is_symlink()
                and (path.name == "node_modules" or _is_venv(path))
            ):
                self._add(path, is_workspace=False)
                self._large.add(path)
            else:
                yield path

    @contextlib.contextmanager
    def sharing(self) -> Iterator[None]:
        """While it is open, installed packages and large folders are copied once for all runs."""
        with tempfile.TemporaryDirectory(prefix=PREFIX) as scratch:
            self._shared_root = _real(scratch)
            for tree in self._large:
                self._copy(tree, self._shared_root, lambda: False)
            yield

    @contextlib.contextmanager
    def copy(
        self, is_abandoned: Callable[[], bool]
    ) -> Iterator[tuple[Program, dict[str, str | None]]]:
        """The program as it runs in a new copy, and the variables that it gets there."""
        with tempfile.TemporaryDirectory(prefix=PREFIX) as name:
            scratch = _real(name)
            for tree in self._trees:
                if not (self._shared_root and tree in self._large):
                    self._copy(tree, scratch, is_abandoned)
                elif tree.is_relative_to(self._root):
                    _under(scratch, tree).symlink_to(_under(self._shared_root, tree))
            start = _under(scratch, self._start)
            start.mkdir(parents=True, exist_ok=True)

            def moved(word: str) -> str:
                return (
                    str(self._copy_of(self._paths[word], scratch)) if word in self._paths else word
                )

            program = self._program.with_commands(lambda command: with_paths(command, moved))
            yield replace(program, cwd=start), self._variables(scratch)

    def _copy_of(self, path: Path, scratch: Path) -> Path:
        is_shared = not path.is_relative_to(self._root) and any(
            map(path.is_relative_to, self._large)
        )
        return _under(self._shared_root if is_shared and self._shared_root else scratch, path)

    def _variables(self, scratch: Path) -> dict[str, str | None]:
        def moved(entry: str, trees: list[Path]) -> str:
            is_copied = os.path.isabs(entry) and any(map(_real(entry).is_relative_to, trees))
            is_left_out = is_copied and not os.path.lexists(
                copy := self._copy_of(_real(entry), scratch)
            )
            return (
                str(copy) if is_copied and not (is_left_out and os.path.lexists(entry)) else entry
            )

        found: dict[str, str | None] = {}
        for name, value in os.environ.items():
            trees = list(self._trees) if name in _SEARCH_PATHS else [self._root]
            if (
                "/" in value
                and (new := ":".join(moved(e, trees) for e in value.split(":"))) != value
            ):
                found[name] = new
        return found | dict.fromkeys([*_GIT, "OLDPWD"]) | {"GIT_CEILING_DIRECTORIES": str(scratch)}

    def _copy(self, tree: Path, scratch: Path, is_abandoned: Callable[[], bool]) -> None:
        _under(scratch, tree).parent.mkdir(parents=True, exist_ok=True)
        for path in self._trees[tree]:
            copy = _under(scratch, path)
            if is_abandoned():
                return
            try:
                if path.is_symlink():
                    copy.symlink_to(self._link_text(path, tree, scratch))
                elif path.is_dir():
                    copy.mkdir(exist_ok=True)
                elif path.name == ".git":
                    _own_repository(path, copy)
                elif path.is_file():  # and no socket or pipe
                    shutil.copy2(path, copy)
            except FileNotFoundError:
                continue  # it was deleted meanwhile
            except OSError as error:
                raise LabError(f"cannot copy {path} for a run: {error.strerror}") from None

    def _link_text(self, link: Path, tree: Path, scratch: Path) -> str | Path:
        text, target = os.readlink(link), _real(link)
        written = Path(os.path.normpath(link.parent / text))
        if not os.path.isabs(text) and written.is_relative_to(tree) and target.is_relative_to(tree):
            return text
        is_copied = any(map(target.is_relative_to, self._trees))
        return self._copy_of(target, scratch) if is_copied else target

    def originals(self) -> dict[Path, tuple[int, int]]:
        """The time and size of each file of the workspace, to show that a run left them alone."""
        found = {}
        for folder, folders, names in os.walk(self._root):
            folders[:] = [
                name
                for name in folders
                if name not in (".lab", ".git", "__pycache__") and not name.startswith(PREFIX)
                if Path(folder, name) not in self._large
            ]
            for path in (Path(folder, name) for name in names):
                with contextlib.suppress(OSError):
                    status = path.lstat()
                    found[path] = status.st_mtime_ns, status.st_size
        return found


def _under(scratch: Path, path: Path) -> Path:
    return scratch / path.relative_to(path.anchor)


def _is_system(path: Path) -> bool:
    return any(map(path.is_relative_to, _SYSTEM)) or not (
        path.is_dir() or path.is_file() or not path.exists()
    )


def _own_repository(pointer: Path, copy: Path) -> None:
    """A worktree's `.git` is a file that leads to the real repository. The copy gets its own."""
    named = re.match(r"gitdir: (.+)", pointer.read_text(errors="replace"))
    own = _real(pointer.parent / named[1].strip()) if named else pointer
    if not own.is_dir():
        shutil.copy2(pointer, copy)
        return
    has_common = (own / "commondir").exists()
    common = _real(own / (own / "commondir").read_text().strip()) if has_common else own
    left_out = shutil.ignore_patterns("objects", "worktrees", "modules", "commondir", "gitdir")
    for source in dict.fromkeys([common, own]):
        shutil.copytree(source, copy, ignore=left_out, dirs_exist_ok=True)
    (copy / "objects" / "info").mkdir(parents=True)
    (copy / "objects" / "info" / "alternates").write_text(f"{common / 'objects'}\n")
    config = (copy / "config").read_text(errors="surrogateescape")
    own_config = re.sub(r"(?m)^\s*(worktree|bare) *=.*\n", "", config)
    (copy / "config").write_text(own_config, errors="surrogateescape")
