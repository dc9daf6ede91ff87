"""The folder that tools work in: what is inside it, and its digest."""

import contextlib
import hashlib
import os
from pathlib import Path

# Left out of the digest, and therefore closed to writes.
UNTRACKED = {".git", ".lab", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"}


def files(root: Path, hidden: bool = True) -> list[str]:
    found = []
    for folder, folders, names in os.walk(root):
        folders[:] = [n for n in folders if n not in UNTRACKED and (hidden or n[0] != ".")]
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


def contents(root: Path) -> dict[str, str]:
    """The digest of every file, whether or not version control knows of it."""
    return {name: file_digest(root / name) for name in files(root)}


def changed(before: dict[str, str], after: dict[str, str]) -> list[str]:
    return sorted({name for name, _ in before.items() ^ after.items()})


def digest(root: Path, known: dict[str, str] | None = None) -> str:
    listing = "".join(f"{name}\0{each}\0" for name, each in (known or contents(root)).items())
    return hashlib.sha256(os.fsencode(listing)).hexdigest()


def branch(root: Path) -> str:
    with contextlib.suppress(OSError):
        return (root / ".git" / "HEAD").read_text().strip().removeprefix("ref: refs/heads/")
    return ""


def located(root: Path, given: str) -> Path:
    """The absolute path. A link stays a link, so a call acts on the name that was approved."""
    return Path(os.path.normpath(root / given))
