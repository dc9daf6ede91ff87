"""The reference harness: a loop around a model that can be stopped, resumed and trusted."""

from lab.billing.prices import Prices
from lab.harness.loop.state import Result
from lab.harness.mcp.servers import McpServer
from lab.harness.runs import Harness
from lab.harness.tools.declaration import Tool, ToolContext, ToolError, subagent, tool
from lab.harness.tools.demo import DEMO_TOOLS
from lab.trace.format.settings import Settings

__all__ = [
    "DEMO_TOOLS",
    "Harness",
    "McpServer",
    "Prices",
    "Result",
    "Settings",
    "Tool",
    "ToolContext",
    "ToolError",
    "subagent",
    "tool",
]
