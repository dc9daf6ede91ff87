"""OpenAI's Chat Completions."""

from lab.billing import cache, counting
from lab.dialects import openai, sse
from lab.dialects.chat import embeddings, render, request, response, variations
from lab.dialects.wire import Dialect

DIALECT = Dialect(
    name="chat",
    parse_request=request.parse_request,
    history_key="messages",
    message_keys=("messages",),
    render_response=render.render_response,
    render_stream=render.render_stream,
    variations=variations.VARIATIONS,
    framing=sse.FRAMING,
    call_prefix="call_",
    id_header="x-request-id",
    embeddings=embeddings.EMBEDDINGS,
    needs_reasoning_back=False,  # compatible servers disagree
    statuses=openai.STATUSES,
    render_error=openai.render_error,
    render_error_frame=render.render_error_frame,
    render_overflow=render.render_overflow,
    parse_response=response.parse_response,
    parse_stream=response.parse_stream,
    is_last_frame=lambda frame: sse.has_line(frame, rb"data: ?\[DONE\]"),
    piece_keys=(
        "content",
        "text",
        "refusal",
        "arguments",
        "input",
        "reasoning",
        "reasoning_content",
    ),
    counting=counting.TokenRule(),
    cache=cache.automatic,
)
