"""What a tool's exception says about whether the tool took effect."""

import errno
import http.client
import re
import ssl
import urllib.error
from collections.abc import Iterator

import aiohttp

from lab.harness.tools.declaration import ToolError
from lab.harness.tools.execution import as_text
from lab.trace.format.events import FailureKind

_TRANSPORT = (
    EOFError,
    aiohttp.ClientPayloadError,
    http.client.HTTPException,
    ssl.SSLError,
    urllib.error.URLError,
)
# Each client library has classes of its own for a lost reply, with names like these.
_TRANSPORT_NAME = re.compile(
    "Timeout|Deadline|Connection|Disconnect|Transport|Network|ProtocolError|IncompleteRead"
    "|ChunkedEncoding|EndOfStream|(Broken|Closed)Resource"
)
_GATEWAY_GAVE_UP = (502, 504)  # on a server that may still be at work
_NETWORK_ERRNOS = {
    *(errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENOTCONN),
}


def classify(error: BaseException, writes: bool) -> tuple[FailureKind, str]:
    if isinstance(error, ToolError):
        # A tool's word that it did nothing holds, unless the cause that it gives belies it.
        causes = list(_with_causes(error.__cause__)) if writes else []
        if any(map(_is_of_transport, causes)) and not _was_never_sent(causes):
            return "unknown", _message(error)
        kind: FailureKind = "transient" if error.transient else "error"
        return "permanent" if error.permanent else kind, _message(error)
    message = f"{type(error).__name__}: {_message(error)}"
    if isinstance(error, TimeoutError) and not _message(error):
        message = "it timed out"
    if writes:
        return "unknown" if any(map(_is_of_transport, _with_causes(error))) else "error", message
    return "transient" if _is_of_transport(error) else "error", message


def _was_never_sent(causes: list[BaseException]) -> bool:
    """A connection was refused, and not on a second try after a reply was lost."""
    refusals = [each for each in causes if isinstance(each, ConnectionRefusedError)]
    earlier = (each for refusal in refusals for each in _with_causes(refusal))
    return bool(refusals) and not any(_is_of_transport(e) for e in earlier if e not in refusals)


def _message(error: BaseException) -> str:
    try:
        return as_text(str(error))
    except Exception:
        return as_text(error.args)


def _is_of_transport(error: BaseException) -> bool:
    holders = (error, getattr(error, "response", None))
    if any(
        getattr(each, key, None) in _GATEWAY_GAVE_UP
        for each in holders
        for key in ("status", "status_code")
    ):
        return True
    if isinstance(error, urllib.error.HTTPError | http.client.InvalidURL):
        return False  # a complete reply came, or nothing was sent
    return (
        isinstance(error, _TRANSPORT)
        or (isinstance(error, OSError) and error.errno in _NETWORK_ERRNOS)
        or any(_TRANSPORT_NAME.search(base.__name__) for base in type(error).__mro__)
    )


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    waiting: list[object] = [error]
    seen = set()
    while waiting:
        each = waiting.pop()
        if isinstance(each, BaseException) and id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting += [each.__cause__, each.__context__, *each.args]
            waiting += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
