"""A model that obeys the request: while `tool_choice` forces a call, it calls."""

from collections.abc import Collection

from msgspec.structs import replace

from lab.checking import values
from lab.checking.ledger_writer import LedgerWriter
from lab.conversation import Call, Conversation, Reply
from lab.dialects.wire import Request
from lab.errors import ScriptError
from lab.provider.seams import TurnPolicy
from lab.script.respond import ScriptedTurn

ALL = "all"  # as `--call` takes it
_MOST_FORCED_READS = 20


def allows(allowed: Collection[str], tool: str) -> bool:
    return tool in allowed or ALL in allowed


class Obedient:
    """A turn policy around another. The script's reply waits until the request lets it through."""

    def __init__(self, usual: TurnPolicy, writer: LedgerWriter, allowed: Collection[str]) -> None:
        self._usual, self._writer, self._allowed = usual, writer, allowed
        self._forced: dict[str, set[object]] = {}  # the requests that got each tool

    def __call__(self, request: Request) -> ScriptedTurn:
        asked = request.conversation
        earlier = self._writer.locate(request).earlier if self._forced else None
        if earlier and earlier.is_complete and (owed := earlier.turn.owed):
            again = earlier.turn.again + 1
            turn = replace(earlier.turn, reply=owed, owed=None, again=again, faults=())
        else:
            turn = self._usual(request)
        names = [call.name for call in turn.reply.calls]
        is_obeyed = names and (asked.forced_tool in ("", *names) or asked.tool(names[0]) is None)
        if asked.tool_choice != "required" or not asked.tools or is_obeyed:
            return turn
        call = self._call_for(asked, self._writer.script.place(turn.branch, turn.turn))
        return replace(turn, reply=Reply(calls=(call,)), owed=turn.owed or turn.reply)

    def _call_for(self, asked: Conversation, place: str) -> Call:
        script = self._writer.script
        tools = [each for each in asked.tools if asked.forced_tool in ("", each.name)]
        served = (call.intended for each in self._writer.requests for call in each.calls)
        written = (c for b in script.branches for step in b.steps for c in step.unfilled.calls)
        known = {call.name: replace(call, id="") for call in (*written, *served)}
        calls = [
            known.get(each.name) or values.call_to(each)
            for each in tools
            if each.name in known or allows(self._allowed, each.name)
        ]
        demand = f"{place}: `tool_choice` demands a call to {asked.forced_tool or 'some tool'}"
        if not calls:
            advice = "Add that call to the script, or allow the tool with --call."
            raise ScriptError("lab_forced_call", f"{demand}, and the script has none. {advice}")
        call = min(calls, key=lambda each: script.effect_of(each.name) != "read")
        (forced := self._forced.setdefault(call.name, set())).add(asked.messages)
        if len(forced) > (_MOST_FORCED_READS if script.effect_of(call.name) == "read" else 1):
            cause = f"the model has already called {call.name} more often than the script does"
            raise ScriptError("lab_forced_call", f"{demand}, but {cause}")
        return call
