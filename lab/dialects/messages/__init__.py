"""Anthropic's Messages API."""

from lab.dialects.messages import hearing, reply, request
from lab.dialects.wire import Dialect

DIALECT = Dialect(
    name="messages",
    path="messages",
    call_prefix="toolu_",
    id_header="request-id",
    statuses=reply.STATUSES,
    read=request.read,
    write=reply.write,
    stream=reply.stream,
    overflow=reply.overflow,
    error_body=reply.error_body,
    error_frame=reply.error_frame,
    hear=hearing.hear,
    hear_stream=hearing.hear_stream,
)
