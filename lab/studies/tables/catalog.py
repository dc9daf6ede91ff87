"""The tables of `lab tables`."""

import asyncio
import importlib.util
import sys
import tempfile
from collections.abc import Callable, Coroutine, Iterator, Sequence
from pathlib import Path

from lab.errors import LabError, unknown
from lab.provider.server import Server
from lab.report.table import Table
from lab.studies.tables import (
    acceptance,
    cost,
    crashes,
    exits,
    live,
    long_work,
    mcp_orders,
    orders,
    provider_effects,
    tool_use,
)
from lab.studies.tables.context import ExperimentContext

EXPERIMENTS: dict[str, Callable[[ExperimentContext], Coroutine[None, None, Table]]] = {
    "plan": cost.plan,
    "caps": cost.caps,
    "budgets": cost.budgets,
    "exits": exits.exits,
    "errors": tool_use.errors,
    "repeats": tool_use.repeats,
    "approvals": tool_use.approvals,
    "resume": exits.resume,
    "cancel": exits.cancel,
    "latency": provider_effects.latency,
    "subagent": cost.subagent,
    "faults": provider_effects.faults,
    "cache": provider_effects.cache,
    "acceptance": acceptance.acceptance,
    "timeouts": orders.timeouts,
    "mcp": mcp_orders.mcp,
    "handoff": long_work.handoff,
    "crashes": crashes.crashes,
    "live": live.live,
}
_BY_NAME_ONLY = ("crashes", "live")


def run(names: Sequence[str], model: str | None = None) -> Iterator[Table]:
    for name in names:
        if name not in EXPERIMENTS:
            raise LabError(unknown("table", name, EXPERIMENTS))
    usual = [name for name in EXPERIMENTS if name not in _BY_NAME_ONLY]
    if not (names or importlib.util.find_spec("mcp")):
        usual.remove("mcp")
        print("lab: the table mcp is left out, as it needs the extra `mcp`", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder, Server() as server:
        experiment = ExperimentContext(server, Path(folder).resolve(), model)
        for name in names or usual:
            yield asyncio.run(EXPERIMENTS[name](experiment))
