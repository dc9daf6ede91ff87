"""Answers from a real provider, passed through as they arrive."""

from collections.abc import AsyncGenerator, Sequence
from urllib.parse import urlsplit

import aiohttp
from yarl import URL

from lab import limits
from lab.dialects import DIALECTS
from lab.errors import LabError, unknown
from lab.provider.source import Incoming, Live
from lab.trace import answers
from lab.trace.answers import Answer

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
        if name and name not in DIALECTS:
            raise LabError(f"--upstream: {unknown('dialect', name, DIALECTS)}")
        try:
            parts = urlsplit(address)
            url = URL(address) if parts.scheme in ("http", "https") and parts.hostname else None
        except ValueError:
            url = None
        if url is None:
            raise LabError("--upstream needs a URL, such as https://api.openai.com/v1")
        path = url.path.rstrip("/")
        # Anthropic's base URLs leave /v1 out, and so does a bare host.
        if not path or (name == "messages" and not path.endswith("/v1")):
            path += "/v1"
        found |= dict.fromkeys(
            [name] if name else ["chat", "responses"], url.with_path(path, keep_query=True)
        )
    return found


class Proxied:
    def __init__(self, upstreams: dict[str, URL]) -> None:
        self._upstreams = upstreams

    async def answer(self, incoming: Incoming) -> Answer | Live:
        dialect = incoming.dialect
        base = self._upstreams.get(dialect.name)
        if base is None:
            message = (
                f"no upstream for the {dialect.name} dialect, so the request was not sent. "
                f"Add --upstream {dialect.name}=URL."
            )
            return answers.lab_error(dialect, "lab_no_upstream", message)
        answer = Answer(0, {}, [])
        feed = _relay(base, incoming, answer)
        try:
            await anext(feed)
        except aiohttp.ClientConnectorError as error:
            message = f"cannot reach {base.origin().with_user(None)}: {error.strerror or error}"
            return answers.lab_error(dialect, "lab_upstream_unreachable", message, 502)
        except aiohttp.ClientError:
            return Answer(0, {}, [], "disconnect")
        if answer.status == 200:
            return Live(answer, feed)
        # An error is taken whole, since a client may retry without reading it.
        answer.chunks = [chunk async for chunk in feed]
        return answer


async def _relay(base: URL, incoming: Incoming, answer: Answer) -> AsyncGenerator[bytes, None]:
    """Yields nothing once the headers are in `answer`, and then the body."""
    url = base.with_path(f"{base.path}/{incoming.path}", keep_query=True).update_query(
        incoming.query
    )
    headers = {k: v for k, v in incoming.headers.items() if k.lower() not in _NOT_PASSED}
    timeout = aiohttp.ClientTimeout(total=None)  # how long to wait is the client's decision
    async with (
        aiohttp.ClientSession(timeout=timeout, trust_env=True) as session,
        session.request(
            incoming.method, url, headers=headers, data=incoming.data or None, allow_redirects=False
        ) as upstream,
    ):
        answer.status = upstream.status
        answer.headers = {
            name.lower(): value
            for name, value in upstream.headers.items()
            if name.lower() not in _NOT_PASSED
        }
        yield b""
        try:
            async for chunk in upstream.content.iter_any():
                yield chunk
                if upstream.content.total_bytes > limits.BODY_BYTES:
                    answer.end = "abort"
                    return
        except aiohttp.ClientError:
            answer.end = "abort"
