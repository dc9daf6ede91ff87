"""An MCP server on the official SDK, with progress, an error and a question."""

from typing import Annotated

from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel

server = MCPServer("shop", log_level="CRITICAL")
adds = ToolAnnotations(destructive_hint=False)


class Colour(BaseModel):
    colour: str


def ask_colour():
    return Elicit("Which colour?", Colour)


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def stock(item: str, ctx: Context) -> str:
    """Count an item."""
    await ctx.report_progress(1, 2, "counting")
    return f"3 of {item}"


@server.tool(annotations=adds)
def order(item: str) -> str:
    raise ToolError("The supplier is closed.")


@server.tool(annotations=adds)
def paint(choice: Annotated[Colour, Resolve(ask_colour)]) -> str:
    return f"Painted {choice.colour}."


server.run()
