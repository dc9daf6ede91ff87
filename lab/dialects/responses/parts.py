"""The items of the Responses API, which requests and responses have in the same form."""

from lab.conversation import Call, Part, Reasoning, Result
from lab.dialects.parsing import content_parts, extra_of, unknown
from lab.plumbing.jsontext import Object, as_objects, as_text

ARGUMENT_KEYS = {"function_call": "arguments", "custom_tool_call": "input"}  # by the type of call
OUTPUTS = ("function_call_output", "custom_tool_call_output")
# Tools that the vendor defines, and the client runs.
_CLIENT_RUN = ("computer_call", "local_shell_call", "apply_patch_call", "mcp_approval_request")


def extra_of_item(item: Object, *known: str) -> str:
    usual = ("status",) if item.get("status") == "completed" else ()
    return extra_of(item, ("type", "id", *usual, *known))


def of_item(item: Object) -> tuple[Part, ...]:
    kind, call_id = as_text(item.get("type")) or "message", as_text(item.get("call_id"))
    if kind == "message":
        return content_parts(item.get("content"))
    if kind == "function_call":
        extra = extra_of_item(item, "call_id", "name", "arguments", "parsed_arguments")
        return (Call(as_text(item.get("name")), as_text(item.get("arguments")), call_id, extra),)
    if kind == "custom_tool_call":
        extra = extra_of_item(item, "call_id", "name", "input")
        return (
            Call(as_text(item.get("name")), as_text(item.get("input")), call_id, extra, "custom"),
        )
    if kind in _CLIENT_RUN or (kind.endswith("_call") and item.get("execution") == "client"):
        arguments = extra_of_item(item, "call_id", "execution") or "{}"
        return (Call(kind, arguments, call_id or as_text(item.get("id")), kind="built_in"),)
    if kind in OUTPUTS:
        extra = extra_of_item(item, "call_id", "output")
        output, is_custom = content_parts(item.get("output")), kind == OUTPUTS[1]
        return (Result(call_id, output, extra=extra, kind="custom" if is_custom else "function"),)
    is_answer = (
        kind.endswith(("_output", "_approval_response")) and item.get("execution") != "server"
    )
    if is_answer and (answered := call_id or as_text(item.get("approval_request_id"))):
        output, extra = content_parts(item.get("output")), extra_of_item(item, "call_id", "output")
        return (Result(answered, output, extra=extra, kind="built_in"),)
    if kind == "reasoning":
        text = "\n\n".join(as_text(each.get("text")) for each in as_objects(item.get("summary")))
        is_usual = all(e.get("type") == "summary_text" for e in as_objects(item.get("summary")))
        extra = extra_of_item(item, "encrypted_content", *(["summary"] if is_usual else []))
        return (Reasoning(text, as_text(item.get("encrypted_content")), extra),)
    return (unknown(kind, item),)
