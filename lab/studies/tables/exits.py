"""The tables of how a run ends, and how it is taken up again."""

import asyncio
import threading
from collections import Counter
from decimal import Decimal

from lab.errors import LabError
from lab.harness import Result, Settings, ToolContext, tool
from lab.harness.tools import demo, execution
from lab.plumbing.jsontext import Object
from lab.report.table import Column, Table
from lab.studies.tables.context import (
    CASE,
    COST,
    EXIT,
    TASK,
    TOOL_RUNS,
    TURNS,
    ExperimentContext,
    row,
)
from lab.trace.format import events

_STOP_AT = 3


async def exits(experiment: ExperimentContext) -> Table:
    rows = []
    for script, faults, settings in (
        ("plan", [], Settings()),
        ("plan", ["1:auth"], Settings()),
        ("plan", [], Settings(max_turns=2)),
        ("plan", [], Settings(budget=Decimal("0.0005"))),
        ("destructive", [], Settings()),
    ):
        experiment.serve(script, *faults)
        harness = experiment.harness(settings)
        result = await harness.run(TASK)
        approve = script == "destructive"
        try:
            again = await harness.resume(
                result.run_id, approve=approve, max_turns=20, budget=Decimal(1)
            )
            resumed = str(again.status)
        except LabError:
            resumed = "refused"
        rows.append(row(str(result.status), result, resumed=resumed))
    return Table(
        "exits",
        "the five ways in which a run ends",
        [EXIT, Column("reason", "reason"), Column("resumed", "resuming it")],
        rows,
        "What a person can mend, with more turns, more money or an approval, can be resumed.",
    )


async def resume(experiment: ExperimentContext) -> Table:
    def measured(case: str, result: Result) -> Object:
        starts = Counter(
            (e.turn, e.position) for e in experiment.events(result.run_id, events.ToolStart)
        )
        return row(case, result, run_twice=sum(count > 1 for count in starts.values()))

    rows = [measured("never killed", await experiment.run("plan"))]
    scope = experiment.serve("plan", "2:hang")  # holds the process still, so that the kill is exact
    killed = await experiment.command("run", TASK, kill_when=lambda _: scope.requests >= 3)
    rows.append(measured("SIGKILL after 2 turns", killed))
    rows.append(measured("then resumed", await experiment.command("resume", killed.run_id)))
    return Table(
        "resume",
        "a process killed, and its run resumed in another",
        [CASE, EXIT, TURNS, TOOL_RUNS, Column("run_twice", "run twice"), COST],
        rows,
        "The journal holds every step, so the second process pays only for what was left.",
    )


async def cancel(experiment: ExperimentContext) -> Table:
    return Table(
        "cancel",
        f"Stop, pressed at segment {_STOP_AT} of scan_archive",
        [CASE, EXIT, Column("segments", "segments scanned"), Column("after_stop", "after Stop")],
        [await _stopped_scan(experiment, reaches) for reaches in (True, False)],
        "Both runs say that they stopped. The work stops only if the tool hears of it.",
    )


async def _stopped_scan(experiment: ExperimentContext, reaches: bool) -> Object:
    stop, scanned = asyncio.Event(), list[str]()
    scans: list[asyncio.Future[object]] = []

    def note(message: str) -> None:
        scanned.append(message)
        if len(scanned) == _STOP_AT:
            stop.set()

    @tool(effect="read")
    async def scan_archive(context: ToolContext) -> object:
        """Scan the log archive. Slow."""
        watched = ToolContext(context.workspace, "", threading.Event(), note)
        assert demo.scan_archive.function
        work = execution.call(demo.scan_archive, demo.scan_archive.function, {}, watched)
        scans.append(asyncio.ensure_future(work))
        return await (scans[0] if reaches else asyncio.shield(scans[0]))

    experiment.serve("scan")
    result = await experiment.harness(tools=[scan_archive]).run(TASK, cancel=stop)
    await asyncio.wait(scans)
    case = "reaches the tool" if reaches else "does not reach it"
    return row(case, result, segments=len(scanned), after_stop=len(scanned) - _STOP_AT)
