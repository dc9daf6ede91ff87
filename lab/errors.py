"""Mistakes in what the user gave us. Outcomes and injected faults are values, not exceptions."""

import difflib
from collections.abc import Iterable


class LabError(Exception):
    """A mistake in input. The message names the place, the cause and how to fix it."""


class ScriptError(LabError):
    """A request that the script or the recording has no answer to. `code` starts with `lab_`."""

    def __init__(self, code: str, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


def unknown(what: str, name: str, choices: Iterable[str]) -> str:
    """Words for a name that is not among the choices, with the nearest one that is."""
    known = list(choices)
    nearest = difflib.get_close_matches(name[:100], known, n=1)
    guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {what} {clip(name)!r}.{guess} Choose from: {', '.join(known)}."


def clip(text: str, width: int = 120) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"
