"""Tokens to dollars."""

import functools
import itertools
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from lab.conversation import Usage
from lab.errors import clip

_MILLION = 1_000_000
_CACHE_WRITE, _CACHE_WRITE_FOR_AN_HOUR = Decimal("1.25"), 2  # times the input price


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
        writes = (usage.written - usage.written_for_an_hour) * _CACHE_WRITE
        writes += usage.written_for_an_hour * _CACHE_WRITE_FOR_AN_HOUR
        total = (fresh + writes) * self.input
        total += usage.cached * self.cached + usage.output * self.output
        return Decimal(f"{(total / _MILLION).normalize():f}")


DEFAULT_PRICES = Prices(Decimal("2.00"), Decimal("0.20"), Decimal("12.00"))


# Scripts are priced as of this moment, so that a golden does not follow the calendar.
SCRIPT_DATE = datetime(2026, 12, 25, 12, tzinfo=UTC)
_USUAL_SERVICE = ("", "auto", "default", "standard", "on_demand")
# Tried in turn for a name that does not say whose model it is.
_PROVIDERS = (None, "openai", "google", "aws", "openrouter", "voyageai", "mistral")
_BEDROCKS = re.compile(r"(?:^|[./])(?:anthropic|amazon|meta|mistral|cohere|openai)\.[a-z]")
_OPEN_WEIGHTS = re.compile(r"(?i)gpt-oss|llama|qwen|gemma")  # each host sets its own price


class Charge(NamedTuple):
    usd: Decimal
    guess: str = ""  # why it may be wrong


class Tariff(Struct, frozen=True, omit_defaults=True):
    """How usage becomes dollars: the one way, for scripts, recordings and the harness."""

    prices: Prices = DEFAULT_PRICES
    tiers: tuple[tuple[int, Prices], ...] = ()  # for a prompt of more than so many tokens
    guess: str = ""
    model: str = ""  # whose list prices these are
    date: datetime | None = None
    host: str = ""  # who serves it, by the price list's id, if that is known

    def at(self, input_tokens: int) -> Prices:
        return [self.prices, *(prices for above, prices in self.tiers if input_tokens > above)][-1]

    def charge(self, usage: Usage, service_tier: str = "") -> Charge:
        if service_tier not in _USUAL_SERVICE and self.model and self.date:
            if special := listed(self.model, self.date, service_tier, self.host):
                return Charge(special.charge(usage).usd, self.guess)
            cause = f"no price is known for the service tier {clip(service_tier)!r}"
            return Charge(self.charge(usage).usd, cause)
        return Charge(self.at(usage.input).cost(usage), self.guess)


def today() -> datetime:
    """Now, to the half hour, which is as often as any list price changes."""
    now = datetime.now(UTC)
    return now.replace(minute=now.minute // 30 * 30, second=0, microsecond=0)


def host_at(url: str) -> str:
    """The price list's id for the provider at this URL, if it knows one."""
    from genai_prices.data_snapshot import get_snapshot

    return next(
        (each.id for each in get_snapshot().providers if re.match(each.api_pattern, url)), ""
    )


def of_model(names: Sequence[str], date: datetime, host: str = "") -> Tariff:
    """The host's list prices for the first name that has any. Any others may be a guess."""
    # Of the names for one model, only Bedrock's own says whether its region costs more.
    known = sorted((name[:200] for name in names if name), key=lambda n: not _BEDROCKS.search(n))
    if host and (own := next(filter(None, (listed(n, date, "", host) for n in known)), None)):
        return own
    found, name = next(filter(None, (listed(n, date) for n in known)), None), clip(names[-1])
    if found is None:
        return Tariff(guess=f"no prices are known for {name!r}, so the defaults are used")
    if host or (_OPEN_WEIGHTS.search(found.model) and not _BEDROCKS.search(found.model)):
        cause = f"{host or 'its host'} may charge another price for {name!r} than the one used"
        return replace(found, guess=cause)
    return found


def load() -> None:
    """For a server to call before it answers, as the first look-up would hold up all requests."""
    listed("gpt-4o", SCRIPT_DATE)


@functools.lru_cache(maxsize=256)
def listed(model: str, date: datetime, service_tier: str = "", host: str = "") -> Tariff | None:
    import genai_prices  # slow to import, and most runs never need it

    providers = (host,) if host else ("aws",) * bool(_BEDROCKS.search(model)) + _PROVIDERS
    for name, provider in itertools.product((model, model.rpartition("/")[2]), providers):
        try:
            info = genai_prices.calc_price(genai_prices.Usage(), name, provider_id=provider).model
            break
        except LookupError:
            continue
    else:
        return None
    context = {"service_tier": service_tier} if service_tier else None
    if context and not any(each.when == context for each in info.price_variants or ()):
        return None
    price = info.get_prices(date, context)
    columns = [
        [(-1, each.base), *((tier.start, tier.price) for tier in each.tiers)]
        if isinstance(each, genai_prices.types.TieredPrices)
        else [(-1, each or Decimal(0))]
        for each in (price.input_mtok, price.cache_read_mtok or price.input_mtok, price.output_mtok)
    ]
    (_, base), *tiers = (
        (bound, Prices(*([p for above, p in column if above <= bound][-1] for column in columns)))
        for bound in sorted({above for column in columns for above, _ in column})
    )
    return Tariff(base, tuple(tiers), model=model, date=date, host=host)


def dollars(amount: Decimal, is_guess: bool = False) -> str:
    return f"{'-' if amount < 0 else ''}${abs(amount):.6f}{' (a guess)' if is_guess else ''}"
