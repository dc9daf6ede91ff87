"""A script's answers to requests for embeddings."""

from decimal import Decimal

from lab.billing import tokens
from lab.billing.prices import Prices, Tariff
from lab.conversation import Conversation, Usage
from lab.dialects.wire import (
    ApiError,
    Embeddings,
    HttpResponse,
    InvalidRequest,
    Request,
)
from lab.plumbing import limits
from lab.plumbing.threads import in_thread
from lab.provider import delivery
from lab.provider.source import HttpRequest
from lab.script import embeddings
from lab.script.faults import Fault
from lab.script.model import Script
from lab.script.schedule import for_attempt
from lab.trace.format import capture

_TARIFF = Tariff(Prices(Decimal("0.02"), Decimal("0.02"), Decimal(0)))


class Embedder:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._attempts = 0
        self._fired: set[int] = set()

    async def respond(
        self, codec: Embeddings, request: HttpRequest, fault: Fault | None = None
    ) -> HttpResponse:
        asked = codec.parse_request(request.data, request.route)
        if len(asked.inputs) * asked.dimensions > limits.EMBEDDED_VALUES:
            cause = (
                f"The vectors would be over the lab's limit of {limits.EMBEDDED_VALUES:,} values."
            )
            raise InvalidRequest(ApiError(cause))
        sizes = (
            tokens.count_once(each) if isinstance(each, str) else len(each) for each in asked.inputs
        )
        size = await in_thread(lambda: sum(sizes))
        fault = fault or for_attempt(self._script.embedding_faults, self._attempts)
        self._attempts += 1
        plain = Request(Conversation((), model=asked.model), False, [])
        response = fault and delivery.instead_of_reply(request.route.dialect, plain, size, fault)
        if not response:
            vectors = await in_thread(
                lambda: [embeddings.vector(each, asked.dimensions) for each in asked.inputs]
            )
            response = delivery.plain(codec.render_response(asked, vectors, size), fault)
            by_model = self._script.prices_by_model
            tariff = self._script.tariff_for(asked.model) if by_model else _TARIFF
            response.usage, response.charge = Usage(size), tariff.charge
            if tariff.guess:
                response.warnings = (*response.warnings, tariff.guess)
        if fault:
            self._fired.add(id(fault))
            response.headers[capture.FAULT_HEADER] = fault.name
        return response

    def gaps(self) -> list[str]:
        unfired = (fault for fault in self._script.embedding_faults if id(fault) not in self._fired)
        place = f"{self._script.place(0)}, embeddings"
        return [f"{place}: the fault {fault.name} never fired" for fault in unfired]
