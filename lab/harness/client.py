"""One HTTP try at a turn. It never retries: the loop is the only layer that does."""

import email.utils
import math
import time
from typing import Self
from urllib.parse import urlsplit

import aiohttp

from lab import limits
from lab.dialects.client import ROUTE, stream_has_ended
from lab.dialects.wire import JSON, HttpResponse
from lab.errors import LabError
from lab.trace import capture
from lab.trace.redact import MASK

_LONGEST_REPLY = 1800  # seconds; keep-alives alone must not hold a run for ever


class Client:
    def __init__(self, base_url: str, api_key: str) -> None:
        try:
            parts = urlsplit(base_url)
            is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_url = False
        if not is_url:
            raise LabError("the base URL must look like http://127.0.0.1:8400/v1")
        self._url = parts._replace(path=f"{parts.path.rstrip('/')}/{ROUTE.path}").geturl()
        self._is_local = parts.hostname in ("127.0.0.1", "localhost", "::1")
        self._key = api_key.strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise LabError("the API key holds a character that a header cannot")
        self._headers = {"content-type": JSON}
        if self._key:
            self._headers["authorization"] = f"Bearer {self._key}"

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(trust_env=not self._is_local)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def send(self, data: bytes, idle: float) -> HttpResponse:
        received = HttpResponse(0, {}, [])
        timeout = aiohttp.ClientTimeout(max(_LONGEST_REPLY, idle), connect=idle, sock_read=idle)
        body = bytearray()
        try:
            async with self._session.post(
                self._url, data=data, headers=self._headers, timeout=timeout, allow_redirects=False
            ) as response:
                received.status = response.status
                received.headers = capture.kept(response.headers, capture.RESPONSE_HEADERS)
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > limits.BODY_BYTES:
                        received.end = "abort"
                    if received.end == "abort" or stream_has_ended(body):
                        break
        except TimeoutError:
            received.end = "stall" if received.status else "hang"
        except aiohttp.ClientConnectorError as error:
            received.end = "disconnect"
            received.warnings = (f"cannot connect to {error.host}:{error.port}",)
        except aiohttp.ClientError:
            received.end = "abort" if received.status else "disconnect"
        if received.status != 200 and len(self._key) >= 16:  # a refusal may quote the key
            body = body.replace(self._key.encode(), MASK.encode())
        received.chunks = [bytes(body)]
        _date_to_seconds(received.headers)
        return received


def _date_to_seconds(headers: dict[str, str]) -> None:
    """So that the record of a wait means the same whenever it is read."""
    if date := email.utils.parsedate_tz(headers.get("retry-after", "")):
        headers["retry-after"] = str(max(0, math.ceil(email.utils.mktime_tz(date) - time.time())))
