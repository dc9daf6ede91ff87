"""Anthropic's content blocks, which requests and responses have in the same form."""

from lab.conversation import Call, Part, Reasoning, Result
from lab.dialects.parsing import content_part, content_parts, extra_of, unknown
from lab.plumbing.jsontext import Object, as_text, dumps

_CALL_KEYS = ("type", "id", "name", "input", "partial_json")
_RESULT_KEYS = ("type", "tool_use_id", "content", "is_error")


def of_block(block: Object) -> Part:
    kind = as_text(block.get("type"))
    if kind == "tool_use":
        arguments = as_text(block.get("partial_json")) or dumps(block.get("input", {}))
        is_direct = block.get("caller") == {"type": "direct"}  # which is the default
        extra = extra_of(block, (*_CALL_KEYS, "caller") if is_direct else _CALL_KEYS)
        return Call(as_text(block.get("name")), arguments, as_text(block.get("id")), extra)
    if kind == "tool_result":
        return Result(
            as_text(block.get("tool_use_id")),
            content_parts(block.get("content")),
            bool(block.get("is_error")),
            extra_of(block, _RESULT_KEYS),
        )
    if kind == "thinking":
        extra = extra_of(block, ("type", "thinking", "signature"))
        return Reasoning(as_text(block.get("thinking")), as_text(block.get("signature")), extra)
    if kind == "redacted_thinking":
        return Reasoning("", as_text(block.get("data")), extra_of(block, ("data",)))
    return unknown(kind, block) if kind.endswith(("_use", "_result")) else content_part(block)
