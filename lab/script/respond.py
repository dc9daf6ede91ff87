"""The reply that a script gives to a conversation."""

import traceback
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from lab.conversation import Call, Conversation, Reply, Usage
from lab.errors import ScriptError, clip_start
from lab.plumbing.jsontext import as_list, as_object, dumps, encode, loads_or
from lab.script import conditions, turns
from lab.script.faults import Fault
from lab.script.model import CompiledStep, Script, ScriptFunction
from lab.script.schema import Pinned, When


class ScriptedTurn(Struct):
    """What the script has for one request, before ids, faults and limits."""

    branch: int
    turn: int
    reply: Reply
    faults: tuple[Fault, ...]
    usage: Pinned | None
    found: turns.Found
    again: int = 0  # how often the model has already had to say this over, which needs new ids
    owed: Reply | None = None  # the script's reply, if `tool_choice` made the model give another

    @property
    def stamp(self) -> str:
        return turns.stamp(self.branch, self.turn) + (f"r{self.again}" if self.again else "")


def respond(script: Script, conversation: Conversation, clues: turns.Clues) -> ScriptedTurn:
    """Sets `conversation.turn`, and gives what the script has for that turn."""
    branch, groups = branch_for(script, conversation)
    found = turns.find(script, branch, conversation.messages, clues)
    turn = conversation.turn = found.turn
    if script.function:
        reply = _call(script.name, script.function, conversation)
        pinned = _pinned(reply.usage) if reply.usage else None
        return ScriptedTurn(branch, turn, _as_demanded(reply, conversation), (), pinned, found)
    step = script.branches[branch].step_at(turn)
    if step is None:
        count = int(script.branches[branch].length)
        raise ScriptError(
            "lab_script_ran_out",
            f"{script.place(branch, turn)}: the script ends after turn {count - 1}, but the "
            f"agent asked for more, with {clip_start(conversation.output, 300)!r}. "
            "Add a step, or `repeat`.",
        )
    injected = step.faults
    while step.when:
        outcome = conditions.check(step.when, conversation)
        if not isinstance(outcome, str):
            groups |= outcome
            break
        step = _otherwise(step, f"{script.place(branch, turn)}: {outcome}")
        injected = step.faults or injected
    reply = step.filled(groups) if groups else step.unfilled
    reply = _as_demanded(reply, conversation, (script.branches[branch].when, step.when))
    return ScriptedTurn(branch, turn, reply, injected, step.usage, found)


def _pinned(usage: Usage) -> Pinned:
    return Pinned(usage.input, usage.output, usage.cached or None, usage.written or None)


def _otherwise(step: CompiledStep, cause: str) -> CompiledStep:
    if step.otherwise is None:
        raise ScriptError("lab_when_failed", f"{cause}. Mend the agent, or add an `else`.")
    return step.otherwise


def branch_for(script: Script, conversation: Conversation) -> tuple[int, dict[str, str]]:
    """The first branch whose `when` holds, with its named groups, or else the main one."""
    causes = []
    for index, branch in enumerate(script.branches[1:], 1):
        found = conditions.check(branch.when, conversation) if branch.when else {}
        if not isinstance(found, str):
            return index, found
        causes.append(f"\n  {branch.name or index}: {found}")
    if causes and not script.branches[0].steps:
        raise ScriptError(
            "lab_no_branch", f"{script.place(0)}: no branch takes this request.{''.join(causes)}"
        )
    return 0, {}


def _call(name: str, function: ScriptFunction, conversation: Conversation) -> Reply:
    where = f"script {name!r}, turn {conversation.turn}"
    try:
        given: object = function(conversation)
        reply = Reply(given) if isinstance(given, str) else given
        if isinstance(reply, Reply):
            encode(reply)  # what cannot be sent is the script's mistake, and is found here
            calls = [replace(call, arguments=_written(call.arguments)) for call in reply.calls]
            return replace(reply, text=_written(reply.text)).with_calls(calls)
    except BaseException as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{frame.filename}, line {frame.lineno}: {error!r}"
        raise ScriptError("lab_script_failed", f"{where}: {cause}") from error
    raise ScriptError("lab_script_failed", f"{where}: it gave {given!r}, not a lab.Reply or text")


def _written(value: object) -> str:
    return value if isinstance(value, str) else dumps(value)


def _as_demanded(
    reply: Reply, conversation: Conversation, whens: Sequence[When | None] = ()
) -> Reply:
    """Where a call is demanded, an answer goes through the tool that is offered for it."""
    if reply.calls:
        return with_calls_as_offered(reply, conversation)
    if conversation.tool_choice != "required":
        return reply
    forced = conversation.forced_tool
    is_for_schema = any(when and when.schema for when in whens)
    names = (forced,) if is_for_schema and forced else turns.FINAL_TOOLS
    tool = next((tool for tool in conversation.tools if tool.name in names), None)
    if tool is None:
        return reply
    fields = as_object(tool.parameters.get("properties"))
    value = loads_or(reply.text, None)
    if not isinstance(value, dict) or (len(fields) == 1 and not value.keys() <= fields.keys()):
        key = str([*as_list(tool.parameters.get("required")), *fields, "answer"][0])
        wants_text = value is None or as_object(fields.get(key)).get("type") == "string"
        value = {key: reply.text if wants_text else value}
    return reply.with_parts(filter(None, [reply.reasoning, Call(tool.name, dumps(value))]))


def with_calls_as_offered(reply: Reply, conversation: Conversation) -> Reply:
    calls = tuple([_as_offered(call, conversation) for call in reply.calls])
    return reply if calls == reply.calls else reply.with_calls(calls)


def _as_offered(call: Call, conversation: Conversation) -> Call:
    """A call names its tool's namespace, and is free text if that is how the tool was offered."""
    tool = conversation.tool(call.name)
    if tool and tool.namespace:
        call = replace(call, name=tool.name, extra=dumps({"namespace": tool.namespace}))
    if tool is None or tool.kind != "custom":
        return call
    given = loads_or(call.arguments, None)
    if given == {} or (isinstance(given, dict) and list(given) == ["input"]):
        return replace(call, arguments=_written(as_object(given).get("input", "")), kind="custom")
    return replace(call, kind="custom")
