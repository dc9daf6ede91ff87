"""Runs a tool's function, so that a timeout or a cancellation reaches it."""

import asyncio
import inspect

import aiohttp
import msgspec

from lab.harness import workspace
from lab.harness.tools import Function, Tool, ToolContext, ToolError
from lab.threads import in_thread
from lab.trace.events import FailureKind

# After one of these, the other side may or may not have acted.
_LOST = (TimeoutError, ConnectionError, aiohttp.ClientConnectionError, aiohttp.ClientPayloadError)


async def call(tool: Tool, function: Function, arguments: object, context: ToolContext) -> object:
    values = msgspec.structs.asdict(msgspec.convert(arguments, tool.arguments))
    values |= {name: workspace.located(context.workspace, values[name]) for name in tool.spec.paths}
    if tool.context_name:
        values[tool.context_name] = context
    try:
        async with asyncio.timeout(tool.spec.timeout):
            if inspect.iscoroutinefunction(function):
                return await function(**values)
            return await in_thread(lambda: function(**values))
    finally:
        context.cancelled.set()


def as_text(value: object) -> str:
    text = value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=str).decode()
    return text.encode(errors="replace").decode()  # a file name can hold a lone surrogate


def failure(tool: Tool, error: BaseException) -> tuple[FailureKind, str]:
    if isinstance(error, ToolError):
        kind: FailureKind = "transient" if error.transient else "error"
        return "permanent" if error.permanent else kind, as_text(str(error))
    message = as_text(f"{type(error).__name__}: {error}")
    if isinstance(error, TimeoutError) and not str(error):
        message = "it timed out"
    # HTTP clients each have classes of their own for a lost reply, with names like these.
    names = " ".join(base.__name__ for base in type(error).__mro__)
    if isinstance(error, _LOST) or any(w in names for w in ("Timeout", "Connection", "Transport")):
        return "transient" if tool.spec.effect == "read" else "unknown", message
    return "error", message
