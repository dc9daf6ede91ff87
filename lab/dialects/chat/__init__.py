"""OpenAI's Chat Completions."""

from lab.dialects import openai
from lab.dialects.chat import hearing, reply, request
from lab.dialects.wire import Dialect

DIALECT = Dialect(
    name="chat",
    path="chat/completions",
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
