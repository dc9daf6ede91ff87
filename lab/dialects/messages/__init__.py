"""Anthropic's Messages API."""

from lab.billing import cache, counting
from lab.dialects import openai, sse
from lab.dialects.messages import render, request, response, variations
from lab.dialects.wire import Dialect

DIALECT = Dialect(
    name="messages",
    parse_request=request.parse_request,
    history_key="messages",
    message_keys=("messages", "system"),
    unparsed_keys=("thread",),
    render_response=render.render_response,
    render_stream=render.render_stream,
    variations=variations.VARIATIONS,
    demands_reasoning=True,
    framing=sse.FRAMING,
    call_prefix="toolu_",
    id_header="request-id",
    render_token_count=lambda tokens: {"input_tokens": tokens},
    can_pause=True,
    statuses=render.STATUSES,
    render_error=render.render_error,
    render_error_frame=render.render_error_frame,
    render_overflow=render.render_overflow,
    cannot_express=openai.CHAT_QUIRKS,
    parse_response=response.parse_response,
    parse_stream=response.parse_stream,
    is_last_frame=lambda frame: sse.has_line(frame, rb"event: ?message_stop\b"),
    piece_keys=("text", "partial_json", "thinking"),
    counting=counting.TokenRule(by_model=False),
    cache=cache.explicit,
)
