"""The reply that a script gives to a conversation."""

import traceback
from dataclasses import dataclass

from msgspec import Struct

from lab.conversation import Call, Conversation, Reply
from lab.errors import ScriptError
from lab.jsontext import as_list, as_object, dumps, encode, loads_or
from lab.script import conditions, faults, turns
from lab.script.faults import Injected
from lab.script.form import Pinned
from lab.script.model import Move, Script, ScriptFunction


@dataclass(frozen=True)
class Overlay:
    """Faults laid over any script. A turn of None means every turn."""

    faults: tuple[tuple[int | None, tuple[Injected, ...]], ...] = ()
    chaos: float = 0
    seed: int = 0


class Planned(Struct):
    branch: int
    turn: int
    reply: Reply
    faults: tuple[Injected, ...]
    usage: Pinned | None


def respond(script: Script, conversation: Conversation) -> Planned:
    """Sets `conversation.turn`, and gives what the script has for that turn."""
    branch, groups = _branch_for(script, conversation)
    turn = conversation.turn = turns.turn_of(script, branch, conversation.messages)
    if script.function:
        reply = _call(script.name, script.function, conversation)
        pinned = Pinned(reply.usage.input, reply.usage.output) if reply.usage else None
        return Planned(branch, turn, _as_demanded(reply, conversation), (), pinned)
    move = script.branches[branch].move_at(turn)
    if move is None:
        count = int(script.branches[branch].ends[-1])
        raise ScriptError(
            "lab_script_ran_out",
            f"{_where(script, branch, turn)}: the script ends after turn {count - 1}, but the "
            f"agent asked for more, with {conversation.output[-300:]!r}. Add a step, or `repeat`.",
        )
    injected = move.faults
    while move.when:
        found = conditions.check(move.when, conversation)
        if not isinstance(found, str):
            groups |= found
            break
        move = _otherwise(move, f"{_where(script, branch, turn)}: {found}")
        injected = move.faults or injected
    reply = move.filled(groups) if groups else move.unfilled
    return Planned(branch, turn, _as_demanded(reply, conversation), injected, move.usage)


def fault_for(planned: Planned, overlay: Overlay, attempt: int) -> Injected | None:
    laid = [
        fault
        for turn, listed in overlay.faults
        for fault in listed
        if (planned.branch, planned.turn) == (0, turn)
        or (turn is None and (planned.reply.calls or not faults.KINDS[fault.name].needs_call))
    ]
    scripted = faults.for_attempt([*laid, *planned.faults], attempt)
    if scripted or not overlay.chaos:
        return scripted
    return faults.chaos(overlay.chaos, overlay.seed, planned.turn, attempt)


def _where(script: Script, branch: int, turn: int) -> str:
    return f"script {script.name!r}{f', branch {branch}' if branch else ''}, turn {turn}"


def _otherwise(move: Move, cause: str) -> Move:
    if move.otherwise is None:
        raise ScriptError("lab_when_failed", f"{cause}. Mend the agent, or add an `else`.")
    return move.otherwise


def _branch_for(script: Script, conversation: Conversation) -> tuple[int, dict[str, str]]:
    for index, branch in enumerate(script.branches):
        if branch.when and not isinstance(
            found := conditions.check(branch.when, conversation), str
        ):
            return index, found
    return 0, {}


def _call(name: str, function: ScriptFunction, conversation: Conversation) -> Reply:
    where = f"script {name!r}, turn {conversation.turn}"
    try:
        given: object = function(conversation)
        reply = Reply(given) if isinstance(given, str) else given
        if isinstance(reply, Reply):
            encode(reply)  # what cannot be sent is the script's mistake, and is found here
            calls = tuple(Call(c.name, _written(c.arguments), c.id, c.extra) for c in reply.calls)
            return Reply(_written(reply.text), calls, reply.finish, reply.usage)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{frame.filename}, line {frame.lineno}: {error!r}"
        raise ScriptError("lab_script_failed", f"{where}: {cause}") from error
    raise ScriptError("lab_script_failed", f"{where}: it gave {given!r}, not a lab.Reply or text")


def _written(value: object) -> str:
    return value if isinstance(value, str) else dumps(value)


def _as_demanded(reply: Reply, conversation: Conversation) -> Reply:
    """Where a call is demanded, an answer goes through the tool that is offered for it."""
    if reply.calls or conversation.tool_choice != "required":
        return reply
    tool = next((tool for tool in conversation.tools if tool.name in turns.FINAL_TOOLS), None)
    if tool is None:
        return reply
    fields = as_object(tool.parameters.get("properties"))
    value = loads_or(reply.text, None)
    if not isinstance(value, dict) or (len(fields) == 1 and not value.keys() <= fields.keys()):
        key = str([*as_list(tool.parameters.get("required")), *fields, "answer"][0])
        wants_text = value is None or as_object(fields.get(key)).get("type") == "string"
        value = {key: reply.text if wants_text else value}
    return Reply(calls=(Call(tool.name, dumps(value)),), finish=reply.finish)
