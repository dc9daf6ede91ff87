"""Responses from a script, with the counts of attempts that faults need."""

import asyncio
import functools
from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter

from lab.billing import counting
from lab.dialects import routes, vendors
from lab.dialects.wire import (
    Dialect,
    HttpResponse,
    InvalidRequest,
    Request,
    StampedReply,
    json_response,
)
from lab.errors import ScriptError, clip
from lab.plumbing import jsontext
from lab.plumbing.threads import in_thread
from lab.provider import delivery, final_reply
from lab.provider.embedding import Embedder
from lab.provider.mcp.endpoint import McpEndpoint
from lab.provider.mcp.toolbox import Toolbox
from lab.provider.source import HttpRequest, Source, Unplayed, let_others_catch_up
from lab.provider.store import ScopeStore
from lab.script import mismatches, turns
from lab.script.attempts import Attempt, Attempts, Progress
from lab.script.coverage import Coverage
from lab.script.faults import Fault
from lab.script.model import CACHE_MINIMUM, Script
from lab.script.respond import ScriptedTurn, respond
from lab.script.schedule import Schedule
from lab.trace.format import capture

_OPAQUE = attrgetter("opaque")
_STUCK_AFTER = 3
_LARGE = 256 * 1024  # bytes of a body, which take about 30 ms to count if they are all new


@dataclass(frozen=True)
class Options:
    schedule: Schedule = field(default_factory=Schedule)
    lenient: bool = False
    cache: bool = False
    strict: bool = False
    vendors: tuple[str, ...] = ()


class Scripted(Source):
    def __init__(self, script: Script, options: Options, store: ScopeStore) -> None:
        self.script = script
        self._options = options
        self._store = store
        self._attempts = Attempts()
        self._arrived: Counter[int] = Counter()  # whole replies, by branch
        self._is_strict = options.strict or script.strict
        self._coverage = Coverage(script, options.schedule)
        self._thought: set[tuple[int, int]] = set()  # the branches and turns that had reasoning
        self._embedder = Embedder(script)
        self.tools = McpEndpoint(Toolbox(script.tools)) if script.tools else None
        self._may_be_cut = functools.partial(options.schedule.may_cut, script)
        self._one_at_a_time = asyncio.Lock()  # a script's function need not be safe for threads

    def carry_on_after(self, attempt_header: str) -> None:
        """Takes up the count of attempts where an earlier server left it."""
        branch, turn, attempt = map(int, attempt_header.split("/"))
        self._attempts.progress[branch] = Progress(turn, attempt + 1)

    async def respond(self, request: HttpRequest) -> HttpResponse:
        route = request.route
        dialect = route.dialect
        try:
            if route.operation == "reply":
                await let_others_catch_up()
                parsed, size = await self._measured(request)
                await let_others_catch_up()
                return await self._reply(request, parsed, size)
            if route.operation == "embed" and dialect.embeddings:
                return await self._embedder.respond(dialect.embeddings, request)
            if route.operation == "count_tokens" and dialect.render_token_count:
                _, size = await self._measured(request)
                return json_response(jsontext.encode(dialect.render_token_count(size)))
        except InvalidRequest as invalid:
            response = dialect.render_error(invalid.error)
            if not invalid.error.is_negotiation:
                response.notes = (f"refused, as the real API would: {clip(str(invalid), 400)}",)
            return response
        if route.operation == "list_models":
            return json_response(jsontext.encode(dialect.render_models("lab")))
        if route.operation == "get_model":
            return json_response(jsontext.encode(dialect.render_model(route.model)))
        asked = f"{request.method} {clip(routes.whole_path(route.path))}"
        message = f"a script cannot answer {asked}. It answers {routes.SERVED}."
        raise ScriptError("lab_unknown_route", message, 404)

    async def _measured(self, request: HttpRequest) -> tuple[Request, int]:
        """The parsed request, and its input tokens. A large one does not hold up the others."""
        if len(request.data) > _LARGE:
            return await in_thread(lambda: self._measure(request))
        return self._measure(request)

    def _measure(self, request: HttpRequest) -> tuple[Request, int]:
        parsed = self._parse(request)
        return parsed, counting.input_tokens(parsed.conversation, request.route.dialect.counting)

    def _parse(self, request: HttpRequest) -> Request:
        route = request.route
        parsed = route.dialect.parse_request(request.data, route, self._store.recall)
        if parsed.violations and not self._options.lenient:
            raise InvalidRequest(parsed.violations[0])
        return parsed

    def unplayed(self) -> Unplayed:
        gaps = list(dict.fromkeys([*self._coverage.gaps(), *self._embedder.gaps()]))
        gaps += self.tools.toolbox.gaps() if self.tools else ()
        return Unplayed(gaps, []) if self._is_strict else Unplayed([], gaps)

    async def _reply(self, http: HttpRequest, request: Request, size: int) -> HttpResponse:
        dialect = http.route.dialect
        window = self.script.context_window
        if window and size > window and not request.may_truncate:
            return dialect.render_overflow(request, size, window)
        if self.script.may_be_slow:
            async with self._one_at_a_time:
                turn = await in_thread(lambda: self._turn_for(request))
        else:
            turn = self._turn_for(request)
        unoffered = list(mismatches.unoffered(turn.reply, request.conversation))
        breaches = [*mismatches.misfits(turn.reply, request.conversation), *request.breaches]
        if dialect.needs_reasoning_back and self._lost_reasoning(request, turn):
            breaches.append(f"the reasoning of turn {turn.turn - 1} was not sent back")
        if self._is_strict and (unoffered or breaches):
            place = self.script.place(turn.branch, turn.turn)
            raise ScriptError("lab_strict", f"{place}: {'; '.join(unoffered + breaches)}")
        doubts = self._doubts(turn)
        response = self._attempt(http, request, turn, size)
        response.notes = self._notes(request, turn, unoffered)
        response.warnings += (*breaches, *doubts, *request.doubts)
        return response

    def _turn_for(self, request: Request) -> ScriptedTurn:
        return respond(self.script, request.conversation, self._clues(request))

    def _clues(self, request: Request) -> turns.Clues:
        return turns.Clues(request.has_prefill, self._may_be_cut, self._arrived.__getitem__)

    def _attempt(
        self, http: HttpRequest, request: Request, turn: ScriptedTurn, size: int
    ) -> HttpResponse:
        schedule = self._options.schedule
        faults = schedule.faults_at(self.script, turn)
        may_fail = bool(faults or schedule.chaos)
        retries = vendors.retries_so_far(http.headers) if may_fail else 0
        attempt = Attempt(turn.branch, turn.turn, http.data, request.conversation.messages, retries)
        number = self._attempts.number(attempt, faults)
        fault = schedule.fault_for(faults, turn.turn, number) if may_fail else None
        response = self._answer(http.route.dialect, request, turn, size, fault)
        if fault is None:
            self._arrived[turn.branch] += turn.turn == self._arrived[turn.branch]
        else:
            response.headers[capture.ATTEMPT_HEADER] = f"{turn.branch}/{turn.turn}/{number}"
        self._attempts.met(attempt, number, fault)
        response.headers[http.route.dialect.id_header] = f"req_{turn.stamp}"
        return response

    def _answer(
        self, dialect: Dialect, request: Request, turn: ScriptedTurn, size: int, fault: Fault | None
    ) -> HttpResponse:
        if fault is None:
            response = self._serve(dialect, request, turn, size, None)
        else:
            delivery.check_expressible(fault, dialect, request, bool(turn.reply.calls))
            instead = delivery.instead_of_reply(dialect, request, size, fault)
            response = instead or self._serve(dialect, request, turn, size, fault)
            response.headers[capture.FAULT_HEADER] = fault.name
        response.branch = self.script.branches[turn.branch].name if turn.branch else ""
        self._coverage.add(turn, fault)
        return response

    def _serve(
        self, dialect: Dialect, request: Request, turn: ScriptedTurn, size: int, fault: Fault | None
    ) -> HttpResponse:
        reply, usage, thought = final_reply.finish(dialect, request, turn, size, fault)
        minimum, cache_break = self.script.cache_minimum, ""
        if self._options.cache or minimum is not None:
            minimum = CACHE_MINIMUM if minimum is None else minimum
            usage, cache_break = self._store.through_cache(
                dialect.cache, minimum, request.conversation, turn.branch, usage
            )
        if turn.usage:
            usage = final_reply.with_pinned_cache(usage, turn.usage)
        quirk = fault.name if fault else ""
        stamped = StampedReply(
            reply, None if quirk == "no_usage" else usage, turn.stamp, quirk, thought
        )
        if reply.reasoning:
            self._thought.add((turn.branch, turn.turn))
        response = delivery.rendered(dialect, request, stamped, fault)
        latency = self.script.latency
        response.first_delay, writing = latency.first_token, latency.per_token * usage.output
        if request.stream:
            response.delay = writing / len(response.chunks)
        else:
            response.first_delay += writing
        if dialect.to_store:
            self._store.keep(dialect.to_store(request, stamped), usage)
        response.usage, response.cache_break = usage, cache_break
        tariff = self.script.tariff_for(request.conversation.model)
        response.charge, response.warnings = tariff.charge, (tariff.guess,) if tariff.guess else ()
        return response

    def _lost_reasoning(self, request: Request, turn: ScriptedTurn) -> bool:
        had_some = (turn.branch, turn.turn - 1) in self._thought
        return had_some and mismatches.lost_reasoning(
            request.conversation, request.has_foreign_reasoning
        )

    def _doubts(self, turn: ScriptedTurn) -> list[str]:
        """Says so where the turn was found on weak evidence."""
        doubt = turn.found.doubt
        if not (
            doubt or turn.found.is_stamped or self._coverage.has_reached(turn.branch, turn.turn - 1)
        ):
            doubt = f"the history seems to hold turn {turn.turn - 1}, which was not served here"
        place = self.script.place(turn.branch, turn.turn) if doubt else ""
        return [f"{place} may be the wrong turn: {doubt}"] if doubt else []

    def _notes(self, request: Request, turn: ScriptedTurn, unoffered: list[str]) -> tuple[str, ...]:
        conversation, progress = request.conversation, self._attempts.progress[turn.branch]
        found = [
            f"the real API would refuse this: {clip(f.message, 400)}"
            for f in request.violations[:5]
        ]
        found += unoffered
        if any(map(_OPAQUE, conversation.messages)):
            found.append("a part that is not text, such as an image, is counted as 0 tokens")
        if progress.served == _STUCK_AFTER and (turn.reply.calls or self._has_next(turn)):
            found.append(
                f"turn {turn.turn} was served {_STUCK_AFTER} times in a row. If that was one "
                "run, the turn cannot advance: the agent sends none of the model's replies back."
            )
        return tuple(found)

    def _has_next(self, turn: ScriptedTurn) -> bool:
        branches = self.script.branches
        return bool(branches and branches[turn.branch].step_at(turn.turn + 1))
