"""Responses from a real provider, passed through as they arrive."""

from collections.abc import AsyncGenerator, Sequence
from urllib.parse import urlsplit

import aiohttp
from yarl import URL

from lab import limits
from lab.dialects import vendors
from lab.dialects.wire import HttpResponse
from lab.errors import LabError, ScriptError, unknown
from lab.provider.source import HttpRequest, LiveResponse, Source

# These describe one connection, or an encoding that was already undone.
_NOT_PASSED = {"host", "connection", "keep-alive", "transfer-encoding", "upgrade", "expect", "te"}
_NOT_PASSED |= {"content-length", "content-encoding", "accept-encoding", "date", "server"}
# A client that followed a redirect would leave the recording, and take its key along.
_NOT_PASSED |= {"location"}


def upstreams(flags: Sequence[str]) -> dict[str, URL]:
    """Reads `[DIALECT=]URL`. A bare URL is for OpenAI's dialects only."""
    found: dict[str, URL] = {}
    for flag in sorted(flags, key=lambda flag: "=" in flag.partition("://")[0]):
        name, named, address = flag.partition("=")
        if not named or "://" in name:
            name, address = "", flag
        if name and name not in vendors.BY_UPSTREAM:
            raise LabError(f"--upstream: {unknown('dialect', name, vendors.BY_UPSTREAM)}")
        try:
            parts = urlsplit(address)
            url = URL(address) if parts.scheme in ("http", "https") and parts.hostname else None
        except ValueError:
            url = None
        if url is None:
            raise LabError("--upstream needs a URL, such as https://api.openai.com/v1")
        found |= dict.fromkeys([name] if name else vendors.OPENAI.upstreams, url)
    return found


class Proxied(Source):
    def __init__(self, upstreams: dict[str, URL]) -> None:
        self._upstreams = upstreams

    async def respond(self, request: HttpRequest) -> HttpResponse | LiveResponse:
        vendor = request.route.vendor
        base = self._upstreams.get(vendor)
        if base is None:
            raise ScriptError(
                "lab_no_upstream",
                f"no upstream for the {vendor} dialect, so the request was not sent. "
                f"Add --upstream {vendor}=URL.",
            )
        response = HttpResponse(0, {}, [])
        feed = _forward(base, request, response)
        try:
            await anext(feed)
        except aiohttp.ClientConnectorError as error:
            message = f"cannot reach {base.origin().with_user(None)}: {error.strerror or error}"
            raise ScriptError("lab_upstream_unreachable", message, 502) from None
        except aiohttp.ClientError:
            return HttpResponse(0, {}, [], "disconnect")
        if response.status == 200:
            return LiveResponse(response, feed)
        # An error is taken whole, since a client may retry without reading it.
        response.chunks = [chunk async for chunk in feed]
        return response


async def _forward(
    base: URL, request: HttpRequest, response: HttpResponse
) -> AsyncGenerator[bytes, None]:
    """Sends the request upstream. Yields b"" when the headers have arrived, then each chunk."""
    route = request.route
    path = vendors.upstream_path(route.vendor, base.path, route.path)
    url = base.with_path(path, keep_query=True).update_query(route.query)
    headers = {k: v for k, v in request.headers.items() if k.lower() not in _NOT_PASSED}
    timeout = aiohttp.ClientTimeout(total=None)  # how long to wait is the client's decision
    async with (
        aiohttp.ClientSession(timeout=timeout, trust_env=True) as session,
        session.request(
            request.method, url, headers=headers, data=request.data or None, allow_redirects=False
        ) as upstream,
    ):
        response.status = upstream.status
        response.headers = {
            name.lower(): value
            for name, value in upstream.headers.items()
            if name.lower() not in _NOT_PASSED
        }
        yield b""
        try:
            async for chunk in upstream.content.iter_any():
                yield chunk
                if upstream.content.total_bytes > limits.BODY_BYTES:
                    response.end = "abort"
                    return
        except aiohttp.ClientError:
            response.end = "abort"
