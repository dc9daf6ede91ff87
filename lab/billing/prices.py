"""Tokens to dollars."""

import functools
from decimal import Decimal

from msgspec import Struct

from lab.conversation import Usage

_MILLION = 1_000_000
_CACHE_WRITE = Decimal("1.25")


class Prices(Struct, frozen=True, forbid_unknown_fields=True):
    """Dollars per million tokens."""

    input: Decimal
    cached: Decimal
    output: Decimal

    def __post_init__(self) -> None:
        for price in (self.input, self.cached, self.output):
            if not (Decimal(price).is_finite() and 0 <= price <= _MILLION):
                raise ValueError(f"a price must be from 0 to {_MILLION:,}, not {price}")

    def cost(self, usage: Usage) -> Decimal:
        fresh = usage.input - usage.cached - usage.written
        total = (fresh + usage.written * _CACHE_WRITE) * self.input
        total += usage.cached * self.cached + usage.output * self.output
        return Decimal(f"{(total / _MILLION).normalize():f}")


DEFAULT_PRICES = Prices(Decimal("2.00"), Decimal("0.20"), Decimal("12.00"))


def real_prices(model: str, input_tokens: int = 0) -> Prices | None:
    """A real model's list prices for a prompt of that size, or None if it is not listed."""
    listed = _listed(model[:200])
    if listed is None:
        return None
    fresh, cached, output = (
        [price for start, price in tiers if start <= input_tokens][-1] for tiers in listed
    )
    return Prices(fresh, cached, output)


@functools.lru_cache(maxsize=256)
def _listed(model: str) -> list[list[tuple[int, Decimal]]] | None:
    import genai_prices  # slow to import, and most runs never need it

    try:
        price = genai_prices.calc_price(genai_prices.Usage(input_tokens=1), model).model_price
    except LookupError:
        return None
    return [
        [(0, each.base), *((tier.start + 1, tier.price) for tier in each.tiers)]
        if isinstance(each, genai_prices.types.TieredPrices)
        else [(0, each or Decimal(0))]
        for each in (price.input_mtok, price.cache_read_mtok or price.input_mtok, price.output_mtok)
    ]


def dollars(amount: Decimal) -> str:
    return f"{'-' if amount < 0 else ''}${abs(amount):.6f}"
