"""How a run of the harness is set up. It is stored with the run, so it is part of the format."""

from decimal import Decimal
from typing import Literal, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType

from lab.billing.prices import Prices
from lab.errors import LabError
from lab.plumbing.jsontext import Object

S = TypeVar("S", bound=Struct)
Effect = Literal["read", "idempotent_write", "unsafe_write"]


class Settings(Struct, frozen=True, kw_only=True):
    """The limits and policies of a run. docs/reference/harness.md describes each."""

    model: str = "lab"
    system: str | None = None
    stream: bool = False
    max_turns: int | None = 20
    max_tokens: int | None = None
    budget: Decimal | None = None
    hard_budget: bool = False
    prices: Prices | None = None
    attempts: int = 3
    backoff: float = 1.0
    max_wait: float = 60.0
    idle_timeout: float = 120.0
    cache_reads: bool = False
    error_wording: str = "Error: {error}"
    rejection_wording: str = "The user declined this call, so it was not run. Reason: {reason}"
    context_limit: int | None = None
    context_reset: bool = False
    handoff: bool = False
    checks: tuple[str, ...] = ()
    check_timeout: float = 600.0
    protect: tuple[str, ...] = ()
    evaluator: bool = False
    writable: tuple[str, ...] | UnsetType = UNSET  # unset is not stored, so goldens stay the same

    def __post_init__(self) -> None:
        if self.hard_budget and self.budget is None:
            raise ValueError("a hard budget needs a budget")
        if self.budget is not None and not Decimal(self.budget).is_finite():
            raise ValueError("a budget must be a number")
        if self.attempts < 1:
            raise ValueError("attempts must be at least 1")


class ToolSpec(Struct, frozen=True, omit_defaults=True):
    """All that the loop needs to know of a tool in order to decide."""

    name: str
    description: str
    schema: Object
    effect: Effect
    approval: bool = False
    timeout: float | None = None
    retries: int = 0
    paths: tuple[str, ...] = ()
    key_lifetime: float | None = None
    built_in: bool = False
    agent: Settings | None = None  # set for a sub-agent, with its tools
    agent_tools: tuple["ToolSpec", ...] = ()
    server: str = ""  # set for a tool of an MCP server, with the name that it has there
    remote_name: str = ""

    def means_the_same(self, other: "ToolSpec") -> bool:
        """Whether what a person approved under one declaration holds under the other."""
        patience = {"timeout": other.timeout, "retries": other.retries, "built_in": other.built_in}
        return msgspec.structs.replace(self, **patience) == other


def as_stored(value: S, what: str) -> S:
    """As the journal will give it back: a float budget becomes a Decimal, a list a tuple."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value), type=type(value))
    except (ValueError, TypeError) as error:
        raise LabError(f"{what}: {error}") from None
