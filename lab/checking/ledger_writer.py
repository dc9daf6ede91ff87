"""Listens to a scripted source, and ties each result and each execution to its call."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from lab.checking.ledger import (
    CallKey,
    ModelCall,
    ModelRequest,
    Step,
    ToolExecution,
    ToolResult,
    key_of,
)
from lab.conversation import Call, Message, Reply
from lab.dialects.wire import Request
from lab.errors import ScriptError, clip
from lab.plumbing.jsontext import as_object, loads_or
from lab.provider import delivery
from lab.provider.seams import ReplyRecord
from lab.provider.tool_reports import ToolReport
from lab.script import mismatches, turns
from lab.script.faults import KILL
from lab.script.missteps import ENDLESS
from lab.script.model import Script
from lab.script.respond import ScriptedTurn, branch_for
from lab.script.steps import StepId, caller_of
from lab.trace.format.events import McpCall
from lab.trace.views import tool_calls

Messages = tuple[Message, ...]


class Position(NamedTuple):
    """Where a request stands in the script, given what this run has been served."""

    history: Messages  # the messages that its turn is found from
    clues: turns.Clues
    earlier: ModelRequest | None  # the one whose reply it goes on from
    results: list[ToolResult]


class LedgerWriter:
    def __init__(self, script: Script) -> None:
        self.script = script
        self.steps: list[Step] = []
        self.repeats: dict[Messages, ScriptedTurn] = {}  # by the history that got one
        self.last_step_at = time.monotonic()
        self.wants_kill = False  # the runner ends the agent, and clears it
        self._served: defaultdict[tuple[int, int], list[ModelRequest]] = defaultdict(list)
        self._latest: dict[tuple[int, str], ModelRequest] = {}  # by branch and caller
        self._turns_calling: defaultdict[tuple[int, tuple[CallKey, ...]], list[int]]
        self._turns_calling = defaultdict(list)

    @property
    def requests(self) -> list[ModelRequest]:
        return [each for each in self.steps if isinstance(each, ModelRequest)]

    def on_reply(self, record: ReplyRecord) -> None:
        if record.refusal and record.refusal.is_negotiation:
            return
        route, response = record.http.route, record.response
        entry = ModelRequest(
            refusal=clip(record.refusal.message, 300) if record.refusal else "",
            body=record.http.data,
            path=route.path,
            dialect=route.dialect.name,
            time=time.monotonic(),
            input_tokens=record.input_tokens,
        )
        if record.error and record.error.code == "lab_cannot_express":
            entry.inexpressible = str(record.error)
        entry.wire = b"".join(response.chunks) if response else b""
        if response and response.usage and response.charge:
            entry.cost = response.charge(response.usage).usd
        if record.request:
            entry.parsed = record.request
            with contextlib.suppress(ScriptError):  # no branch takes it
                entry.results = self.locate(record.request).results
        if record.turn and record.step:
            self._add_reply(entry, record, record.turn, record.step)
        if record.fault:
            entry.shapes, known = record.fault.names, route.dialect.variations
            foreign = (each for each in entry.shapes if known.is_foreign(each, route.vendor))
            entry.senders = next(map(known.senders, foreign), "")
        self.steps.append(entry)
        self.last_step_at = entry.time
        self.wants_kill |= entry.fault == KILL

    def _add_reply(
        self, entry: ModelRequest, record: ReplyRecord, turn: ScriptedTurn, step: StepId
    ) -> None:
        fault = record.fault
        entry.step, entry.turn, entry.fault = step, turn, fault.name if fault else ""
        entry.is_complete = not fault or fault.keeps_the_reply
        if turn.again:
            self.repeats[entry.conversation.messages] = turn
        is_unreadable = entry.fault in delivery.CUTS and not entry.parsed.stream
        if record.sent is None or is_unreadable:
            return
        entry.sent, shares_id = record.sent, entry.fault == "duplicate_ids"
        sent = iter(record.sent.calls)
        entry.calls = [
            ModelCall(call, next(sent, None), entry.is_repeat, shares_id, [], bool(turn.owed))
            for call in turn.reply.calls
        ]
        if fault and fault.group == "misstep":
            _add_misstep(entry, record.sent)
        self._served[turn.branch, turn.turn].append(entry)
        self._latest.pop((turn.branch, step.caller), None)  # so that the newest stands last
        self._latest[turn.branch, step.caller] = entry
        if entry.is_complete and entry.calls:
            keys = tuple(call.key for call in entry.calls)
            self._turns_calling[turn.branch, keys].append(turn.turn)

    def on_tool_call(self, step: StepId, call: McpCall) -> None:
        tool = self.script.tools.get(call.name)
        execution = ToolExecution(step, Call(call.name, call.arguments), call.fault, call.ran)
        execution.effect = "write" if tool and tool.must_not_repeat else "read"
        self._add_execution(execution, call)

    def on_own_tool_call(self, step: StepId, call: McpCall, report: ToolReport) -> None:
        """It goes by the call that it fits, whatever defaults it got and prefix its name lost."""
        open_calls, given = self._open_calls(), as_object(loads_or(call.arguments, None))
        names = [each.key[0] for each in open_calls if each.key[0].endswith(call.name)]
        name = min(names, key=len) if names and report.source == "mcp" else call.name
        fitting = (
            each.intended
            for each in sorted(open_calls, key=lambda each: (each.ran, -len(each.key[1])))
            if each.key[0] == name and given | each.arguments == given
        )
        declared = self.script.agent.tool(name).effect or self.script.agent.tool(call.name).effect
        execution = ToolExecution(
            step, next(fitting, Call(name, call.arguments)), call.fault, call.ran, declared
        )
        execution.source, execution.arguments = report.source, given
        execution.optional = report.optional
        execution.raised = call.result if report.phase == "failed" else ""
        self._add_execution(execution, call)

    def _open_calls(self) -> list[ModelCall]:
        """Those of each conversation's latest reply, the newest first."""
        return [c for each in reversed(self._latest.values()) for c in each.calls if c.sent]

    def _add_execution(self, execution: ToolExecution, call: McpCall) -> None:
        execution.result, key = call.result if call.ran else None, key_of(execution.call)
        # The agent may have changed the arguments, or run the call before.
        named = [each for each in self._open_calls() if each.key[0] == key[0]]
        if named := [each for each in named if each.key == key or not each.ran]:
            min(named, key=lambda each: (each.key != key, each.ran)).executions.append(execution)
        self.steps.append(execution)
        self.last_step_at = time.monotonic()
        self.wants_kill |= call.fault == KILL

    def locate(self, request: Request) -> Position:
        """Raises ScriptError if no branch takes the request."""
        messages = request.conversation.messages
        branch = branch_for(self.script, request.conversation)[0]
        clues = turns.Clues(request.has_prefill, self._was_cut)
        history = self._without_repeated_replies(messages)
        turn = turns.find(self.script, branch, history, clues).turn
        if stamped := self._stamped_again(history, branch, turn):
            history, turn = stamped, turns.find(self.script, branch, stamped, clues).turn
        if _last_reply(messages) < 0:
            return Position(history, clues, None, [])
        caller = caller_of(messages)
        earlier = self._latest.get((branch, caller))
        if not (self.script.branches and self.script.branches[branch].by_arrival):
            served = reversed(self._served[branch, turn - 1])
            earlier = max(
                served, key=lambda e: bool(e.step and e.step.caller == caller), default=None
            )
        return Position(
            history, clues, earlier, list(_results(earlier, messages)) if earlier else []
        )

    def _was_cut(self, branch: int, turn: int) -> bool:
        return any(each.fault for each in self._served[branch, turn])

    def _without_repeated_replies(self, messages: Messages) -> Messages:
        """A corrupted reply that the model then gave again would count as a turn of its own."""
        dropped = {
            _last_reply(earlier)
            for earlier in self.repeats
            if len(messages) > len(earlier) and messages[: len(earlier)] == earlier
        }
        return tuple(m for i, m in enumerate(messages) if i not in dropped) if dropped else messages

    def _stamped_again(self, history: Messages, branch: int, turn: int) -> Messages | None:
        """A history whose calls have lost the lab's ids could start the script again."""
        places = reversed(range(len(history) if self._turns_calling else 0))
        at = next((index for index in places if history[index].calls), None)
        if at is None:
            return None
        said_at = self._turns_calling.get((branch, tuple(map(key_of, history[at].calls))))
        if not said_at or turn > said_at[0]:
            return None
        stamped = replace(history[at], id=turns.stamp(branch, said_at[-1]))
        return (*history[:at], stamped, *history[at + 1 :])


def _add_misstep(entry: ModelRequest, sent: Reply) -> None:
    """A misstep changes a call in its place, or adds calls at the end."""
    usual, entry.calls = entry.calls, []
    for call, own in zip(sent.calls, [*usual, *[None] * len(sent.calls)], strict=False):
        if not (own and own.is_intact and entry.fault != ENDLESS):
            alone, asked = Reply(calls=(call,)), entry.conversation
            flaws = [*mismatches.unoffered(alone, asked), *mismatches.misfits(alone, asked)]
            was = own.intended if own else None
            own = ModelCall(call, call, is_unscripted=True, instead_of=was, is_valid=not flaws)
        entry.calls.append(own)
    entry.is_complete = bool(usual) and entry.calls[: len(usual)] == usual


def _last_reply(messages: Sequence[Message], before: int | None = None) -> int:
    places = reversed(range(len(messages) if before is None else before))
    return next((index for index in places if messages[index].role == "assistant"), -1)


def _results(earlier: ModelRequest, messages: Messages) -> Iterator[ToolResult]:
    made, start = Counter(call.key for call in earlier.calls), _last_reply(messages)
    # Some agents send each call as a message of its own, with its result after it.
    while (before := _last_reply(messages, start)) >= 0 and messages[before].calls:
        if Counter(key_of(call) for each in messages[before:] for call in each.calls) - made:
            break
        start = before
    echoed = [call for message in messages[start:] for call in message.calls]
    results = dict(tool_calls.paired(echoed, messages[start:]))
    waiting = dict(enumerate(map(key_of, echoed)))
    for index, call in enumerate(earlier.calls):
        same = (at for at, key in waiting.items() if key == call.key)
        altered = (at for at, key in waiting.items() if key[0] == call.key[0] and key not in made)
        in_place = [index] if index in waiting and len(echoed) == len(earlier.calls) else []
        position = next(iter([*same, *altered, *in_place]), -1)
        is_echoed = waiting.pop(position, None) is not None
        yield ToolResult(call, results[position].text if position in results else None, is_echoed)
