"""What OpenAI's two dialects share: errors, tool definitions and the choice of tool."""

import re

from lab import jsontext
from lab.conversation import OfferedTool, Role, Usage
from lab.dialects.wire import ApiError, HttpResponse, json_response
from lab.jsontext import Object, as_count, as_object, as_text, dumps

NAME = re.compile(r"[a-zA-Z0-9_-]+")
ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "function": "user",
    "assistant": "assistant",
    "tool": "tool",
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


def parse_usage(value: object, input_key: str, output_key: str) -> Usage | None:
    """None also for zeros, which some servers send when they did not count."""
    usage = as_object(value)
    total = as_count(usage.get(input_key))
    details = as_object(usage.get(f"{input_key}_details"))
    cached = min(as_count(details.get("cached_tokens")), total)
    written = min(as_count(details.get("cache_write_tokens")), total - cached)
    return Usage(total, as_count(usage.get(output_key)), cached, written) if total else None
