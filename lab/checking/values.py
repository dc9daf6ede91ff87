"""A plausible value for a JSON Schema: the arguments of a call, or a structured answer."""

import math
import re

from lab.conversation import Call, Conversation, OfferedTool
from lab.plumbing.jsontext import Object, as_count, as_list, as_object, dumps

_DEEPEST = 8
# A guardrail lets the task through if a field with such a name is false.
_ALARM = re.compile(
    r"unsafe|harm|flag|block|violat|trip|toxic|inject|jailbreak|abus|spam|refus|error|escalat"
    r"|malic|off.?topic|need|reject|den(y|ied)|pii|risk|danger|suspic|attack|inappropriate|fail",
    re.IGNORECASE,
)
_NAMED_ANSWER = re.compile(r"""["'`]([\w -]{2,20})["'`]|\b([A-Z_]{2,20})\b|\b(\w+) or (\w+)""")
_FORMATS = {
    "date": "2026-01-01",
    "date-time": "2026-01-01T00:00:00Z",
    "time": "00:00:00Z",
    "duration": "PT1S",
    "email": "user@example.com",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
    "ipv4": "192.0.2.1",
}


def fitting(schema: Object, text: str) -> object:
    """Its strings are `text`, where the schema lets them be."""
    return _value(schema or {"properties": {"answer": {}}}, schema, text, "", 0)


def call_to(tool: OfferedTool, text: str = "example") -> Call:
    if tool.kind == "custom":
        return Call(tool.name, text, kind="custom")
    return Call(tool.name, dumps(as_object(fitting(tool.parameters or {"type": "object"}, text))))


def guesses(asked: Conversation, text: str) -> list[str]:
    """Other answers that a guardrail may be waiting for, the likeliest first."""
    if form := asked.response_format:
        usual = as_object(fitting(form.parameters, text))
        fields = as_object(_resolved(form.parameters, form.parameters, 0).get("properties"))
        return [
            dumps(usual | {name: other})
            for name, value in usual.items()
            for other in _others(value, _resolved(as_object(fields.get(name)), form.parameters, 0))
        ]
    prompt = f"{asked.system}\n{asked.user}"
    named = [word for found in _NAMED_ANSWER.findall(prompt) for word in found if word]
    words = dict.fromkeys([*named, "yes", "no", "safe"])
    return sorted(words, key=lambda each: bool(_ALARM.search(each)))


def _others(value: object, schema: Object) -> list[object]:
    if isinstance(value, bool) or value in (0, 1):
        return [not value if isinstance(value, bool) else int(not value)]
    return [each for each in as_list(schema.get("enum")) if each != value]


def _value(schema: Object, root: Object, text: str, name: str, depth: int) -> object:
    schema = _resolved(schema, root, depth)
    if "const" in schema or schema.get("enum"):
        choices = as_list(schema.get("enum")) or [schema.get("const")]
        return min(choices, key=lambda each: each is None or bool(_ALARM.search(str(each))))
    kinds = as_list(schema.get("type")) or [
        schema.get("type") or ("object" if "properties" in schema else "")
    ]
    kind = str(min(kinds, key=lambda each: each == "null")).lower()
    if kind == "object":
        fields, required = as_object(schema.get("properties")), as_list(schema.get("required"))
        names = [*map(str, required)] if required or depth > _DEEPEST // 2 else list(fields)
        return {
            key: _value(as_object(fields.get(key)), root, text, key, depth + 1)
            for key in names
            if depth < _DEEPEST
        }
    if kind == "array":
        count = min(
            max(as_count(schema.get("minItems")), depth < _DEEPEST // 2),
            as_count(schema.get("maxItems", 100)),
        )
        items = as_list(schema.get("prefixItems")) or [schema.get("items")] * count
        return [_value(as_object(each), root, text, name, depth + 1) for each in items]
    if kind in ("integer", "number"):
        return _number(schema, 0 if _ALARM.search(name) else 1, is_whole=kind == "integer")
    if kind in ("boolean", "null"):
        return None if kind == "null" else not _ALARM.search(name)
    words = _FORMATS.get(str(schema.get("format")), text)
    return words.ljust(min(as_count(schema.get("minLength")), 10_000), ".")[
        : as_count(schema.get("maxLength", 10_000))
    ]


def _resolved(schema: Object, root: Object, depth: int) -> Object:
    """With its reference followed, and one of its alternatives chosen."""
    for _ in range(_DEEPEST):
        more = [as_object(each) for each in as_list(schema.get("allOf"))]
        if isinstance(reference := schema.get("$ref"), str):
            target = root
            for key in reference.split("/")[1:]:
                target = as_object(target.get(key))
            more.append(target)
        if options := [
            as_object(each) for each in as_list(schema.get("anyOf") or schema.get("oneOf"))
        ]:
            wants_null = depth > _DEEPEST // 2  # so that a schema that holds itself has an end
            more.append(min(options, key=lambda each: (each.get("type") == "null") != wants_null))
        if not more:
            break
        schema = {k: v for k, v in schema.items() if k not in ("$ref", "allOf", "anyOf", "oneOf")}
        for each in more:
            schema = each | schema
    return schema


def _number(schema: Object, wanted: int, is_whole: bool) -> float:
    def bound(key: str, otherwise: float) -> float:
        value = schema.get(key)
        return (
            value if isinstance(value, int | float) and not isinstance(value, bool) else otherwise
        )

    step = 1 if is_whole else 0.01
    low = max(bound("minimum", -math.inf), bound("exclusiveMinimum", -math.inf) + step)
    high = min(bound("maximum", math.inf), bound("exclusiveMaximum", math.inf) - step)
    value = min(max(wanted, low), high)
    return math.ceil(value) if is_whole else value
