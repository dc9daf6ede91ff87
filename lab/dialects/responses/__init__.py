"""OpenAI's Responses API."""

from lab.dialects import openai
from lab.dialects.responses import hearing, reply, request
from lab.dialects.wire import Dialect

DIALECT = Dialect(
    name="responses",
    path="responses",
    call_prefix="call_",
    id_header="x-request-id",
    statuses=openai.STATUSES,
    read=request.read,
    write=reply.write,
    stream=reply.stream,
    overflow=reply.overflow,
    error_body=openai.error_body,
    error_frame=reply.error_frame,
    hear=hearing.hear,
    hear_stream=hearing.hear_stream,
)
