"""Google's generateContent, on the Gemini API and on Vertex."""

from lab.billing import cache, counting
from lab.dialects import sse
from lab.dialects.gemini import embeddings, render, request, response, variations
from lab.dialects.wire import Dialect

DIALECT = Dialect(
    name="gemini",
    parse_request=request.parse_request,
    history_key="contents",
    message_keys=("contents", "systemInstruction", "system_instruction"),
    render_response=render.render_response,
    render_stream=render.render_stream,
    variations=variations.VARIATIONS,
    framing=sse.FRAMING,
    stream_query=request.AS_EVENTS,
    call_prefix="call_",
    signs_its_ids=True,
    id_header="x-request-id",
    embeddings=embeddings.EMBEDDINGS,
    render_token_count=lambda tokens: {"totalTokens": tokens},
    render_model=render.render_model,
    render_models=lambda name: {"models": [render.render_model(name)]},
    statuses=render.STATUSES,
    render_error=render.render_error,
    render_error_frame=render.render_error_frame,
    render_overflow=render.render_overflow,
    cannot_express=("no_call_index", "shared_call_index", "wrong_finish_reason", "keep_alives"),
    parse_response=lambda body: response.parse_stream([body]),
    parse_stream=response.parse_stream,
    piece_keys=("text",),
    role_in_pieces="model",
    counting=counting.TokenRule(by_model=False, per_item=True),
    cache=cache.automatic,
)
