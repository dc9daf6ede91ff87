"""`lab mcp`."""

from typing import Annotated

from typer import Argument


def mcp(
    url: Annotated[str, Argument(metavar="[URL]", envvar="LAB_MCP_URL", help="Of the tools.")] = "",
) -> None:
    """Serve a script's tools on stdio, for a client that cannot take a URL."""
    import asyncio

    from lab.provider.mcp.bridge import bridge

    asyncio.run(bridge(url))
