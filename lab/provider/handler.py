"""The one request handler, whatever the source of the answer."""

import asyncio
import contextlib

from aiohttp import HttpVersion11, web

from lab import limits
from lab.dialects import BY_PATH, DIALECTS, sse
from lab.dialects.wire import ApiError, Dialect
from lab.errors import ScriptError, clip
from lab.provider.site import Site
from lab.provider.source import Incoming, Live
from lab.trace import answers
from lab.trace.answers import Answer

_TOO_LARGE = ApiError(
    f"The request body is over the lab's limit of {limits.BODY_BYTES // limits.MIB} MiB.",
    code="request_too_large",
    status=413,
)
_SMALL = 64 * 1024


class _InOneWrite(web.StreamResponse):
    """The usual reply. Building it as aiohttp does took a seventh of a small request's time."""

    def __init__(self, headers: dict[str, str], body: bytes) -> None:
        super().__init__()
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        self._data = f"HTTP/1.1 200 OK\r\n{lines}content-length: {len(body)}\r\n".encode()
        self._payload = body

    async def prepare(self, request: web.BaseRequest) -> None:
        self._keep_alive = request.keep_alive
        closing = b"\r\n" if self._keep_alive else b"connection: close\r\n\r\n"
        if request.transport:
            request.transport.write(self._data + closing + self._payload)

    async def write_eof(self, data: bytes = b"") -> None:
        """Nothing is left to write."""


async def handle(site: Site, request: web.BaseRequest) -> web.StreamResponse:
    prefix, found, path = request.path.rpartition("/v1/")
    dialect = BY_PATH.get(path) or _dialect_of(request, path)
    if not found:
        if request.path == "/health":
            return web.json_response({"status": "ok"})
        return await _refuse(site, request, _no_route(request, dialect))
    data = await _body(request)
    if data is None:
        answer = answers.refusal(dialect, _TOO_LARGE)
        answer.warnings = (_TOO_LARGE.message,)
        return await _refuse(site, request, answer)
    try:
        source, run_id = site.scope(prefix.strip("/"))
    except ScriptError as error:
        return await _refuse(site, request, answers.lab_error(dialect, error.code, str(error)))

    incoming = Incoming(request.method, path, dialect, data, request.headers, request.query_string)
    log = site.log
    seq = log.request(incoming, run_id) if log.is_recording else -1
    answer, live, relayed = Answer(0, {}, [], "hang"), False, None
    try:
        given = await source.answer(incoming)
        if isinstance(given, Live):
            answer, live = given.answer, True
            relayed = await _relay(request, given)
        else:
            answer = given
    finally:
        # Logged before the client has the end of it, so that a test never races the log.
        if log.is_recording:
            log.response(incoming, run_id, seq, answer, live)
        if answer.warnings or answer.lab_error:
            log.note(answer)
    if relayed is not None:
        response, last_chunk = relayed
        with contextlib.suppress(ConnectionError):
            await response.write(last_chunk)
        return await _finish(request, response, answer)
    return await _send(request, answer)


def _dialect_of(request: web.BaseRequest, path: str) -> Dialect:
    if path.startswith("messages") or "anthropic-version" in request.headers:
        return DIALECTS["messages"]
    return DIALECTS["responses" if path.startswith("responses") else "chat"]


def _no_route(request: web.BaseRequest, dialect: Dialect) -> Answer:
    message = (
        f"nothing is served at {request.method} {clip(request.path)}. End the base URL in /v1."
    )
    answer = answers.lab_error(dialect, "lab_unknown_route", message, 404)
    if request.method != "POST":  # a client's check that the server is up is no mistake
        answer.lab_error = ""
    return answer


async def _refuse(site: Site, request: web.BaseRequest, answer: Answer) -> web.StreamResponse:
    site.log.note(answer)
    return await _send(request, answer)


async def _body(request: web.BaseRequest) -> bytes | None:
    """None if it is over the limit."""
    content = request.content
    if not content.is_eof():
        if (request.content_length or 0) > limits.BODY_BYTES:
            return None
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    chunks, size = [], 0
    try:
        while not content.at_eof() and size <= limits.BODY_BYTES:
            chunks.append(await content.readany())
            size += len(chunks[-1])
    except web.RequestPayloadError:
        return b""  # a broken encoding, which the dialect then refuses as not JSON
    return b"".join(chunks) if size <= limits.BODY_BYTES else None


async def _send(request: web.BaseRequest, answer: Answer) -> web.StreamResponse:
    if answer.first_delay:
        await asyncio.sleep(answer.first_delay)
    if answer.end == "complete" and not answer.delay:
        body = b"".join(answer.chunks)
        if (
            answer.status == 200
            and len(body) < _SMALL
            and request.method == "POST"
            and request.version == HttpVersion11
        ):
            return _InOneWrite(answer.headers, body)
        return web.Response(status=answer.status, headers=answer.headers, body=body)
    response = web.StreamResponse(status=answer.status or 200, headers=answer.headers)
    if answer.status:
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            for chunk in answer.chunks:
                await response.write(chunk)
                await asyncio.sleep(answer.delay)
    return await _finish(request, response, answer)


async def _relay(request: web.BaseRequest, live: Live) -> tuple[web.StreamResponse, bytes]:
    """Passes on all but the chunk that ends a stream, on which a client would go ahead at once."""
    answer = live.answer
    response = web.StreamResponse(status=answer.status, headers=answer.headers)
    is_stream = answer.headers.get("content-type", "").startswith(answers.EVENT_STREAM)
    frame = ""
    answer.end = "stall"  # it stays so if the client leaves first
    async with contextlib.aclosing(live.feed):
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            async for chunk in live.feed:
                answer.chunks.append(chunk)
                frame = sse.split(frame + chunk.decode("latin-1"))[-1] if is_stream else ""
                if sse.is_last(frame):
                    answer.end = "complete"
                    return response, chunk
                await response.write(chunk)
            answer.end = "complete" if answer.end == "stall" else answer.end
    return response, b""


async def _finish(
    request: web.BaseRequest, response: web.StreamResponse, answer: Answer
) -> web.StreamResponse:
    if answer.end != "complete" and request.transport:
        if answer.end in ("abort", "disconnect"):
            request.transport.close()
        await asyncio.Future()  # cancelled when the connection goes
    return response
