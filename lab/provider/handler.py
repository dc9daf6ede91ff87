"""The one request handler, whatever the source of the response."""

import asyncio
import contextlib
import functools
import logging

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError
from msgspec.structs import replace
from multidict import CIMultiDict

from lab.dialects import routes
from lab.dialects.wire import ApiError, Dialect, HttpResponse, InvalidRequest
from lab.errors import ScriptError, clip
from lab.plumbing import limits, network
from lab.provider import tool_reports
from lab.provider.scope import Scope
from lab.provider.source import HttpRequest, LiveResponse, lab_error, let_others_catch_up
from lab.redaction import credentials
from lab.trace.format.events import McpCall

_LOG = logging.getLogger("lab")


async def handle(scope: Scope, path: str, http: web.BaseRequest) -> web.StreamResponse:
    """Answers a request for `path` under the scope's root."""
    headers, recorder = http.headers, scope.recorder
    if http.method in ("OPTIONS", "HEAD") or headers.get("upgrade", "").lower() == "websocket":
        return _only_plain_http(http)
    if path.startswith(tool_reports.ROUTE):
        return await _handle_tool_report(scope, path, http)
    before = routes.before_mcp(path) if routes.MCP in path else None
    if before is not None and (scope.has_tools or not scope.router.takes_whole_path(before)):
        return await _handle_mcp(scope, before, http)
    prefix, route = scope.router.resolve(http.method, path, http.rel_url.raw_query_string, headers)
    takes_whole_path = scope.router.takes_whole_path(prefix)
    if prefix and takes_whole_path:
        prefix, route = "", replace(route, path=path)
    elif prefix and scope.router.is_gateways(prefix, route):
        recorder.warn(f"/{clip(prefix)} names no script, so it is taken for a gateway's prefix")
        prefix = ""
    request = HttpRequest(http.method, route, b"", headers)
    credentials.in_force.set(functools.partial(recorder.secrets_with, request))
    try:
        request.data = await read_body(http)
        if not (route.is_known or takes_whole_path):
            return await _decline(scope, http, _no_route(http, path, route.dialect))
        source, run_id = scope.admit(prefix)
    except InvalidRequest as invalid:
        response = replace(route.dialect.render_error(invalid.error), warnings=(str(invalid),))
        if takes_whole_path:  # a recording would lack this request
            response.lab_error, response.warnings = str(invalid), ()
        return await _decline(scope, http, response)
    except ScriptError as error:
        return await _decline(scope, http, lab_error(route.dialect, error.code, str(error)))

    seq = recorder.request(request, run_id) if recorder.is_recording else -1
    response, is_live, relayed = HttpResponse(0, {}, [], "hang"), False, None
    scope.unanswered[id(request)] = http.transport
    try:
        given = await source.respond(request)
        if isinstance(given, LiveResponse):
            response, is_live = given.response, True
            relayed = await _relay(http, route.dialect, given)
        else:
            response = given
    except ScriptError as error:
        response = lab_error(route.dialect, error.code, str(error), error.status)
    except Exception as error:  # no test may pass on a request that the lab could not handle
        _LOG.exception("looplab failed on a request")
        cause = f"the lab itself failed: {type(error).__name__}"
        response = lab_error(route.dialect, "lab_internal_error", cause, 500)
    finally:
        # Recorded before the client has the end of it, so that a test never races the recorder.
        if recorder.is_recording:
            recorder.response(request, run_id, seq, response, is_live)
        if response.notes or response.warnings or response.lab_error:
            recorder.note(response)
        del scope.unanswered[id(request)]
    if relayed is None:
        if response.end == "complete":
            await let_others_catch_up()
            return await _send(http, response)
        return await _hold_open(scope, http, response)
    stream, last_chunk = relayed
    with contextlib.suppress(ConnectionError):
        await stream.write(last_chunk)
    return await _finish(http, stream, response)


async def _handle_mcp(scope: Scope, prefix: str, http: web.BaseRequest) -> web.StreamResponse:
    if http.method != "POST":  # there is no stream to listen to, and no session to end
        return web.Response(status=405, headers={"allow": "POST"})
    origin = network.http_url(http.headers.get("origin", "http://localhost"))
    if not (origin and network.is_this_machine(origin.host or "")):
        return web.Response(status=403)  # MCP demands this, against pages of other sites
    scope.recorder.redactor.secrets.learn_headers(http.headers.items())
    try:
        data = await read_body(http)
        source, run_id = scope.admit(prefix)
        if source.tools is None:
            raise ScriptError("lab_no_tools", "an MCP client came, but the script has no `tools`")
    except (InvalidRequest, ScriptError) as error:
        scope.recorder.fail(str(error))
        return web.Response(
            status=400, text=scope.recorder.redactor.secrets.mask(f"looplab: {error}")
        )
    calls: list[McpCall] = []
    response = source.tools.respond(data, http.headers, calls.append)
    for call in calls:
        scope.recorder.add(call, run_id)
    if not (calls or source.has_only_tools):
        scope.handshakes += 1
    return await _hold_open(scope, http, response)


async def _handle_tool_report(scope: Scope, path: str, http: web.BaseRequest) -> web.StreamResponse:
    reports, recorder = scope.tool_reports, scope.recorder
    if reports is None or path != reports.path:
        return await _send(
            http, tool_reports.answer(410, "looplab: this LAB_TOOL_URL is another run's")
        )
    try:
        if http.method != "POST":
            raise ValueError(f"a tool must POST its report, and not {http.method} it")
        data = await read_body(http, limits.TOOL_REPORT_BYTES)
        response = reports.respond(data, functools.partial(recorder.add, run_id="r0"))
    except (InvalidRequest, ValueError) as error:
        cause = recorder.redactor.secrets.mask(f"LAB_TOOL_URL: {error}")
        recorder.fail(cause)
        status = error.error.status if isinstance(error, InvalidRequest) else 400
        response = tool_reports.answer(status, f"looplab: {cause}")
    return await _hold_open(scope, http, response)


async def _hold_open(
    scope: Scope, http: web.BaseRequest, response: HttpResponse
) -> web.StreamResponse:
    """Sends a response that may never end, in such a way that the end of the scope cuts it off."""
    scope.unanswered[id(http)] = http.transport
    try:
        return await _send(http, response)
    finally:
        del scope.unanswered[id(http)]


def _only_plain_http(http: web.BaseRequest) -> web.Response:
    """Clients probe with these, and fall back when they are declined."""
    return web.Response(status=426 if http.method == "GET" else 204)


def _no_route(http: web.BaseRequest, path: str, dialect: Dialect) -> HttpResponse:
    message = f"nothing is served at {http.method} {clip(path)}. Is the base URL right?"
    response = lab_error(dialect, "lab_unknown_route", message, 404)
    if http.method != "POST":  # a client's check that the server is up is no mistake
        response.lab_error = ""
    return response


async def _decline(
    scope: Scope, http: web.BaseRequest, response: HttpResponse
) -> web.StreamResponse:
    """Answers a request that reached no source, and is in no trace."""
    scope.recorder.note(response)
    return await _send(http, response)


def _too_large(limit: int) -> InvalidRequest:
    cause = f"The request body is over the lab's limit of {limit // limits.MIB} MiB."
    return InvalidRequest(ApiError(cause, code="request_too_large", status=413))


async def read_body(request: web.BaseRequest, limit: int = 0) -> bytes:
    """The request's body, decompressed. Raises InvalidRequest."""
    content, limit = request.content, limit or limits.BODY_BYTES
    if not content.is_eof():
        if (request.content_length or 0) > limit:
            raise _too_large(limit)
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    chunks, size = [], 0
    try:
        while not content.at_eof() and size <= limit:
            chunks.append(content.read_nowait() or await content.readany())
            size += len(chunks[-1])
    except (web.RequestPayloadError, HttpProcessingError) as error:
        cause = network.undecodable(error) or "its framing is broken"
        raise InvalidRequest(ApiError(f"The request body cannot be read: {cause}.")) from None
    if size > limit:
        raise _too_large(limit)
    return b"".join(chunks)


class _WholeResponse(web.StreamResponse):
    """The usual reply. Building it as aiohttp does is a tenth of the work on a small request."""

    keep_alive = True

    def __init__(self, response: HttpResponse) -> None:
        super().__init__()
        self._whole = response

    async def prepare(self, request: web.BaseRequest) -> None:
        body = b"".join(self._whole.chunks)
        headers = CIMultiDict(self._whole.headers)
        headers["content-length"] = str(len(body))
        await request.writer.write_headers("HTTP/1.1 200 OK", headers)
        await request.writer.write_eof(body)

    async def write_eof(self, data: bytes = b"") -> None:
        """Nothing is left to write."""


async def _send(http: web.BaseRequest, response: HttpResponse) -> web.StreamResponse:
    if response.first_delay:
        await asyncio.sleep(response.first_delay)
    if response.end == "complete" and not response.delay:
        if response.status == 200 and http.version == HttpVersion11 and http.keep_alive:
            return _WholeResponse(response)
        body = b"".join(response.chunks)
        return web.Response(status=response.status, headers=response.headers, body=body)
    stream = web.StreamResponse(status=response.status or 200, headers=response.headers)
    if response.status:
        with contextlib.suppress(ConnectionError):
            await stream.prepare(http)
            for chunk in response.chunks:
                await stream.write(chunk)
                await asyncio.sleep(response.delay)
    return await _finish(http, stream, response)


async def _relay(
    http: web.BaseRequest, dialect: Dialect, live: LiveResponse
) -> tuple[web.StreamResponse, bytes]:
    """Passes on all but the chunk that ends a stream, on which a client would go ahead at once."""
    response = live.response
    stream = web.StreamResponse(status=response.status, headers=response.headers)
    framing = routes.framing_of(response.headers.get("content-type", ""))
    frame = b""
    response.end = "stall"  # it stays so if the client leaves first
    async with contextlib.aclosing(live.feed):
        with contextlib.suppress(ConnectionError):
            await stream.prepare(http)
            async for chunk in live.feed:
                response.chunks.append(chunk)
                if framing and dialect.is_last_frame:
                    frame = framing.split(frame + chunk)[-1]
                    if dialect.is_last_frame(frame):
                        response.end = "complete"
                        return stream, chunk
                await stream.write(chunk)
            response.end = "complete" if response.end == "stall" else response.end
    return stream, b""


async def _finish(
    http: web.BaseRequest, stream: web.StreamResponse, response: HttpResponse
) -> web.StreamResponse:
    if response.end != "complete" and http.transport:
        if response.end in ("abort", "disconnect"):
            http.transport.close()
        await asyncio.Future()  # cancelled when the connection goes
    return stream
