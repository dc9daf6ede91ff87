"""What is true of a recorded request, and will still be true the next time that it is sent."""

import functools
from collections.abc import Iterable, Iterator

from lab.conversation import Conversation
from lab.plumbing.jsontext import Object, map_strings
from lab.redaction.credentials import MASK
from lab.trace.format.events import Header
from lab.trace.matching import presets
from lab.trace.matching.ignore import Ignore

_LONGEST = 200  # characters of a text to match
_MOST_LINES = 30


class Traits:
    def __init__(self, header: Header, bodies: Iterable[Object]) -> None:
        """`bodies` are those of the requests that will be asked about."""
        # The date in a model's name is no timestamp, so names go by the trace's own rules alone.
        self._asked = Ignore(header.ignore, header.folders)
        self._varying = Ignore([*header.ignore, *presets.PATTERNS], header.folders)
        self._under_ignored_paths = {
            text
            for body in (bodies if header.ignore else ())
            for text in _strings(body) - _strings(self._asked.pruned(body))
        }
        self._pieces = functools.cache(self._lasting_pieces)

    def of(self, request: Conversation) -> Iterator[dict[str, str]]:
        """What is likeliest to outlast an edit comes first."""
        if request.response_format:
            yield from self._named("schema", request.response_format.name)
        yield from ({"system": piece} for piece in self._pieces(request.system))
        said = [message.text for message in request.messages if message.role == "user"]
        for text in dict.fromkeys(said[::-1][:3] + said[:1]):
            yield from ({"user": piece} for piece in self._pieces(text))
        for tool in request.tools[:_MOST_LINES]:
            yield from self._named("offers", tool.name)
        yield from self._named("model", request.model)

    def _named(self, key: str, name: str) -> Iterator[dict[str, str]]:
        is_ignored = name in self._under_ignored_paths or self._asked.text(name) != name
        if name and not is_ignored and MASK not in name:
            yield {key: name}

    def _lasting_pieces(self, text: str) -> list[str]:
        """Lines in which nothing varies, and then what is left of the others."""
        intact = set(_lines(text))
        parts = (part for each in self._varying.around(text) for part in each.split(MASK))
        lines = [
            line
            for part in parts
            for line in _lines(part)
            if line in intact or any(map(str.isalnum, line))
        ]
        near_the_ends = lines[:_MOST_LINES] + lines[-_MOST_LINES:]
        near_the_ends.sort(key=lambda line: line not in intact)
        cut = (piece for line in near_the_ends for piece in (line[:_LONGEST], line[-_LONGEST:]))
        return [
            piece
            for piece in dict.fromkeys(cut)
            if not any(piece in ignored for ignored in self._under_ignored_paths)
        ]


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


def _strings(body: Object) -> set[str]:
    found: set[str] = set()

    def note(text: str) -> str:
        found.add(text)
        return text

    map_strings(body, note)
    return found
