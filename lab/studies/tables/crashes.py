"""Crashes a run at every step, and again during recovery, and checks the world afterwards."""

import asyncio
import contextlib
import shutil
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from lab.errors import LabError
from lab.harness import Result, Settings, journal
from lab.harness.journal import Journal
from lab.plumbing.jsontext import Object, as_object, as_text
from lab.report.table import Column, Table
from lab.studies.tables import crash_world
from lab.studies.tables.context import CASE, ExperimentContext
from lab.studies.tables.crash_world import UNWANTED, Crash, Fuse, World
from lab.trace.format import events
from lab.trace.views import tool_calls

_EARLY_RECOVERY = 13  # points that cover a resume, a reconciliation and the next dispatch


class Scenario(NamedTuple):
    script: Object
    settings: Settings = Settings()


def _turns(*calls: object) -> list[Object]:
    return [*({"call": call} for call in calls), {"say": "Done."}]


def _do(tool: str, label: str) -> Object:
    return {tool: {"label": label}}


SCENARIOS = {
    "parallel writes": Scenario(
        {"turns": _turns([_do("keyed", "a"), _do("blind", "b")], _do("blind", "c"))}
    ),
    "approvals": Scenario(
        {
            "turns": _turns(
                [_do("gated", "gated-a"), _do("gated", UNWANTED), _do("gated", "gated-b")]
            )
        }
    ),
    "a sub-agent": Scenario(
        {
            "turns": _turns({"helper": {"task": "Help."}}),
            "branches": [{"when": {"system": "helper"}, "turns": _turns(_do("gated", "gated-a"))}],
        }
    ),
    "outliving a timeout": Scenario({"turns": _turns(_do("late", "a"))}),
    "MCP calls and tasks": Scenario(
        {
            "turns": _turns([_do("order", "gated-a"), _do("build", "b")]),
            "tools": {
                "order": {},
                "build": {"task": True, "annotations": {"destructiveHint": False}},
            },
        }
    ),
    "compaction": Scenario(
        {"turns": _turns("look", _do("keyed", "a"), "look")},
        Settings(context_limit=200, handoff=True),
    ),
}


@dataclass
class Sweep:
    points: int = 0
    in_recovery: int = 0
    sigkills: int = 0
    unknowns: int = 0
    violations: list[str] = field(default_factory=list)


async def sweep(
    experiment: ExperimentContext,
    scenario: Scenario,
    kind: type[Journal] = Journal,
    kills: bool = False,
    thorough: bool = True,
) -> Sweep:
    settings = replace(scenario.settings, backoff=0)
    url, listing, found = experiment.server.base_url, Fuse(), Sweep()
    reference = _world(experiment, scenario)
    await reference.live(url, settings, listing, kind)
    for first, second, by_signal in _trials(listing.passed, kills, thorough):
        world = _world(experiment, scenario)
        crashed = 0
        try:
            if by_signal:
                await _killed(world, url, first)
            for at in (None if by_signal else first, second):
                if at is not None:
                    crashed += await _crashes(world, url, settings, Fuse(at), kind)
            result = await world.live(url, settings, Fuse(), kind)
            broken = list(_violations(world, result, reference.effects()))
            recorded = journal.peek(world.runs / result.run_id)[0]
            found.unknowns += any(
                isinstance(e, events.Verdict) and "done" in e.verdict for e in recorded
            )
        except LabError as error:
            broken = [f"it could not be resumed: {error}"]
        found.points += 1
        found.in_recovery += crashed == 2
        found.sigkills += by_signal
        found.violations += [
            f"{listing.passed[first]} (point {first}, then {second}): {b}" for b in broken
        ]
        shutil.rmtree(world.folder, ignore_errors=True)  # a tool's thread may still tidy up in it
    return found


def _world(experiment: ExperimentContext, scenario: Scenario) -> World:
    scope = experiment.serve(scenario.script)

    def remote_effects() -> list[str]:
        effects = tool_calls.effects(scope.trace())
        return [as_text(as_object(each.arguments)["label"]) for each in effects]

    return World(experiment.new_path(), scope.mcp_url if scope.has_tools else "", remote_effects)


def _trials(
    points: list[str], kills: bool, thorough: bool
) -> Iterator[tuple[int, int | None, bool]]:
    """Each point alone, and with a second crash early in the recovery that follows it."""
    for index, name in enumerate(points):
        yield index, None, False
        is_effect = name.endswith("an effect")
        if thorough and is_effect:
            yield from ((index, second, False) for second in range(_EARLY_RECOVERY))
        elif thorough or is_effect:
            yield index, index % _EARLY_RECOVERY, False
        if kills and (name in ("during an effect", "after an effect") or index % 31 == 7):
            yield index, None, True


async def _crashes(
    world: World, url: str, settings: Settings, fuse: Fuse, kind: type[Journal]
) -> bool:
    with contextlib.suppress(Crash):
        await world.live(url, settings, fuse, kind)
        return False
    return True


async def _killed(world: World, url: str, at: int) -> None:
    arguments = ("-m", crash_world.__name__, str(world.folder), world.mcp_url, url, str(at))
    child = await asyncio.create_subprocess_exec(sys.executable, *arguments)
    if await child.wait() != -signal.SIGKILL:
        raise RuntimeError(f"the process did not die by SIGKILL at point {at}")


def _violations(world: World, result: Result, expected: list[str]) -> Iterator[str]:
    effects = world.effects()
    for label, count in Counter(effects).items():
        if count > 1:
            yield f"{label} was done {count} times"
        if (label.startswith("gated") or label == UNWANTED) and label not in world.approved():
            yield f"{label} was done without approval"
    if set(effects) != set(expected):
        yield f"the world ended as {effects}, not {expected}"
    recorded = journal.peek(world.runs / result.run_id)[0]
    turns = [event for event in recorded if isinstance(event, events.Turn)]
    asked = Counter((turn.run_id, call.id) for turn in turns for call in turn.reply.calls)
    answered = Counter((e.run_id, e.call_id) for e in recorded if isinstance(e, events.ToolResult))
    if asked != answered:
        yield "a call was not answered exactly once"
    tasks = {(e.run_id, e.call_id): e.seq for e in recorded if isinstance(e, events.TaskStarted)}
    for start in (event for event in recorded if isinstance(event, events.ToolStart)):
        if start.seq > tasks.get((start.run_id, start.call_id), start.seq):
            yield f"{start.name} was called again, though its task was known"
    if result.status != "completed":
        yield f"the run ended as {result.status}: {result.reason}"


async def crashes(experiment: ExperimentContext) -> Table:
    rows: list[Object] = []
    for case, scenario in SCENARIOS.items():
        found = await sweep(experiment, scenario, kills=scenario.settings == Settings())
        rows.append(
            {
                "case": case,
                **vars(found),
                "violations": len(found.violations),
                "details": found.violations,
            }
        )
    return Table(
        "crashes",
        "a crash at every step",
        [
            CASE,
            Column("points", "points tried"),
            Column("in_recovery", "twice"),
            Column("sigkills", "SIGKILLs"),
            Column("unknowns", "settled"),
            Column("violations", "violations"),
        ],
        rows,
        "After each: no effect twice, none unapproved, every call answered, the same world, and "
        "the run finishes. Twice: crashed again in recovery. Settled: stopped for a person first.",
    )
