"""The text that tool definitions and response schemas are billed as."""

from lab.conversation import OfferedTool
from lab.plumbing import jsontext
from lab.plumbing.jsontext import Object, as_list, as_object, as_text, dumps

_DROPPED = ("required", "additionalProperties")
_WORDS = {"integer": "number", "number": "number", "string": "string", "boolean": "boolean"}

# References can multiply without end. What lies past these bounds is billed as `any`.
_MAX_NODES = 20_000
_MAX_DEPTH = 64
_MAX_CHARACTERS = 2_000_000


def blocks(tools: tuple[OfferedTool, ...]) -> str:
    return "".join(_block(tool) for tool in tools)


def tools_section(tools: tuple[OfferedTool, ...]) -> str:
    return (
        f"# Tools\n\n## functions\n\nnamespace functions {{\n\n{blocks(tools)}"
        "} // namespace functions"
    )


def format_section(form: OfferedTool) -> str:
    schema = dumps(_stripped(form.parameters))
    return f"# Response Formats\n\n## {form.name}\n\n{_comment(form.description)}{schema}"


def _stripped(value: object, holds_names: bool = False) -> object:
    if isinstance(value, list):
        return [_stripped(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _stripped(item, key == "properties" and not holds_names)
        for key, item in value.items()
        if holds_names or key not in _DROPPED
    }


def _block(tool: OfferedTool) -> str:
    schema = tool.parameters
    takes = f"_: {_Types(schema).of(schema)}" if as_object(schema.get("properties")) else ""
    return f"{_comment(tool.description)}type {tool.name} = ({takes}) => any;\n\n"


def _comment(text: object) -> str:
    lines = (line.strip() for line in as_text(text).split("\n"))
    return "".join(f"// {line}\n" for line in lines if line)


def _heading(schema: Object) -> str:
    parts = (_comment(schema.get("title")), _comment(schema.get("description")))
    return "//\n".join(filter(None, parts))


class _Types:
    def __init__(self, root: Object) -> None:
        self.root = root
        self.open: list[object] = []
        self.nodes = self.characters = 0

    def of(self, schema: Object, is_property: bool = False) -> str:
        self.nodes += 1
        spent = self.nodes > _MAX_NODES or self.characters > _MAX_CHARACTERS
        if spent or len(self.open) > _MAX_DEPTH:
            return "any"
        self.open.append(schema.get("$ref"))
        text = self._type(schema, is_property)
        self.open.pop()
        self.characters += len(text)
        return text

    def _type(self, schema: Object, is_property: bool) -> str:
        kind = schema.get("type")
        if reference := as_text(schema.get("$ref")):
            return "any" if reference in self.open[:-1] else self.of(self._target(reference))
        if "enum" in schema:
            return " | ".join(map(dumps, as_list(schema["enum"])))
        if "const" in schema:
            return dumps(schema["const"])
        if members := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            return " | ".join(map(self.of, jsontext.as_objects(members)))
        if isinstance(kind, list):
            return " | ".join(self.of({**schema, "type": each}, is_property) for each in kind)
        if kind in ("object", None) and as_object(schema.get("properties")):
            heading = _comment(schema.get("title")) if is_property else _heading(schema)
            return heading + self._object(schema)
        if kind == "array":
            return self.of(as_object(schema.get("items"))) + "[]"
        return str(kind) if kind in ("object", "null") else _WORDS.get(as_text(kind), "any")

    def _target(self, reference: str) -> Object:
        target = self.root
        for key in reference.split("/")[1:]:
            target = as_object(target.get(key))
        return target

    def _object(self, schema: Object) -> str:
        required = set(map(as_text, as_list(schema.get("required"))))
        rows = []
        for name, value in as_object(schema["properties"]).items():
            field = as_object(value)
            text = f"{name}{'' if name in required else '?'}: {self.of(field, True)}"
            default = f" // default: {dumps(field['default'])}" if "default" in field else ""
            rows.append((_heading(field), text, default))
        if any(heading or default or "\n" in text for heading, text, default in rows):
            return "{\n" + "".join(f"{a}{text},{b}\n" for a, text, b in rows) + "}"
        return "{ " + ", ".join(text for _, text, _ in rows) + " }"
