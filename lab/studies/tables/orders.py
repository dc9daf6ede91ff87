"""A timeout is not a failure: what each policy does when an order's reply is lost."""

from collections.abc import Callable

import aiohttp

from lab.harness import Settings, Tool, ToolContext, tool
from lab.report.table import Column, Table
from lab.studies.tables import order_desk
from lab.studies.tables.context import CASE, EXIT, SENT, ExperimentContext, row
from lab.studies.tables.order_desk import TIMEOUT, post
from lab.studies.tables.order_service import OrderService

_TASK = "Order one lamp."
_SCRIPT = {
    "task": _TASK,
    "turns": [{"call": {"place_order": {"item": "lamp"}}}, {"say": "Ordered."}],
}
_A_DAY = 86400.0
_BRIEF = TIMEOUT / 5


def _blind(url: str, key_lifetime: float) -> Tool:
    # Retrying blindly is the same as calling a write a read.
    @tool(effect="read", timeout=TIMEOUT, retries=2)
    async def place_order(item: str) -> str:
        """Place an order."""
        return await post(url, item)

    return place_order


def _keyed(url: str, key_lifetime: float) -> Tool:
    async def status(item: str, context: ToolContext) -> str | None:
        async with aiohttp.request("GET", f"{url}/{context.operation_id}") as response:
            if response.status == 404:
                return None
            response.raise_for_status()
            return await response.text()

    @tool(effect="idempotent_write", timeout=TIMEOUT, key_lifetime=key_lifetime, lookup=status)
    async def place_order(item: str, context: ToolContext) -> str:
        """Place an order."""
        return await post(url, item, context.operation_id)

    return place_order


async def timeouts(experiment: ExperimentContext) -> Table:
    policies: list[tuple[str, Callable[[str, float], Tool], float]] = [
        ("blind retry", _blind, _A_DAY),
        ("same operation id", _keyed, _A_DAY),
        ("expired key, look-up", _keyed, _BRIEF),
    ]
    rows = []
    for case, make, key_lifetime in policies:
        async with OrderService(key_lifetime).running() as service:
            result = await experiment.run(
                _SCRIPT, Settings(backoff=0.01), [make(service.url, key_lifetime)]
            )
            rows.append(row(case, result, orders=service.count()))
    async with OrderService(_A_DAY).running() as service:
        experiment.serve(_SCRIPT)
        toolbox = ("--toolbox", order_desk.__file__)
        result = await experiment.command("run", _TASK, *toolbox, ORDER_SERVICE_URL=service.url)
        rows.append(row("no way to tell", result, orders=service.count()))
        ruling = "done" if service.count() else "not-done"  # a person looks in the database
        settle = ("--settle", ruling)
        result = await experiment.command(
            "resume", result.run_id, *settle, ORDER_SERVICE_URL=service.url
        )
        rows.append(row(f"then lab resume --settle {ruling}", result, orders=service.count()))
    return Table(
        "timeouts",
        "one order, committed, whose reply is lost",
        [CASE, EXIT, SENT, Column("orders", "orders created")],
        rows,
        "After a timeout the outcome is unknown. Resend under a live key, look it up, or ask.",
    )
