"""Runs a program: once, or many times on threads here or on a Dask cluster."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lab.checking.ledger import Ledger
from lab.checking.runners import workspace
from lab.checking.runners.run import Run, Runner, RunPlan
from lab.plumbing import cluster, process
from lab.plumbing.process import Exit
from lab.provider.server import Server

_REFERENCE_TIMEOUT = 300
_AT_ONCE_ON_A_CLUSTER = 256


@dataclass(frozen=True)
class Program:
    command: Sequence[str]
    timeout: float  # with 0, it follows from how long the reference runs took
    vendors: tuple[str, ...] = ()
    workspace: Path | None = None  # each run starts in a copy of it; with none, in this folder
    check: str = ""  # shell commands
    resume: str = ""


def run_once(program: Program, plan: RunPlan, abandoned: threading.Event | None) -> Ledger:
    run = Run(plan, program.vendors)

    def interrupted() -> str:
        return "the lab was interrupted" if abandoned and abandoned.is_set() else ""

    def stop() -> str:
        if run.is_runaway:
            return f"it sent more than {plan.max_main_requests or plan.max_steps} requests"
        return "the lab killed it" if run.writer.wants_kill else interrupted()

    with workspace.copy_of(program.workspace) as folder, Server() as server:
        scope, timeout = server.open(run.scope), program.timeout
        env = {"PWD": str(folder)} if folder else {}

        def start(command: Sequence[str]) -> Exit:
            return scope.run(
                command,
                timeout=timeout,
                env=env,
                cwd=folder,
                capture=True,
                stop=stop,
                abruptly=True,
            )

        ended = start(workspace.anchored(program.command, program.workspace))
        while run.writer.wants_kill and not interrupted():
            run.writer.wants_kill = False
            ended = start(workspace.in_shell(program.resume, program.workspace))
        scope.end()
        check = None
        if program.check:
            check = process.run(
                workspace.in_shell(program.check, program.workspace),
                env=env | {"LAB_EXIT": str(ended.code)},
                cwd=folder,
                timeout=timeout,
                capture=True,
                stop=interrupted,
            )
        return run.ledger(ended, check)


@contextlib.contextmanager
def threads(jobs: int) -> Iterator[tuple[concurrent.futures.Executor, threading.Event]]:
    """Runs go on threads, so that Ctrl-C reaches none of them in the middle of tidying up."""
    pool, abandoned = concurrent.futures.ThreadPoolExecutor(jobs), threading.Event()
    try:
        yield pool, abandoned
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def runner(program: Program, jobs: int, scheduler: str | None) -> Iterator[Runner]:
    at_once = _AT_ONCE_ON_A_CLUSTER if scheduler else jobs if program.workspace else 1
    slowest = 0.0

    def submit(plan: RunPlan) -> tuple[RunPlan, concurrent.futures.Future[Ledger]]:
        timeout = program.timeout or round(20 + 10 * slowest if slowest else _REFERENCE_TIMEOUT)
        timed = dataclasses.replace(program, timeout=timeout)
        return plan, executor.submit(run_once, timed, plan, None if scheduler else abandoned)

    def run_all(plans: Iterable[RunPlan]) -> Iterator[Ledger]:
        nonlocal slowest
        waiting = iter(plans)
        # One more than can run, so that no worker idles while a ledger is judged.
        started = deque(map(submit, itertools.islice(waiting, at_once + (at_once > 1))))
        while started:
            plan, future = started.popleft()
            ledger = future.result()
            slowest = slowest if plan.schedule.injections else max(slowest, ledger.exit.seconds)
            yield ledger
            started.extend(map(submit, itertools.islice(waiting, 1)))

    with (
        threads(at_once) as (pool, abandoned),
        cluster.executor(scheduler) if scheduler else contextlib.nullcontext(pool) as executor,
    ):
        yield run_all
