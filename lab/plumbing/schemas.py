"""JSON Schemas that someone else wrote. jsonschema is slow to import, so it is imported late."""

import functools
from typing import TYPE_CHECKING, Any

from lab.errors import clip
from lab.plumbing.jsontext import Object, as_object, loads

if TYPE_CHECKING:
    from jsonschema.protocols import Validator


def _kind(schema: Object) -> "type[Validator]":
    from jsonschema import Draft202012Validator, validators

    return validators.validator_for(schema, Draft202012Validator)


@functools.lru_cache(maxsize=256)
def _validator(schema: str) -> "Validator":
    from referencing import Registry

    parsed = as_object(loads(schema))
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
