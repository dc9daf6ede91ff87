"""Responses from a recording, with any faults that are laid over it."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from lab.conversation import Conversation, Reasoning, Reply, Usage
from lab.dialects.wire import Dialect, HttpResponse, Request, StampedReply
from lab.errors import LabError, ScriptError
from lab.provider import delivery, final_reply
from lab.provider.mcp.endpoint import McpEndpoint
from lab.provider.mcp.toolbox import Toolbox
from lab.provider.source import HttpRequest, LiveResponse, Source, Unplayed
from lab.script import mismatches, turns
from lab.script.faults import KINDS, Fault
from lab.script.model import Script
from lab.script.respond import ScriptedTurn
from lab.script.schedule import Schedule
from lab.script.schema import Pinned
from lab.script.tools import ScriptedTool
from lab.trace.format import capture
from lab.trace.format.events import McpCall
from lab.trace.format.exchanges import Exchange, Trace
from lab.trace.matching import advice, effects, lineage
from lab.trace.matching.playback import ComparableRequest, Playback

_REMEDY = (
    "If the change is meant, accept it with --update (in pytest, --lab-update), or record again. "
    "To see what differs in later turns too, add --keep-going (--lab-keep-going)."
)
_UNMASKED = (
    "was recorded with a secret masked that is not masked now. "
    "Give the same --redact rules as then, or record again."
)
_NO_BRANCHES = Script("", "", [])


@dataclass(frozen=True, kw_only=True)
class ReplayOptions:
    schedule: Schedule = field(default_factory=Schedule)
    strict: bool = False
    # With either of these, a changed request gets the reply of the turn that it stands for.
    keeps_going: bool = False  # it still fails the run
    updates: bool = False  # it takes the recorded one's place


def _tools_of(trace: Trace) -> dict[str, ScriptedTool]:
    try:
        return msgspec.convert(trace.header.tools, dict[str, ScriptedTool])
    except msgspec.ValidationError as error:
        raise LabError(f"{trace.name}, line 1: damaged tools: {error}") from None


class Replayed(Source):
    """It reaches an upstream only if it is given one, for the requests that were not recorded."""

    def __init__(
        self, playback: Playback, options: ReplayOptions, upstream: Source | None = None
    ) -> None:
        self._playback, self._options, self._upstream = playback, options, upstream
        self.takes_any_path = playback.trace.header.format > 1
        self.is_live = upstream is not None
        self._tool_calls: list[McpCall] = []
        self._toolbox = Toolbox(
            _tools_of(playback.trace), on_call=lambda _, call: self._tool_calls.append(call)
        )
        self.tools = McpEndpoint(self._toolbox) if self._toolbox.tools else None
        self.has_only_tools = not playback.trace.exchanges
        self.has_changed = False
        self._unmasks_a_request = False
        self._unseen = advice.Unseen()
        self._attempts: Counter[int] = Counter()  # that met a fault, by turn
        self._fired: set[int] = set()
        self._corrupted: dict[Exchange, Fault] = {}  # by a fault that the agent need not retry
        last = max(
            (e.turn for e in playback.trace.exchanges.values() if e.is_for_model), default=-1
        )
        for each in options.schedule.injections:
            step = each.step
            is_there = each.goes_by_attempt and not step.branch and (step.number or 0) <= last
            if not is_there or each.fault.name not in KINDS:
                cause = f"{playback.trace.name} has the turns 0 to {last}, and no branches"
                raise LabError(f"a fault on turn {step} would never fire: {cause}")

    async def respond(self, request: HttpRequest) -> HttpResponse | LiveResponse:
        playback = self._playback
        data = capture.without_boundary(request.data, request.headers.get("content-type", ""))
        query = capture.query_of(request.route.query)
        asked = playback.comparable(request.method, request.route.path, query, data)
        if exchange := playback.find(asked):
            self._check_masks(exchange, asked)
            return self._faulted(request, exchange) or self._played(exchange)
        if self._upstream:
            return await self._passed_on(self._upstream, request, asked)
        if not (self._options.keeps_going or self._options.updates):
            raise ScriptError(
                "lab_replay_miss", f"{playback.trace.name}: {playback.miss(asked, _REMEDY)}"
            )
        return self._in_place_of(request, asked)

    def unplayed(self) -> Unplayed:
        if name := self._unmasked_tool():
            return Unplayed([f"a call of the tool {name} {_UNMASKED}"], [])
        gaps = [
            f"{self._playback.trace.name}, turn {step}: the fault {fault.name} never fired"
            for step, fault in self._options.schedule.injections
            if id(fault) not in self._fired
        ]
        # An agent may give up at a corrupted reply, and it must at an error that lasts.
        errors = self._left_before(_may_stop_at)
        gaps += [] if errors else self._left_before(_blocks)
        changes, accepted = [] if errors else self._other_effects(), []
        if self._options.updates:
            accepted = [f"accepted: {each}" for each in changes]
        else:
            errors += changes
        if self._options.strict:
            return Unplayed(errors + gaps, accepted)
        return Unplayed(errors, gaps + accepted)

    def _left_before(self, may_stop: Callable[[Fault], bool]) -> list[str]:
        """Says what was never played, up to the first such fault that was not passed."""
        stops = (
            exchange.request.seq
            for exchange, fault in self._corrupted.items()
            if exchange.request.seq in self._playback.unplayed and may_stop(fault)
        )
        end = min(stops, default=math.inf)
        left = self._playback.left_over(lambda e: e in self._corrupted or e.request.seq > end)
        return [left] if left and not self._upstream else []

    def _other_effects(self) -> list[str]:
        """The requests do not show what the agent had the script's tools do."""
        playback = self._playback
        recorded = effects.calls_in(playback.trace)
        if recorded is None:
            return []
        gave_up = any(
            _may_stop_at(fault) and exchange.request.seq in playback.unplayed
            for exchange, fault in self._corrupted.items()
        )
        comparison = effects.Comparison("the recording", "this run", playback.normalised)
        found = comparison.of_effects(recorded, self._tool_calls, may_be_fewer=gave_up)
        return [f"{playback.trace.name}: {each}" for each in dict.fromkeys(found)]

    def _unmasked_tool(self) -> str:
        calls = self._tool_calls if self._options.updates else ()
        return next((call.name for call in calls if self._playback.unmasks(call)), "")

    @property
    def may_hold_secret(self) -> bool:
        return self._unmasks_a_request or bool(self._unmasked_tool())

    @property
    def is_as_recorded(self) -> bool:
        return not (self.has_changed or self._playback.unplayed or self._other_effects())

    def _played(self, exchange: Exchange) -> HttpResponse:
        response = self._playback.play(exchange)
        if response is None:
            return HttpResponse(0, {}, [], "hang")
        return capture.from_event(response)

    async def _passed_on(
        self, upstream: Source, request: HttpRequest, asked: ComparableRequest
    ) -> HttpResponse | LiveResponse:
        self.has_changed = True
        recorded = next(self._playback.nearest(asked), None)
        if recorded:  # it may be another request altogether, which has no such secret
            self._check_masks(recorded, asked, self._playback.masks_gone(recorded, asked))
        news = self._news(recorded, asked) if recorded else ""
        given = await upstream.respond(request)
        response = given.response if isinstance(given, LiveResponse) else given
        response.warnings = (f"recorded anew: {news}",) if news else ()
        return given

    def _in_place_of(self, request: HttpRequest, asked: ComparableRequest) -> HttpResponse:
        """The reply of the recorded turn that a changed request stands for."""
        playback = self._playback
        causes = []
        for recorded in playback.nearest(asked):
            if not (cause := self._misfit(recorded, request)):
                break
            causes.append(cause)
        else:
            cause = causes[0] if causes else "the agent asks for more than was recorded"
            remedy = (
                f"The turns no longer line up: {cause}. To record from here on, add an upstream."
            )
            raise ScriptError(
                "lab_replay_miss", f"{playback.trace.name}: {playback.miss(asked, remedy)}"
            )
        self._check_masks(recorded, asked)
        self.has_changed = True
        news, response = self._news(recorded, asked), self._played(recorded)
        if not self._options.updates:
            response.lab_error = news
        elif news:
            response.warnings = (f"accepted: {news}",)
        return response

    def _misfit(self, recorded: Exchange, http: HttpRequest) -> str:
        """Why the recorded response cannot be the answer to a request that has changed, if so."""
        route = http.route
        if not (recorded.is_for_model and route.operation == "reply"):
            return "only a model's reply can be kept for a changed request"
        old, new = recorded.parse_request(), capture.parse_request(route, http.data)
        if (recorded.route.dialect, old.stream) != (route.dialect, new.stream):
            return "the reply was recorded in another form"
        was, now = old.conversation, new.conversation
        openings, replies = self._openings_and_replies
        # A reply in a conversation's first request is an example, and so part of the prompt.
        is_example = recorded in openings and _last_reply(now) not in replies
        is_other = _last_reply(was) != _last_reply(now) and not is_example
        if is_other or old.previous_id != new.previous_id:
            return "the request goes on from another reply"
        if [m.role for m in was.messages[-1:]] != [m.role for m in now.messages[-1:]]:
            return "the request ends in another kind of message"
        return _unfit_reply(recorded.parsed.reply, was, now)

    @functools.cached_property
    def _openings_and_replies(self) -> tuple[set[Exchange], set[object]]:
        nodes = lineage.nodes(self._playback.trace)
        openings = {each for node in nodes if not node.parent for each in node.attempts}
        return openings, {lineage.gist(node.exchange.parsed.reply) for node in nodes}

    def _news(self, recorded: Exchange, asked: ComparableRequest) -> str:
        """How the request differs, but for what an earlier one has shown."""
        if not (fresh := self._unseen.of(self._playback.differences(recorded, asked))):
            return ""
        explained = advice.explained(fresh, "recorded", "sent")
        name = self._playback.trace.name
        return f"{name}: the request differs from recorded turn {recorded.turn} {explained}"

    def _check_masks(self, recorded: Exchange, asked: ComparableRequest, gone: int = 0) -> None:
        """A trace is never rewritten with a secret that it had masked."""
        if not self._options.updates:
            return
        was = self._playback.masks_recorded(recorded)
        if was and self._playback.masks_in(asked) < was - gone:
            self._unmasks_a_request = True
            raise ScriptError("lab_replay_miss", f"turn {recorded.turn} {_UNMASKED}")

    def _faulted(self, http: HttpRequest, exchange: Exchange) -> HttpResponse | None:
        schedule, number = self._options.schedule, exchange.turn
        if not (schedule.injections and exchange.is_reply):
            return None
        reply = exchange.parsed.reply
        usage = reply.usage or Usage()
        said = reply.with_parts(part for part in reply.parts if not isinstance(part, Reasoning))
        turn = ScriptedTurn(0, number, said, (), Pinned(usage.input), turns.Found(number))
        dialect, request = http.route.dialect, capture.parse_request(http.route, http.data)
        request.conversation.turn, request.body = number, http.data
        possible = functools.partial(final_reply.is_possible, dialect, request, _NO_BRANCHES, turn)
        faults = schedule.faults_at(_NO_BRANCHES, turn, possible)
        fault = schedule.fault_for(faults, number, self._attempts[number])
        if fault is None:
            return None
        response = _with_fault(dialect, request, turn, usage.input, fault)
        response.headers[capture.FAULT_HEADER] = fault.name
        self._attempts[number] += 1
        self._fired.add(id(fault))
        is_reply = fault.gives_a_reply
        if is_reply or fault.is_persistent:
            self._corrupted[exchange] = fault
        if is_reply and exchange.response:
            recorded = capture.from_event(exchange.response)
            response.usage, response.charge = recorded.usage, recorded.charge
        if is_reply and not _corrupts_content(fault):  # so the next request like it is no retry
            self._playback.put_last(exchange)
        return response


def _corrupts_content(fault: Fault) -> bool:
    return fault.gives_a_reply and (fault.name == "duplicate_ids" or not fault.keeps_the_reply)


def _blocks(fault: Fault) -> bool:
    return fault.is_persistent and (not fault.gives_a_reply or _corrupts_content(fault))


def _may_stop_at(fault: Fault) -> bool:
    return _corrupts_content(fault) or _blocks(fault)


def _with_fault(
    dialect: Dialect, request: Request, turn: ScriptedTurn, size: int, fault: Fault
) -> HttpResponse:
    """A reply that a fault alters or cuts is rendered afresh, from its text and calls."""
    final_reply.check_possible(dialect, request, _NO_BRANCHES, turn, fault)
    turn = final_reply.after_a_misstep(dialect, request, _NO_BRANCHES, turn, fault)
    if instead := delivery.instead_of_reply(dialect, request, size, fault):
        return instead
    reply, usage, _ = final_reply.finish(dialect, request, turn, size, fault)
    stamped = StampedReply(
        reply, None if fault.name == "no_usage" else usage, turn.stamp, fault.name
    )
    return delivery.rendered(dialect, request, stamped, fault)


def _last_reply(conversation: Conversation) -> tuple[object, ...] | None:
    replies = (each for each in reversed(conversation.messages) if each.role == "assistant")
    return next(map(lineage.gist, replies), None)


def _unfit_reply(reply: Reply, was: Conversation, now: Conversation) -> str:
    """Why no model could give the recorded reply to the changed request, if so."""
    forms = [each.response_format.name if each.response_format else None for each in (was, now)]
    if forms[0] != forms[1]:
        return "the request asks for another schema"
    for call in reply.calls:
        if was.offers(call.name) and not now.offers(call.name):
            return f"the recorded reply calls {call.name}, which is no longer offered"
    if any(mismatches.misfits(reply, was)):  # a real model does not always keep to a schema either
        return ""
    return next(mismatches.misfits(reply, now), "").replace("the script", "the recorded reply", 1)
