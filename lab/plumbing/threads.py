"""Runs a user's function away from the event loop."""

import asyncio
import concurrent.futures
import contextvars
import gc
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

T = TypeVar("T")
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
    """Before 3.11.9, Python deadlocks if it collects garbage while it lists the frames."""
    with _pausing_collector:
        was_on = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames()
        finally:
            if was_on:
                gc.enable()


def busy() -> set[threading.Thread]:
    """The threads that are alive, but for those of a pool that wait for work."""
    frames = _frames()
    return {
        thread
        for thread in threading.enumerate()
        if (frame := frames.get(thread.ident or 0)) is None
        or frame.f_globals.get("__name__") != "concurrent.futures.thread"
        or frame.f_code.co_name != "_worker"
    }
