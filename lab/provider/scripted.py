"""Answers from a script. One instance is one scope."""

from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from lab import jsontext, limits
from lab.billing import cache, counting, tokens
from lab.conversation import Call, Conversation, Message, Reply, Usage
from lab.dialects.messages.request import THREAD_REFUSAL, read_for_counting
from lab.dialects.responses.reply import to_store
from lab.dialects.wire import CREATED, Dialect, Refused, Request, Served
from lab.errors import ScriptError, clip
from lab.memo import Recent
from lab.provider import delivery
from lab.provider.source import Incoming
from lab.script import faults, turns
from lab.script.faults import KINDS, Injected
from lab.script.model import CACHE_MINIMUM, Script
from lab.script.respond import Overlay, Planned, fault_for, respond
from lab.trace import answers
from lab.trace.answers import JSON, Answer

_OPAQUE = attrgetter("opaque")
_STUCK_AFTER = 3
_BYTES_PER_TOKEN = 5
_ENTRY_BYTES = 500


@dataclass(frozen=True)
class Options:
    overlay: Overlay = field(default_factory=Overlay)
    lenient: bool = False
    cache: bool = False


class Memory:
    """What scopes remember. Each sees only its own entries, and all share one bound."""

    def __init__(self) -> None:
        self.stored: Recent[tuple[object, str], tuple[Message, ...]] = Recent(limits.STORE_BYTES)
        self.prefixes: Recent[tuple[object, int], bool] = Recent(limits.STORE_BYTES // _ENTRY_BYTES)
        self.prompts: Recent[tuple[object, int], Conversation] = Recent(limits.STORE_BYTES)


@dataclass(slots=True)
class _Progress:
    turn: int
    attempt: int = 0
    served: int = 0


class Scripted:
    def __init__(self, script: Script, options: Options, memory: Memory) -> None:
        self.script = script
        self._options = options
        self._memory = memory
        self._scope = object()
        self._progress: dict[int, _Progress] = {}  # by branch

    def carry_on_after(self, attempt_header: str) -> None:
        """Takes up the count of attempts where an earlier server left it."""
        branch, turn, attempt = map(int, attempt_header.split("/"))
        self._progress[branch] = _Progress(turn, attempt + 1)

    async def answer(self, incoming: Incoming) -> Answer:
        dialect = incoming.dialect
        try:
            if incoming.path == dialect.path and incoming.method == "POST":
                return self._reply(dialect, dialect.read(incoming.data, self._recall))
            return self._side_answer(incoming)
        except Refused as refused:
            answer = answers.refusal(dialect, refused.error)
            if refused.error is not THREAD_REFUSAL:
                answer.warnings = (f"refused, as the real API would: {clip(str(refused), 400)}",)
            return answer
        except ScriptError as error:
            return answers.lab_error(dialect, error.code, str(error))

    def _side_answer(self, incoming: Incoming) -> Answer:
        body: jsontext.Object
        if (incoming.method, incoming.path) == ("POST", "messages/count_tokens"):
            request = read_for_counting(incoming.data)
            if request.flaws and not self._options.lenient:
                raise Refused(request.flaws[0])
            body = {"input_tokens": counting.input_tokens(request.conversation, "messages")}
        elif (incoming.method, incoming.path) == ("GET", "models"):
            model = {"id": "lab", "object": "model", "created": CREATED, "owned_by": "looplab"}
            model |= {"type": "model", "display_name": "lab", "created_at": "2026-01-01T00:00:00Z"}
            body = {"object": "list", "data": [model], "has_more": False}
            body |= {"first_id": "lab", "last_id": "lab"}
        else:
            message = (
                f"a script cannot answer {incoming.method} /v1/{clip(incoming.path)}. It "
                "answers POST chat/completions, responses, messages and messages/count_tokens, "
                "and GET models."
            )
            return answers.lab_error(incoming.dialect, "lab_unknown_route", message, 404)
        return Answer(200, {"content-type": JSON}, [jsontext.encode(body)])

    def _recall(self, stored_id: str) -> tuple[Message, ...] | None:
        return self._memory.stored.get((self._scope, stored_id))

    def _reply(self, dialect: Dialect, request: Request) -> Answer:
        if request.flaws and not self._options.lenient:
            raise Refused(request.flaws[0])
        conversation = request.conversation
        size = counting.input_tokens(conversation, dialect.name)
        window = self.script.context_window
        if window and size > window:
            return delivery.too_long(dialect, request, "lab", size, window)
        planned = respond(self.script, conversation)
        progress = self._progress.get(planned.branch)
        if progress is None or progress.turn != planned.turn:
            progress = self._progress[planned.branch] = _Progress(planned.turn)
        overlay = self._options.overlay
        may_fail = planned.faults or overlay.faults or overlay.chaos
        fault = fault_for(planned, overlay, progress.attempt) if may_fail else None
        if fault is None:
            answer = self._serve(dialect, request, planned, size, None)
            progress.attempt = 0
            progress.served += 1
        else:
            answer = self._fail(dialect, request, planned, size, fault)
            answer.headers[answers.FAULT_HEADER] = fault.name
            attempt = f"{planned.branch}/{planned.turn}/{progress.attempt}"
            answer.headers[answers.ATTEMPT_HEADER] = attempt
            progress.attempt += 1
        answer.headers[dialect.id_header] = "req_" + turns.stamp(planned.branch, planned.turn)
        answer.warnings = self._warnings(request, planned, progress)
        return answer

    def _fail(
        self, dialect: Dialect, request: Request, planned: Planned, size: int, fault: Injected
    ) -> Answer:
        delivery.check_expressible(fault, dialect, request, bool(planned.reply.calls))
        if fault.name == "context_overflow":
            return delivery.too_long(dialect, request, "lab", size, max(1, size * 3 // 4))
        instead = delivery.instead_of_reply(dialect, fault)
        return instead or self._serve(dialect, request, planned, size, fault)

    def _serve(
        self,
        dialect: Dialect,
        request: Request,
        planned: Planned,
        size: int,
        fault: Injected | None,
    ) -> Answer:
        conversation, stamp = request.conversation, turns.stamp(planned.branch, planned.turn)
        reply = planned.reply
        if reply.calls:
            calls = [
                Call(
                    call.name,
                    call.arguments,
                    call.id or f"{dialect.call_prefix}{stamp}p{i}",
                    call.extra,
                )
                for i, call in enumerate(reply.calls)
            ]
            reply = Reply(reply.text, tuple(calls), reply.finish)
        if fault and (alter := KINDS[fault.name].alter):
            reply = alter(reply, fault.options)
        elif fault and fault.name in delivery.CUTS and request.stream:
            reply = faults.cut(reply, fault.options.after)
        output = counting.output_tokens(conversation, reply, dialect.name)
        if pinned := planned.usage:
            size = size if pinned.input is None else pinned.input
            output = output if pinned.output is None else pinned.output
        if conversation.max_tokens and output > conversation.max_tokens:
            reply = _within(conversation.max_tokens, conversation, reply, dialect)
            output = conversation.max_tokens
        usage, cache_break = Usage(size, output), ""
        if self._options.cache or self.script.cache_minimum is not None:
            usage, cache_break = self._cached(dialect, conversation, planned.branch, usage)
        habit = fault.name if fault else ""
        served = Served(reply, None if habit == "no_usage" else usage, stamp, habit)
        latency = self.script.latency
        if request.stream:
            answer = delivery.streamed(dialect, request, served, fault)
            answer.first_delay = latency.first_token
            answer.delay = latency.per_token * output / len(answer.chunks)
        else:
            answer = delivery.plain(dialect, request, served, fault)
            answer.first_delay = latency.first_token + latency.per_token * output
        if request.echo:
            for stored_id, messages in to_store(request, served):
                held = output + (size if len(messages) > 1 else 0)
                weight = held * _BYTES_PER_TOKEN + _ENTRY_BYTES * 2
                self._memory.stored.put((self._scope, stored_id), messages, weight)
        answer.usage, answer.prices, answer.cache_break = usage, self.script.prices, cache_break
        return answer

    def _cached(
        self, dialect: Dialect, conversation: Conversation, branch: int, usage: Usage
    ) -> tuple[Usage, str]:
        def seen(prefix: int, store: bool) -> bool:
            known = self._memory.prefixes.get((self._scope, prefix))
            if store:
                self._memory.prefixes.put((self._scope, prefix), True)
            return bool(known)

        minimum = CACHE_MINIMUM if self.script.cache_minimum is None else self.script.cache_minimum
        if dialect.name == "messages":
            read, written = cache.explicit(conversation, usage.input, minimum, seen)
        else:
            read, written = cache.automatic(conversation, usage.input, minimum, seen), 0
        before = self._memory.prompts.get((self._scope, branch))
        weight = usage.input * _BYTES_PER_TOKEN + _ENTRY_BYTES * 2
        self._memory.prompts.put((self._scope, branch), conversation, weight)
        broke = ""
        if before and usage.input >= minimum:
            broke = cache.first_break(before, conversation, whole=conversation.turn > before.turn)
        return replace(usage, cached=max(read, 0), written=max(written, 0)), broke

    def _warnings(self, request: Request, planned: Planned, progress: _Progress) -> tuple[str, ...]:
        conversation = request.conversation
        found = [
            f"the real API would refuse this: {clip(f.message, 400)}" for f in request.flaws[:5]
        ]
        for call in planned.reply.calls:
            if not conversation.offers(call.name):
                offered = clip(
                    ", ".join(tool.name for tool in conversation.tools) or "no tools", 300
                )
                found.append(f"the script calls {call.name}, but the agent offers {offered}")
        if any(map(_OPAQUE, conversation.messages)):
            found.append("a part that is not text, such as an image, is counted as 0 tokens")
        if progress.served == _STUCK_AFTER and (planned.reply.calls or self._has_next(planned)):
            found.append(
                f"turn {planned.turn} was served {_STUCK_AFTER} times in a row. If that was one "
                "run, the turn cannot advance: the agent sends none of the model's replies back."
            )
        return tuple(found)

    def _has_next(self, planned: Planned) -> bool:
        branches = self.script.branches
        return bool(branches and branches[planned.branch].move_at(planned.turn + 1))


def _within(limit: int, conversation: Conversation, reply: Reply, dialect: Dialect) -> Reply:
    """As many whole tokens of the reply as `max_tokens` allows."""
    reply = replace(reply, finish="length")
    texts = [reply.text, *(call.arguments for call in reply.calls)]
    pieces = [piece for text in texts for piece in tokens.pieces(text)]
    kept = min(limit, len(pieces))
    while True:
        shorter = faults.cut(reply, sum(map(len, pieces[:kept])))
        excess = counting.output_tokens(conversation, shorter, dialect.name) - limit
        if excess <= 0:
            return shorter
        if not kept:
            return Reply(finish="length")
        kept = max(0, kept - excess)
