"""Responses from a script, with the counts of attempts that faults need."""

import asyncio
import functools
from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from lab.billing import counting
from lab.conversation import Reply
from lab.dialects import routes, vendors
from lab.dialects.wire import (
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
from lab.provider.seams import Listener, ReplyRecord, TurnPolicy
from lab.provider.source import HttpRequest, Source, Unplayed, let_others_catch_up
from lab.provider.store import ScopeStore
from lab.script import mismatches, turns
from lab.script.attempts import Attempt, Attempts, Progress
from lab.script.coverage import Coverage
from lab.script.faults import KILL, Fault
from lab.script.model import CACHE_MINIMUM, Script
from lab.script.respond import ScriptedTurn, branch_for, respond
from lab.script.schedule import OncePerRun, Schedule
from lab.script.steps import caller_of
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
    def __init__(
        self,
        script: Script,
        options: Options,
        store: ScopeStore,
        turn_policy: TurnPolicy | None = None,
        fault_policy: OncePerRun | None = None,
        listener: Listener | None = None,
    ) -> None:
        self.script = script
        self._options = options
        self._store = store
        self._turn_for = turn_policy or self.scripted_turn
        once = [each for each in options.schedule.injections if not each.goes_by_attempt]
        self._laid_over = OncePerRun(once) if once else fault_policy
        self._listener = listener
        self._attempts = Attempts()
        self._arrived: Counter[int] = Counter()  # complete replies, by branch
        self._is_strict = options.strict or script.strict
        self._coverage = Coverage(script, options.schedule)
        self._thought: set[tuple[int, int]] = set()  # the branches and turns that had reasoning
        self._may_be_endless = options.schedule.may_be_endless(script)
        self._taken_back: tuple[str, ...] = ()  # for the variations that have been sent
        on_call = listener.on_tool_call if listener else None
        self._embedder = Embedder(script, self._laid_over, on_call)
        if script.tools:
            self.tools = McpEndpoint(Toolbox(script.tools, self._laid_over, on_call))
            self.has_only_tools = not (script.function or any(b.steps for b in script.branches))
        self._may_be_cut = functools.partial(options.schedule.may_cut, script)
        self._one_at_a_time = asyncio.Lock()  # a script's function need not be safe for threads

    def carry_on_after(self, attempt_header: str) -> None:
        """Takes up the count of attempts where an earlier server left it."""
        branch, turn, attempt = map(int, attempt_header.split("/"))
        self._attempts.progress[branch] = Progress(turn, attempt + 1)

    async def respond(self, request: HttpRequest) -> HttpResponse:
        route, record = request.route, ReplyRecord(request)
        dialect, is_for_reply = route.dialect, route.operation == "reply"
        try:
            if is_for_reply:
                await let_others_catch_up()
                parsed = await self._measured(record)
                await let_others_catch_up()
                record.response = await self._reply(record, parsed)
                return record.response
            if route.operation == "embed" and dialect.embeddings:
                lenient = self._options.lenient
                return await self._embedder.respond(dialect.embeddings, request, lenient)
            if route.operation == "count_tokens" and dialect.render_token_count:
                await self._measured(record)
                count = dialect.render_token_count(record.input_tokens)
                return json_response(jsontext.encode(count))
        except InvalidRequest as invalid:
            record.refusal, response = invalid.error, dialect.render_error(invalid.error)
            if not invalid.error.is_negotiation:
                response.notes = (f"refused, as the real API would: {clip(str(invalid), 400)}",)
            return response
        except ScriptError as error:
            record.error = error
            raise
        finally:
            # A request whose client went away before its turn was chosen is no step of the run.
            if (
                self._listener
                and is_for_reply
                and (record.response or record.refusal or record.error)
            ):
                self._listener.on_reply(record)
        if route.operation == "list_models":
            return json_response(jsontext.encode(dialect.render_models("lab")))
        if route.operation == "get_model":
            return json_response(jsontext.encode(dialect.render_model(route.model)))
        asked = f"{request.method} {clip(routes.whole_path(route.path))}"
        message = f"a script cannot answer {asked}. It answers {routes.SERVED}."
        raise ScriptError("lab_unknown_route", message, 404)

    async def _measured(self, record: ReplyRecord) -> Request:
        """Parses the request and counts its tokens. A large one does not hold up the others."""
        if len(record.http.data) > _LARGE:
            return await in_thread(lambda: self._measure(record))
        return self._measure(record)

    def _measure(self, record: ReplyRecord) -> Request:
        data, route = record.http.data, record.http.route
        parsed = record.request = route.dialect.parse_request(data, route, self._store.recall)
        parsed.body = data
        if parsed.violations and self._taken_back:
            left = (
                e for e in parsed.violations if not any(w in e.message for w in self._taken_back)
            )
            parsed.violations = list(left)
        if parsed.violations and not self._options.lenient:
            raise InvalidRequest(parsed.violations[0])
        record.input_tokens = counting.input_tokens(parsed.conversation, route.dialect.counting)
        return parsed

    def unplayed(self) -> Unplayed:
        gaps = list(dict.fromkeys([*self._coverage.gaps(), *self._embedder.gaps()]))
        gaps += self.tools.toolbox.gaps() if self.tools else ()
        unfired = self._laid_over.unfired if self._laid_over else ()
        gaps += [f"the fault {each} never fired" for each in unfired]
        return Unplayed(gaps, []) if self._is_strict else Unplayed([], gaps)

    async def _reply(self, record: ReplyRecord, request: Request) -> HttpResponse:
        dialect, window = record.http.route.dialect, self.script.context_window
        if window and record.input_tokens > window and not request.may_truncate:
            return dialect.render_overflow(request, record.input_tokens, window)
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
        response = self._attempt(record, request, turn)
        response.notes = self._notes(request, turn, unoffered)
        response.warnings += (*breaches, *doubts, *request.doubts)
        if request.reasoning_doubts and turn.reply.reasoning:
            response.warnings += request.reasoning_doubts
        return response

    def scripted_turn(self, request: Request) -> ScriptedTurn:
        """The turn policy that holds if none was given."""
        script, asked = self.script, request.conversation
        clues = turns.Clues(request.has_prefill, self._may_be_cut, self._arrived.__getitem__)
        if self._may_be_endless:
            branch = branch_for(script, asked)[0]
            found = turns.find(script, branch, asked.messages, clues)
            if fault := self._options.schedule.endless_by(script, branch, found.turn):
                return ScriptedTurn(branch, found.turn, Reply(), (fault,), None, found)
        return respond(script, asked, clues)

    def _attempt(self, record: ReplyRecord, request: Request, turn: ScriptedTurn) -> HttpResponse:
        http, schedule, messages = (
            record.http,
            self._options.schedule,
            request.conversation.messages,
        )

        def is_possible(fault: Fault) -> bool:
            return final_reply.is_possible(http.route.dialect, request, self.script, turn, fault)

        faults = schedule.faults_at(self.script, turn, is_possible)
        may_fail = bool(faults or schedule.chaos)
        retries = vendors.retries_so_far(http.headers) if may_fail else 0
        attempt = Attempt(turn.branch, turn.turn, http.data, messages, retries)
        number = self._attempts.number(attempt, faults)
        if self._laid_over:
            record.step = self.script.step_id(turn.branch, turn.turn, caller_of(messages))
            if fault := self._laid_over.fault_at(record.step, is_possible):
                return self._answer(record, request, turn, fault)
        fault = schedule.fault_for(faults, turn.turn, number) if may_fail else None
        response = self._answer(record, request, turn, fault)
        if fault is None:
            self._arrived[turn.branch] += turn.turn == self._arrived[turn.branch]
        else:
            response.headers[capture.ATTEMPT_HEADER] = f"{turn.branch}/{turn.turn}/{number}"
        self._attempts.met(attempt, number, fault)
        response.headers[http.route.dialect.id_header] = f"req_{turn.stamp}"
        return response

    def _answer(
        self, record: ReplyRecord, request: Request, turn: ScriptedTurn, fault: Fault | None
    ) -> HttpResponse:
        if fault is None:
            response = self._serve(record, request, turn, None)
        else:
            dialect = record.http.route.dialect
            instead = delivery.instead_of_reply(dialect, request, record.input_tokens, fault)
            if fault.name != KILL:
                final_reply.check_possible(dialect, request, self.script, turn, fault)
            taken = final_reply.after_a_misstep(dialect, request, self.script, turn, fault)
            response = instead or self._serve(record, request, taken, fault)
            if taken.turn != turn.turn:
                self._coverage.add(turn, fault)
                turn = replace(turn, turn=taken.turn, faults=())
            rows = dialect.variations.named(fault.names)
            self._taken_back = tuple({*self._taken_back, *(e.takes_back for e in rows)} - {""})
            response.headers[capture.FAULT_HEADER] = fault.name
        record.turn, record.fault = turn, fault
        response.branch = self.script.branches[turn.branch].name if turn.branch else ""
        self._coverage.add(turn, fault)
        return response

    def _serve(
        self, record: ReplyRecord, request: Request, turn: ScriptedTurn, fault: Fault | None
    ) -> HttpResponse:
        dialect, size = record.http.route.dialect, record.input_tokens
        reply, usage, thought = final_reply.finish(dialect, request, turn, size, fault)
        record.sent = reply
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
        if (
            progress.served == _STUCK_AFTER
            and not turn.again
            and (turn.reply.calls or self._has_next(turn))
        ):
            found.append(
                f"turn {turn.turn} was served {_STUCK_AFTER} times in a row. If that was one "
                "run, the turn cannot advance: the agent sends none of the model's replies back."
            )
        return tuple(found)

    def _has_next(self, turn: ScriptedTurn) -> bool:
        branches = self.script.branches
        return bool(branches and branches[turn.branch].step_at(turn.turn + 1))
