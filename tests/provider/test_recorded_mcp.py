"""An MCP server that is reached through a recording's base URL."""

import socket
import threading

import mcp
import pytest
import uvicorn

from tests import mcp_servers
from tests.kit import until
from tests.upstream import recording, replaying

PATH = "/tools/mcp"


@pytest.fixture
def official_server():
    app = mcp_servers.sdk_server().streamable_http_app(streamable_http_path=PATH)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        until(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


async def tools_in(scope):
    async with mcp.Client(scope.root + PATH, mode="legacy") as client:
        return (await client.list_tools()).tools


@pytest.mark.long
async def test_a_replay_gives_the_session_id_so_that_the_client_ends_its_session(official_server):
    with recording(official_server) as scope:
        tools = await tools_in(scope)
    with replaying() as scope:
        assert await tools_in(scope) == tools
    assert scope.verdict.problems == []
