"""The id of a step of a run: a turn of a conversation, or a call to a tool."""

import hashlib
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from lab.conversation import Message

EMBEDDINGS = "embeddings"  # requests for them are counted as the calls of a tool are
_WRITTEN = re.compile(r"(?:(?:([^/:]+)/)?(all|\d{1,9})(?:@(\w+))?|(.+?)#(\d{1,9})):\s*(.+)", re.A)


class StepId(NamedTuple):
    """Written `2`, `guard/0`, `work/0@3f9a1c` or `refund#0`."""

    number: int | None  # of the turn, or of the tool's call. None is every turn.
    branch: str = ""  # empty for the script's `turns`
    caller: str = ""  # tells apart the conversations that are at one turn
    tool: str = ""

    @staticmethod
    def split(text: str) -> "tuple[StepId, str] | None":
        """The step that stands before a colon, and what follows it."""
        found = _WRITTEN.fullmatch(text)
        if found is None:
            return None
        branch, turn, caller, tool, call, rest = found.groups("")
        return StepId(None if turn == "all" else int(turn or call), branch, caller, tool), rest

    def __str__(self) -> str:
        number = "all" if self.number is None else self.number
        if self.tool:
            return f"{self.tool}#{number}"
        return f"{self.branch}/{number}@{self.caller}".removeprefix("/").removesuffix("@")

    @property
    def in_words(self) -> str:
        if self.tool:
            return f"call {self.number} of {self.tool}"
        turn = "every turn" if self.number is None else f"turn {self.number}"
        return f"{turn} of {self.branch}" if self.branch else turn

    @property
    def for_any_caller(self) -> "StepId":
        return StepId(self.number, self.branch, "", self.tool)

    def covers(self, step: "StepId") -> bool:
        if self.number is None and not self.branch:
            return not step.tool
        is_there = (self.branch, self.tool) == (step.branch, step.tool)
        return is_there and self.number in (None, step.number) and self.caller in ("", step.caller)


def digest_of(messages: Sequence[Message]) -> str:
    """Case files hold these, so it must never change."""
    return hashlib.sha256(ascii([(m.role, m.text) for m in messages]).encode()).hexdigest()[:6]


def caller_of(messages: Sequence[Message]) -> str:
    return digest_of(list(takewhile(lambda message: message.role != "assistant", messages)))


class ToolSteps:
    """Numbers each tool's calls. One that is sent again after a fault keeps its number."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self.failed: dict[str, str] = {}  # the arguments of each tool's last call, if it failed

    def next(self, tool: str, arguments: str) -> StepId:
        is_retry = self.failed.pop(tool, None) == arguments
        self._numbers[tool] = self._numbers.get(tool, -1) + (not is_retry)
        return StepId(self._numbers[tool], tool=tool)
