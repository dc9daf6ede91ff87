"""The model of an explored run. It meets the faults, and then recovers as a real one would.

A sound agent must never be blamed for the script. So what a fault spoiled is said once more, and
a step that expects the happy path is played as it was in the clean run.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from lab.conversation import Call, Message, Reply
from lab.dialects.wire import Dialect, HttpResponse, Request, StampedReply
from lab.errors import ScriptError
from lab.explore.injections import NAMES, Injection, Schedule
from lab.observe.observation import Asked, Used, key_of
from lab.observe.observer import Observer
from lab.observe.rules import KILL, Expected
from lab.plumbing.jsontext import as_object, loads
from lab.provider import delivery, final_reply
from lab.provider.scripted import Options
from lab.provider.source import HttpRequest
from lab.script import turns
from lab.script.faults import KINDS, Fault, FaultOptions
from lab.script.model import Script
from lab.script.respond import ScriptedTurn, branch_for, respond

_OF_A_MODEL = [name for name in NAMES if name in KINDS]
_OF_EMBEDDINGS = tuple(
    name
    for name in _OF_A_MODEL
    if KINDS[name].group in ("status", "transport") and not KINDS[name].needs_stream
)
_ASK_FOR_A_WAIT = ("rate_limit", "server_error", "overloaded")
_STEPS_OF_A_CLEAN_RUN = 10_000


@dataclass(frozen=True)
class Clean:
    """What the runs with no fault showed."""

    expected: Expected = field(default_factory=Expected)
    replies: Mapping[tuple[int, int], Reply] = field(default_factory=dict)  # by branch and turn
    arrivals: Mapping[str, int | None] = field(default_factory=dict)  # the turn, by the digest


class Model(Observer):
    """With no `clean`, it is a clean run itself, and plays the script as any scope does."""

    def __init__(
        self,
        script: Script,
        clean: Clean | None = None,
        schedule: Schedule = (),
        strict: bool = False,
        repeats_calls: bool = True,
    ) -> None:
        most = 3 * clean.expected.steps + 100 if clean else _STEPS_OF_A_CLEAN_RUN
        super().__init__(script, Options(strict=strict), most)
        self._clean, self._waiting, self._repeats_calls = clean, list(schedule), repeats_calls
        self._is_strict = self._is_strict and not clean
        self._turns: dict[int, ScriptedTurn] = {}  # by the identity of the step
        self._repeats: dict[tuple[Message, ...], ScriptedTurn] = {}  # by the history that got one
        self._arrivals = dict(clean.arrivals if clean else {})
        self._embedded: dict[bytes, int] = {}

    def _take(self, *places: str) -> Fault | None:
        due: Injection | None = next((each for each in self._waiting if each.place in places), None)
        if due is None:
            return None
        if not due.lasts:
            self._waiting.remove(due)
        self.wants_kill |= due.kind == KILL
        # No wait is asked for, so that a client that obeys needs no time.
        wait = 0 if due.kind in _ASK_FOR_A_WAIT else None
        return Fault(due.kind, FaultOptions(retry_after=wait, after=due.after))

    def tool_fault(self, place: str) -> Fault | None:
        return self._take(place)

    async def respond(self, request: HttpRequest) -> HttpResponse:
        codec = request.route.dialect.embeddings
        if not (codec and request.route.operation == "embed"):
            return await super().respond(request)
        place = f"embeddings#{self._embedded.setdefault(request.data, len(self._embedded))}"
        fault = self._take(place)
        self.steps.append(
            Used(
                place,
                "embeddings",
                fault=fault.name if fault else "",
                faults_possible=_OF_EMBEDDINGS,
            )
        )
        return await (
            self._embedder.respond(codec, request, fault) if fault else super().respond(request)
        )

    def _attempt(
        self, http: HttpRequest, request: Request, turn: ScriptedTurn, size: int
    ) -> HttpResponse:
        asked, dialect = self._placed(request, turn), http.route.dialect
        self._turns[id(asked)] = turn
        asked.faults_possible = () if self._clean else tuple(_possible(dialect, request, turn))
        fault = self._take(asked.place, f"{asked.place}@{asked.caller}")
        if fault and fault.name == KILL:
            asked.fault = KILL
            return HttpResponse(0, {}, [], "hang")
        if fault and (turn.reply.calls or not KINDS[fault.name].needs_call):
            response = self._answer(dialect, request, turn, size, fault)
        else:
            response = super()._attempt(http, request, turn, size)
        if asked.is_whole and self._clean:
            self._arrivals.setdefault(asked.digest, turn.turn)
        return response

    def _notes(self, request: Request, turn: ScriptedTurn, unoffered: list[str]) -> tuple[str, ...]:
        return () if self._clean else super()._notes(request, turn, unoffered)

    def _clues(self, request: Request) -> turns.Clues:
        if not self._clean:
            return super()._clues(request)
        served = [step for step in self.steps if isinstance(step, Asked) and step.sent]

        def was_cut(branch: int, turn: int) -> bool:
            return any((s.branch, s.turn) == (branch, turn) and s.fault for s in served)

        def arrived(branch: int) -> int:
            known = self._arrivals.get(self._in_hand[id(request)].digest)
            given = {step.turn for step in served if step.branch == branch and step.is_whole}
            return min({*range(len(given) + 1)} - given) if known is None else known

        return turns.Clues(request.has_prefill, was_cut, arrived)

    def _history(self, request: Request) -> tuple[Message, ...]:
        """Without the replies that were said over, each of which would count as a turn."""
        messages = request.conversation.messages
        said_over = {
            max(i for i, message in enumerate(earlier) if message.role == "assistant")
            for earlier in self._repeats
            if messages[: len(earlier)] == earlier and len(messages) > len(earlier)
        }
        kept = tuple(message for i, message in enumerate(messages) if i not in said_over)
        return self._stamped_again(request, kept)

    def _stamped_again(self, request: Request, kept: tuple[Message, ...]) -> tuple[Message, ...]:
        """A trimmed history whose calls have lost their ids would start the script again."""
        at = max((i for i, message in enumerate(kept) if message.role == "assistant"), default=-1)
        if not self._clean or at < 0 or not kept[at].calls:
            return kept
        branch = branch_for(self.script, request.conversation)[0]
        echoed = list(map(key_of, kept[at].calls))
        said_at = [
            step.turn
            for step in self.steps
            if isinstance(step, Asked) and step.is_whole and step.branch == branch
            if list(map(key_of, step.reply.calls)) == echoed
        ]
        if turns.find(self.script, branch, kept, self._clues(request)).turn > min(said_at or [-1]):
            return kept
        return (*kept[:at], replace(kept[at], id=turns.stamp(branch, said_at[-1])), *kept[at + 1 :])

    def _turn_for(self, request: Request) -> ScriptedTurn:
        if not self._clean:
            return super()._turn_for(request)
        messages = request.conversation.messages
        turn = self._repeats.get(messages) or self._said_over(request)
        if turn:
            self._repeats[messages] = turn
        else:
            turn = self._next_turn(request, self._clean)
        request.conversation.turn = turn.turn
        return turn

    def _next_turn(self, request: Request, clean: Clean) -> ScriptedTurn:
        conversation = replace(request.conversation, messages=self._history(request))
        try:
            return respond(self.script, conversation, self._clues(request))
        except ScriptError as error:
            branch = branch_for(self.script, conversation)[0]
            reply = clean.replies.get((branch, conversation.turn))
            if error.code == "lab_script_ran_out":  # the last words can be said again, but no call
                last = max((key for key in clean.replies if key[0] == branch), default=None)
                reply = clean.replies[last] if last and not clean.replies[last].calls else None
            if reply is None or error.code == "lab_script_failed":
                raise
            return ScriptedTurn(
                branch, conversation.turn, reply, (), None, turns.Found(conversation.turn)
            )

    def _said_over(self, request: Request) -> ScriptedTurn | None:
        """What a fault spoiled of the reply that this request goes on from, if anything."""
        earlier = self._goes_on_from(request)
        if earlier is None or not self._clean:
            return None
        turn = self._turns[id(earlier)]
        again = replace(turn, again=turn.again + 1, faults=())
        if not earlier.reply.calls:
            return None if earlier.is_whole else again
        since = self.steps[next(i for i, step in enumerate(self.steps) if step is earlier) :]
        failed = {
            step.name for step in since if isinstance(step, Used) and step.fault and not step.ran
        }
        is_spoiled = bool(earlier.fault) and (
            not earlier.is_whole or earlier.fault == "duplicate_ids"
        )
        calls = [
            call
            for call in self._not_known_to_have_run(request, earlier, self._clean.expected)
            if is_spoiled or call.name in failed
        ]
        return (
            replace(again, reply=turn.reply.with_calls(calls))
            if calls and self._repeats_calls
            else None
        )

    def _not_known_to_have_run(
        self, request: Request, earlier: Asked, expected: Expected
    ) -> Iterator[Call]:
        since = self.steps[next(i for i, step in enumerate(self.steps) if step is earlier) :]
        effects = Counter(s.key for s in since if isinstance(s, Used) and s.ran)
        meant = Counter(map(key_of, earlier.reply.calls))
        altered = Counter(
            name for name, _ in (effects - meant).elements()
        )  # the agent changed them
        for answer in self._in_hand[id(request)].answers:
            key = key_of(answer.call)
            if effects[key]:
                effects[key] -= 1
            elif altered[answer.call.name]:
                altered[answer.call.name] -= 1
            elif not expected.is_result_of(key, answer.result):
                yield answer.call


def _possible(dialect: Dialect, request: Request, turn: ScriptedTurn) -> Iterator[str]:
    for name in _OF_A_MODEL:
        with contextlib.suppress(ScriptError):
            delivery.check_expressible(Fault(name), dialect, request, bool(turn.reply.calls))
            is_lone = name == "duplicate_ids" and len(turn.reply.calls) < 2
            if not is_lone and (not KINDS[name].alter or _shows(name, dialect, request, turn)):
                yield name


def _shows(name: str, dialect: Dialect, request: Request, turn: ScriptedTurn) -> bool:
    """Whether an agent can see this content fault. Raises ScriptError if it cannot be rendered."""
    reply, usage, _ = final_reply.finish(dialect, request, turn, 0, Fault(name))
    stamped = StampedReply(reply, usage, turn.stamp, name)
    delivery.rendered(dialect, request, stamped, Fault(name))
    if name != "refusal":
        return True
    # In some dialects a refusal is text that ends normally, just as an answer is.
    body = as_object(loads(dialect.render_response(request, stamped)))
    return dialect.parse_response(body).reply.finish != "stop"
