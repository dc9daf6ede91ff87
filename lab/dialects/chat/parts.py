"""The parts of a chat message, which requests and responses have in the same form."""

from lab.conversation import Call, Part, Reasoning, Unknown, text_of
from lab.dialects.parsing import content_parts, extra_of
from lab.plumbing.jsontext import Object, as_object, as_objects, as_text, loads

# `parsed` is added by OpenAI's SDK, and only repeats the content.
MESSAGE_KEYS = frozenset({"role", "content", "refusal", "tool_calls", "function_call", "parsed"})
LEGACY_ID = "function_call"  # stands for the id that a legacy call and its result do not have
CALL_KEYS = frozenset({"index", "id", "type", "function", "custom"})
_FUNCTION_KEYS = ("name", "arguments", "parsed_arguments")


def reasoning(message: Object) -> list[Reasoning]:
    """The thinking that compatible servers put beside the content. It stays in `extra` too."""
    text = as_text(message.get("reasoning_content")) or as_text(message.get("reasoning"))
    return [Reasoning(text)] if text else []


def content(value: object) -> list[Part]:
    """Mistral puts its thinking among the blocks of the content."""
    return [
        Reasoning(
            text_of(content_parts(as_object(loads(part.json)).get("thinking"))), extra=part.json
        )
        if isinstance(part, Unknown) and part.kind == "thinking"
        else part
        for part in content_parts(value)
    ]


def entries(message: Object) -> list[Object]:
    """The calls of a message or delta, with a legacy one in the form of the others."""
    legacy = as_object(message.get("function_call"))
    if any(legacy.values()) and not message.get("tool_calls"):
        return [{"id": LEGACY_ID, "index": 0, "function": legacy}]
    return as_objects(message.get("tool_calls"))


def call(entry: Object) -> Call:
    call_id, function = as_text(entry.get("id")), as_object(entry.get("function"))
    if entry.get("type") == "custom" or not function:
        custom = as_object(entry.get("custom"))
        is_usual = entry.get("type") == "custom" and not extra_of(custom, ("name", "input"))
        extra = extra_of(entry, CALL_KEYS if is_usual else ("id", "index"))
        name, text = as_text(custom.get("name")) or "custom", as_text(custom.get("input"))
        return Call(name, text, call_id, extra, "custom")
    is_usual = entry.get("type") in (None, "function") and not extra_of(function, _FUNCTION_KEYS)
    extra = extra_of(entry, CALL_KEYS if is_usual else ("id", "index"))
    return Call(as_text(function.get("name")), as_text(function.get("arguments")), call_id, extra)
