"""The HTTP server, on a thread of its own so that sync and async callers are served alike."""

import asyncio
import concurrent.futures
import functools
import importlib.util
import logging
import os
import re
import socket
import threading
from collections.abc import Awaitable, Callable
from typing import Self

from aiohttp import web
from aiohttp.http import HttpProcessingError

from lab.dialects import routes, vendors
from lab.dialects.routes import VERSION
from lab.errors import LabError, clip
from lab.plumbing import limits
from lab.provider.handler import handle
from lab.provider.scope import Scope, Tracing
from lab.provider.source import lab_error

SCOPES = "/_lab/scopes/"  # a named scope is served under this
_BACKLOG = 2048
_READ_BUFFER = 1024 * 1024


def _without_the_request(record: logging.LogRecord) -> bool:
    """aiohttp's error for a malformed request quotes it, with any key in it."""
    unreadable = (HttpProcessingError, web.RequestPayloadError)
    if record.exc_info and isinstance(record.exc_info[1], unreadable):
        record.msg = f"looplab: a request was not valid HTTP ({type(record.exc_info[1]).__name__})"
        if re.search(r"PRI(/Upgrade| \* HTTP/2)", str(record.exc_info[1])):
            record.msg = f"looplab: a client began to speak HTTP/2. {vendors.HTTP_2}"
        elif twice := re.search(r"Duplicate '([\w-]+)' header", str(record.exc_info[1])):
            record.msg = f"looplab: a request was refused, as it has the header {twice[1]} twice"
        record.args, record.exc_info = (), None
    return True


_LOG = logging.getLogger("lab.server")
_LOG.addFilter(_without_the_request)


def _new_loop() -> asyncio.AbstractEventLoop:
    if importlib.util.find_spec("uvloop") is None:
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


class Server:
    """A table of scopes behind one port. It listens once it is made, and answers once entered."""

    def __init__(self, host: str = "127.0.0.1", port: int = 0) -> None:
        self._scopes: dict[str, Scope] = {"": Scope(tracing=Tracing(max_requests=None))}
        # Says which scope, if any, answers for a name that is not in the table.
        self.stand_in: Callable[[str], Scope | None] = lambda name: None
        self.control: Callable[[str, web.BaseRequest], Awaitable[web.Response]] | None = None
        self.host = host
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            advice = "--port 0 picks a free port."
            raise LabError(f"cannot listen on {host}:{port}: {cause}. {advice}") from None
        self.port: int = listener.getsockname()[1]
        self.root = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        self.base_url = f"{self.root}{VERSION}"
        self._loop = _new_loop()
        self._stopping = asyncio.Event()
        self._started: concurrent.futures.Future[web.Server] = concurrent.futures.Future()
        self._thread = threading.Thread(target=self._run, args=(listener,), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        self._http = self._started.result()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()

    def open(self, scope: Scope, name: str = "") -> Scope:
        """Serves the scope under that name, or at the root, in place of any earlier one."""
        scope.root = self.root + (SCOPES + name if name else "")
        scope.hang_up = functools.partial(self._hang_up_on, scope)
        self._scopes[name] = scope
        return scope

    def serve_at_root(self, scope: Scope) -> None:
        """Serves a named scope at the root too."""
        self._scopes[""] = scope

    def remove(self, name: str) -> None:
        del self._scopes[name]

    def _hang_up_on(self, scope: Scope) -> None:
        """Ends the scope's open requests, and returns when they are recorded."""
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._hang_up([scope]), self._loop).result()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        name, path = "", request.rel_url.raw_path
        if path.startswith(SCOPES):
            name, slash, rest = path.removeprefix(SCOPES).partition("/")
            path = slash + rest
            if self.control and not path:
                return await self.control(name, request)
        if path == "/health":
            return web.json_response({"status": "ok"})
        scope = self._scopes.get(name) or self.stand_in(name)
        if scope is None:
            cause = f"the scope {clip(name)!r} has ended, or never began"
            cause += "" if path else ". The control API needs `lab serve --control`."
            ended = lab_error(routes.stored("", path).dialect, "lab_unknown_scope", cause, 410)
            return web.Response(status=410, headers=ended.headers, body=ended.chunks[0])
        return await handle(scope, path, request)

    def _run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        # aiohttp's low-level server: one handler needs no router, and the router costs time.
        http = web.Server(
            self._handle,
            handler_cancellation=True,
            access_log=None,
            read_bufsize=_READ_BUFFER,
            max_line_size=limits.HEADER_BYTES,
            max_field_size=limits.HEADER_BYTES,
            logger=_LOG,
        )
        server = await self._loop.create_server(http, sock=listener, backlog=_BACKLOG)
        self._started.set_result(http)
        await self._stopping.wait()
        server.close()
        for connection in self._http.connections:
            if connection.transport:
                connection.transport.abort()
        await self._hang_up(list(self._scopes.values()))

    async def _hang_up(self, scopes: list[Scope]) -> None:
        for scope in scopes:
            for transport in list(scope.unanswered.values()):
                if transport:
                    transport.abort()
        for _ in range(500):
            await asyncio.sleep(0)
            if not any(scope.unanswered for scope in scopes):
                return
