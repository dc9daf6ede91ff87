"""A script's answers to requests for embeddings."""

from collections.abc import Callable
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
from lab.script.schedule import OncePerRun, for_attempt
from lab.script.steps import EMBEDDINGS, StepId
from lab.trace.format import capture
from lab.trace.format.events import McpCall

_TARIFF = Tariff(Prices(Decimal("0.02"), Decimal("0.02"), Decimal(0)))


class Embedder:
    def __init__(
        self,
        script: Script,
        laid_over: OncePerRun | None,
        on_call: Callable[[StepId, McpCall], None] | None,
    ) -> None:
        self._script, self._laid_over, self._on_call = script, laid_over, on_call
        self._attempts = 0
        self._fired: set[int] = set()
        self._numbers: dict[int, int] = {}  # by the hash of a body, so that a retry keeps its own

    async def respond(self, codec: Embeddings, request: HttpRequest, lenient: bool) -> HttpResponse:
        asked = codec.parse_request(request.data, request.route)
        if len(asked.inputs) * asked.dimensions > limits.EMBEDDED_VALUES:
            cause = (
                f"The vectors would be over the lab's limit of {limits.EMBEDDED_VALUES:,} values."
            )
            raise InvalidRequest(ApiError(cause))
        counts = (
            tokens.count_once(each) if isinstance(each, str) else len(each) for each in asked.inputs
        )
        sizes = await in_thread(lambda: list(counts))
        size, excess = sum(sizes), codec.excess(sizes)
        if excess and asked.has_vendors_limits and not lenient:
            raise InvalidRequest(ApiError(excess))
        fault = self._fault_for(request)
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
        response.warnings += (f"the real API may refuse this: {excess}",) if excess else ()
        if fault:
            self._fired.add(id(fault))
            response.headers[capture.FAULT_HEADER] = fault.name
        return response

    def _fault_for(self, request: HttpRequest) -> Fault | None:
        own = for_attempt(self._script.embedding_faults, self._attempts)
        if self._laid_over is None:
            return own
        number = self._numbers.setdefault(hash(request.data), len(self._numbers))
        step = StepId(number, tool=EMBEDDINGS)
        fault = self._laid_over.fault_at(step) or own
        if self._on_call:
            name = fault.name if fault else ""
            self._on_call(step, McpCall(name=EMBEDDINGS, arguments="", ran=False, fault=name))
        return fault

    def gaps(self) -> list[str]:
        unfired = (fault for fault in self._script.embedding_faults if id(fault) not in self._fired)
        place = f"{self._script.place(0)}, embeddings"
        return [f"{place}: the fault {fault.name} never fired" for fault in unfired]
