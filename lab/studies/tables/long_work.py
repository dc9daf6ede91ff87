"""Work that outlasts one context."""

from lab.harness import Settings
from lab.harness.tools import demo
from lab.plumbing import bundle
from lab.report.table import Column, Table
from lab.studies.tables.context import CASE, COST, EXIT, ExperimentContext, row
from lab.trace.format.events import ToolStart

_WORKER = f"{bundle.FIXTURES / 'study' / 'worker.py'}:respond"
_FILES = [f"{name}.cfg" for name in ("api", "auth", "billing", "mail", "search", "web")]
_TASK = "\n".join(["Migrate every service.", *(f"- Set schema to 2 in {name}" for name in _FILES)])
_TOOLS = [demo.read_file, demo.write_file]
_FIRST_CONTEXT = 8  # turns: a read and a write for each of four files


async def handoff(experiment: ExperimentContext) -> Table:
    rows = []
    for case in ("no handoff", "a handoff", "a stale handoff"):
        root = experiment.new_path()
        root.mkdir(parents=True)
        for name in _FILES:
            (root / name).write_text("schema=1\n")
        experiment.serve(_WORKER)
        capped = Settings(max_turns=_FIRST_CONTEXT)
        first = await experiment.harness(capped, _TOOLS, root).run(_TASK)
        if "stale" in case:
            (root / _FILES[1]).write_text("schema=1\n")  # someone reverts it in between
        earlier = None if case == "no handoff" else first.run_id
        second = await experiment.harness(Settings(), _TOOLS, root).run(_TASK, carry_on=earlier)
        before, after = (
            {(start.name, start.arguments) for start in experiment.events(each.run_id, ToolStart)}
            for each in (first, second)
        )
        migrated = sum((root / name).read_text() == "schema=2\n" for name in _FILES)
        rows.append(row(case, second, repeated=len(before & after), migrated=migrated))
    return Table(
        "handoff",
        "the second context of a migration",
        [
            CASE,
            EXIT,
            Column("migrated", "migrated", f"{{}} of {len(_FILES)}"),
            Column("repeated", "actions repeated"),
            COST,
        ],
        rows,
        "A handoff is checked against the workspace, so a stale claim is done again and no more.",
    )
