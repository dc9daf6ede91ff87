"""A response as bytes on the wire, as an event, and as a client understands it."""

from collections.abc import Mapping

from msgspec.structs import replace

from lab import jsontext
from lab.billing import counting
from lab.billing.prices import DEFAULT_PRICES, Prices, real_prices
from lab.conversation import Conversation, Usage
from lab.dialects import routes
from lab.dialects.wire import (
    ApiError,
    Dialect,
    HttpResponse,
    InvalidRequest,
    ParsedResponse,
    Request,
    Route,
)
from lab.errors import clip
from lab.trace.events import Response

FAULT_HEADER = "x-lab-fault"
ATTEMPT_HEADER = "x-lab-attempt"

# The only headers that a trace keeps.
REQUEST_HEADERS = (routes.ANTHROPIC_HEADER, "anthropic-beta", "x-stainless-retry-count")
RESPONSE_HEADERS = (
    "content-type",
    "retry-after",
    "retry-after-ms",
    "x-should-retry",
    FAULT_HEADER,
    ATTEMPT_HEADER,
)


def kept(headers: Mapping[str, str], names: tuple[str, ...]) -> dict[str, str]:
    return {name: ascii(headers[name])[1:-1] for name in names if name in headers}


def to_event(response: HttpResponse, request: int) -> Response:
    event = Response(
        request=request,
        status=response.status,
        headers=kept(response.headers, RESPONSE_HEADERS),
        end=response.end,
        usage=response.usage,
        cost_usd=response.cost(response.usage) if response.cost and response.usage else None,
        cache_break=response.cache_break,
        notes=list(response.warnings),
    )
    text = b"".join(response.chunks).decode(errors="replace")
    if framing := routes.framing_of(response.headers.get("content-type", "")):
        event.frames = [frame.decode() for frame in framing.split(text.encode())]
    elif isinstance(body := jsontext.loads_or(text, None), dict):
        event.body = body
    else:
        event.text = text
    return event


def from_event(event: Response) -> HttpResponse:
    if event.frames is not None:
        chunks = [frame.encode() for frame in event.frames]
    else:
        chunks = [event.text.encode() if event.body is None else jsontext.encode(event.body)]
    headers = kept(event.headers, RESPONSE_HEADERS)
    return HttpResponse(
        event.status, headers, chunks, event.end, usage=event.usage, cost=lambda _: event.cost_usd
    )


def parse_response(dialect: Dialect, event: Response) -> ParsedResponse:
    if event.status != 200:
        error = dialect.parse_response(event.body or {}).error
        if event.status and not error:
            text = event.text.strip() or jsontext.dumps(event.body or "no body")
            error = ApiError(clip(text, 300), type="")
        return ParsedResponse(error=error and replace(error, status=event.status), whole=False)
    if event.frames is None:
        return dialect.parse_response(event.body or {})
    events, is_intact = dialect.framing.events(frame.encode() for frame in event.frames)
    parsed = dialect.parse_stream(events)
    return parsed if is_intact else replace(parsed, whole=False)


def parse_request(route: Route, data: bytes) -> Request:
    """As much of a recorded request as can be understood without the provider's store."""
    try:
        return route.dialect.parse_request(data, route, lambda _: ())
    except InvalidRequest:
        return Request(Conversation(()), False, [])


def charge(route: Route, data: bytes, event: Response, prices: Prices | None = None) -> None:
    """Sets the usage and cost of a real response. With no prices, the model's name gives them."""
    parsed = parse_response(route.dialect, event)
    reply, usage = parsed.reply, parsed.reply.usage
    if not (usage or parsed.whole or reply.text or reply.calls):
        return
    if usage is None:
        conversation, rule = parse_request(route, data).conversation, route.dialect.counting
        counted = counting.input_tokens(conversation, rule)
        usage = Usage(counted, counting.output_tokens(conversation, reply, rule), estimated=True)
    prices = prices or real_prices(parsed.model, usage.input)
    if prices is None:
        model = parse_request(route, data).conversation.model
        prices = real_prices(model, usage.input)
        if prices is None:
            event.notes = [f"no prices are known for {clip(model)!r}, so the defaults are used"]
    event.usage, event.cost_usd = usage, (prices or DEFAULT_PRICES).cost(usage)
