"""OpenAI's Responses API."""

from lab.billing import cache, counting
from lab.dialects import openai, sse
from lab.dialects.responses import render, request, response, variations
from lab.dialects.wire import Dialect

DIALECT = Dialect(
    name="responses",
    parse_request=request.parse_request,
    history_key="input",
    message_keys=("input", "instructions", "previous_response_id"),
    render_response=render.render_response,
    render_stream=render.render_stream,
    variations=variations.VARIATIONS,
    framing=sse.FRAMING,
    call_prefix="call_",
    id_header="x-request-id",
    to_store=render.to_store,
    render_token_count=lambda tokens: {"object": "response.input_tokens", "input_tokens": tokens},
    statuses=openai.STATUSES,
    render_error=openai.render_error,
    render_error_frame=render.render_error_frame,
    render_overflow=render.render_overflow,
    cannot_express=(*openai.CHAT_QUIRKS, "wrong_finish_reason"),
    parse_response=response.parse_response,
    parse_stream=response.parse_stream,
    is_last_frame=lambda frame: sse.has_line(
        frame, rb"event: ?response\.(completed|incomplete|failed)\b"
    ),
    piece_keys=("delta",),
    counting=counting.TokenRule(per_item=True),
    cache=cache.automatic,
)
