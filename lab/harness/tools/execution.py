"""Runs a tool's function, so that a timeout or a cancellation reaches it."""

import asyncio
import contextlib
import inspect
import reprlib

import msgspec

from lab.harness.tools import still_running
from lab.harness.tools.declaration import Function, Tool, ToolContext

_THREADS = still_running.Threads()


async def call(tool: Tool, function: Function, arguments: object, context: ToolContext) -> object:
    values = tool.values(arguments, context.workspace)
    if tool.context_name:
        values[tool.context_name] = context

    def run() -> object:
        try:
            value = function(**values)
        except StopIteration as error:  # a future cannot hold one, and would never finish
            raise RuntimeError("the tool raised StopIteration") from error
        return list(value) if inspect.isgenerator(value) else value

    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(tool.spec.timeout):
            is_async = inspect.iscoroutinefunction(function)
            value = run() if is_async else await loop.run_in_executor(_THREADS, run)
            while inspect.isawaitable(value):  # a plain decorator hides that a function is async
                if tool.lookup:
                    still_running.watch(loop)
                value = await value
            return [each async for each in value] if inspect.isasyncgen(value) else value
    finally:
        context.cancelled.set()


def as_text(value: object) -> str:
    """A tool's result as text. It never fails, since the tool has run, whatever it gave back."""
    if not isinstance(value, str):
        with contextlib.suppress(Exception):
            return msgspec.json.encode(value, enc_hook=str).decode()
        try:
            value = repr(value)
        except Exception:
            value = reprlib.repr([value])[1:-1]
    return value.encode(errors="replace").decode()  # a file name can hold a lone surrogate
