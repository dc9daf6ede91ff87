"""Gemini's parts, which requests and responses have in the same form."""

import re
from collections.abc import Iterable

from lab.conversation import Call, Part, Reasoning, Result, Text
from lab.dialects import signing
from lab.dialects.parsing import extra_of, joined, media, unknown
from lab.plumbing.jsontext import Object, as_object, as_objects, as_text, canonical, dumps

_WRAPPERS = ("result", "output", "return_value", "content", "error")  # of a tool's plain text
_TO_STANDARD_BASE64 = str.maketrans("-_", "+/", "=")


def camel(value: object) -> Object:
    """The object's own keys in camelCase. The API takes snake_case too, even mixed."""
    return {
        re.sub(r"_(\w)", lambda found: found[1].upper(), key) if "_" in key else key: item
        for key, item in as_object(value).items()
        if item is not None
    }


def of_content(content: object) -> list[Part]:
    """A signature becomes reasoning with no text, after the part that it came on."""
    found: list[Part] = []
    for block in map(camel, as_objects(as_object(content).get("parts"))):
        signature = as_text(block.pop("thoughtSignature", "")).translate(_TO_STANDARD_BASE64)
        if block:
            found.append(_of_block(block))
        if signature:
            found.append(Reasoning(signature=signature))
    return found


def _of_block(block: Object) -> Part:
    if isinstance(text := block.get("text"), str):
        extra = extra_of(block, ("text", "thought"))
        return Reasoning(text, extra=extra) if block.get("thought") else Text(text, extra)
    if "functionCall" in block:
        call = camel(block["functionCall"])
        extra = extra_of(block | call, ("functionCall", "name", "args", "id"))
        arguments = dumps(call.get("args", {}))
        return Call(as_text(call.get("name")), arguments, as_text(call.get("id")), extra)
    if "functionResponse" in block:
        return _result(block, camel(block["functionResponse"]))
    for key in block.keys() & {"inlineData", "fileData"}:
        data = camel(block[key])
        return media(as_text(data.get("mimeType")).partition("/")[0] or "file", block | {key: data})
    return unknown(next(iter(block)), block)


def _result(block: Object, result: Object) -> Result:
    """A result is an object. Where that only wraps a text, the text is what the tool gave."""
    given = result.get("response", {})
    fields = list(as_object(given).items())
    key, text = fields[0] if len(fields) == 1 else ("", None)
    if key not in _WRAPPERS or not isinstance(text, str):
        key, text = "", canonical(given)
    rest = block | result | {"under": key if key != _WRAPPERS[0] else ""}
    rest["nameless"] = None if result.get("name") else True
    return Result(
        as_text(result.get("id")),
        (Text(text), *of_content(result)) if text else tuple(of_content(result)),
        "error" in as_object(given),
        extra_of(rest, ("functionResponse", "id", "name", "response", "parts")),
    )


def whole(pieces: Iterable[Part]) -> list[Part]:
    """The parts of one reply, however a stream cut them up."""
    parts: list[Part] = []
    for part in joined(pieces):
        last = parts[-1] if parts else None
        if isinstance(part, Reasoning) and isinstance(last, Reasoning) and part.text and last.text:
            parts[-1] = Reasoning(last.text + part.text, extra=last.extra + part.extra)
        else:
            parts.append(part)
    return parts


def stamps(parts: Iterable[Part]) -> tuple[str, ...]:
    """Calls have no ids, so the lab's stamp rides in the signature."""
    signatures = (part.signature for part in parts if isinstance(part, Reasoning))
    return tuple(filter(None, (signing.check(each).stamp for each in signatures if each)))
