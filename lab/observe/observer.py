"""A script's source that notes each step, for the rules to judge afterwards."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from itertools import takewhile

from lab.conversation import Call, Message, Reply
from lab.dialects.wire import Dialect, HttpResponse, InvalidRequest, Request
from lab.errors import ScriptError, clip
from lab.observe.observation import Answer, Asked, Step, Used, key_of
from lab.plumbing.jsontext import Object
from lab.provider import delivery, final_reply
from lab.provider.mcp.endpoint import McpEndpoint
from lab.provider.mcp.toolbox import Toolbox
from lab.provider.scripted import Options, Scripted
from lab.provider.source import HttpRequest
from lab.provider.store import ScopeStore, SharedRoom
from lab.script import turns
from lab.script.faults import KINDS, Fault
from lab.script.model import Script
from lab.script.respond import ScriptedTurn, branch_for
from lab.script.tools import TOOL_FAULTS
from lab.trace.format.events import McpCall
from lab.trace.views import tool_calls


def digest_of(messages: Sequence[Message]) -> str:
    return hashlib.sha256(ascii([(m.role, m.text) for m in messages]).encode()).hexdigest()[:6]


class Observer(Scripted):
    def __init__(self, script: Script, options: Options, most_steps: int) -> None:
        super().__init__(script, options, ScopeStore(SharedRoom()))
        self.steps: list[Step] = []
        self.most_steps = most_steps
        self.wants_kill = False  # set for the runner, which ends the agent and clears it
        self.tools = McpEndpoint(_Tools(self)) if script.tools else None
        self._in_hand: dict[int, Asked] = {}  # by the identity of the parsed request

    @property
    def is_runaway(self) -> bool:
        return len(self.steps) > self.most_steps

    def tool_fault(self, place: str) -> Fault | None:
        """One that is laid over the script's own."""
        return None

    def _parse(self, request: HttpRequest) -> Request:
        if request.route.operation != "reply":
            return super()._parse(request)
        asked = Asked()
        try:
            parsed = request.route.dialect.parse_request(
                request.data, request.route, self._store.recall
            )
            messages = parsed.conversation.messages
            asked.caller = digest_of(list(takewhile(lambda m: m.role != "assistant", messages)))
            asked.digest = digest_of(messages)
            self._in_hand[id(parsed)] = asked
            if earlier := self._goes_on_from(parsed):
                asked.answers = list(_answers(earlier, messages))
            if parsed.violations:
                raise InvalidRequest(parsed.violations[0])
        except InvalidRequest as invalid:
            asked.refusal = "" if invalid.error.is_negotiation else clip(str(invalid), 300)
            raise
        finally:
            if asked.digest or asked.refusal:
                self.steps.append(asked)
        return parsed

    def _goes_on_from(self, request: Request) -> Asked | None:
        """The step whose reply is the last one in this request."""
        conversation, caller = request.conversation, self._in_hand[id(request)].caller
        if not any(message.role == "assistant" for message in conversation.messages):
            return None
        with contextlib.suppress(ScriptError):
            branch = branch_for(self.script, conversation)[0]
            turn = turns.find(
                self.script, branch, self._history(request), self._clues(request)
            ).turn
            by_arrival = self.script.branches and self.script.branches[branch].by_arrival
            served = [
                step
                for step in self.steps
                if isinstance(step, Asked) and step.sent and step.branch == branch
                if (step.caller == caller if by_arrival else step.turn == turn - 1)
            ]
            return max(reversed(served), key=lambda step: step.caller == caller, default=None)
        return None

    def _history(self, request: Request) -> tuple[Message, ...]:
        """The messages that the turn is found from."""
        return request.conversation.messages

    def _answer(
        self, dialect: Dialect, request: Request, turn: ScriptedTurn, size: int, fault: Fault | None
    ) -> HttpResponse:
        response = super()._answer(dialect, request, turn, size, fault)
        asked = self._placed(request, turn)
        asked.fault = fault.name if fault else ""
        asked.is_whole = not fault or KINDS[fault.name].group == "quirk" or fault.name == "no_usage"
        is_streamed_in_part = asked.fault in delivery.CUTS and request.stream
        if asked.is_whole or is_streamed_in_part or KINDS[asked.fault].group == "content":
            asked.sent = (
                final_reply.finish(dialect, request, turn, size, fault)[0] if fault else turn.reply
            )
        asked.is_whole |= asked.fault == "duplicate_ids"
        return response

    def _placed(self, request: Request, turn: ScriptedTurn) -> Asked:
        asked = self._in_hand[id(request)]
        name = self.script.branches[turn.branch].name or str(turn.branch) if turn.branch else ""
        asked.place = f"{name}/{turn.turn}".removeprefix("/")
        asked.branch, asked.turn, asked.reply = turn.branch, turn.turn, turn.reply
        asked.is_repeat = turn.again > 0
        return asked


def _answers(earlier: Asked, messages: Sequence[Message]) -> Iterator[Answer]:
    at = max(index for index, message in enumerate(messages) if message.role == "assistant")
    # Some agents send each call as a message of its own, with its result after it.
    while at and _is_part_of(earlier.reply, messages, before := _assistant_before(messages, at)):
        at = before
    echoed = [call for message in messages[at:] for call in message.calls]
    results = dict(tool_calls.paired(echoed, messages[at:]))
    waiting, broken = dict(enumerate(echoed)), earlier.broken_calls
    for index, call in enumerate(earlier.reply.calls):
        same = (i for i, each in waiting.items() if key_of(each) == key_of(call))
        others = set(map(key_of, earlier.reply.calls))
        altered = (
            i
            for i, each in waiting.items()
            if each.name == call.name and key_of(each) not in others
        )
        in_place = [index] if index in waiting and len(echoed) == len(earlier.reply.calls) else []
        position = next(iter([*same, *altered, *in_place]), None)
        waiting.pop(-1 if position is None else position, None)
        result = results.get(-1 if position is None else position)
        yield Answer(
            call,
            result.text if result else None,
            is_echoed=position is not None,
            was_broken=call in broken,
            shared_its_id=earlier.fault == "duplicate_ids",
            was_repeated=earlier.is_repeat,
        )


def _assistant_before(messages: Sequence[Message], at: int) -> int:
    return max((i for i in range(at) if messages[i].role == "assistant"), default=-1)


def _is_part_of(reply: Reply, messages: Sequence[Message], at: int) -> bool:
    """Whether the calls from this message on are all calls of the reply, none of them twice."""
    left = list(map(key_of, reply.calls))
    calls: list[Call] = [call for message in messages[max(at, 0) :] for call in message.calls]
    if at < 0 or not messages[at].calls:
        return False
    for key in map(key_of, calls):
        if key not in left:
            return False
        left.remove(key)
    return True


class _Tools(Toolbox):
    def __init__(self, observer: Observer) -> None:
        super().__init__(observer.script.tools)
        self._observer = observer
        self._last: dict[str, tuple[int, Used]] = {}  # of each tool, with its number

    def call(self, name: str, arguments: Object) -> McpCall:
        call = super().call(name, arguments)
        used = Used(self._place(call), name, call.arguments, call.fault, call.ran)
        used.must_not_repeat = self.tools[name].must_not_repeat
        used.faults_possible = tuple(TOOL_FAULTS)
        self._last[name] = (int(used.place.rpartition("#")[2]), used)
        self._observer.steps.append(used)
        return call

    def _place(self, call: McpCall) -> str:
        """A call that is sent again after a fault is at the same place."""
        number, last = self._last.get(call.name, (-1, None))
        is_retry = bool(last and last.fault and last.arguments == call.arguments)
        return f"{call.name}#{number + (not is_retry)}"

    def _fault_for(self, call: McpCall) -> Fault | None:
        return self._observer.tool_fault(self._place(call)) or super()._fault_for(call)
