"""Loads a Python file that a user named."""

import hashlib
import importlib.util
import os
import sys
from pathlib import Path

from lab.errors import LabError


def names_in(path: Path) -> dict[str, object]:
    """Runs the file, which may import its neighbours, and gives what it defines."""
    name = f"lab_file_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not (spec and spec.loader and os.path.isfile(path)):
        raise LabError(f"{path}: no such Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.absolute().parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise LabError(f"{path}: cannot be imported: {type(error).__name__}: {error}") from None
    finally:
        sys.path.remove(str(path.absolute().parent))
    return vars(module)
