"""`lab mcp`."""

import sys
from typing import Annotated

import typer
from typer import Argument


def mcp(
    url: Annotated[str, Argument(metavar="[URL]", envvar="LAB_MCP_URL", help="Of the tools.")] = "",
    rest: Annotated[
        list[str] | None, Argument(metavar="| -- COMMAND...", help="A stdio server.")
    ] = None,
) -> None:
    """Serve a script's tools on stdio, or watch the calls to a real server."""
    if "--" in sys.argv[:-1] and (rest or "://" not in url):
        from lab.provider.mcp import proxy

        raise typer.Exit(proxy.run(sys.argv[sys.argv.index("--") + 1 :]))
    if rest:
        raise typer.BadParameter("write `lab mcp URL` or `lab mcp -- COMMAND...`")
    import asyncio

    from lab.provider.mcp.bridge import bridge

    asyncio.run(bridge(url))
