"""How the provider's behaviour shows in a run: its speed, its faults and its cache."""

import itertools
import time

from lab.dialects.wire import HttpResponse
from lab.harness import Result, Settings
from lab.harness.client import Client
from lab.plumbing import bundle, documents, jsontext
from lab.report.table import Column, Table
from lab.script.faults import KINDS
from lab.studies.tables.context import (
    CASE,
    COST,
    EXIT,
    INPUT,
    TASK,
    TOOL_RUNS,
    ExperimentContext,
    row,
)

_WITH_OPTIONS = {
    "rate_limit": "{rate_limit: {retry_after: 0.05}}",
    "status": "{status: {code: 403}}",
}
_ON_THE_ANSWER = ("context_overflow", "content_filter", "refusal", "empty")


async def timed_run(experiment: ExperimentContext) -> tuple[Result, float, float]:
    """A run of what is being served, its seconds in all, and those spent on the provider."""
    waits = []

    class Timed(Client):
        async def send(self, data: bytes, idle: float) -> HttpResponse:
            began = time.perf_counter()
            answer = await super().send(data, idle)
            waits.append(time.perf_counter() - began)
            return answer

    harness = experiment.harness(client=Timed)
    began = time.perf_counter()
    result = await harness.run(TASK)
    return result, time.perf_counter() - began, sum(waits)


async def latency(experiment: ExperimentContext) -> Table:
    plan = jsontext.as_object(documents.read(bundle.SCRIPTS / "plan.yaml").value)
    await experiment.run("plan")  # so that no row pays for cold caches
    rows = []
    for delay in (0.0, 0.1, 0.5):
        experiment.serve(plan | {"latency": {"first_token": delay}})
        result, wall, waited = await timed_run(experiment)
        own = wall - waited
        case = f"{delay * 1000:.0f} ms a turn"
        rows.append(
            row(case, result, wall_seconds=wall, harness_seconds=own, harness_share=own / wall)
        )
    times = [
        Column("wall_seconds", "wall time", "{:7.3f} s"),
        Column("harness_seconds", "harness's own", "{:7.3f} s"),
        Column("harness_share", "its share", "{:6.1%}"),
    ]
    return Table(
        "latency",
        "the same task at three provider latencies",
        [CASE, COST, *times],
        rows,
        "Wall time is the provider's latency times the turns. A faster loop changes little.",
    )


async def faults(experiment: ExperimentContext) -> Table:
    rows = []
    names = [name for name, kind in KINDS.items() if not kind.added_later]
    cases = [(name, 2 if name in _ON_THE_ANSWER else 1, name) for name in names]
    cases.insert(names.index("truncate") + 1, ("truncate", 2, "truncate (answer)"))
    for name, turn, case in cases:
        scope = experiment.serve("plan", f"{turn}:{_WITH_OPTIONS.get(name, name)}")
        idle_timeout = 0.5 if name in ("hang", "stall") else 30
        settings = Settings(stream=True, backoff=0.01, idle_timeout=idle_timeout)
        result = await experiment.harness(settings).run(TASK)
        rows.append(row(case, result, requests=scope.requests))
    return Table(
        "faults",
        "the three-turn task, streamed, with one fault",
        [Column("case", "fault"), Column("requests", "requests"), TOOL_RUNS, EXIT, COST],
        rows,
        "What passes is retried, and what cannot is not. No half-formed call is run, and no "
        "fragment becomes an answer.",
    )


async def cache(experiment: ExperimentContext) -> Table:
    minutes = itertools.count()

    class WithClock(Client):
        async def send(self, data: bytes, idle: float) -> HttpResponse:
            clock = f"It is 09:{next(minutes):02}.".encode()
            return await super().send(data.replace(b"It is 09:00.", clock), idle)

    rules = "\n".join(
        f"Rule {n}: quote line {n} of a log before you rely on it." for n in range(100)
    )
    settings = Settings(system=f"It is 09:00.\n{rules}", max_turns=31)
    reads = {"call": {"read_file": {"path": "errors.log"}}, "repeat": 30}
    rows, broke = [], ""
    for case in ("no cache", "stable prefix", "clock in the prompt"):
        scope = experiment.serve({"turns": [reads, {"say": "Done."}]}, cache=case != "no cache")
        harness = experiment.harness(settings, client=WithClock if "clock" in case else Client)
        result = await harness.run(TASK)
        breaks = scope.trace().bill().cache_breaks
        broke = next(iter(breaks), broke)
        rows.append(row(case, result, prefix_breaks=len(breaks)))
    return Table(
        "cache",
        "a long run and the prompt cache",
        [CASE, INPUT, Column("cached_tokens", "cached"), Column("prefix_breaks", "breaks"), COST],
        rows,
        f"One changing line at the top undoes the cache. The first break: {broke}.",
    )
