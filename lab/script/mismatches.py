"""Whether a scripted reply is one that a real model could give to the request."""

from collections.abc import Iterator

from lab.conversation import Call, Conversation, Reasoning, Reply
from lab.errors import clip
from lab.plumbing import schemas
from lab.plumbing.jsontext import as_object, loads, loads_or
from lab.plumbing.memo import Memo


def unoffered(reply: Reply, request: Conversation) -> Iterator[str]:
    for call in reply.calls:
        if not request.offers(call.name):
            offered = clip(", ".join(tool.name for tool in request.tools) or "no tools", 300)
            yield f"the script calls {call.name}, but the agent offers {offered}"


def misfits(reply: Reply, request: Conversation) -> Iterator[str]:
    """How the reply breaks the request's `tool_choice`, or the schema of a tool."""
    if not reply.calls and request.tool_choice == "auto" and not request.forced_tool:
        return
    names, allowed = [call.name for call in reply.calls], request.allowed_tools
    if names and request.tool_choice == "none":
        yield f"the script calls {names[0]}, but `tool_choice` forbids calls"
    elif request.forced_tool and set(names) != {request.forced_tool}:
        does = f"calls {', '.join(names)}" if names else "calls no tool"
        yield f"the script {does}, but `tool_choice` demands {clip(request.forced_tool)}"
    elif allowed and (others := [name for name in names if name not in allowed]):
        only = clip(", ".join(allowed), 300)
        yield f"the script calls {others[0]}, but `tool_choice` allows only {only}"
    elif not names and request.tool_choice == "required" and request.tools:
        yield "the script calls no tool, but `tool_choice` demands a call"
    for call in reply.calls:
        if breach := _breach(call, request):
            yield f"the script's call to {call.name} breaks the tool's schema: {breach}"


def lost_reasoning(request: Conversation, is_foreign: bool) -> bool:
    """Whether the last reply, in a tool loop that goes on, came back without its reasoning."""
    last = next((each for each in reversed(request.messages) if each.role == "assistant"), None)
    if not (last and last.calls):
        return False
    return is_foreign or not any(isinstance(part, Reasoning) for part in last.parts)


def _breach(call: Call, request: Conversation) -> str:
    tool = request.tool(call.name)
    return _BREACHES[tool.schema, call.arguments] if tool and call.kind == "function" else ""


def _validate(key: tuple[str, str]) -> str:
    schema, arguments = as_object(loads(key[0])), loads_or(key[1], None)
    if not isinstance(arguments, dict):
        return "the arguments are not a JSON object"
    if not schema or not (arguments or schema.keys() - {"type", "properties"}):
        return ""
    return schemas.breach(key[0], arguments, "at {}, {}")


_BREACHES = Memo(_validate, lambda key: len(key[0]) + len(key[1]))
