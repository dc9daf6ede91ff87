"""looplab, a test lab for agent harnesses.

The names in `__all__`, here and in `lab.harness`, are public. Everything else is internal.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lab.api import LLM, serve
    from lab.conversation import Call, Conversation, Message, Reply, Usage
    from lab.errors import LabError
    from lab.trace.format.exchanges import Bill
    from lab.trace.views.tool_calls import ToolCall

__all__ = [
    "LLM",
    "Bill",
    "Call",
    "Conversation",
    "LabError",
    "Message",
    "Reply",
    "ToolCall",
    "Usage",
    "serve",
]

_HOMES = {
    "LLM": "api",
    "serve": "api",
    "LabError": "errors",
    "Bill": "trace.format.exchanges",
    "ToolCall": "trace.views.tool_calls",
}


def __getattr__(name: str) -> object:
    # pytest imports this package on every run, so it must cost nothing until it is used.
    if name not in __all__:
        raise AttributeError(f"module 'lab' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lab.{_HOMES.get(name, 'conversation')}"), name)
