"""Mistakes in what the user gave us. Outcomes and injected faults are values, not exceptions."""

import difflib
from collections.abc import Iterable

from lab.redaction import credentials

_LONGEST_SECRET = 16384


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
    """The start of a long text. It never cuts a secret, whose rest no mask would then know."""
    return text if len(text) <= width else text[: _whole_secrets(text, width - 1)[0]] + "…"


def clip_start(text: str, width: int) -> str:
    """The end of a long text, with the same care."""
    return text if len(text) <= width else text[_whole_secrets(text, len(text) - width)[1] :]


def _whole_secrets(text: str, cut: int) -> tuple[int, int]:
    """The ends of the secret that lies across `cut`, or else `cut` twice."""
    offset = max(cut - _LONGEST_SECRET, 0)
    spans = credentials.in_force.get()().spans(text[offset : cut + _LONGEST_SECRET])
    across = ((a + offset, b + offset) for a, b in spans if a < cut - offset < b)
    return next(across, (cut, cut))
