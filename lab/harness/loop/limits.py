"""The limits that gate a model call. Each is a predicate on the state."""

from decimal import Decimal

from lab.billing.prices import dollars
from lab.conversation import Usage
from lab.harness.loop import prompt
from lab.harness.loop.state import State
from lab.trace.format.events import RunStopped
from lab.trace.format.exchanges import counted

CUSTOM = "stop condition: "
_LARGEST_CAP = 8192  # a larger `max_tokens` than a model allows is refused


def turn_cap(state: State) -> RunStopped | None:
    cap = state.settings.max_turns
    if cap is None or state.turns < cap:
        return None
    return RunStopped(
        status="max_turns_exceeded", reason=f"reached the cap of {counted(cap, 'turn')}"
    )


def budget(state: State) -> RunStopped | None:
    for each in state.lineage():
        limit = each.settings.budget
        if limit is not None and each.cost >= limit:
            over = dollars(each.cost - limit)
            reason = f"spent {dollars(each.cost)} of ${limit}, which is {over} over"
            return RunStopped(status="budget_exceeded", reason=reason)
    return None


def hard_budget(state: State) -> RunStopped | None:
    cap = output_cap(state)
    if cap is None or cap > 0:
        return None
    reason = f"the {dollars(min(_hard_remainders(state)))} that is left cannot pay for another turn"
    return RunStopped(status="budget_exceeded", reason=reason)


def _hard_remainders(state: State) -> list[Decimal]:
    return [
        each.settings.budget - each.cost
        for each in state.lineage()
        if each.settings.hard_budget and each.settings.budget is not None
    ]


def output_cap(state: State) -> int | None:
    """Output tokens that a hard budget can pay for, after the prompt."""
    remainders = _hard_remainders(state)
    if not remainders:
        return None
    size = prompt.size(state)
    prices = state.tariff.at(size)
    left = min(remainders) - prices.cost(Usage(size))
    each = prices.cost(Usage(output=1))
    if left < 0:
        return 0
    return _LARGEST_CAP if left >= each * _LARGEST_CAP else int(left / each)


LIMITS = (turn_cap, budget, hard_budget)
