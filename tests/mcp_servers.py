"""MCP servers for the harness to talk to. Each call is a line of the file `calls`.

`sdk` is the official SDK's server, and `old` the same with its first era alone. `plain` is written
out here, for what the SDK's server cannot do: tasks, pages and names of any kind.
"""

import json
import os
import sys
from pathlib import Path

CALLS = Path("calls")


def note(words):
    with CALLS.open("a") as file:
        file.write(f"{words}\n")


def sdk_server():
    from typing import Annotated

    import anyio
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
        return f"3 of {item}, key {os.environ.get('LLM_API_KEY')}, shop {os.environ.get('SHOP')}"

    @server.tool(annotations=adds)
    def paint(choice: Annotated[Colour, Resolve(ask_colour)]) -> str:
        note(f"paint {choice.colour}")
        return f"Painted {choice.colour}."

    @server.tool(annotations=adds)
    async def slow(ctx: Context) -> str:
        note("slow")
        try:
            await ctx.report_progress(1, 2)
            await anyio.sleep_forever()
        finally:
            note("cancelled")

    @server.tool(annotations=adds)
    def refuse() -> str:
        raise ToolError("Out of stock.")

    return server


def without_discovery():
    """Passes stdin on to the SDK's server, but for the request that opens the newer era."""
    import subprocess

    child = subprocess.Popen([sys.executable, __file__, "sdk"], stdin=subprocess.PIPE)
    for line in sys.stdin.buffer:
        message = json.loads(line)
        if message.get("method") == "server/discover":
            send(id=message["id"], error={"code": -32601, "message": "Unknown."})
        else:
            child.stdin.write(line)
            child.stdin.flush()
    child.stdin.close()
    child.wait()


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(words, **more):
    return {"resultType": "complete", "content": [{"type": "text", "text": words}], **more}


def task(status="working", **more):
    times = {"createdAt": "2026-01-01T00:00:00Z", "lastUpdatedAt": "2026-01-01T00:00:00Z"}
    return (
        {
            "resultType": "complete",
            "taskId": "secret-handle",
            "status": status,
            "ttlMs": None,
            "pollIntervalMs": 10,
        }
        | times
        | more
    )


def plain(names):
    """What a poll gives is in the file `task`, for a test to change."""
    note(f"start {os.getpid()}")
    cache = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    for line in sys.stdin:
        message = json.loads(line)
        method, params = message.get("method"), message.get("params", {})
        if "id" not in message:
            continue
        if method == "server/discover":
            abilities = {"tools": {}, "extensions": {"io.modelcontextprotocol/tasks": {}}}
            result = cache | {"supportedVersions": ["2026-07-28"], "capabilities": abilities}
        elif method == "tools/list":  # one to a page, and an empty cursor is a real one
            at = len(params["cursor"]) + 1 if "cursor" in params else 0
            claims = (
                json.loads(Path("claims").read_text())
                if Path("claims").exists()
                else {"destructiveHint": False}
            )
            schema = {"type": "object", "properties": {"x": {"$ref": "elsewhere.json"}}}
            result = cache | {
                "tools": [{"name": names[at], "inputSchema": schema, "annotations": claims}]
            }
            result |= {"nextCursor": "x" * at} if names[at + 1 :] else {}
        elif method == "tools/call":
            note(params["name"])
            if params["name"] == "die":
                return
            if params["name"].startswith("rpc"):
                send(id=message["id"], error={"code": int(params["name"][3:]), "message": "No."})
                continue
            result = (
                task(resultType="task")
                if params["name"] == "build"
                else text(f"ran {params['name']}")
            )
        elif method == "tasks/get" and Path("task").exists():
            result = task(**json.loads(Path("task").read_text()))
        elif method in ("tasks/update", "tasks/cancel"):
            note(f"{method} {json.dumps(params.get('inputResponses'))}")
            if method == "tasks/update":
                Path("task").write_text(
                    json.dumps({"status": "completed", "result": text("Built.")})
                )
            result = {"resultType": "complete"}
        else:
            send(id=message["id"], error={"code": -32602, "message": "Unknown task."})
            continue
        send(id=message["id"], result=result)


if __name__ == "__main__":
    if sys.argv[1] == "sdk":
        sdk_server().run()
    elif sys.argv[1] == "old":
        without_discovery()
    else:
        plain(sys.argv[2:])
