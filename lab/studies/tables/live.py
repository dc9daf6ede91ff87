"""A real model behind the same seam."""

import time

from lab.errors import clip
from lab.harness import DEMO_TOOLS, Harness, Settings
from lab.report.table import Column, Table
from lab.studies.tables.context import CASE, EXIT, TASK, TURNS, ExperimentContext, row

_QUESTIONS = {
    "timeout": TASK,
    "files": "Which files are in the workspace?",
    "worker": "Which worker timed out, according to errors.log?",
    "report": "When does the daily report run, according to notes.txt?",
    "status": "Which request in access.log did not succeed?",
    "missing": "What does crash.log say?",
}
_NO_TOOLS = (
    " It ran no tool, so it did not see the files. Some servers drop the tools without a word "
    "when the model's chat template has no place for them."
)


async def live(experiment: ExperimentContext) -> Table:
    # A small model can repeat itself until the server stops it, which takes minutes on a CPU.
    settings = Settings(model=experiment.model or Settings().model, max_turns=8, max_tokens=256)
    rows = []
    for case, question in _QUESTIONS.items():
        harness = Harness(
            DEMO_TOOLS, settings, workspace=experiment.demo_files(), runs=experiment.runs
        )
        began = time.perf_counter()
        result = await harness.run(question)
        rows.append(row(case, result, question=question, wall_seconds=time.perf_counter() - began))
    outcome = Column(
        "answer",
        "answer, or reason",
        lambda r: clip(" ".join(str(r["answer"] or r["reason"]).split()), 160),
    )
    return Table(
        "live",
        f"six questions for {settings.model}",
        [
            CASE,
            EXIT,
            TURNS,
            Column("tool_runs", "tools"),
            Column("wall_seconds", "wall", "{:.1f} s"),
            outcome,
        ],
        rows,
        "These are a real model's replies, and nothing grades them."
        + ("" if any(each["tool_runs"] for each in rows) else _NO_TOOLS),
    )
