"""Responses from a real provider, passed through as they arrive."""

from collections.abc import AsyncGenerator, Mapping, Sequence

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from lab.billing import prices
from lab.dialects import vendors
from lab.dialects.wire import HttpResponse
from lab.errors import LabError, ScriptError, unknown
from lab.plumbing import limits, network
from lab.plumbing.network import Endpoint
from lab.provider import environment
from lab.provider.source import HttpRequest, LiveResponse, Source
from lab.redaction.credentials import Secrets

# These describe one connection, or an encoding that was already undone.
_NOT_PASSED = {"host", "connection", "keep-alive", "transfer-encoding", "upgrade", "expect", "te"}
_NOT_PASSED |= {"content-length", "content-encoding", "accept-encoding", "date", "server"}
# A client that followed a redirect would leave the recording, and take its key along.
_NOT_PASSED |= {"location"}
_NOT_PASSED |= {"proxy-authorization", "proxy-connection"}


def upstreams(flags: Sequence[str]) -> dict[str, Endpoint]:
    """Reads `[DIALECT=]URL`. A bare URL is for OpenAI's dialects only."""
    found: dict[str, Endpoint] = {}
    for flag in sorted(flags, key=lambda flag: "=" in flag.partition("://")[0]):
        name, named, address = flag.partition("=")
        if not named or "://" in name:
            name, address = "", flag
        if name and name not in vendors.BY_UPSTREAM:
            raise LabError(f"--upstream: {unknown('dialect', name, vendors.BY_UPSTREAM)}")
        url = network.http_url(address)
        if url is None:
            raise LabError("--upstream needs a URL, such as https://api.openai.com/v1")
        found |= dict.fromkeys([name] if name else vendors.OPENAI.upstreams, Endpoint(url))
    return found


class Proxied(Source):
    takes_any_path = is_live = True

    def __init__(self, flags: Sequence[str], keys: Mapping[str, str] | None = None) -> None:
        """`keys` are the user's own, if the variables no longer hold them."""
        self._keys = environment.real_keys() if keys is None else keys
        self.endpoints = upstreams(flags)
        prices.load()

    def teach(self, secrets: Secrets) -> None:
        for key in self._keys.values():
            secrets.add(key)
        for endpoint in self.endpoints.values():
            endpoint.teach(secrets)

    async def respond(self, request: HttpRequest) -> HttpResponse | LiveResponse:
        vendor = vendors.upstream_of(request.route, self.endpoints)
        base = self.endpoints.get(vendor)
        if base is None:
            raise ScriptError(
                "lab_no_upstream",
                f"no upstream for the {vendor} dialect, so the request was not sent. "
                f"Add --upstream {vendor}=URL.",
            )
        passed = {k.lower(): v for k, v in request.headers.items() if k.lower() not in _NOT_PASSED}
        host = prices.host_at(str(base.url)) or vendors.BY_UPSTREAM[vendor].cloud.lower()
        response = HttpResponse(0, {}, [], host=host)
        feed = _forward(vendor, base, request, vendors.authorized(passed, self._keys), response)
        try:
            await anext(feed)
        except network.CANNOT_CONNECT as error:
            message = f"cannot reach {base.failure(error)}"
            raise ScriptError("lab_upstream_unreachable", message, 502) from None
        except aiohttp.ClientError as error:
            if cause := network.undecodable(error):
                raise ScriptError("lab_upstream_unreadable", f"the reply: {cause}", 502) from None
            return HttpResponse(0, {}, [], "disconnect")
        if response.status == 200:
            return LiveResponse(response, feed)
        # An error is taken whole, since a client may retry without reading it.
        response.chunks = [chunk async for chunk in feed]
        return response


async def _forward(
    vendor: str,
    base: Endpoint,
    request: HttpRequest,
    headers: dict[str, str],
    response: HttpResponse,
) -> AsyncGenerator[bytes, None]:
    """Sends the request upstream. Yields b"" when the headers have arrived, then each chunk."""
    route = request.route
    path = vendors.upstream_path(vendor, base.url.raw_path, route.path)
    query = "&".join(filter(None, [base.url.raw_query_string, route.query]))
    url = URL(f"{base.url.origin()}{path}{'?' if query else ''}{query}", encoded=True)
    async with (
        network.session() as session,
        session.request(
            request.method,
            url,
            headers=base.headers(headers),
            data=request.data or None,
            proxy=base.proxy,
            allow_redirects=False,
        ) as upstream,
    ):
        response.status = upstream.status
        response.headers = {
            name.lower(): value
            for name, value in upstream.headers.items()
            if name.lower() not in _NOT_PASSED
        }
        yield b""
        size = 0
        try:
            async for chunk in upstream.content.iter_any():
                if (size := size + len(chunk)) > limits.BODY_BYTES:
                    response.end, response.lab_error = "abort", network.REPLY_TOO_LARGE
                    return
                yield chunk
        except (aiohttp.ClientError, HttpProcessingError) as error:
            response.end, response.lab_error = "abort", network.undecodable(error)
