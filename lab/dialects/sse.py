"""Server-sent events. Only CR and LF end a line here, unlike in `str.splitlines`."""

import re

from lab import jsontext

DONE = "[DONE]"
_BLANK_LINE = re.compile(r"(?:\r\n|\n|\r(?!\n)){2}")
_LAST = re.compile(
    r"^data: ?\[DONE\]|^event: ?(message_stop|response\.(completed|incomplete|failed))\b",
    re.MULTILINE,
)
_LINE_END = re.compile(r"\r\n|\n|\r")


def frame(data: object) -> bytes:
    return b"data: " + jsontext.encode(data) + b"\n\n"


def named_frame(data: jsontext.Object) -> bytes:
    return f"event: {data['type']}\n".encode() + frame(data)


def split(stream: str) -> list[str]:
    """Frames with their endings, so that joining them gives the stream back."""
    ends = [blank.end() for blank in _BLANK_LINE.finditer(stream)]
    bounds = zip([0, *ends], [*ends, len(stream)], strict=True)
    return [stream[start:end] for start, end in bounds if start < end]


def is_last(text: str) -> bool:
    """Whether a client takes this whole frame as the end of the reply, in any dialect."""
    return text.endswith(("\n\n", "\r\n\r\n")) and bool(_LAST.search(text[:200]))


def data_of(text: str) -> str:
    """A frame's data. Empty for a comment or a keep-alive, even one that is sent as data."""
    lines = _LINE_END.split(text.removeprefix("\ufeff"))
    data = "\n".join(line[5:].strip(" ") for line in lines if line.startswith("data:"))
    return "" if data.startswith(":") else data


def with_data(text: str, data: object) -> str:
    """The same frame holding other data."""
    kept = [line for line in _LINE_END.split(text) if line and not line.startswith("data:")]
    return "".join(f"{line}\n" for line in kept) + frame(data).decode()
