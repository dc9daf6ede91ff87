"""A response as bytes on the wire, as an event, and as a client understands it."""

import re
from collections.abc import Mapping
from decimal import Decimal
from operator import itemgetter
from urllib.parse import parse_qsl, urlencode

from msgspec.structs import replace

from lab.billing import counting, prices
from lab.conversation import Conversation, Media, Unknown, Usage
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
from lab.plumbing import jsontext
from lab.redaction.credentials import is_credential_parameter
from lab.trace.format import bodies
from lab.trace.format.events import Response

FAULT_HEADER = "x-lab-fault"
ATTEMPT_HEADER = "x-lab-attempt"

# The only headers that a trace keeps.
REQUEST_HEADERS = (*routes.REQUEST_HEADERS, "x-stainless-retry-count")
RESPONSE_HEADERS = (
    "content-type",
    "retry-after",
    "retry-after-ms",
    "x-should-retry",
    FAULT_HEADER,
    ATTEMPT_HEADER,
    *routes.RESPONSE_HEADERS,
)


def kept(headers: Mapping[str, str], names: tuple[str, ...]) -> dict[str, str]:
    return {name: ascii(headers[name])[1:-1] for name in names if name in headers}


def query_of(query: str) -> str:
    """A query as it is stored and matched: without its credentials, and in the order of names."""
    pairs = parse_qsl(query, keep_blank_values=True, errors="backslashreplace")
    kept = [pair for pair in pairs if not is_credential_parameter(pair[0])]
    return urlencode(sorted(kept, key=itemgetter(0)))


def without_boundary(data: bytes, content_type: str) -> bytes:
    """A body as it is stored and matched. A multipart boundary is random, so it is replaced."""
    found = re.search(r'(?i)^multipart/.*boundary="?([^";\s]+)', content_type)
    return data.replace(b"--" + found[1].encode(errors="replace"), b"--boundary") if found else data


def to_event(response: HttpResponse, request: int, exact: bool = True) -> Response:
    event = Response(
        request=request,
        status=response.status,
        headers=kept(response.headers, RESPONSE_HEADERS),
        end=response.end,
        usage=response.usage,
        cache_break=response.cache_break,
        branch=response.branch,
        notes=list(response.notes),
    )
    if response.charge and response.usage:
        event.cost_usd, event.guess = response.charge(response.usage)
    bodies.put_in_response(event, b"".join(response.chunks), exact)
    return event


def from_event(event: Response) -> HttpResponse:
    headers, cost = kept(event.headers, RESPONSE_HEADERS), event.cost_usd
    response = HttpResponse(event.status, headers, [bodies.of_response(event)], event.end)
    response.usage = event.usage or (Usage() if event.guess else None)
    response.branch = event.branch
    if cost is not None:
        response.charge = lambda _: prices.Charge(cost, guess_of(event))
    return response


def guess_of(event: Response) -> str:
    """Why the cost may be wrong. Format 1 has that among the notes."""
    return event.guess or next((n for n in event.notes if n.startswith("no prices are")), "")


def parse_response(dialect: Dialect, event: Response) -> ParsedResponse:
    framing = routes.framing_of(event.headers.get("content-type", ""))
    if event.status == 200 and (framing or event.frames is not None):
        framing = framing or dialect.framing
        events, is_intact = framing.events(framing.split(bodies.of_response(event)))
        parsed = dialect.parse_stream(events)
        return parsed if is_intact else replace(parsed, whole=False)
    body = jsontext.loads_or(event.text, None) if event.body is None else event.body
    if event.status == 200:
        if isinstance(body, list):  # a stream that is one JSON array
            return dialect.parse_stream(jsontext.as_objects(body))
        return dialect.parse_response(jsontext.as_object(body))
    error = dialect.parse_response(jsontext.as_object(body)).error
    if event.status and not error:
        text = jsontext.dumps(body) if body and isinstance(body, dict) else event.text.strip()
        error = ApiError(clip(text or '"no body"', 300), type="")
    return ParsedResponse(error=error and replace(error, status=event.status), whole=False)


def parse_request(route: Route, data: bytes) -> Request:
    """As much of a recorded request as can be understood without the provider's store."""
    try:
        return route.dialect.parse_request(data, route, lambda _: ())
    except InvalidRequest:
        return Request(Conversation(()), False, [])


def charge(
    route: Route, data: bytes, event: Response, tariff: prices.Tariff | None = None, host: str = ""
) -> None:
    """Sets the usage and cost of a real response. With no tariff, the model's name gives one."""
    parsed = parse_response(route.dialect, event)
    reply, usage = parsed.reply, parsed.reply.usage
    is_embedded = route.operation == "embed" and event.status == 200 and not parsed.error
    if not (usage or parsed.whole or reply.text or reply.calls or is_embedded):
        return
    if parsed.is_pending:
        event.cost_usd, event.guess = Decimal(0), "a response in the background was never fetched"
        return
    if usage is None and route.operation == "embed":
        event.cost_usd, event.guess = Decimal(0), "the provider gave no token count for embeddings"
        return
    if usage is None:
        conversation, rule = parse_request(route, data).conversation, route.dialect.counting
        counted = counting.input_tokens(conversation, rule)
        usage = Usage(counted, counting.output_tokens(conversation, reply, rule), estimated=True)
    is_listed = tariff is None
    if tariff is None:
        asked = route.model or parse_request(route, data).conversation.model
        tariff = prices.of_model([parsed.model, asked or parsed.model], prices.today(), host)
    event.usage = usage
    event.cost_usd, event.guess = tariff.charge(usage, parsed.service_tier)
    if is_listed and (parsed.hosted or any(isinstance(p, Unknown | Media) for p in reply.parts)):
        event.guess = event.guess or "hosted tools and generated media may have fees of their own"
