"""A script, ready to run."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from lab.billing.prices import DEFAULT_PRICES, Prices
from lab.conversation import Call, Conversation, Reply
from lab.jsontext import dumps, map_strings
from lab.script.faults import Fault
from lab.script.schema import Latency, Pinned, When

ScriptFunction = Callable[[Conversation], Reply | str]
_PLACEHOLDER = re.compile(r"\$\{(\w+)\}")


@dataclass
class CompiledStep:
    """One step. Text and arguments that are not strings are sent as JSON."""

    say: object
    calls: list[tuple[str, object]]
    when: When | None
    otherwise: "CompiledStep | None"
    faults: tuple[Fault, ...]
    usage: Pinned | None

    def __post_init__(self) -> None:
        self.unfilled = self.filled({})

    def filled(self, groups: dict[str, str]) -> Reply:
        def fill(text: str) -> str:
            return _PLACEHOLDER.sub(lambda found: groups.get(found[1], found[0]), text)

        def written(value: object) -> str:
            return fill(value) if isinstance(value, str) else dumps(map_strings(value, fill))

        return Reply(written(self.say), tuple(Call(n, written(args)) for n, args in self.calls))

    def choices(self) -> Iterator[Reply]:
        yield self.unfilled
        if self.otherwise:
            yield from self.otherwise.choices()


@dataclass
class Branch:
    when: When | None
    steps: list[CompiledStep]
    ends: list[float]  # the turn after each step's last repeat

    def __post_init__(self) -> None:
        self.first_saying: dict[str, int] = {}
        for step, start in zip(self.steps, [0, *self.ends], strict=False):
            for reply in step.choices():
                if reply.text:
                    self.first_saying.setdefault(reply.text, int(start))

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
    prices: Prices = DEFAULT_PRICES
    cache_minimum: int | None = None  # None: no prompt cache


CACHE_MINIMUM = 1024
