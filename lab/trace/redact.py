"""Keeps keys out of traces."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from lab import jsontext
from lab.dialects import routes
from lab.dialects.vendors import KEY_VARIABLES
from lab.dialects.wire import Framing
from lab.errors import LabError
from lab.jsontext import Object, as_object, loads_or, map_strings
from lab.trace.events import Event, New, Request, Response

E = TypeVar("E", bound=Event)

MASK = "[redacted]"
_SHORTEST = 16
_MOST_SECRETS = 256
_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|password|credential|sig", re.IGNORECASE)
_SHAPES = re.compile(
    r"(?=[sxgAheB-])(?:(?<![A-Za-z0-9])|(?<=\\[nt]))(?:"
    r"(?:sk-|xai-|gsk_|gh[pousr]_|github_pat_|xox[abprs]-|[sr]k_live_|AIza)[\w-]{20,}"
    r"|hf_[A-Za-z0-9]{30,}|A[KS]IA[0-9A-Z]{16}|eyJ[\w-]{10,}+\.[\w-]{10,}+\.[\w-]{10,}"
    r"|Bearer [\w.~+/=-]{16,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(?:-----END [A-Z ]*PRIVATE KEY-----)?)",
    re.ASCII,
)
_PIECES = {key for dialect in routes.DIALECTS.values() for key in dialect.piece_keys}


def compiled(pattern: str, flag: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise LabError(f"{flag} {pattern!r} is not a valid regex: {error}") from None


class Redactor:
    def __init__(self, rules: Sequence[str] = (), secrets: Iterable[str] = ()) -> None:
        self._rules = [compiled(rule, "--redact") for rule in rules]
        self._secrets: list[str] = []
        for secret in (*secrets, *(os.environ.get(name, "") for name in KEY_VARIABLES)):
            self._add(secret)

    def storable_rules(self) -> list[str]:
        """The rules, without any that spells out the secret that it masks."""
        return [rule.pattern for rule in self._rules if not _spells_out(rule)]

    def learn(self, fields: Iterable[tuple[str, str]]) -> None:
        """Takes the credentials out of headers or query parameters."""
        for name, value in fields:
            if name.lower() == "cookie":
                for cookie in value.split(";"):
                    self._add(cookie.partition("=")[2])
            elif _SECRET_NAME.search(name) and "idempotency" not in name.lower():
                self._add(value.rpartition(" ")[2])

    def _add(self, secret: str) -> None:
        if len(secret) >= _SHORTEST and secret not in self._secrets:
            self._secrets = [*self._secrets[1 - _MOST_SECRETS :], secret]

    def _spans(self, text: str) -> list[tuple[int, int]]:
        spans = [found.span() for rule in (_SHAPES, *self._rules) for found in rule.finditer(text)]
        for secret in self._secrets:
            if secret in text:
                spans += [found.span() for found in re.finditer(re.escape(secret), text)]
        merged: list[tuple[int, int]] = []
        if spans:  # a mask counts as a secret, so that masking twice changes nothing
            spans += [found.span() for found in re.finditer(re.escape(MASK), text)]
        for start, end in sorted(span for span in spans if span[0] < span[1]):
            if merged and start < merged[-1][1]:
                merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
            else:
                merged.append((start, end))
        return merged

    def text(self, text: str) -> str:
        return self._across([text])[0]

    def value(self, value: object) -> object:
        return map_strings(value, self.text)

    def _across(self, pieces: list[str]) -> list[str]:
        """Masks the joined pieces. The mask goes in the piece where the secret starts."""
        whole = "".join(pieces)
        spans = self._spans(whole)[::-1]
        if not spans:
            return pieces
        masked, at, end = [], 0, 0
        for piece in pieces:
            end += len(piece)
            kept = []
            while spans and spans[-1][0] < end:
                start, stop = spans.pop()
                kept += [whole[at:start], MASK]
                at = stop
            masked.append("".join(kept) + whole[at:end])
            at = max(at, end)
        return masked

    def frames(self, frames: list[str], framing: Framing) -> list[str]:
        values = [loads_or(framing.payload(frame.encode()), None) for frame in frames]
        before = [jsontext.encode(value) for value in values]
        channels: defaultdict[object, list[tuple[Object, str]]] = defaultdict(list)
        for value in values:
            as_object(value).pop("obfuscation", None)  # random padding, which would churn goldens
            for channel, holder, key in _pieces_in(value, ()):
                channels[channel].append((holder, key))
        for places in channels.values():
            masked = self._across([str(holder[key]) for holder, key in places])
            for (holder, key), piece in zip(places, masked, strict=True):
                holder[key] = piece
        clean = []
        for frame, value, was in zip(frames, map(self.value, values), before, strict=True):
            if jsontext.encode(value) != was:
                frame = framing.with_payload(frame.encode(), jsontext.encode(value)).decode()
            clean.append(frame if value is not None else self.text(frame))
        return clean

    def event(self, event: E) -> E:
        if isinstance(event, Request):
            lists = {
                key: [New(self.value(p.new)) if isinstance(p, New) else p for p in pieces]
                for key, pieces in event.lists.items()
            }
            return replace(
                event,
                path=self.text(event.path),
                headers={name: self.text(value) for name, value in event.headers.items()},
                body={key: self.value(value) for key, value in event.body.items()},
                lists=lists,
                text=event.text and self.text(event.text),
            )
        if isinstance(event, Response):
            framing = routes.framing_of(event.headers.get("content-type", ""))
            return replace(
                event,
                body=event.body and as_object(self.value(event.body)),
                text=self.text(event.text),
                frames=self.frames(event.frames, framing)
                if event.frames and framing
                else event.frames,
                cache_break=self.text(event.cache_break),
                notes=[self.text(note) for note in event.notes],
            )
        return msgspec.convert(self.value(msgspec.to_builtins(event)), type(event))


def _pieces_in(value: object, channel: tuple[str, ...]) -> Iterator[tuple[object, Object, str]]:
    if isinstance(value, list):
        for item in value:
            yield from _pieces_in(item, channel)
    elif isinstance(value, dict):
        index = value.get("index", value.get("output_index", 0))
        for key, item in value.items():
            if not isinstance(item, str):
                yield from _pieces_in(item, (*channel, str(index), key))
            elif key in _PIECES:
                yield (*channel, str(index), key), value, key


def _spells_out(rule: re.Pattern[str]) -> bool:
    words = re.split(r"\(\?[a-z]*[:)]|\\b|(?<!\\)[|()^$]", rule.pattern)
    plain = (word for word in words if not re.search(r"(?<!\\)[*+?{\[]|\\[a-zA-Z]", word))
    return any(word and rule.fullmatch(word.replace("\\", "")) for word in plain)
