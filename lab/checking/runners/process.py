"""Runs a program: once, or many times on threads here or on a Dask cluster."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import os
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from lab.checking.ledger import Ledger
from lab.checking.runners.program import Program, argv
from lab.checking.runners.run import Run, Runner, RunPlan
from lab.checking.runners.workspace import PREFIX, Workspace
from lab.errors import LabError
from lab.plumbing import cluster, jsontext, process
from lab.plumbing.process import Exit
from lab.provider.server import Server
from lab.trace.views.tool_calls import ToolCall, arguments_of

T = TypeVar("T")
_REFERENCE_TIMEOUT = 300
_AT_ONCE_ON_A_CLUSTER = 256


def run_once(
    program: Program,
    plan: RunPlan,
    abandoned: threading.Event | None = None,
    workspace: Workspace | None = None,
) -> Ledger:
    run, timeout = Run(plan, program.vendors), program.timeout
    for each in program.commands:
        run.scope.recorder.redactor.secrets.learn_command(argv(each))

    def interrupted() -> str:
        return "the lab was interrupted" if abandoned and abandoned.is_set() else ""

    def stop() -> str:
        if run.is_runaway:
            return f"it sent more than {plan.max_main_requests or plan.max_steps} requests"
        return "the lab killed it" if run.writer.wants_kill else interrupted()

    def start(words: list[str]) -> Exit:
        return run.scope.run(
            words, timeout=timeout, env=env, cwd=program.cwd, capture=True, stop=stop, abruptly=True
        )

    with contextlib.ExitStack() as stack:
        env: dict[str, str | None] = {}
        if workspace:
            program, env = stack.enter_context(workspace.copy(lambda: bool(interrupted())))
        env["PWD"] = str(program.cwd)
        stack.enter_context(Server()).open(run.scope)
        ended = Exit(1, 0, interrupted()) if interrupted() else start(argv(program.command))
        while run.writer.wants_kill and not interrupted():
            run.writer.wants_kill = False
            ended = start(argv(program.resume))
        run.scope.end()
        ledger = run.ledger(ended)
        check = _checked(program, ledger, env, timeout, interrupted)
        return dataclasses.replace(ledger, check=check and run.masked(check))


def _checked(
    program: Program,
    run: Ledger,
    env: dict[str, str | None],
    timeout: float,
    stop: Callable[[], str],
) -> Exit | None:
    """The end of the first check that fails, or else of the last."""
    if not program.checks or stop():
        return None
    with tempfile.TemporaryDirectory(prefix=PREFIX) as folder:
        (path := Path(folder, "run.json")).write_bytes(jsontext.encode(_for_a_check(run)))
        env = env | {"LAB_EXIT": str(run.exit.code), "LAB_RUN": str(path)}
        for each in program.checks:
            ended = process.run(
                argv(each), env=env, cwd=program.cwd, timeout=timeout, capture=True, stop=stop
            )
            if ended.code or ended.stopped:
                break
    return ended


def _for_a_check(run: Ledger) -> jsontext.Object:
    results = {each.call: each.text for each in reversed(run.results)}
    return {
        "exit": run.exit.code,
        "stdout": run.exit.stdout,
        "stderr": run.exit.stderr,
        "faults": [f"{e.step.for_any_caller}:{e.fault}" for e in run.steps if e.step and e.fault],
        "calls": [
            ToolCall(each.sent.name, arguments_of(each.sent), results.get(each))
            for each in run.calls
            if each.sent
        ],
        "effects": [ToolCall(e.call.name, arguments_of(e.call), e.result) for e in run.effects],
    }


@contextlib.contextmanager
def threads(jobs: int, abandoned: threading.Event) -> Iterator[concurrent.futures.Executor]:
    """Runs go on threads, so that Ctrl-C reaches none of them in the middle of tidying up."""
    pool = concurrent.futures.ThreadPoolExecutor(jobs)
    try:
        yield pool
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)


def awaited(future: concurrent.futures.Future[T], is_stopped: Callable[[], bool] = bool) -> bool:
    """Wakes often, since a signal that lands on another thread does not end a wait in this one."""
    while not (future.done() or is_stopped()):
        concurrent.futures.wait([future], timeout=0.05)
    return not is_stopped()


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Searches with no workspace take turns in their folder, as cases under xdist must."""
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


@contextlib.contextmanager
def runner(
    program: Program, jobs: int, scheduler: str | None, is_stopped: Callable[[], bool]
) -> Iterator[Runner]:
    """Once `is_stopped`, it gives no more ledgers."""
    workspace, abandoned = Workspace(program) if program.workspace else None, threading.Event()
    at_once = _AT_ONCE_ON_A_CLUSTER if scheduler else jobs if workspace else 1
    originals, slowest = workspace.originals() if workspace else {}, 0.0

    def submit(plan: RunPlan) -> tuple[RunPlan, concurrent.futures.Future[Ledger]]:
        timeout = program.timeout or round(20 + 10 * slowest if slowest else _REFERENCE_TIMEOUT)
        timed, event = (
            dataclasses.replace(program, timeout=timeout),
            None if scheduler else abandoned,
        )
        return plan, executor.submit(run_once, timed, plan, event, workspace)

    def run_all(plans: Iterable[RunPlan]) -> Iterator[Ledger]:
        nonlocal slowest
        waiting = itertools.takewhile(lambda _: not is_stopped(), plans)
        # One more than can run, so that no worker idles while a ledger is judged.
        started = deque(map(submit, itertools.islice(waiting, at_once + (at_once > 1))))
        while started and awaited(started[0][1], is_stopped):
            plan, future = started.popleft()
            ledger = future.result()
            if workspace and not slowest:
                _check_untouched(originals, workspace.originals())
            slowest = slowest if plan.schedule.injections else max(slowest, ledger.exit.seconds)
            yield ledger
            started.extend(map(submit, itertools.islice(waiting, 1)))

    with contextlib.ExitStack() as stack:
        if not scheduler:
            stack.enter_context(workspace.sharing() if workspace else _alone_in(program.cwd))
        executor = stack.enter_context(
            cluster.executor(scheduler) if scheduler else threads(at_once, abandoned)
        )
        yield run_all


def _check_untouched(
    before: dict[Path, tuple[int, int]], after: dict[Path, tuple[int, int]]
) -> None:
    if changed := sorted({path for path, _ in before.items() ^ after.items()}):
        raise LabError(
            f"{changed[0]} changed during the first run, so there will be no more. If the agent "
            "wrote it, it reaches the original workspace by an absolute path or an editable "
            "install: have it use relative paths, or set PYTHONPATH to its source folder."
        )
