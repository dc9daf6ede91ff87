"""Runs a program many times: on threads here, warm where that is safe, or on a Dask cluster."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self, TypeVar

from lab.checking.ledger import Ledger
from lab.checking.runners.process import ProgramRun
from lab.checking.runners.program import Program
from lab.checking.runners.run import RunPlan
from lab.checking.runners.warm import WarmPython, are_alike
from lab.checking.runners.workspace import Workspace
from lab.errors import LabError
from lab.plumbing import cluster
from lab.plumbing.process import Exit

T = TypeVar("T")
_REFERENCE_TIMEOUT = 300
_AT_ONCE_ON_A_CLUSTER = 256


class Pool:
    """Runs go on threads, so that Ctrl-C reaches none of them in the middle of tidying up."""

    def __init__(self, program: Program, jobs: int, scheduler: str | None = None) -> None:
        self._program, self._scheduler = program, scheduler
        self._workspace = Workspace(program) if program.workspace else None
        self._abandoned, self._slowest = threading.Event(), 0.0
        self._at_once = _AT_ONCE_ON_A_CLUSTER if scheduler else jobs
        self._cold_reference: Ledger | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            if not self._scheduler:
                own = self._workspace.sharing() if self._workspace else _alone_in(self._program.cwd)
                stack.enter_context(own)
            is_cold = self._program.is_cold or bool(self._scheduler)
            self._lasting = stack.enter_context(contextlib.ExitStack())
            self.warm = WarmPython(
                dataclasses.replace(self._program, is_cold=is_cold), self._lasting
            )
            self.threads = concurrent.futures.ThreadPoolExecutor(self._at_once)
            stack.callback(self.threads.shutdown, cancel_futures=True)
            stack.callback(self._abandoned.set)
            self._cluster = (
                stack.enter_context(cluster.executor(self._scheduler)) if self._scheduler else None
            )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def run(self, plan: RunPlan, timeout: float = 0) -> Ledger:
        """On the caller's thread."""
        usual = round(20 + 10 * self._slowest if self._slowest else _REFERENCE_TIMEOUT)
        timeout = plan.longer(timeout or self._program.timeout or usual)
        program = dataclasses.replace(self._program, timeout=timeout)
        if self._cluster is None:
            return ProgramRun(program, plan, self._workspace, self._abandoned, self.warm).run()
        future = self._cluster.submit(_run_elsewhere, program, plan, self._workspace)
        return (
            future.result()
            if awaited(future, self._abandoned.is_set)
            else Ledger(Exit(1, 0, "stopped"), [])
        )

    def warm_up(self, plan: RunPlan, cold: Ledger, timeout: float = 0) -> Ledger | None:
        """Starts the warm Python. Gives a warm run of the plan, if that is like the cold one."""
        if not self.warm.is_possible:
            return None
        home = ProgramRun(self._program, plan, self._workspace, self._abandoned)
        env = self._lasting.enter_context(home.set_up())
        self.warm.start(home.program, env, home.interrupted)
        if not self.warm.is_ready:
            return None
        warm = self.run(plan, timeout or round(5 + 3 * cold.exit.seconds))
        if are_alike(cold, warm):
            return warm
        self.warm.give_up()
        return None

    def _run_reference(self, plan: RunPlan) -> Ledger:
        """The second of two like plans is the warm run that must equal the first, cold one."""
        earlier = self._cold_reference
        if (
            earlier
            and set(earlier.functions) <= set(plan.watched or ())
            and (warm := self.warm_up(plan, earlier))
        ):
            return warm
        is_first = self._workspace and earlier is None
        originals = self._workspace.originals() if self._workspace and is_first else {}
        cold = self._cold_reference = self.run(dataclasses.replace(plan, is_cold=True))
        if self._workspace and is_first:
            _check_untouched(originals, self._workspace.originals())
        self._slowest = max(self._slowest, cold.exit.seconds)
        return cold

    def run_all(self, plans: Iterable[RunPlan], is_stopped: Callable[[], bool]) -> Iterator[Ledger]:
        """A `Runner`, once it has `is_stopped`."""

        def submit(plan: RunPlan) -> concurrent.futures.Future[Ledger]:
            return self.threads.submit(self._run_reference if plan.is_reference else self.run, plan)

        waiting = itertools.takewhile(lambda _: not is_stopped(), plans)
        # One more than can run, so that no worker idles while a ledger is judged.
        started = deque(map(submit, itertools.islice(waiting, self._at_once + (self._at_once > 1))))
        while started and awaited(started[0], is_stopped):
            yield started.popleft().result()
            started.extend(map(submit, itertools.islice(waiting, 1)))


def _run_elsewhere(program: Program, plan: RunPlan, workspace: Workspace | None) -> Ledger:
    return ProgramRun(program, plan, workspace).run()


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


def _check_untouched(
    before: dict[Path, tuple[int, int]], after: dict[Path, tuple[int, int]]
) -> None:
    if changed := sorted({path for path, _ in before.items() ^ after.items()}):
        raise LabError(
            f"{changed[0]} changed during the first run, so there will be no more. If the agent "
            "wrote it, it reaches the original workspace by an absolute path or an editable "
            "install: have it use relative paths, or set PYTHONPATH to its source folder."
        )
