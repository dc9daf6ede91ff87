"""One MCP server, through the official SDK: starting it, listing its tools, and single requests."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, ClassVar, Literal

import httpx2
import mcp
from mcp import types
from mcp.client.extension import ClientExtension, ResultClaim
from mcp.client.streamable_http import streamable_http_client
from pydantic import ConfigDict

from lab.dialects.vendors import KEY_VARIABLES
from lab.errors import LabError, clip
from lab.harness.mcp.servers import McpServer
from lab.plumbing import limits, network, process
from lab.plumbing.jsontext import Object

_SECONDS_TO_START = 60
_MOST_PAGES = 10_000
Asker = Callable[[Object], Awaitable[Object]]


class _AnyResult(types.Result):
    model_config = ConfigDict(extra="allow")


class _Handle(_AnyResult):
    result_type: Literal["task"]
    task_id: str


class _TaskRequest(types.Request[dict[str, Any], str]):
    name_param: ClassVar[str | None] = "taskId"


class _Tasks(ClientExtension):
    """Declares the Tasks extension. A handle goes to the journal, so the SDK never polls it."""

    identifier = "io.modelcontextprotocol/tasks"

    def claims(self) -> Sequence[ResultClaim[Any]]:
        async def resolve(*_: object) -> types.CallToolResult:
            raise NotImplementedError

        return [ResultClaim(result_type="task", model=_Handle, resolve=resolve)]


def cause_of(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return "it timed out"
    return clip(str(error) or type(error).__name__, 2000)


def _as_json(model: Any) -> Object:
    dumped: Object = model.model_dump(by_alias=True, mode="json", exclude_none=True)
    return dumped


class Connection:
    """The SDK's client lives in a task of its own, since a network error cancels that task."""

    def __init__(self, server: McpServer) -> None:
        self.server = server
        self.tools: dict[str, Object] = {}
        self._client: mcp.Client | None = None
        self._holder: asyncio.Task[None] | None = None
        self._ask: Asker | None = None

    async def open(self, cancel: asyncio.Event | None = None) -> None:
        """Starts the server, unless it is up. Raises LabError."""
        if self._client:
            return
        await self.close()
        ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._holder = holder = asyncio.create_task(self._hold(ready))
        cancel = cancel or asyncio.Event()
        watch = asyncio.create_task(cancel.wait())
        waits: list[asyncio.Future[Any]] = [ready, holder, watch]
        try:
            await asyncio.wait(waits, timeout=_SECONDS_TO_START, return_when="FIRST_COMPLETED")
        finally:
            watch.cancel()
        if not ready.done():
            error = holder.exception() if holder.done() else None
            cause = "it was cancelled" if cancel.is_set() else cause_of(error or TimeoutError())
            raise LabError(f"the MCP server {self.server.name} did not start: {cause}")

    def forget(self) -> None:
        """After a lost connection, so that the next request starts the server again."""
        self._client = None

    async def close(self) -> None:
        holder, self._holder, self._client = self._holder, None, None
        if holder:
            holder.cancel()
            await asyncio.gather(holder, return_exceptions=True)

    async def _hold(self, ready: asyncio.Future[None]) -> None:
        client = mcp.Client(
            self._transport(),
            extensions=[_Tasks()],
            elicitation_callback=self._elicit,
            validate_tool_results=False,  # the tool has run, whatever its result looks like
        )
        async with client:
            self.tools = await self._list(client)
            self._client = client
            ready.set_result(None)
            # Leaving the block without an error lets the SDK end a session or a process in order.
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Future()
            self.forget()

    @contextlib.asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        server = self.server
        if server.command:
            inherited = {k: v for k, v in os.environ.items() if k not in KEY_VARIABLES}
            program, *arguments = map(str, server.command)
            mark = process.new_mark()
            start = mcp.StdioServerParameters(
                command=program, args=arguments, env=inherited | dict(server.env) | {mark: "1"}
            )
            try:
                async with mcp.stdio_client(start, sys.__stderr__ or sys.stderr) as streams:
                    yield streams
            finally:
                process.end_marked(mark)
            return
        url = network.http_url(server.url)
        assert url
        proxy = network.Endpoint(url).proxy
        http = httpx2.AsyncClient(
            headers=dict(server.headers),
            timeout=None,
            trust_env=False,
            proxy=str(proxy) if proxy else None,
        )
        transport = streamable_http_client(
            server.url,
            http_client=http,
            max_sse_event_size=limits.BODY_BYTES,
            keep_open_on_network_error=True,
        )
        async with http, transport as streams:
            yield streams

    async def _list(self, client: mcp.Client) -> dict[str, Object]:
        tools: dict[str, Object] = {}
        cursors: list[str | None] = [None]
        while client.server_capabilities.tools is not None:
            page = await client.list_tools(cursor=cursors[-1])
            tools |= {tool.name: _as_json(tool) for tool in page.tools}
            if page.next_cursor is None:
                break
            if page.next_cursor in cursors or len(cursors) > _MOST_PAGES:
                raise LabError("its list of tools has no end")
            cursors.append(page.next_cursor)
        return tools

    async def _elicit(
        self, context: object, params: types.ElicitRequestParams
    ) -> types.ElicitResult:
        """In the older era a question is a request of its own, while the call is open."""
        answer = await self._ask(_as_json(params)) if self._ask else {"action": "cancel"}
        return types.ElicitResult.model_validate(answer)

    async def call(
        self,
        name: str,
        arguments: Object,
        answers: dict[str, Object],
        state: str | None,
        report: Callable[[str], None],
        ask: Asker,
    ) -> Object:
        """One `tools/call`. It gives a result, a question or a task."""

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            report(message or f"{progress:g}" + (f" of {total:g}" if total else ""))

        assert self._client
        responses: types.InputResponses = {
            key: types.ElicitResult.model_validate(each) for key, each in answers.items()
        }
        self._ask = ask
        try:
            result = await self._client.session.call_tool(
                name,
                arguments,
                progress_callback=on_progress,
                input_responses=responses or None,
                request_state=state,
                allow_input_required=True,
                allow_claimed=True,
            )
        finally:
            self._ask = None
        return _as_json(result)

    async def about_task(self, method: str, task_id: str, **more: object) -> Object:
        await self.open()
        assert self._client
        request = _TaskRequest(method=f"tasks/{method}", params={"taskId": task_id, **more})
        return _as_json(await self._client.session.send_request(request, _AnyResult))
