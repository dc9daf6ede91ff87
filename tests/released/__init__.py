"""Checks what releases wrote and promised, through the public surface alone."""

import json
import runpy
import shutil
from pathlib import Path

from tests.kit import ROOT

STORED = ROOT / "tests" / "stored" / "format-1"


def stored(name):
    return json.loads((STORED / name).read_bytes())


def program(name):
    return runpy.run_path(str(STORED / "programs" / name))


def copied(name, to, **placeholders):
    """A copy of a stored folder, with each @NAME@ filled in."""
    shutil.copytree(STORED / name, to)
    for key, value in placeholders.items():
        for path in filter(Path.is_file, Path(to).rglob("*")):
            path.write_bytes(path.read_bytes().replace(f"@{key}@".encode(), str(value).encode()))
    return Path(to)
