"""The parts of a chat message, which requests and responses have in the same form."""

from lab.conversation import Call, Reasoning
from lab.dialects.parsing import extra_of
from lab.jsontext import Object, as_object, as_text

# `parsed` is added by OpenAI's SDK, and only repeats the content.
MESSAGE_KEYS = frozenset({"role", "content", "refusal", "tool_calls", "parsed"})
CALL_KEYS = frozenset({"index", "id", "type", "function", "custom"})
_FUNCTION_KEYS = ("name", "arguments", "parsed_arguments")


def reasoning(message: Object) -> list[Reasoning]:
    """The thinking that compatible servers put beside the content. It stays in `extra` too."""
    text = as_text(message.get("reasoning_content")) or as_text(message.get("reasoning"))
    return [Reasoning(text)] if text else []


def call(entry: Object) -> Call:
    call_id, function = as_text(entry.get("id")), as_object(entry.get("function"))
    if not function:
        return Call("custom", id=call_id, extra=extra_of(entry, ("id", "index")), kind="custom")
    is_usual = entry.get("type") in (None, "function") and not extra_of(function, _FUNCTION_KEYS)
    extra = extra_of(entry, CALL_KEYS if is_usual else ("id", "index"))
    return Call(as_text(function.get("name")), as_text(function.get("arguments")), call_id, extra)
