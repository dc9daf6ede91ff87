"""The YAML files that users write, read into typed records with errors that name the line."""

import bisect
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import TypeVar

import msgspec
import yaml
from msgspec import inspect

from lab.errors import LabError, clip, unknown
from lab.plumbing import jsontext, limits

T = TypeVar("T")
_type_info: Callable[[type], inspect.Type] = functools.cache(inspect.type_info)  # it is slow
Place = tuple[str | int, ...]

# Only JSON's own literals are typed, so that `no`, `010` and `2026-01-01` stay text.
_WORDS = {"": None, "null": None, "true": True, "false": False}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,200})(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?\Z")


@dataclass
class Document:
    name: str
    value: object = None
    lines: dict[Place, int] = field(default_factory=dict)

    def error(self, place: Place, cause: str) -> LabError:
        for end in range(len(place), -1, -1):
            if place[:end] in self.lines:
                line = self.lines[place[:end]]  # 0 for what was not in a file
                return LabError(f"{self.name}{f', line {line}' if line else ''}: {cause}")
        where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)
        return LabError(f"{self.name}{where}: {cause}")

    def part(self, key: str) -> "Document":
        """What one key holds, with its own lines."""
        lines = {place[1:]: line for place, line in self.lines.items() if place[:1] == (key,)}
        return Document(self.name, jsontext.as_object(self.value).get(key), lines)

    def convert(self, kind: type[T]) -> T:
        self._check_names(self.value, _type_info(kind), ())
        try:
            return msgspec.convert(self.value, kind)
        except msgspec.ValidationError as error:
            cause = str(error).partition(" - at ")[0]
            place = _place_of(str(error), self.value, kind)
            subject = next((f"{key}: " for key in reversed(place) if isinstance(key, str)), "")
            cause = cause.replace("`object`", "a mapping").replace("`array`", "a list")
            if re.match(r"Expected `bool( \| null)?`, got `str`", cause):
                cause += ". Write `true` or `false`, in lower case and with no quotes."
            raise self.error(place, subject + cause.replace("`null`", "nothing")) from None

    def _check_names(self, value: object, kind: inspect.Type, place: Place) -> None:
        """Refuses a misspelt key or choice with the nearest right one, which msgspec cannot."""
        match kind, value:
            case inspect.Metadata(), _:
                self._check_names(value, kind.type, place)
            case inspect.UnionType(), _:
                for member in kind.types:
                    self._check_names(value, member, place)
            case inspect.StructType(), dict():
                fields = {each.encode_name: each.type for each in kind.fields}
                for key, item in value.items():
                    if key not in fields:
                        raise self.error((*place, key), unknown("key", str(key), fields))
                    self._check_names(item, fields[key], (*place, key))
            case inspect.DictType(), dict():
                for key, item in value.items():
                    self._check_names(key, kind.key_type, (*place, key))
                    self._check_names(item, kind.value_type, (*place, key))
            case inspect.CollectionType(), list():
                for index, item in enumerate(value):
                    self._check_names(item, kind.item_type, (*place, index))
            case inspect.LiteralType(), str() if value not in kind.values:
                choices = [str(each) for each in kind.values]
                if value in choices:
                    raise self.error(place, f"write {value} without quotes.")
                raise self.error(place, unknown("name", value, choices))


def _place_of(error: str, whole: object, kind: type) -> Place:
    """Where msgspec's error is. Its path has `[...]` in place of a key that the user chose."""
    place: Place = ()
    for key, index in re.findall(r"\.(\w+)|\[(\d+|\.\.\.)\]", error.partition(" - at ")[2]):
        if index == "...":
            key, entry = _entry_at_fault(error, whole, kind, place)
            whole = _replaced(whole, place, {key: entry})  # a later one may have the same mistake
        place = (*place, int(index) if index.isdigit() else key)
    return place


def _entry_at_fault(error: str, whole: object, kind: type, place: Place) -> tuple[str, object]:
    """Finds how many entries of the mapping at `place` it takes to get the same error."""
    entries = list(jsontext.as_object(functools.reduce(_part, place, whole)).items())

    def fails(last: int) -> bool:
        try:
            msgspec.convert(_replaced(whole, place, dict(entries[: last + 1])), kind)
        except msgspec.ValidationError as again:
            return str(again) == error
        return False

    at = bisect.bisect_left(range(len(entries) - 1), True, key=fails)
    return entries[at] if entries else ("", None)


def _part(value: object, key: str | int) -> object:
    if isinstance(key, str):
        return jsontext.as_object(value).get(key)
    return value[key] if isinstance(value, list | tuple) else None


def _replaced(value: object, place: Place, new: object) -> object:
    if not place:
        return new
    key = place[0]
    part = _replaced(_part(value, key), place[1:], new)
    if isinstance(key, str):
        return jsontext.as_object(value) | {key: part}
    return [*value[:key], part, *value[key + 1 :]] if isinstance(value, list | tuple) else value


def read(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            data = file.read(limits.DOCUMENT_BYTES + 1)
    except OSError as error:
        raise LabError(f"{path}: {error.strerror}") from None
    if len(data) > limits.DOCUMENT_BYTES:
        raise LabError(f"{path}: over the limit of {limits.DOCUMENT_BYTES // limits.MIB} MiB")
    return parse(data, str(path))


def parse(data: bytes, name: str) -> Document:
    document = Document(name)
    try:
        _Builder(document, data).build()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, [error.context, error.problem]))
        # Quoted with escapes, since the cause is often a tab or a no-break space.
        quoted = clip(repr(b"".join(data.split(b"\n")[line - 1 : line]).decode(errors="replace")))
        raise LabError(f"{name}, line {line}: not valid YAML: {cause}, in {quoted}") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise LabError(f"{name}, line {line}: {error.reason}. Save it as UTF-8 text.") from None
    return document


class _Builder:
    """Builds values from parser events, counting what each alias would expand to."""

    def __init__(self, document: Document, data: bytes) -> None:
        self.document = document
        self.events = yaml.parse(data, yaml.CSafeLoader)
        self.anchors: dict[str | None, tuple[object, int, int]] = {}
        self.values = self.characters = 0

    def build(self) -> None:
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                if self.document.lines:
                    raise self.error(event, "a second YAML document; keep one in a file")
                self.document.lines[()] = _line(event)
                self.document.value = self.node(event, ())
        if self.document.value is None:
            raise LabError(f"{self.document.name}: it is empty")
        try:
            jsontext.check_depth(self.document.value)
        except ValueError as error:
            raise self.document.error((), str(error)) from None

    def error(self, event: yaml.Event, cause: str) -> LabError:
        return LabError(f"{self.document.name}, line {_line(event)}: {cause}")

    def grow(self, event: yaml.Event, values: int, characters: int) -> None:
        self.values += values
        self.characters += characters
        if self.values > limits.DOCUMENT_VALUES or self.characters > limits.DOCUMENT_BYTES:
            raise self.error(
                event,
                f"with aliases expanded it is over the limit of {limits.DOCUMENT_VALUES:,} "
                f"values or {limits.DOCUMENT_BYTES // limits.MIB} MiB",
            )

    def node(self, event: yaml.NodeEvent, place: Place) -> object:
        if len(place) > limits.JSON_DEPTH:
            raise self.error(event, f"nested deeper than the limit of {limits.JSON_DEPTH} levels")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.error(event, f"the alias *{event.anchor} has no anchor before it")
            value, values, characters = self.anchors[event.anchor]
            self.grow(event, values, characters)
            return value
        values, characters = self.values, self.characters
        self.grow(event, 1, len(getattr(event, "value", "")))
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise self.error(event, "YAML tags are not supported; quote text that starts with !")
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else _literal(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self.sequence(place)
        else:
            value = self.mapping(place)
        if event.anchor:
            self.anchors[event.anchor] = (value, self.values - values, self.characters - characters)
        return value

    def sequence(self, place: Place) -> list[object]:
        items: list[object] = []
        while isinstance(event := next(self.events), yaml.NodeEvent):
            self.document.lines[(*place, len(items))] = _line(event)
            items.append(self.node(event, (*place, len(items))))
        return items

    def mapping(self, place: Place) -> jsontext.Object:
        entries: jsontext.Object = {}
        while isinstance(event := next(self.events), yaml.NodeEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self.error(event, "a key must be text; quote a value that starts with {")
            here = (*place, event.value)
            if event.value in entries:
                first = self.document.lines[here]
                raise self.error(event, f"repeated key {event.value!r}, first on line {first}")
            self.document.lines[here] = _line(event)
            self.grow(event, 0, len(event.value))
            value = next(self.events)
            assert isinstance(value, yaml.NodeEvent)
            entries[event.value] = self.node(value, here)
        if isinstance(entries.get("<<"), dict):
            return jsontext.as_object(entries.pop("<<")) | entries
        return entries


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1


def _literal(text: str) -> object:
    if number := _NUMBER.match(text):
        return Decimal(text) if number.lastindex else int(text)
    return _WORDS.get(text, text)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    # YAML takes these for line breaks unless they are escaped.
    style = '"' if re.search("[\x85\u2028\u2029]", text) else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _text)
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", _NUMBER, list("-0123456789"))


def dump(value: object) -> str:
    """YAML that `parse` reads back as the same value."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
