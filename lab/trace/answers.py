"""A response as bytes on the wire, as an event, and as a client understands it."""

from collections.abc import Mapping
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from lab import jsontext
from lab.billing import counting
from lab.billing.prices import DEFAULT_PRICES, Prices, real_prices
from lab.conversation import Conversation, Usage
from lab.dialects import sse
from lab.dialects.wire import ApiError, Dialect, End, Heard, Refused, error_in
from lab.errors import clip
from lab.jsontext import Object
from lab.trace.events import Response

JSON = "application/json"
EVENT_STREAM = "text/event-stream"
FAULT_HEADER = "x-lab-fault"
ATTEMPT_HEADER = "x-lab-attempt"

# The only headers that a trace keeps.
REQUEST_HEADERS = ("anthropic-version", "anthropic-beta", "x-stainless-retry-count")
RESPONSE_HEADERS = (
    "content-type",
    "retry-after",
    "retry-after-ms",
    "x-should-retry",
    FAULT_HEADER,
    ATTEMPT_HEADER,
)


class Answer(Struct):
    status: int
    headers: dict[str, str]
    chunks: list[bytes]
    end: End = "complete"
    first_delay: float = 0
    delay: float = 0  # between chunks
    usage: Usage | None = None
    prices: Prices | None = None
    cost: Decimal | None = None  # as recorded; else it follows from `usage` and `prices`
    cache_break: str = ""
    warnings: tuple[str, ...] = ()
    lab_error: str = ""


def kept(headers: Mapping[str, str], names: tuple[str, ...]) -> dict[str, str]:
    return {name: ascii(headers[name])[1:-1] for name in names if name in headers}


def refusal(dialect: Dialect, error: ApiError) -> Answer:
    return Answer(error.status, {"content-type": JSON}, [dialect.error_body(error)])


def lab_error(dialect: Dialect, code: str, message: str, status: int = 400) -> Answer:
    message = message.encode(errors="replace").decode()
    answer = refusal(dialect, ApiError(f"looplab: {message}", code=code, status=status))
    answer.headers["x-should-retry"] = "false"
    answer.lab_error = message
    return answer


def to_event(answer: Answer, request: int) -> Response:
    event = Response(
        request=request,
        status=answer.status,
        headers=kept(answer.headers, RESPONSE_HEADERS),
        end=answer.end,
        usage=answer.usage,
        cost_usd=answer.prices.cost(answer.usage)
        if answer.prices and answer.usage
        else answer.cost,
        cache_break=answer.cache_break,
        notes=list(answer.warnings),
    )
    text = b"".join(answer.chunks).decode(errors="replace")
    if answer.headers.get("content-type", "").startswith(EVENT_STREAM):
        event.frames = sse.split(text)
    elif isinstance(body := jsontext.loads_or(text, None), dict):
        event.body = body
    else:
        event.text = text
    return event


def from_event(event: Response) -> Answer:
    if event.frames is not None:
        chunks = [frame.encode() for frame in event.frames]
    else:
        chunks = [event.text.encode() if event.body is None else jsontext.encode(event.body)]
    headers = kept(event.headers, RESPONSE_HEADERS)
    return Answer(event.status, headers, chunks, event.end, usage=event.usage, cost=event.cost_usd)


def hear(dialect: Dialect, event: Response) -> Heard:
    if event.status != 200:
        error = error_in(event.body or {}, event.status)
        if event.status and not error:
            text = event.text.strip() or jsontext.dumps(event.body or "no body")
            error = ApiError(clip(text, 300), status=event.status, type="")
        return Heard(error=error, whole=False)
    if event.frames is None:
        return dialect.hear(event.body or {})
    values: list[Object] = []
    for data in filter(None, map(sse.data_of, event.frames)):
        value = {sse.DONE: True} if data == sse.DONE else jsontext.loads_or(data, None)
        if isinstance(value, dict):
            values.append(value)
        elif data.startswith("{"):  # a broken frame may have held any part of the reply
            return replace(dialect.hear_stream(values), whole=False)
    return dialect.hear_stream(values)


def conversation_in(dialect: Dialect, data: bytes) -> Conversation:
    """As much of a recorded request as can be understood without the provider's store."""
    try:
        return dialect.read(data, lambda _: ()).conversation
    except Refused:
        return Conversation(())


def charge(dialect: Dialect, data: bytes, event: Response, prices: Prices | None = None) -> None:
    """Sets the usage and cost of a real response. With no prices, the model's name gives them."""
    heard = hear(dialect, event)
    reply, usage = heard.reply, heard.reply.usage
    if not (usage or heard.whole or reply.text or reply.calls):
        return
    if usage is None:
        conversation = conversation_in(dialect, data)
        counted = counting.input_tokens(conversation, dialect.name)
        usage = Usage(counted, counting.output_tokens(conversation, reply, dialect.name))
        usage = replace(usage, estimated=True)
    prices = prices or real_prices(heard.model, usage.input)
    if prices is None:
        model = conversation_in(dialect, data).model
        prices = real_prices(model, usage.input)
        if prices is None:
            event.notes = [f"no prices are known for {clip(model)!r}, so the defaults are used"]
    event.usage, event.cost_usd = usage, (prices or DEFAULT_PRICES).cost(usage)
