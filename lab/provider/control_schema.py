"""The bodies of the control API. Its OpenAPI description is generated from these types."""

from importlib.metadata import version
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from lab.plumbing.jsontext import Object
from lab.trace.format.exchanges import Bill
from lab.trace.views.tool_calls import ToolCall


class ScopeForm(Struct, forbid_unknown_fields=True):
    """What answers in the scope: `script` or `replay`."""

    script: Annotated[
        Object | str | None, Meta(description="As in script.schema.json, or a built-in name.")
    ] = None
    replay: Annotated[str | None, Meta(description="The text of a trace.")] = None
    faults: Annotated[
        list[str] | str | None,
        Meta(description="Each is [BRANCH/]TURN:KIND. By default, as the server's."),
    ] = None
    strict: Annotated[bool | None, Meta(description="By default, as the server's --strict.")] = None
    lenient: Annotated[bool | None, Meta(description="By default, as the server's.")] = None
    cache: Annotated[bool | None, Meta(description="By default, as the server's.")] = None
    ignore: list[str] | str = []
    vendors: Annotated[list[str] | None, Meta(description="By default, as the server's.")] = None


class Made(Struct):
    """Where the scope is served, and the variables that point SDKs at it."""

    base_url: str
    env: dict[str, str]


class Observed(Struct):
    """What the scope has seen so far."""

    requests: list[Object]
    headers: Annotated[list[dict[str, str]], Meta(description="Credentials are masked.")]
    calls: list[ToolCall]
    effects: list[ToolCall]
    bill: Bill
    trace: str
    transcript: str
    errors: list[str]
    warnings: list[str]


class Ended(Struct):
    """The verdict. A test passes only if there are no problems."""

    problems: list[str]
    warnings: list[str]


def openapi() -> Object:
    kinds = (ScopeForm, Made, Observed, Ended)
    (form, made, observed, ended), components = msgspec.json.schema_components(
        kinds,
        schema_hook=lambda _: {"$comment": "any JSON"},
        ref_template="#/components/schemas/{name}",
    )
    components["Bill"]["properties"]["usd"] = {"type": "number"}
    message = {"type": "object", "properties": {"message": {"type": "string"}}}
    error = {"type": "object", "properties": {"error": message}, "required": ["error"]}

    def body(description: str, schema: object = error) -> Object:
        return {"description": description, "content": {"application/json": {"schema": schema}}}

    refused = {"403": body("The request has an Origin header, or names a foreign Host.")}
    gone = refused | {"404": body("There is no such scope.")}
    operations = {
        "parameters": [
            {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
        ],
        "put": {
            "summary": "Make a scope.",
            "requestBody": body("Its source.", form),
            "responses": {
                "200": body("It is ready.", made),
                "400": body("The place and cause of a mistake."),
            }
            | refused,
        },
        "get": {"summary": "Read a scope.", "responses": {"200": body("So far.", observed)} | gone},
        "delete": {
            "summary": "End a scope.",
            "responses": {
                "200": body("A test would pass.", ended),
                "409": body("It would fail.", ended),
            }
            | gone,
        },
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "looplab's control API", "version": version("looplab")},
        "paths": {"/_lab/scopes/{id}": operations},
        "components": {"schemas": components},
    }
