"""Requests that leave the lab: through the user's proxy, and with a URL's own credentials."""

import base64
import ipaddress
import re
import urllib.request

import aiohttp
from yarl import URL

from lab.plumbing import limits
from lab.redaction.credentials import SHORTEST_PASSWORD, Secrets


def http_url(address: str) -> URL | None:
    try:
        url = URL(address)
        return url if url.scheme in ("http", "https") and url.host and url.port else None
    except ValueError:
        return None


class Endpoint:
    """A server's address, taken apart. aiohttp's `trust_env` would also read `~/.netrc`."""

    def __init__(self, url: URL) -> None:
        self.url = url.with_user(None)
        self.proxy = _proxy_for(self.url)
        self._password = url.password or url.user or ""
        login = f"{url.user or ''}:{url.password or ''}"
        self._basic = base64.b64encode(login.encode()).decode() if self._password else ""

    def headers(self, given: dict[str, str]) -> dict[str, str]:
        """A `user:password@` in the URL takes the place of a key, as it does in the SDKs."""
        if not self._basic:
            return given
        others = {name: value for name, value in given.items() if name.lower() != "authorization"}
        return others | {"authorization": f"Basic {self._basic}"}

    def teach(self, secrets: Secrets) -> None:
        secrets.learn_parameters(self.url.query.items())
        for secret in (self._password, self._basic, self.proxy and self.proxy.password):
            secrets.add(secret or "", SHORTEST_PASSWORD)

    def failure(self, error: Exception) -> str:
        """Why no connection was made, with no credential in it."""
        cause = getattr(error, "certificate_error", None) or getattr(error, "os_error", None)
        if isinstance(error, aiohttp.ClientResponseError):
            cause = f"{error.status} {error.message}"
        way = f" through the proxy {self.proxy.origin()}" if self.proxy else ""
        return f"{self.url.origin()}{way}: {cause or type(error).__name__}"


CANNOT_CONNECT = (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError, aiohttp.InvalidURL)
REPLY_TOO_LARGE = f"the reply is over the limit of {limits.BODY_BYTES // limits.MIB} MiB"


def undecodable(error: Exception) -> str:
    """Says so if a body could not be decompressed, which aiohttp reports as a broken connection."""
    found = re.search(r"(?i)decode content-encoding: \w+", f"{error} {error.__cause__}")
    return f"cannot {found[0].lower()}" if found else ""


def session() -> aiohttp.ClientSession:
    # How long to wait is for each request to say.
    return aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(total=None), max_field_size=limits.HEADER_BYTES
    )


def _proxy_for(url: URL) -> URL | None:
    host = url.host or ""
    if is_this_machine(host) or urllib.request.proxy_bypass(f"{host}:{url.port}"):
        return None
    address = urllib.request.getproxies().get(url.scheme, "")
    return http_url(address if "://" in address else f"http://{address}") if address else None


def is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
