"""What OpenAI's two dialects share: errors, tool definitions and the choice of tool."""

import re
from collections.abc import Iterator

from lab.conversation import OfferedTool, Role, Usage
from lab.dialects.wire import ApiError, HttpResponse, InvalidRequest, Route, json_response
from lab.plumbing import jsontext
from lab.plumbing.jsontext import Object, as_count, as_list, as_object, as_objects, as_text, dumps

NAME = re.compile(r"[a-zA-Z0-9_-]+")
ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}
# Faults that only the servers compatible with chat have.
CHAT_QUIRKS = ("no_call_index", "shared_call_index", "no_call_id", "empty_first_chunk")

STATUSES = {
    "rate_limit": ApiError(
        "Rate limit reached on tokens per min (TPM). Please try again later.",
        code="rate_limit_exceeded",
        status=429,
        type="tokens",
    ),
    "quota": ApiError(
        "You exceeded your current quota, please check your plan and billing details.",
        code="insufficient_quota",
        status=429,
        type="insufficient_quota",
    ),
    "auth": ApiError("Incorrect API key provided.", code="invalid_api_key", status=401),
    "server_error": ApiError(
        "The server had an error while processing your request.", status=500, type="server_error"
    ),
    "overloaded": ApiError(
        "The server is overloaded. Please try again later.",
        code="server_is_overloaded",
        status=503,
        type="service_unavailable_error",
    ),
}


def error_fields(error: ApiError) -> Object:
    return {"message": error.message, "type": error.type, "param": error.param, "code": error.code}


def render_error(error: ApiError) -> HttpResponse:
    body = jsontext.encode({"error": error_fields(error)})
    return json_response(body, error.status).ask_to_wait(error.retry_after)


def offered(definition: Object, schema_key: str = "parameters") -> OfferedTool:
    return OfferedTool(
        as_text(definition.get("name")),
        as_text(definition.get("description")),
        dumps(as_object(definition.get(schema_key))),
    )


def bad_name(name: str, param: str) -> ApiError | None:
    if not NAME.fullmatch(name):
        cause = "string does not match pattern. Expected a string that matches '^[a-zA-Z0-9_-]+$'"
        return ApiError(f"Invalid '{param}': {cause}.", param, "invalid_value")
    return too_long(name, 64, param)


def too_long(text: str, limit: int, param: str) -> ApiError | None:
    if len(text) <= limit:
        return None
    cause = f"string too long. Expected a string with maximum length {limit}, got {len(text)}"
    return ApiError(f"Invalid '{param}': {cause}.", param, "string_above_max_length")


def tool_choice(value: object) -> tuple[str, str]:
    """The mode, and the name of the tool if one is forced."""
    if not isinstance(value, dict):
        return as_text(value) or "auto", ""
    if value.get("type") == "allowed_tools":
        return as_text(as_object(value.get("allowed_tools", value)).get("mode")) or "auto", ""
    return "required", as_text(as_object(value.get("function", value)).get("name"))


def allowed_tools(value: object) -> tuple[str, ...]:
    """The names, or for a hosted tool the type, of those that a `tool_choice` leaves."""
    if not isinstance(value, dict) or value.get("type") != "allowed_tools":
        return ()
    tools = as_objects(as_object(value.get("allowed_tools", value)).get("tools"))
    named = (as_object(each.get(as_text(each.get("type")), each)) for each in tools)
    return tuple(as_text(each.get("name") or each.get("type")) for each in named)


def parse_usage(value: object, input_key: str, output_key: str) -> Usage | None:
    """None also for zeros, which some servers send when they did not count."""
    usage = as_object(value)
    total = as_count(usage.get(input_key))
    if not usage.keys() & {input_key, output_key}:  # some servers of embeddings give only this
        total = as_count(usage.get("total_tokens"))
    details = as_object(usage.get(f"{input_key}_details"))
    cached = min(as_count(details.get("cached_tokens")), total)
    written = min(as_count(details.get("cache_write_tokens")), total - cached)
    return Usage(total, as_count(usage.get(output_key)), cached, written) if total else None


# Models that only compatible servers have. Those are less exacting than OpenAI, each in its way.
_OTHER_MODELS = re.compile(
    r"(?i)[/:]|oss|stral|llama|deepseek|qw|gem(ini|ma)|claude|grok|glm|kimi|command|sonar|phi"
    r"|minimax|nova|granite|compound|mimo|hermes"
)


def sorted_out(model: str, errors: list[ApiError]) -> tuple[list[ApiError], tuple[str, ...]]:
    """What OpenAI refuses and other servers may not, as violations or else as doubts."""
    if errors and _OTHER_MODELS.search(model):
        return [], tuple(f"OpenAI would refuse this: {error.message}" for error in errors[:5])
    return errors, ()


def model_of(named: str | None, route: Route) -> str:
    """Azure has the model in the path, and needs none in the body."""
    if named is None and not route.model:
        cause = "The request body is not valid: Object missing required field `model`."
        raise InvalidRequest(ApiError(cause))
    return route.model if named is None else named


def out_of_range(value: object, param: str, highest: int) -> Iterator[ApiError]:
    if isinstance(value, int | float) and not 0 <= value <= highest:
        side, bound = ("below minimum", ">= 0") if value < 0 else ("above maximum", f"<= {highest}")
        cause = f"decimal {side} value. Expected a value {bound}, but got {value:g} instead"
        code = "decimal_below_min_value" if value < 0 else "decimal_above_max_value"
        yield ApiError(f"Invalid '{param}': {cause}.", param, code)


def not_strict(definition: Object, schema_key: str, param: str) -> list[ApiError]:
    """For a tool or a response format that says `strict` and whose schema is not."""
    schema = definition.get(schema_key)
    if definition.get("strict") is not True or not (cause := next(_laxities(schema, ()), "")):
        return []
    is_tool = schema_key == "parameters"
    subject = f"{'function' if is_tool else 'response_format'} {as_text(definition.get('name'))!r}"
    code = "invalid_function_parameters" if is_tool else None
    return [ApiError(f"Invalid schema for {subject}: {cause}", param, code)]


def _laxities(value: object, context: tuple[str, ...]) -> Iterator[str]:
    schema = as_object(value)
    properties = as_object(schema.get("properties"))
    if properties and schema.get("type") == "object":
        lead, required = f"In context={context},", as_list(schema.get("required"))
        if schema.get("additionalProperties") is not False:
            yield f"{lead} 'additionalProperties' is required to be supplied and to be false."
        for name in properties:
            if name not in required:
                yield (
                    f"{lead} 'required' is required to be supplied and to be an array including "
                    f"every key in properties. Missing {name!r}."
                )
    for name, inner in properties.items():
        yield from _laxities(inner, (*context, "properties", name))
    for index, inner in enumerate(as_list(schema.get("anyOf"))):
        yield from _laxities(inner, (*context, "anyOf", str(index)))
    if "items" in schema:
        yield from _laxities(schema["items"], (*context, "items"))
