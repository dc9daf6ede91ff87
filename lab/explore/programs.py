"""Performs trials on a program: on threads here, or on a Dask cluster."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import re
import shlex
import threading
from collections.abc import Callable, Iterator, Sequence

from lab.explore.search import Perform, Trial
from lab.observe import runner
from lab.observe.observation import Observation
from lab.observe.runner import Program
from lab.plumbing import cluster

_CLEAN_TIMEOUT = 300
_SOURCES = (".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".sh", ".rb", ".php", ".pl", ".jar")


def anchored(program: Program) -> Program:
    """A program that is beside the workspace, and not in it, is still found from a copy of it."""
    workspace = program.workspace
    if workspace is None:
        return program

    def found(word: str) -> str:
        is_program = word.endswith(_SOURCES) or ("/" in word and os.access(word, os.X_OK))
        is_beside = is_program and os.path.isfile(word) and not os.path.lexists(workspace / word)
        return os.path.abspath(word) if is_beside else word

    def in_shell(command: str) -> str:
        return re.sub(
            r"(?<![^\s;&|(])[\w./-]+(?![^\s;&|)])", lambda at: shlex.quote(found(at[0])), command
        )

    return dataclasses.replace(
        program,
        command=list(map(found, program.command)),
        check=in_shell(program.check),
        resume=in_shell(program.resume),
    )


def _perform(
    program: Program, trial: Trial, abandoned: threading.Event | None = None
) -> Observation:
    return runner.run(program, trial.model(), abandoned or threading.Event(), trial.keeps_trace)


@contextlib.contextmanager
def performer(
    program: Program, jobs: int, scheduler: str | None, progress: Callable[[int, int], None]
) -> Iterator[Perform]:
    """`progress` is told how many runs were added, and how many have ended."""
    abandoned, slowest = threading.Event(), 0.0
    # Runs are on threads, so that Ctrl-C reaches none of them in the middle of tidying up.
    threads = concurrent.futures.ThreadPoolExecutor(jobs if program.workspace else 1)

    def perform(trials: Sequence[Trial]) -> Iterator[Observation]:
        nonlocal slowest
        progress(len(trials), 0)
        timeout = program.timeout or (20 + 10 * slowest if slowest else _CLEAN_TIMEOUT)
        timed = dataclasses.replace(program, timeout=round(timeout, 3 if program.timeout else 0))
        work = functools.partial(_perform, timed, abandoned=None if scheduler else abandoned)
        for trial, future in [(trial, executor.submit(work, trial)) for trial in trials]:
            seen = future.result()
            slowest = slowest if trial.clean else max(slowest, seen.exit.seconds)
            progress(0, 1)
            yield seen

    try:
        with (
            cluster.executor(scheduler)
            if scheduler
            else contextlib.nullcontext(threads) as executor
        ):
            yield perform
    finally:
        abandoned.set()
        threads.shutdown(cancel_futures=True)
