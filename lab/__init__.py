"""looplab, a test lab for agent harnesses.

The names in `__all__`, here and in `lab.harness`, are public. Everything else is internal.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lab.conversation import Call, Conversation, Message, Reply, Usage
    from lab.errors import LabError
    from lab.provider.llm import LLM, serve
    from lab.trace.exchanges import Bill
    from lab.trace.tool_calls import ToolCall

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
    "LLM": "provider.llm",
    "serve": "provider.llm",
    "LabError": "errors",
    "Bill": "trace.exchanges",
    "ToolCall": "trace.tool_calls",
}


def __getattr__(name: str) -> object:
    # pytest imports this package on every run, so it must cost nothing until it is used.
    if name not in __all__:
        raise AttributeError(f"module 'lab' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lab.{_HOMES.get(name, 'conversation')}"), name)
