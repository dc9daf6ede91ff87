"""Converse's content blocks, which requests and responses have in the same form.

A block has no `type`: its one key names it.
"""

from lab.conversation import Call, Part, Reasoning, Result, Text
from lab.dialects.parsing import extra_of, media, unknown
from lab.plumbing.jsontext import Object, as_object, as_objects, as_text, canonical, dumps

_MEDIA = ("image", "document", "video", "audio")
_USUAL = {("type", "tool_use"), ("status", "success"), ("status", "error")}


def of_block(block: Object) -> Part:
    kind = next(iter(block), "")
    inner = as_object(block.get(kind))
    if isinstance(text := block.get("text"), str):
        return Text(text, extra_of(block, ("text",)))
    if kind == "guardContent" and (guarded := as_text(as_object(inner.get("text")).get("text"))):
        rest = as_object(inner["text"]) | {"as": kind}
        return Text(guarded, extra_of(block | inner | rest, (kind, "text")))
    if kind == "json" and len(block) == 1:
        return Text(canonical(block["json"]), '{"as":"json"}')
    if kind == "toolUse" and inner.get("type") == "server_tool_use":
        return unknown(f"hosted call {as_text(inner.get('name'))}", block)
    if kind == "toolUse":
        arguments = as_text(inner.get("pieces")) or dumps(inner.get("input", {}))
        extra = _extra(block, kind, ("toolUseId", "name", "input", "pieces"))
        return Call(as_text(inner.get("name")), arguments, as_text(inner.get("toolUseId")), extra)
    if kind == "toolResult" and not inner.get("type"):  # a hosted tool's result has a type
        return Result(
            as_text(inner.get("toolUseId")),
            tuple(map(of_block, as_objects(inner.get("content")))),
            inner.get("status") == "error",
            _extra(block, kind, ("toolUseId", "content")),
        )
    if kind == "reasoningContent":
        thought = as_object(inner.get("reasoningText"))
        signature = as_text(thought.get("signature") or inner.get("redactedContent"))
        extra = _extra(block, kind, ("reasoningText", "redactedContent"))
        return Reasoning(as_text(thought.get("text")), signature, extra)
    return media(kind, block) if kind in _MEDIA else unknown(kind, block)


def _extra(block: Object, kind: str, known: tuple[str, ...]) -> str:
    inner = as_object(block[kind])
    usual = [key for key, value in inner.items() if (key, as_text(value)) in _USUAL]
    return extra_of(block | inner, (kind, *known, *usual))
