"""Amazon Bedrock's Converse."""

from lab.billing import cache, counting
from lab.dialects import openai
from lab.dialects.converse import eventstream, render, request, response, variations
from lab.dialects.wire import Dialect

DIALECT = Dialect(
    name="converse",
    parse_request=request.parse_request,
    history_key="messages",
    message_keys=("messages", "system"),
    tools_key="toolConfig",
    render_response=render.render_response,
    render_stream=render.render_stream,
    variations=variations.VARIATIONS,
    demands_reasoning=True,
    framing=eventstream.FRAMING,
    call_prefix="tooluse_",
    id_header="x-amzn-requestid",
    render_token_count=lambda tokens: {"inputTokens": tokens},
    statuses=render.STATUSES,
    render_error=render.render_error,
    render_error_frame=render.render_error_frame,
    render_overflow=render.render_overflow,
    error_header="x-amzn-errortype",
    cannot_express=(*openai.CHAT_QUIRKS, "keep_alives"),
    parse_response=response.parse_response,
    parse_stream=response.parse_stream,
    piece_keys=("text", "input"),
    counting=counting.TokenRule(by_model=False),
    cache=cache.explicit,
)
