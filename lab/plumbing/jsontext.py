"""JSON in and out, within the stated limits, and tolerant access to JSON of unknown shape."""

import re
from collections.abc import Callable
from typing import TypeVar

import msgspec

from lab.plumbing import limits

T = TypeVar("T")
Object = dict[str, object]

encode = msgspec.json.Encoder(decimal_format="number").encode
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_LONE_SURROGATE = re.compile(rb"\\u[dD][89abAB]..(?!\\u)")
_TOO_DEEP = f"JSON is nested deeper than the limit of {limits.JSON_DEPTH} levels"
_ANY = msgspec.json.Decoder(object)


def dumps(value: object) -> str:
    return encode(value).decode()


def canonical(value: object) -> str:
    """JSON text that does not depend on the order of keys."""
    return msgspec.json.encode(value, order="sorted").decode()


def decode(data: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    """Raises ValueError for anything unreadable. Leaves the depth of what it skips unchecked."""
    crowded = len(data) > limits.JSON_VALUES and data.count(b",") > limits.JSON_VALUES
    if crowded and _commas(data) > limits.JSON_VALUES:
        raise ValueError(f"JSON holds more than the limit of {limits.JSON_VALUES:,} values")
    try:
        return decoder.decode(data)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except msgspec.DecodeError as error:
        # msgspec calls this a truncation, which would send the reader to the wrong place.
        if "truncated" in str(error) and _LONE_SURROGATE.search(data):
            raise ValueError("a string holds half of a surrogate pair") from None
        raise


def _commas(data: bytes) -> int:
    """Commas outside strings, counted only as far as the limit."""
    count = end = 0
    for string in _STRING.finditer(data):
        count += data.count(b",", end, string.start())
        end = string.end()
        if count > limits.JSON_VALUES:
            return count
    return count + data.count(b",", end)


def loads(data: bytes | str, depth: int = limits.JSON_DEPTH) -> object:
    """Any JSON value that is shallow enough to walk recursively. Raises ValueError otherwise."""
    data = data.encode() if isinstance(data, str) else data
    value = decode(data, _ANY)
    if data.count(b"[") + data.count(b"{") > depth:
        check_depth(value, depth)
    return value


def check_depth(value: object, limit: int = limits.JSON_DEPTH) -> None:
    level = [value]
    for _ in range(limit):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else as_list(parent))
            if isinstance(child, dict | list)
        ]
        if not level:
            return
    raise ValueError(_TOO_DEEP)


def loads_or(text: bytes | str, default: object) -> object:
    try:
        return loads(text)
    except ValueError:
        return default


def map_strings(value: object, change: Callable[[str], str]) -> object:
    """A copy with every string changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    return value


def as_object(value: object) -> Object:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def as_objects(value: object) -> list[Object]:
    return [item for item in as_list(value) if isinstance(item, dict)]


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: object) -> int:
    return int(value) if isinstance(value, int | float) and 0 < value < 2**53 else 0
