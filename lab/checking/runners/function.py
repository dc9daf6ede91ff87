"""Runs a Python function as the agent, in this process, for `llm.explore`."""

import asyncio
import contextlib
import ctypes
import dataclasses
import functools
import inspect
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator

from lab.checking.ledger import Ledger
from lab.checking.runners.loaded_tools import LoadedTools
from lab.checking.runners.run import Run, Runner, RunPlan
from lab.plumbing import threads
from lab.plumbing.process import Exit
from lab.provider.scope import Scope

Function = Callable[..., object]
_WATCH_EVERY = 0.02
_SECONDS_TO_UNWIND = 1


class _Stopped(BaseException):
    """Raised in an agent that will not end. It is no Exception, so that no retry catches it."""


@contextlib.contextmanager
def runner(
    agent: Function,
    check: Function | None,
    timeout: float,
    serving: Callable[[Scope], contextlib.AbstractContextManager[None]],
    vendors: tuple[str, ...],
) -> Iterator[Runner]:
    tools = LoadedTools()
    parameters = inspect.signature(check).parameters.values() if check else ()
    takes_error = any(each.default is each.empty for each in parameters)

    def run_once(plan: RunPlan) -> Ledger:
        run = Run(plan, vendors, records=True)  # a check reads `llm.calls`
        with serving(run.scope):
            with tools.watching(
                run.scope.own_variables().get("LAB_TOOL_URL") or "", run.watch_list
            ):
                ended, error = _stoppable(agent, run, plan.longer(timeout))
            run.scope.end()
            checked = _called(check, *[error] if takes_error else ())[0] if check else None
        return dataclasses.replace(run.ledger(ended), check=checked and run.masked(checked))

    def run_all(plans: Iterable[RunPlan]) -> Iterator[Ledger]:
        for plan in plans:  # an async agent needs a loop of its own for each run
            work = functools.partial(run_once, plan)
            yield threads.start(work).result() if _is_in_a_loop() else work()

    try:
        yield run_all
    finally:
        tools.restore()


def _is_in_a_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _called(function: Function, *arguments: object) -> tuple[Exit, BaseException | None]:
    """As if it were a program: an exception is a non-zero exit, and text is its output."""
    began, value = time.monotonic(), None
    try:
        if inspect.isawaitable(value := function(*arguments)):
            value = _awaited(value)
    except (KeyboardInterrupt, _Stopped):
        raise
    except BaseException as error:
        if not (isinstance(error, SystemExit) and not error.code):
            frames = "".join(traceback.format_tb(error.__traceback__)[1:])
            first_line = f"{type(error).__name__}: {error}".partition("\n")[0]
            words = f"Traceback (most recent call last):\n{frames}{first_line}"
            return Exit(1, time.monotonic() - began, stderr=words), error
    return Exit(0, time.monotonic() - began, stdout=value if isinstance(value, str) else ""), None


def _awaited(work: Awaitable[object]) -> object:
    async def run() -> object:
        return await work

    return asyncio.run(run())


def _stoppable(agent: Function, run: Run, timeout: float) -> tuple[Exit, BaseException | None]:
    """Runs the agent on this thread. Another one raises `_Stopped` here if it goes on too long."""
    deadline, here = time.monotonic() + timeout, ctypes.c_ulong(threading.get_ident())
    ended, guard = threading.Event(), threading.Lock()

    def watch() -> None:
        while not ended.wait(_WATCH_EVERY):
            if run.is_runaway or time.monotonic() > deadline:
                with guard:
                    if ended.is_set():
                        return
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(here, ctypes.py_object(_Stopped))
                run.scope.hang_up()  # a thread that waits for a reply would not notice
                ended.wait(_SECONDS_TO_UNWIND)

    try:
        threads.start(watch)
        try:
            return _called(agent)
        finally:
            with guard:
                ended.set()
    except _Stopped as stopped:
        why = "it kept asking" if run.is_runaway else f"it was still running after {timeout:g} s"
        return Exit(1, timeout, why, timed_out=not run.is_runaway), stopped
    finally:
        ended.set()
