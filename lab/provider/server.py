"""The HTTP server, on a thread of its own so that sync and async callers are served alike."""

import asyncio
import concurrent.futures
import importlib.util
import os
import socket
import threading
from collections.abc import Awaitable
from typing import Self

from aiohttp import web

from lab.dialects.routes import VERSION
from lab.errors import LabError
from lab.provider.handler import handle
from lab.provider.scope import Scope, Tracing

_BACKLOG = 2048
_READ_BUFFER = 1024 * 1024


def _new_loop() -> asyncio.AbstractEventLoop:
    if importlib.util.find_spec("uvloop") is None:
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


class Server:
    """A table of scopes behind one port. It listens once it is made, and answers once entered."""

    def __init__(self, host: str = "127.0.0.1", port: int = 0) -> None:
        self._scopes: dict[str, Scope] = {"": Scope(tracing=Tracing(max_requests=None))}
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

    def open(self, scope: Scope) -> Scope:
        """Serves the scope from now on, in place of any earlier one."""
        scope.root, scope.hang_up = self.root, self._hang_up_and_wait
        self._scopes[""] = scope
        return scope

    def _hang_up_and_wait(self) -> None:
        """Ends every open connection, and returns when their handlers have."""
        asyncio.run_coroutine_threadsafe(self._hang_up(), self._loop).result()

    def _handle(self, request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
        return handle(self._scopes[""], request)

    def _run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        # aiohttp's low-level server: one handler needs no router, and the router costs time.
        http = web.Server(
            self._handle, handler_cancellation=True, access_log=None, read_bufsize=_READ_BUFFER
        )
        server = await self._loop.create_server(http, sock=listener, backlog=_BACKLOG)
        self._started.set_result(http)
        await self._stopping.wait()
        server.close()
        await self._hang_up()

    async def _hang_up(self) -> None:
        for connection in self._http.connections:
            if connection.transport:
                connection.transport.abort()
        for _ in range(500):
            await asyncio.sleep(0)
            if not self._http.connections and not any(
                each.unanswered for each in self._scopes.values()
            ):
                return
