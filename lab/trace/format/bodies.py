"""The bytes of a body, and the fields of an event that hold them."""

import base64
import binascii
import itertools

import msgspec

from lab.dialects import routes
from lab.plumbing import jsontext
from lab.trace.format.events import Layout, Request, Response

_INDENTS = (2, 0, -1)  # as msgspec counts: 0 is one line with spaces, and -1 one without


def _as_text(data: bytes) -> str | None:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def _as_bytes(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except binascii.Error as error:
        raise ValueError(f"`base64` is damaged: {error}") from None


def of_request(event: Request) -> bytes | None:
    """The body, or None if it is a JSON object, which an event holds as its changes."""
    if event.base64:
        return _as_bytes(event.base64)
    return None if event.text is None else event.text.encode()


def put_in_request(event: Request, data: bytes) -> None:
    event.text = _as_text(data)
    event.base64 = base64.b64encode(data).decode() if event.text is None else ""


def of_response(event: Response) -> bytes:
    if event.frames is not None:
        return "".join(event.frames).encode()
    if event.body is not None:
        return _laid_out(jsontext.encode(event.body), event.layout)
    return _as_bytes(event.base64) if event.base64 else event.text.encode()


def put_in_response(event: Response, data: bytes, exact: bool = True) -> None:
    """Stores a body in the most readable field that gives the same bytes back.

    Unless `exact`, as in format 1, it is enough that they mean the same.
    """
    event.body = event.frames = event.layout = None
    event.text = event.base64 = ""
    text = _as_text(data) if exact else data.decode(errors="replace")
    framing = routes.framing_of(event.headers.get("content-type", ""))
    if text is None or (framing and not framing.is_text):
        event.base64 = base64.b64encode(data).decode()
    elif framing:
        event.frames = [frame.decode() for frame in framing.split(text.encode())]
    elif not (isinstance(body := jsontext.loads_or(text, None), dict)):
        event.text = text
    elif not exact or (compact := jsontext.encode(body)) == data:
        event.body = body
    else:
        layouts = itertools.starmap(Layout, itertools.product(_INDENTS, ("", "\n")))
        event.layout = next((each for each in layouts if _laid_out(compact, each) == data), None)
        event.body, event.text = (body, "") if event.layout else (None, text)


def _laid_out(compact: bytes, layout: Layout | None) -> bytes:
    if layout is None:
        return compact
    return msgspec.json.format(compact, indent=layout.indent) + layout.end.encode()
