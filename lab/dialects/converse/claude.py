"""Claude through Bedrock's `invoke`: the messages dialect, with Bedrock's frames and errors."""

import dataclasses

from lab.dialects import messages, sse
from lab.dialects.converse import eventstream, render, response
from lab.dialects.wire import ParsedResponse, Request, Split, StampedReply, Stream
from lab.plumbing.jsontext import Object

_PING = eventstream.chunk(b'{"type":"ping"}')


def _wrapped(frame: bytes) -> bytes:
    return eventstream.chunk(sse.payload(frame))


def _render_stream(request: Request, stamped: StampedReply, split: Split) -> Stream:
    frames, ending = (
        list(map(_wrapped, part))
        for part in messages.DIALECT.render_stream(request, stamped, split)[:2]
    )
    return Stream(frames, ending)


def _parse_response(body: Object) -> ParsedResponse:
    is_claudes = "content" in body or "error" in body
    return messages.DIALECT.parse_response(body) if is_claudes else response.parse_response(body)


DIALECT = dataclasses.replace(
    messages.DIALECT,
    render_stream=_render_stream,
    framing=dataclasses.replace(eventstream.FRAMING, keep_alives=(b"", _PING)),
    variations=messages.DIALECT.variations._replace(wrap=_wrapped),
    id_header="x-amzn-requestid",
    statuses=render.STATUSES,
    render_error=render.render_error,
    render_error_frame=render.render_error_frame,
    render_overflow=render.render_overflow,
    error_header="x-amzn-errortype",
    parse_response=_parse_response,
    is_last_frame=None,
)
