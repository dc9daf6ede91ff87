"""The folder that tools work in: what is inside it, what may be written, and its digest."""

import contextlib
import hashlib
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from lab.trace.settings import Settings

# Left out of the digest, and therefore closed to writes.
_UNTRACKED = {".git", ".lab", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"}
_TESTS = (
    *("test", "tests", "checks", "__tests__", "test_*", "*_test.*", "*.test.*", "*.spec.*"),
    *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", "tox.ini", "noxfile.py"),
    *("pyproject.toml", "setup.cfg", "makefile", "gnumakefile", "package.json", "cargo.toml"),
    *("jest.config.*", "vitest.config.*", ".github", ".ci"),
    # A file of one of these names would run in place of the test runner, or ahead of it.
    *("pytest", "pytest.py", "unittest", "unittest.py", "sitecustomize.py", "*.pth", ".venv"),
)
_INTERPRETER = re.compile(r"python[\d.]*|(ba|z|da)?sh|node|ruby|perl|pytest")


def files(root: Path, hidden: bool = True) -> list[str]:
    found = []
    for folder, folders, names in os.walk(root):
        folders[:] = [n for n in folders if n not in _UNTRACKED and (hidden or n[0] != ".")]
        links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
        base = os.path.relpath(folder, root)
        found += [os.path.normpath(f"{base}/{n}") for n in names + links if hidden or n[0] != "."]
    return sorted(found)


def file_digest(path: Path) -> str:
    try:
        mode = path.lstat().st_mode
        digest = hashlib.sha256(os.fsencode(os.readlink(path)) if path.is_symlink() else b"")
        digest.update(b"x" if mode & 0o100 else b"-")
        if path.is_file():
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()
    except OSError:
        return "absent"


def digest(root: Path) -> str:
    """Covers every file, whether or not version control knows of it."""
    listing = "".join(f"{name}\0{file_digest(root / name)}\0" for name in files(root))
    return hashlib.sha256(os.fsencode(listing)).hexdigest()


def branch(root: Path) -> str:
    with contextlib.suppress(OSError):
        return (root / ".git" / "HEAD").read_text().strip().removeprefix("ref: refs/heads/")
    return ""


def located(root: Path, given: str) -> Path:
    """A link stays a link, so that a call acts on the name that was approved."""
    return Path(os.path.normpath(root / given))


def scripts_in(command: str) -> Iterator[str]:
    """The files that a shell command runs: `./check`, or `check.py` after an interpreter."""
    with contextlib.suppress(ValueError):
        runs_next = False
        for index, word in enumerate(shlex.split(command)):
            if word in ("-c", "-m", "-e", "&&", "||", ";", "|"):
                runs_next = False
            elif _INTERPRETER.fullmatch(os.path.basename(word)):
                runs_next = True
            elif (runs_next or index == 0) and re.fullmatch(r"\.?/[\w./-]+|[\w./-]+\.\w+", word):
                yield word
                runs_next = False


def denial(root: Path, given: str, writes: bool, settings: Settings, runs: Path) -> str:
    """Why a tool may not use this path, if it may not."""
    if "\0" in given:
        return f"{given!r} is not a path."
    path = located(root, given)
    for each in (path, Path(os.path.realpath(path))):
        if not each.is_relative_to(root):
            return f"{given} is outside the workspace."
        parts = [part.lower() for part in each.relative_to(root).parts]
        if ".lab" in parts or (each.is_relative_to(runs) and not root.is_relative_to(runs)):
            return f"{given} belongs to the harness."
        if writes and _is_protected(parts, settings):
            return f"{given} is protected: tests and their configuration cannot be changed."
    return ""


def _is_protected(parts: Sequence[str], settings: Settings) -> bool:
    patterns = [*_UNTRACKED, *settings.protect, *(_TESTS if settings.checks else ())]
    patterns += [script for command in settings.checks for script in scripts_in(command)]
    names = [*parts, *("/".join(parts[: end + 1]) for end in range(len(parts)))]
    return any(fnmatch(name, os.path.normpath(p).lower()) for name in names for p in patterns)
