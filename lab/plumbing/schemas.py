"""JSON Schemas that someone else wrote. jsonschema is slow to import, so it is imported late."""

import functools
import json
from typing import TYPE_CHECKING, Any

from lab.errors import clip
from lab.plumbing.jsontext import Object, as_list, as_object

if TYPE_CHECKING:
    from jsonschema.protocols import Validator


def _kind(schema: Object) -> "type[Validator]":
    from jsonschema import Draft202012Validator, validators

    return validators.validator_for(schema, Draft202012Validator)


def _with_null(schema: Object) -> Object:
    """Google's schemas allow null by `nullable`, and do not list it among the choices."""
    if schema.get("nullable") is True:
        as_list(schema.get("enum")).append(None)
        as_list(schema.get("anyOf")).append({"type": "null"})
    return schema


@functools.lru_cache(maxsize=256)
def _validator(schema: str) -> "Validator":
    from referencing import Registry

    parsed = as_object(json.loads(schema, object_hook=_with_null))
    return _kind(parsed)(parsed, registry=Registry())  # an empty one, so no `$ref` is fetched


def breach(schema: str, value: Any, form: str = "at {}: {}") -> str:
    """Where and how the value breaks the schema. A schema that is itself broken allows anything."""
    from jsonschema.exceptions import best_match

    try:
        error = best_match(_validator(schema).iter_errors(value))
    except Exception:
        return ""
    return form.format(error.json_path, clip(error.message, 300)) if error else ""


def flaw(schema: Object) -> str:
    """What is wrong with the schema itself."""
    from jsonschema import SchemaError

    try:
        _kind(schema).check_schema(schema)
    except SchemaError as error:
        return f"at {error.json_path}, {clip(error.message, 200)}"
    return ""
