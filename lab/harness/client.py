"""One HTTP try at a turn. It never retries: the loop is the only layer that does."""

import email.utils
import math
import time
from typing import Self

import aiohttp

from lab.dialects.client import ROUTE, stream_has_ended
from lab.dialects.wire import JSON, HttpResponse
from lab.errors import LabError
from lab.plumbing import limits, network
from lab.redaction.credentials import Secrets
from lab.trace.format import capture
from lab.trace.format.redact import Redactor

_LONGEST_REPLY = 1800  # seconds; keep-alives alone must not hold a run for ever


class Client:
    def __init__(self, base_url: str, api_key: str) -> None:
        url = network.http_url(base_url)
        if url is None:
            raise LabError("the base URL must look like http://127.0.0.1:8400/v1")
        path = f"{url.raw_path.rstrip('/')}/{ROUTE.path}"
        self._endpoint = network.Endpoint(url.with_path(path, encoded=True, keep_query=True))
        self._key = api_key.strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise LabError("the API key holds a character that a header cannot")
        self._headers = {"content-type": JSON}
        if self._key:
            self._headers["authorization"] = f"Bearer {self._key}"

    async def __aenter__(self) -> Self:
        self._session = network.session()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    def teach(self, secrets: Secrets) -> None:
        self._endpoint.teach(secrets)

    async def send(self, data: bytes, idle: float) -> HttpResponse:
        received = HttpResponse(0, {}, [])
        timeout = aiohttp.ClientTimeout(max(_LONGEST_REPLY, idle), connect=idle, sock_read=idle)
        body, endpoint = bytearray(), self._endpoint
        try:
            async with self._session.post(
                endpoint.url,
                data=data,
                headers=endpoint.headers(self._headers),
                proxy=endpoint.proxy,
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                received.status = response.status
                received.headers = capture.kept(response.headers, capture.RESPONSE_HEADERS)
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > limits.BODY_BYTES:
                        received.end, received.notes = "abort", (network.REPLY_TOO_LARGE,)
                    if received.end == "abort" or stream_has_ended(body):
                        break
        except TimeoutError:
            received.end = "stall" if received.status else "hang"
        except network.CANNOT_CONNECT as error:
            received.end = "disconnect"
            received.notes = (f"cannot connect to {endpoint.failure(error)}",)
        except aiohttp.ClientError as error:
            received.end = "abort" if received.status else "disconnect"
            received.notes = tuple(filter(None, [network.undecodable(error)]))
        received.chunks = [bytes(body)]
        if received.status != 200:  # an error may quote the key, which even a journal must not hold
            redactor = Redactor(secrets=[self._key])
            self.teach(redactor.secrets)
            received.chunks = [redactor.body(bytes(body))]
        _date_to_seconds(received.headers)
        return received


def _date_to_seconds(headers: dict[str, str]) -> None:
    """Turns a date in Retry-After into seconds, which mean the same whenever they are read."""
    if date := email.utils.parsedate_tz(headers.get("retry-after", "")):
        try:
            wait = email.utils.mktime_tz((min(date[0], 9999), *date[1:])) - time.time()
            headers["retry-after"] = str(max(0, math.ceil(wait)))
        except (ValueError, OverflowError):
            del headers["retry-after"]
