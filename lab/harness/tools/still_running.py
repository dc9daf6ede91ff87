"""Knows whether a write that timed out, or any thread or task that it started, is still at work.

A thread cannot be stopped, so until it ends, "it has not happened" proves nothing. Each try at a
write holds a file lock for as long as any of its work runs. Another process can test that lock,
and it goes with the process that held it.
"""

import asyncio
import contextlib
import functools
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import filelock

from lab.plumbing import threads
from lab.trace.format import files

P = ParamSpec("P")
T = TypeVar("T")


class _Attempt:
    def __init__(self, path: Path) -> None:
        self._path, self._guard, self._parts = path, threading.Lock(), 1
        self._lock = filelock.FileLock(path, thread_local=False)
        with files.writing(path):
            self._lock.acquire()

    def begin_part(self) -> None:
        with self._guard:
            self._parts += 1

    def end_part(self, _: object = None) -> None:
        with self._guard:
            self._parts -= 1
            if not self._parts:
                self._lock.release()
                self._path.unlink(missing_ok=True)


_current: ContextVar[_Attempt | None] = ContextVar("current write", default=None)
_watched: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()


@contextlib.contextmanager
def tracked(folder: Path, operation_id: str) -> Iterator[None]:
    """Threads and tasks that start in this block count as work of the operation."""
    attempt = _Attempt(folder / f"{operation_id}.{secrets.token_hex(4)}.running")
    token = _current.set(attempt)
    try:
        yield
    finally:
        _current.reset(token)
        attempt.end_part()


def is_running(folder: Path, operation_id: str) -> bool:
    for path in folder.glob(f"{operation_id}.*.running"):
        try:
            with filelock.FileLock(path, blocking=False):
                pass
        except filelock.Timeout:
            return True
    return False


def _track(work: Future[T] | asyncio.Future[T]) -> None:
    if attempt := _current.get():
        attempt.begin_part()
        work.add_done_callback(attempt.end_part)


def follow_threads_since(before: set[threading.Thread]) -> None:
    """For a write that failed: a thread that has become busy meanwhile may be its own."""
    suspects = threads.busy() - before

    def wait() -> None:
        while suspects & threads.busy():
            time.sleep(0.01)

    if suspects:
        _track(threads.start(wait))


class Threads(ThreadPoolExecutor):
    """A daemon thread for each piece of work. An event loop takes only this class of executor."""

    def submit(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future = threads.start(functools.partial(work, *args, **kwargs))
        _track(future)
        return future


def watch(loop: asyncio.AbstractEventLoop) -> None:
    """Follows async tools into `to_thread`, `run_in_executor`, `shield` and their own tasks."""
    if loop in _watched:
        return
    _watched.add(loop)
    earlier = loop.get_task_factory()

    def new_task(loop: asyncio.AbstractEventLoop, work: Any, /, **more: Any) -> asyncio.Future[Any]:
        task = earlier(loop, work, **more) if earlier else asyncio.Task(work, loop=loop, **more)
        _track(task)
        return task

    loop.set_task_factory(new_task)
    loop.set_default_executor(Threads())
