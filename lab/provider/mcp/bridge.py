"""Carries MCP between a client on stdio and the lab's tools on HTTP."""

import asyncio
import sys

import aiohttp

from lab.errors import LabError
from lab.plumbing import jsontext, network
from lab.plumbing.jsontext import Object, as_object
from lab.plumbing.threads import in_thread
from lab.provider.mcp.endpoint import NAMESPACE

_SECONDS_TO_FINISH = 1  # for the calls that are open when the input ends


async def bridge(address: str) -> None:
    """Runs until the input ends. A lost connection ends it too, as the death of a server would."""
    url = network.http_url(address)
    if url is None:
        raise LabError("give the URL of the tools, as in: lab mcp $LAB_MCP_URL")
    if sys.stdin is None or sys.stdout is None:
        raise LabError("stdin or stdout is closed, and `lab mcp` speaks to its client over them")
    endpoint = network.Endpoint(url)
    open_calls: dict[str, asyncio.Task[None]] = {}
    try:
        async with network.session() as session, asyncio.TaskGroup() as group:
            # Unbuffered, since Python cannot exit while a thread waits in a buffered read.
            with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as lines:
                while line := await in_thread(lines.readline):
                    message = as_object(jsontext.loads_or(line, None))
                    is_cancellation = message.get("method") == "notifications/cancelled"
                    named = repr(as_object(message.get("params")).get("requestId"))
                    if is_cancellation and named in open_calls:
                        open_calls.pop(named).cancel()
                    elif line.strip():
                        work = group.create_task(_pass_on(session, endpoint, line, message))
                        open_calls[repr(message.get("id"))] = work
            if open_calls:
                _, late = await asyncio.wait(open_calls.values(), timeout=_SECONDS_TO_FINISH)
                for work in late:
                    work.cancel()
    except* (aiohttp.ClientError, LabError) as errors:
        cause = errors.exceptions[0]
        if isinstance(cause, network.CANNOT_CONNECT):
            raise LabError(f"cannot connect to {endpoint.failure(cause)}") from None
        raise LabError(str(cause) or "the connection was lost") from None


async def _pass_on(
    session: aiohttp.ClientSession, endpoint: network.Endpoint, line: bytes, message: Object
) -> None:
    headers = endpoint.headers(_headers(message))
    async with session.post(
        endpoint.url, data=line, headers=headers, proxy=endpoint.proxy
    ) as response:
        body = await response.read()
    if "jsonrpc" in as_object(jsontext.loads_or(body, None)):
        sys.stdout.buffer.write(body + b"\n")
        sys.stdout.buffer.flush()
    elif response.status != 202:
        raise LabError(f"{response.status} {body[:500].decode(errors='replace')}")


def _headers(message: Object) -> dict[str, str]:
    """Without a handshake, HTTP repeats part of the body in the headers."""
    params = as_object(message.get("params"))
    repeated = {
        "mcp-protocol-version": as_object(params.get("_meta")).get(f"{NAMESPACE}protocolVersion"),
        "mcp-method": message.get("method"),
    }
    headers = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    return headers | {k: v for k, v in repeated.items() if isinstance(v, str) and v.isprintable()}
