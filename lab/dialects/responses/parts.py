"""The items of the Responses API, which requests and responses have in the same form."""

from lab.conversation import Call, Part, Reasoning, Result
from lab.dialects.parsing import content_parts, extra_of, unknown
from lab.jsontext import Object, as_objects, as_text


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
    if kind == "function_call_output":
        extra = extra_of_item(item, "call_id", "output")
        return (Result(call_id, content_parts(item.get("output")), extra=extra),)
    if kind == "reasoning":
        text = "\n\n".join(as_text(each.get("text")) for each in as_objects(item.get("summary")))
        extra = extra_of_item(item, "summary", "encrypted_content")
        return (Reasoning(text, as_text(item.get("encrypted_content")), extra),)
    return (unknown(kind, item),)
