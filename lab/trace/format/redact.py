"""Masks the secrets in events. JSON stays JSON, and every other byte stays as it was."""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from lab.dialects import routes
from lab.errors import LabError, ScriptError
from lab.plumbing import patterns
from lab.plumbing.jsontext import Object, as_object, as_text, loads_or, map_strings
from lab.redaction.credentials import MASK, Finder, RulesAlone, Secrets, Span, edited
from lab.trace.format import bodies
from lab.trace.format.events import Event, New, Piece, Request, Response

E = TypeVar("E", bound=Event)
R = TypeVar("R", bound=Request)
_Edit = tuple[int, int, str]

_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_TOKEN = re.compile(rf"({_STRING})(\s*:)?|-?\d[\d.eE+-]*")
_FIELD = re.compile(rf"({_STRING})\s*:\s*({_STRING})|{_STRING}")
_DATA = re.compile(rb"(?:\xef\xbb\xbf)?data:")
_MOST_NESTED = 6  # JSON in a string in JSON


def user_pattern(source: str, flag: str) -> patterns.UserPattern:
    try:
        return patterns.compiled(source)
    except ValueError as error:
        raise LabError(f"{flag} {source!r} is {error}") from None


class Redactor:
    def __init__(self, rules: Sequence[str] = (), secrets: Iterable[str] = ()) -> None:
        self.rules = list(rules)
        self.failure = ""  # why a rule was given up, after which it masks every text whole
        self._finders = {rule: self._finder(user_pattern(rule, "--redact")) for rule in rules}
        self.secrets = Secrets(list(self._finders.values()))
        for secret in secrets:
            self.secrets.add(secret)

    def _finder(self, pattern: patterns.UserPattern) -> Finder:
        def spans(text: str) -> list[Span]:
            try:
                if not self.failure:
                    return pattern.spans(text)
            except ScriptError:  # its message would quote the rule
                self.failure = "a --redact rule took too long, so all text is masked from there on"
            return [(0, len(text))]

        return spans

    def storable_rules(self) -> list[str]:
        """The rules, without any that may spell out the secret that it masks."""
        return [rule for rule in self.rules if not _may_spell_out(rule)]

    def text(self, text: str) -> str:
        return edited(text, self._edits(text))

    def value(self, value: object) -> object:
        return map_strings(value, self.text)

    def _edits(self, text: str, depth: int = 0) -> list[_Edit]:
        spans = self.secrets.spans(text)
        if (spans or "\\" in text) and depth < _MOST_NESTED and _is_json(text):
            return list(self._json_edits(text, self.secrets.by_rules(text), depth))
        return [(start, end, MASK) for start, end in spans]

    def _json_edits(self, text: str, across: list[Span], depth: int) -> Iterator[_Edit]:
        """Masks inside each string. A value that a rule's match `across` runs into goes whole."""
        across = sorted(across, reverse=True)
        for token in _TOKEN.finditer(text):
            start, end = token.span(1) if token[1] else token.span()
            while across and across[-1][1] <= start + bool(token[1]):
                across.pop()
            if across and across[-1][0] < end - bool(token[1]) and not token[2]:
                is_inside = token[1] and start < across[-1][0] and across[-1][1] < end
                if not is_inside:
                    yield start, end, f'"{MASK}"'
                    continue
            if token[1] and "\\" not in token[1]:
                inner = self._edits(token[1][1:-1], _MOST_NESTED)
                yield from ((start + 1 + a, start + 1 + b, mask) for a, b, mask in inner)
            elif token[1] and (inner := self._edits(was := json.loads(token[1]), depth + 1)):
                yield start, end, _quoted(edited(was, inner), like=token[1])

    def body(self, data: bytes, content_type: str = "") -> bytes:
        """A body of any type. In a stream, a secret may be split over several frames."""
        if framing := routes.framing_of(content_type):
            frames = framing.split(data)
            payloads = list(map(framing.payload, frames))
            masked = [
                frame if new == old else framing.with_payload(frame, new)
                for frame, old, new in zip(frames, payloads, self._documents(payloads), strict=True)
            ]
            # What is left is outside the payloads, in comments or in frames that are broken.
            return b"".join(
                self._outside(frame, _is_json(_decoded(old))) if framing.is_text else frame
                for frame, old in zip(masked, payloads, strict=True)
            )
        lines = data.splitlines(keepends=True)
        is_json_lines = len(lines) > 1 and all(_is_json(_decoded(line)) for line in lines[:2])
        return b"".join(self._documents(lines if is_json_lines else [data]))

    def _outside(self, frame: bytes, has_json: bool) -> bytes:
        lines = frame.splitlines(keepends=True) if has_json else [frame]
        return b"".join(
            line if has_json and _DATA.match(line) else self._plain(line) for line in lines
        )

    def _plain(self, data: bytes) -> bytes:
        return self.secrets.mask(_decoded(data)).encode(errors="surrogateescape")

    def _documents(self, documents: list[bytes]) -> list[bytes]:
        texts = list(map(_decoded, documents))
        changes: defaultdict[int, dict[tuple[str, str], str]] = defaultdict(dict)
        for index, holder, key, new in self._masked_pieces(loads_or(d, None) for d in documents):
            changes[index][key, as_text(holder[key])] = new
        for index, change in changes.items():
            texts[index] = edited(texts[index], _field_edits(texts[index], change))
        return [self._document(text).encode(errors="surrogateescape") for text in texts]

    def _document(self, text: str) -> str:
        if _is_json(text):  # rules are for the text in it, and not for the vendor's envelope
            return edited(text, self._json_edits(text, [], 0))
        return self.secrets.mask(text)

    def _masked_pieces(self, values: Iterable[object]) -> Iterator[tuple[int, Object, str, str]]:
        """Each piece that has part of a secret: its value's index, object and key, and new text."""
        channels: defaultdict[object, list[tuple[int, Object, str]]] = defaultdict(list)
        for index, value in enumerate(values):
            for channel, holder, key in _pieces_in(value, ()):
                channels[channel].append((index, holder, key))
        for places in channels.values():
            pieces = self._across([as_text(holder[key]) for _, holder, key in places])
            for (index, holder, key), new in zip(places, pieces, strict=True):
                if new != holder[key]:
                    yield index, holder, key, new

    def _across(self, pieces: list[str]) -> list[str]:
        """Masks the joined pieces. The mask goes in the piece where the secret starts."""
        whole = "".join(pieces)
        edits = self._edits(whole)[::-1] if len(pieces) > 1 else []
        if not edits:
            return pieces
        masked, at, end = [], 0, 0
        for piece in pieces:
            end += len(piece)
            kept = []
            while edits and edits[-1][0] < end:
                start, stop, mask = edits.pop()
                kept += [whole[at:start], mask]
                at = stop
            masked.append("".join(kept) + whole[at:end])
            at = max(at, end)
        return masked

    def history(self, key: str, items: list[object]) -> list[object]:
        """Masks across the pieces of each reply that came back as its stream had cut it up."""
        role = routes.ROLES_IN_PIECES.get(key)
        if role is None:
            return items
        masked: list[object] = []
        for is_reply, run in groupby(items, lambda item: as_object(item).get("role") == role):
            entries = list(run)
            masked += self._reply(entries) if is_reply else entries
        return masked

    def _reply(self, entries: list[object]) -> list[object]:
        entries = copy.deepcopy(entries)
        for _, holder, key, new in self._masked_pieces(entries):
            holder[key] = new
        return entries

    def _list(self, key: str, pieces: Sequence[Piece]) -> list[Piece]:
        items = self.history(key, [p.new if isinstance(p, New) else None for p in pieces])
        return [
            New(self.value(item)) if isinstance(piece, New) else piece
            for piece, item in zip(pieces, items, strict=True)
        ]

    def _request(self, event: R) -> R:
        masked = replace(
            event,
            path=self.text(event.path),
            query=self.text(event.query),
            headers={name: self.text(value) for name, value in event.headers.items()},
            keys=event.keys and list(map(self.text, event.keys)),
            body=as_object(self.value(event.body)),
            lists={key: self._list(key, pieces) for key, pieces in event.lists.items()},
        )
        if (data := bodies.of_request(event)) is not None:
            bodies.put_in_request(masked, self.body(data))
        return masked

    def _as_replay_would(self, event: Request) -> Request:
        """Masked by the stored rules alone, which are all that a replay is sure to know."""
        stored = [self._finders[rule] for rule in self.storable_rules()]
        if not stored:
            return event
        alone = copy.copy(self)
        alone.secrets = RulesAlone(stored)
        return alone._request(event)

    def event(self, event: E) -> E:
        if isinstance(event, Request):
            masked = self._request(event)
            if event.method and masked != event and masked != self._as_replay_would(event):
                masked.masked = True
            return masked
        if isinstance(event, Response):
            data = bodies.of_response(event)
            clean = self.body(data, event.headers.get("content-type", ""))
            response = replace(
                event,
                headers={name: self.secrets.mask(value) for name, value in event.headers.items()},
                cache_break=self.text(event.cache_break),
                notes=[self.text(note) for note in event.notes],
            )
            if clean != data:
                bodies.put_in_response(response, clean)
            return response
        return msgspec.convert(self.value(msgspec.to_builtins(event)), type(event))


def folder_pattern(folders: Iterable[str]) -> re.Pattern[str]:
    """Finds these folders, also at the start of a longer path. The root is none of them."""
    named = [re.escape(each) for each in sorted(folders, key=len, reverse=True) if len(each) > 1]
    return re.compile(rf"(?:(?<![\w.-])|(?<=\\[nt]))(?:{'|'.join(named) or '(?!)'})(?![\w-]|\.\w)")


class Mover(Redactor):
    """Puts other folders in the place of some, with the same care for JSON and for streams."""

    def __init__(self, moves: Mapping[str, str]) -> None:
        super().__init__()
        self._moves, self._pattern = moves, folder_pattern(moves)

    def _edits(self, text: str, depth: int = 0) -> list[_Edit]:
        return [(*found.span(), self._moves[found[0]]) for found in self._pattern.finditer(text)]


def _decoded(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _is_json(text: str) -> bool:
    data = text.encode(errors="replace")
    return data.lstrip()[:1] in (b"{", b"[") and loads_or(data, None) is not None


def _quoted(text: str, like: str) -> str:
    return json.dumps(text, ensure_ascii=like.isascii())


def _field_edits(text: str, changes: dict[tuple[str, str], str]) -> Iterator[_Edit]:
    for field in _FIELD.finditer(text):
        if field[1] and (old := (json.loads(field[1]), json.loads(field[2]))) in changes:
            yield *field.span(2), _quoted(changes[old], like=field[2])


def _pieces_in(value: object, channel: tuple[str, ...]) -> Iterator[tuple[object, Object, str]]:
    """Each piece of streamed text: what it is a piece of, the object that has it, and its key."""
    if isinstance(value, list):
        for item in value:
            yield from _pieces_in(item, channel)
    elif isinstance(value, dict):
        index = next((str(value[key]) for key in routes.INDEX_KEYS if key in value), "0")
        for key, item in value.items():
            if not isinstance(item, str):
                yield from _pieces_in(item, (*channel, index, key))
            elif key in routes.PIECE_KEYS:
                yield (*channel, index, key), value, key


def _may_spell_out(rule: str) -> bool:
    """Whether a rule is more than labels, each followed by a pattern for what is secret."""
    for branch in re.split(r"(?<!\\)\|", rule):
        shape = re.sub(r"\(\?P?<\w+>|\(\?[a-zA-Z]*[:)]", "(", branch)
        shape = re.sub(r"(\\[a-zA-Z]|\[(\\.|[^\]])*\]|(?<!\\)\.)(\+|\{[1-9][\d,]*\})", "\0", shape)
        shape = re.sub(r"\\[a-zA-Z]|\[(\\.|[^\]])*\]|\{[\d,]*\}", " ", shape)
        labels, _, rest = shape.rpartition("\0")
        if re.search(r"\w{2}" if "\0" in shape else r"\w", rest):
            return True
        if any(
            len(w) > 12 or (len(w) > 3 and not w.isalpha()) for w in re.findall(r"[^\W_]+", labels)
        ):
            return True
    return False
