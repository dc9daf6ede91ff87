"""What the request handler asks of a source of responses."""

from collections.abc import AsyncGenerator, Mapping

from msgspec import Struct

from lab.dialects.wire import ApiError, Dialect, HttpResponse, Route


class HttpRequest(Struct):
    method: str
    route: Route
    data: bytes
    headers: Mapping[str, str]


class LiveResponse(Struct):
    """A response whose body is still arriving. `feed` sets `response.end` if it breaks."""

    response: HttpResponse
    feed: AsyncGenerator[bytes, None]


class Source:
    """A script, a recording or an upstream."""

    async def respond(self, request: HttpRequest) -> HttpResponse | LiveResponse:
        """Raises ScriptError where it has no answer."""
        raise NotImplementedError

    def problems(self) -> list[str]:
        """What should have been asked for and was not, once all requests have come."""
        return []


def lab_error(dialect: Dialect, code: str, message: str, status: int = 400) -> HttpResponse:
    """The lab's own error, in the vendor's envelope."""
    message = message.encode(errors="replace").decode()
    response = dialect.render_error(ApiError(f"looplab: {message}", code=code, status=status))
    response.headers["x-should-retry"] = "false"
    response.lab_error = message
    return response
