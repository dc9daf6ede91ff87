"""Runs a study's trials through an executor. How many there are is fixed before the first."""

import concurrent.futures
import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from pathlib import Path

from lab.harness.runs import new_folder
from lab.plumbing import cluster
from lab.studies.ablation.study import Study
from lab.studies.ablation.trial import Outcome, Trial, perform
from lab.trace.format import files

_TRACES = Path(".lab/ablate")


@contextlib.contextmanager
def _executor(jobs: int | None, scheduler: str | None) -> Iterator[concurrent.futures.Executor]:
    if scheduler:
        with cluster.executor(scheduler) as executor:
            yield executor
        return
    pool = concurrent.futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def run(
    study: Study, jobs: int | None, scheduler: str | None, advance: Callable[[], None]
) -> list[Outcome]:
    form = study.form
    trials = [
        Trial(study.folder, arm, task, number, form.seed, form.chaos)
        for arm in study.arms.values()
        for task in study.tasks_of(arm)
        for number in range(form.trials)
    ]
    folder = new_folder(_TRACES)
    outcomes: dict[int, Outcome] = {}

    def collect(indices: list[int], jobs: int | None) -> list[int]:
        """Runs these trials, and gives those that were lost with their worker."""
        with _executor(jobs, scheduler) as executor:
            futures = {executor.submit(perform, trials[index]): index for index in indices}
            for future in concurrent.futures.as_completed(futures):
                if future.exception() is None:
                    index = futures[future]
                    outcomes[index] = _with_trace_saved(future.result(), folder, index)
                    advance()
        return [index for index in indices if index not in outcomes]

    lost = collect(list(range(len(trials))), jobs)
    # A worker that dies takes the whole pool along. Run one at a time, the first lost trial is
    # the one that killed it.
    while lost:
        lost = collect(lost, 1)
        if not lost:
            break
        trial = trials[lost[0]]
        cause = "the trial crashed: its process died"
        outcomes[lost.pop(0)] = Outcome(trial.arm.name, trial.task.name, trial.number, reason=cause)
        advance()
    return [outcomes[index] for index in range(len(trials))]


def _with_trace_saved(outcome: Outcome, folder: Path, index: int) -> Outcome:
    if outcome.trace_bytes:
        name = f"{index}-{outcome.arm}-{outcome.task}".replace(" ", "-")
        outcome.trace = str(folder / f"{name}.jsonl")
        files.write(Path(outcome.trace), outcome.trace_bytes)
        outcome.trace_bytes = b""
    return outcome
