"""The model of an explored run. After a fault, it recovers as a real one would.

A sound agent must never be blamed for the script. So a reply that a fault corrupted is given once
more, and a step that expects the happy path is played as it was in the reference run.
"""

import functools

from msgspec.structs import replace

from lab.checking.ledger import ModelCall, ModelRequest, key_of
from lab.checking.ledger_writer import LedgerWriter, Position
from lab.checking.reference import ReferenceRun
from lab.conversation import Conversation
from lab.dialects.wire import Request
from lab.errors import ScriptError
from lab.script import turns
from lab.script.faults import Fault
from lab.script.missteps import ENDLESS
from lab.script.respond import ScriptedTurn, branch_for, respond
from lab.script.steps import digest_of


class RecoveringModel:
    """A turn policy."""

    def __init__(self, reference: ReferenceRun, repeats_calls: bool, writer: LedgerWriter) -> None:
        self._reference, self._repeats_calls, self._writer = reference, repeats_calls, writer

    def __call__(self, request: Request) -> ScriptedTurn:
        conversation, repeats = request.conversation, self._writer.repeats
        position = self._writer.locate(request)
        turn = repeats.get(conversation.messages) if repeats else None
        turn = turn or self._repeated_reply(position) or self._next_turn(conversation, position)
        conversation.turn = turn.turn
        return turn

    def _repeated_reply(self, position: Position) -> ScriptedTurn | None:
        """What a fault corrupted of the reply that this request goes on from, if anything."""
        earlier = position.earlier
        if earlier is None:
            return None
        again = replace(earlier.turn, again=earlier.turn.again + 1, faults=())
        if not earlier.calls or earlier.fault == ENDLESS:
            return None if earlier.is_complete else again
        is_misstep = Fault(earlier.fault).group == "misstep"
        is_corrupted = not (earlier.is_complete or is_misstep) or earlier.fault == "duplicate_ids"
        if (
            is_misstep
            and (earlier.turn.branch, earlier.turn.turn + 1) not in self._reference.replies
        ):
            return again  # its last call ends the task, and yet the agent asks again
        calls = [
            call.instead_of or call.intended
            for call, text, _ in position.results
            if is_corrupted or self._was_refused(call) or any(e.fault for e in call.executions)
            if not (
                call.ran
                or self._reference.is_result_of(key_of(call.instead_of or call.intended), text)
            )
        ]
        is_due = calls and self._repeats_calls
        return replace(again, reply=again.reply.with_calls(calls)) if is_due else None

    def _was_refused(self, call: ModelCall) -> bool:
        """A valid call to a tool that is not watched may have run."""
        is_seen = self._reference.effects_of(call.key[0])
        return bool(call.instead_of and (is_seen or not call.is_valid))

    def _next_turn(self, asked: Conversation, position: Position) -> ScriptedTurn:
        script, replies = self._writer.script, self._reference.replies
        conversation = replace(asked, messages=position.history)
        clues = replace(position.clues, arrived=functools.partial(self._arrived, asked))
        try:
            return respond(script, conversation, clues)
        except ScriptError as error:
            branch, turn = branch_for(script, conversation)[0], conversation.turn
            reply = replies.get((branch, turn))
            if error.code == "lab_script_ran_out":  # the last words can be said again, but no call
                last = max((key for key in replies if key[0] == branch), default=None)
                reply = replies[last] if last and not replies[last].calls else None
            if reply is None or error.code == "lab_script_failed":
                raise
            return ScriptedTurn(branch, turn, reply, (), None, turns.Found(turn))

    def _arrived(self, asked: Conversation, branch: int) -> int:
        """Where turns go by arrival, a request that comes again gets the same reply."""
        steps, digest = self._writer.steps, digest_of(asked.messages)
        served = [e for e in steps if isinstance(e, ModelRequest) and e.turn.branch == branch]
        given = {each.turn.turn: each.conversation.messages for each in served if each.is_complete}
        earlier = next((turn for turn, sent in given.items() if sent == asked.messages), None)
        known = self._reference.arrivals.get(digest, earlier)
        return min({*range(len(given) + 1)} - given.keys()) if known is None else known
