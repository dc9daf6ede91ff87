"""Which paths a tool may use. docs/reference/harness.md says what this cannot stop."""

import fnmatch
import importlib.machinery
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from lab.harness import workspace
from lab.harness.acceptance import check_commands
from lab.trace.format.settings import Settings

_TESTS = (
    *("test", "tests", "checks", "__tests__", "test_*", "*_test.*", "*.test.*", "*.spec.*"),
    *("tests.py", "test.py", "*_spec.rb", "__snapshots__", ".github", ".ci"),
    *("conftest.py", "tox.ini", "noxfile.py", "pyproject.toml", "setup.cfg", "cargo.toml"),
    *("makefile", "gnumakefile", "*.mk", "justfile", "package.json", ".cargo"),
    # These would run in place of the test runner, or ahead of it.
    *("pytest", "pytest.py", "unittest", "unittest.py", "sitecustomize*", "usercustomize*"),
    *("*.pth", "*.dist-info", "*.egg-info", ".venv", "site-packages", "node_modules"),
)
# Any of these may be behind `make test` or `npm test`, so their configuration is always kept.
_RUNNERS = ("pytest", "coverage", "mypy", "ruff", "uv", "jest", "vitest", "vite", "mocha", "npm")
_CONFIGURATION = (".{}", ".{}.*", ".{}rc*", "{}.config.*", "{}.toml", "{}.ini", "{}.cfg")
# The check's interpreter may have these, though ours does not.
_PYTEST_IMPORTS = {"_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments", "tomli"}


def denial(root: Path, given: str, writes: bool, settings: Settings, runs: Path) -> str:
    """Why a tool may not use this path, if it may not."""
    if "\0" in given:
        return f"{given!r} is not a path."
    path = workspace.located(root, given)
    for each in (path, Path(os.path.realpath(path))):
        if not each.is_relative_to(root):
            return f"{given} is outside the workspace."
        name = each.relative_to(root).as_posix()
        is_run = each.is_relative_to(runs) and not root.is_relative_to(runs)
        if is_run or ".lab" in name.lower().split("/"):
            return f"{given} belongs to the harness."
        if writes and (why := _why_unwritable(root, name, settings)):
            return f"{given} {why}"
    return ""


def unmatched(root: Path, settings: Settings) -> Iterator[str]:
    """A warning for each pattern that covers no file, since it is likely a slip."""
    names = workspace.files(root) if settings.protect or settings.writable else []
    for flag, patterns, matches in (
        ("protect", settings.protect, _covers),
        ("writable", settings.writable or (), _allows),
    ):
        for pattern in patterns:
            relative = _relative(root, pattern)
            if not any(matches(relative, name) for name in names):
                yield f"the {flag} pattern {pattern!r} matches no file that is in the workspace now"


def _why_unwritable(root: Path, name: str, settings: Settings) -> str:
    used = check_commands.usage(root, settings.checks)
    patterns = [*workspace.UNTRACKED, *(_relative(root, each) for each in settings.protect)]
    if settings.checks:
        programs = [*_RUNNERS, *(each for each in used.programs if re.fullmatch(r"\w+", each))]
        patterns += [*_TESTS, *(form.format(each) for form in _CONFIGURATION for each in programs)]
    links = [root / each for each in (*used.files, *patterns)]  # what a link leads to is kept too
    kept = {os.path.realpath(each).lower() for each in links}
    is_kept = any(str(each).lower() in kept for each in _with_parents(root, name))
    if is_kept or any(_covers(pattern, name) for pattern in patterns):
        return "is protected: tests and their configuration cannot be changed."
    if settings.checks and (module := _shadowed(root, name, used.import_folders)):
        return f"is protected: a check would import it in place of the installed module {module}."
    allowed = settings.writable
    if isinstance(allowed, tuple) and not any(_allows(_relative(root, p), name) for p in allowed):
        return f"cannot be written. Only these can: {', '.join(allowed) or 'none'}."
    return ""


def _with_parents(root: Path, name: str) -> list[Path]:
    """The file, and each folder between it and the root."""
    return [root / each for each in (Path(name), *Path(name).parents[:-1])]


def _shadowed(root: Path, name: str, import_folders: set[str]) -> str:
    """The module of the standard library, or of a package, that this new file would hide."""
    found = re.fullmatch(r"(?:(.*?)/)??(\w+)(/__init__|\.[\w-]+)?\.(py|pyc|so|pyd)", name)
    if not found or (found[1] or ".") not in import_folders or os.path.lexists(root / name):
        return ""
    module = found[2]
    if module in sys.stdlib_module_names or module in _PYTEST_IMPORTS:
        return module
    installed = [each for each in sys.path if "site-packages" in each or "dist-packages" in each]
    return module if importlib.machinery.PathFinder.find_spec(module, installed) else ""


def _relative(root: Path, pattern: str) -> str:
    """An absolute pattern may name the workspace through a link. `/x` may mean the top's `x`."""
    path = Path(os.path.normpath(os.path.expanduser(pattern)))
    for folder in reversed((path, *path.parents)) if path.is_absolute() else ():
        if os.path.realpath(folder) == str(root):
            return f"/{path.relative_to(folder).as_posix()}"
    return path.as_posix()


def _covers(pattern: str, name: str) -> bool:
    """Whether a pattern protects a file. To be safe, case is ignored and `*` crosses folders."""
    pattern, parts = pattern.lower(), name.lower().split("/")
    leads = ["/".join(parts[: end + 1]) for end in range(len(parts))]
    loose = pattern.lstrip("/")
    is_covered = any(fnmatch.fnmatchcase(each, loose) or each == loose for each in leads)
    return is_covered or _allows(pattern, name.lower())


def _allows(pattern: str, name: str) -> bool:
    """As in .gitignore: a pattern with no slash matches at any depth, and a folder's files too."""
    wanted = [each for each in pattern.split("/") if each not in ("", ".")]
    return _starts_with(name.split("/"), wanted if "/" in pattern else ["**", *wanted])


def _starts_with(parts: Sequence[str], wanted: Sequence[str]) -> bool:
    if not wanted:
        return True
    if wanted[0] == "**":
        return any(_starts_with(parts[skip:], wanted[1:]) for skip in range(len(parts)))
    return (
        bool(parts)
        and fnmatch.fnmatchcase(parts[0], wanted[0])
        and _starts_with(parts[1:], wanted[1:])
    )
