"""What the request handler asks of a source of responses."""

import types
from collections.abc import AsyncGenerator, Generator, Mapping
from typing import NamedTuple

from msgspec import Struct

from lab.dialects.wire import ApiError, Dialect, HttpResponse, Route
from lab.provider.mcp.endpoint import McpEndpoint
from lab.redaction import credentials


class HttpRequest(Struct):
    method: str
    route: Route
    data: bytes
    headers: Mapping[str, str]


class LiveResponse(Struct):
    """A response whose body is still arriving. `feed` sets `response.end` if it breaks."""

    response: HttpResponse
    feed: AsyncGenerator[bytes, None]


class Unplayed(NamedTuple):
    errors: list[str]
    warnings: list[str]


class Source:
    """A script, a recording or an upstream."""

    takes_any_path = False  # else a path that is on no route is declined before it comes here
    is_live = False  # a real provider may answer
    has_only_tools = False  # no model client is expected
    tools: McpEndpoint | None = None

    async def respond(self, request: HttpRequest) -> HttpResponse | LiveResponse:
        """Raises ScriptError where it has no answer."""
        raise NotImplementedError

    def unplayed(self) -> Unplayed:
        """What should have been asked for and was not, if no more requests come."""
        return Unplayed([], [])


def lab_error(dialect: Dialect, code: str, message: str, status: int = 400) -> HttpResponse:
    """The lab's own error, in the vendor's envelope."""
    message = credentials.in_force.get()().mask(message.encode(errors="replace").decode())
    response = dialect.render_error(ApiError(f"looplab: {message}", code=code, status=status))
    response.headers["x-should-retry"] = "false"
    response.lab_error = message
    return response


@types.coroutine
def let_others_catch_up() -> Generator[None, None, None]:
    """Requests that arrive together take each stage in a row, which suits the CPU's caches."""
    yield  # as `asyncio.sleep(0)` does, with less around it
