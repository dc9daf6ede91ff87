"""Runs a user's function away from the event loop."""

import asyncio
import concurrent.futures
import contextvars
import gc
import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import TypeVar

T = TypeVar("T")
_POOL = "concurrent.futures.thread"
_WAITS_FOR_WORK = ("threading", "queue", _POOL)
_pausing_collector = threading.Lock()


def start(work: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Runs `work` on a daemon thread, so that work that never ends cannot hold up the exit."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future


async def in_thread(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(start(work))


def _frames() -> dict[int, FrameType]:
    """The innermost frame of each thread. This is the project's only call of `_current_frames`.

    It is documented, and has no public equal: `faulthandler` stops after 100 threads, and a thread
    that is missed may be in the middle of a write. Before 3.11.9, Python deadlocks if it collects
    garbage while it lists the frames.
    """
    with _pausing_collector:
        was_on = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames()
        finally:
            if was_on:
                gc.enable()


def _module(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__", "")) if frame else ""


def busy() -> set[threading.Thread]:
    """The threads that are alive, but for those of a pool that wait for work."""
    frames = _frames()
    return {
        thread
        for thread in threading.enumerate()
        if (frame := frames.get(thread.ident or 0)) is None
        # A pool's own loop is the function that its thread was started with.
        or (_module(frame), _module(frame.f_back)) != (_POOL, "threading")
    }


def is_any_at_work(threads: Iterable[threading.Thread]) -> bool:
    """Whether one of them is alive, and waits neither on a queue nor on an event."""
    frames = _frames()
    running = (frames.get(each.ident or 0) for each in threads if each.is_alive())
    return any(frame and _module(frame) not in _WAITS_FOR_WORK for frame in running)
