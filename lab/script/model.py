"""A script, ready to run."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from lab.billing.prices import SCRIPT_DATE, Tariff, of_model
from lab.conversation import Call, Conversation, Finish, Message, Reasoning, Reply
from lab.plumbing.documents import Document
from lab.plumbing.jsontext import canonical, dumps, loads_or, map_strings
from lab.script.agent import AgentForm
from lab.script.conditions import matches
from lab.script.faults import Fault
from lab.script.schema import Latency, Pattern, Pinned, When
from lab.script.steps import StepId
from lab.script.tools import ScriptedTool

ScriptFunction = Callable[[Conversation], Reply | str]
CACHE_MINIMUM = 1024  # tokens of the shortest prefix that the prompt cache holds
PLACEHOLDER = re.compile(r"\$\{(\w+)\}")


def normal(text: str) -> str:
    """A reply's text without the differences that an agent makes by parsing and writing it."""
    text = text.strip()
    value = loads_or(text, None) if text[:1] in ("{", "[") else None
    return text if value is None else canonical(value)


@dataclass
class CompiledStep:
    """One step. Text and arguments that are not strings are sent as JSON."""

    say: object
    calls: list[tuple[str, object]]
    when: When | None
    otherwise: "CompiledStep | None"
    faults: tuple[Fault, ...]
    usage: Pinned | None
    is_required: bool = True  # it is neither optional nor endless
    is_optional: bool = False
    think: str | None = None
    finish: Finish = "stop"

    def __post_init__(self) -> None:
        self.unfilled = self.filled({})

    def filled(self, groups: dict[str, str]) -> Reply:
        def fill(text: str) -> str:
            return PLACEHOLDER.sub(lambda found: groups.get(found[1], found[0]), text)

        def written(value: object) -> str:
            return fill(value) if isinstance(value, str) else dumps(map_strings(value, fill))

        calls = tuple(Call(name, written(arguments)) for name, arguments in self.calls)
        reply = Reply(written(self.say), calls, self.finish)
        thinking = [] if self.think is None else [Reasoning(fill(self.think))]
        return reply.with_parts([*thinking, *reply.parts])

    def arms(self) -> Iterator["CompiledStep"]:
        """This step, and each `else` below it."""
        yield self
        if self.otherwise:
            yield from self.otherwise.arms()


@dataclass
class Branch:
    when: When | None
    steps: list[CompiledStep]
    ends: list[float]  # the turn after each step's last repeat
    name: str = ""
    by_arrival: bool = False

    def __post_init__(self) -> None:
        # For `turns.py`: the last replies that it followed, from which turn, and where they led.
        self.followed: tuple[list[Message], int, tuple[int, str, bool]] = [], -1, (0, "", False)
        self.first_saying: dict[str, int] = {}
        for step, start in zip(self.steps, [0, *self.ends], strict=False):
            for arm in step.arms():
                if arm.unfilled.text:
                    self.first_saying.setdefault(normal(arm.unfilled.text), int(start))

    @property
    def length(self) -> float:
        return self.ends[-1] if self.ends else 0

    def step_at(self, turn: int) -> CompiledStep | None:
        index = bisect_right(self.ends, turn)
        return self.steps[index] if index < len(self.steps) else None


@dataclass
class Script:
    name: str
    digest: str
    branches: list[Branch]  # the main one first; none for a function
    function: ScriptFunction | None = None
    description: str = ""
    task: str = ""
    latency: Latency = Latency()
    context_window: int | None = None
    tariff: Tariff = Tariff()
    prices_by_model: bool = False
    cache_minimum: int | None = None  # None: no prompt cache
    strict: bool = False
    embedding_faults: tuple[Fault, ...] = ()
    tools: dict[str, ScriptedTool] = field(default_factory=dict)
    agent: AgentForm = field(default_factory=AgentForm)
    document: Document = field(default_factory=lambda: Document("script"))  # empty for a function

    @cached_property
    def may_be_slow(self) -> bool:
        """Whether choosing a reply runs the user's own code or regex."""
        steps = (step for branch in self.branches for step in branch.steps)
        whens = [b.when for b in self.branches] + [a.when for step in steps for a in step.arms()]
        return self.function is not None or any(map(_has_regex, whens))

    def tariff_for(self, model: str) -> Tariff:
        return of_model([model], SCRIPT_DATE) if self.prices_by_model else self.tariff

    def effect_of(self, tool: str) -> str | None:
        """None if it is one of the agent's own, and is not declared."""
        return self.tools[tool].effect if tool in self.tools else self.agent.tool(tool).effect

    def branch_named(self, name: str) -> int | None:
        """The main branch has no name, and any other may also be called by its number."""
        if name in ("", "0"):
            return 0
        for index, branch in enumerate(self.branches[1:], 1):
            if name in (str(index), branch.name):
                return index
        return None

    def step_id(self, branch: int, turn: int, caller: str = "") -> StepId:
        return StepId(turn, (self.branches[branch].name or str(branch)) if branch else "", caller)

    def place(self, branch: int, turn: int | None = None) -> str:
        words = f"script {self.name!r}"
        if branch:
            words += f", branch {self.branches[branch].name or branch!r}"
        return words if turn is None else f"{words}, turn {turn}"


def _has_regex(when: When | None) -> bool:
    if when is None:
        return False
    return _has_regex(when.unless) or any(isinstance(m, Pattern) for _, m in matches(when))
