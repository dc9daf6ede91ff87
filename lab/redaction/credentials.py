"""Finds the secrets in a text: values that are known, shapes of keys, and a user's own rules."""

import contextvars
import functools
import json
import os
import re
import shlex
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from urllib.parse import quote

Span = tuple[int, int]
Finder = Callable[[str], Iterable[Span]]

MASK = "[redacted]"
_SHORTEST = 16  # a shorter value that is named as a key may well be an ordinary word
SHORTEST_PASSWORD = 8
_MOST_KNOWN = 512

_VARIABLE = re.compile(
    r"(?i)(API|ACCESS|SECRET|OPENAI|ANTHROPIC|GEMINI|SUBSCRIPTION)_?KEY"
    r"|_TOKEN($|_BEDROCK)|SECRET$|PASSWORD$"
)
_HEADER = re.compile(r"(?i)auth(?!or\b)|key|token|secret|password|credential|(?<![a-z])sig")
# Narrower than for headers, since `pageToken` and the like are part of what a request asks for.
_PARAMETER = re.compile(
    r"(?i).*(api[-_]?key|secret|password|signature|credential|(access|auth|api|bearer)[-_]?token)"
    r"|(subscription-|access[-_])?key|token|auth(orization)?|sig|x-amz-.*"
)
# Narrower again for a request's settings, where `key` and `token` may mean anything.
_SETTING = re.compile(r"(?i)authorization(_token)?|.*api[-_]?key|access_token|connection_string")

_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
_SHAPE = re.compile(
    r"(?=[sxgAherB])(?:"
    r"(?:sk-|xai-|gsk_|gh[pousr]_|github_pat_|xox[abprs]-|[sr]k_live_|AIza)(?P<key>[\w-]{20,})"
    r"|Bearer (?P<token>[\w.~+/=-]{16,})|hf_[A-Za-z0-9]{30,}|A[KS]IA[0-9A-Z]{16}"
    r"|eyJ[\w-]{10,4096}+\.[\w-]{10,}+\.[\w-]{10,})",
    re.ASCII,
)
_UNMISTAKABLE = re.compile(r"sk-(proj|ant|svcacct|or-v1)-|gh[pousr]_|github_pat_|xox|[sr]k_live_")
# What may stand before a key: no letter or digit, unless that ends an escape or a colour code.
_BOUNDARY = re.compile(
    r"(?:\A|[^A-Za-z0-9]|\\[nrtbf]|\\u[0-9a-fA-F]{4}|\\x[0-9a-f]{2}|%(?:25)?[0-9A-Fa-f]{2}"
    r"|\[[0-9;]*[mK])\Z"
)
_WORD = re.compile(r"[A-Z]?[a-z]{0,15}[0-9]{0,8}|[A-Z]{1,15}")
_ENCODED = re.compile(r"[\w+/-]{256,}", re.ASCII)
_ARMOUR = re.compile(r"-----(BEGIN|END) [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----")
_ARMOURED_LINE = re.compile(r"(?<![A-Za-z0-9+/])(?:[A-Za-z0-9+/=]{16,}|n?MI[A-Za-z0-9+/=]+)")
_ARMOUR_HEADERS = 400  # characters before the first line of the key itself
_LINE_PREFIX = 24  # characters between two lines, for line numbers and indentation

# The variables that the lab has covered with dummies for now, by who covered them.
covered: dict[object, dict[str, str]] = {}


def is_credential_parameter(name: str) -> bool:
    return bool(_PARAMETER.fullmatch(name))


def secret_variables(known: Container[str] = ()) -> Iterator[tuple[str, str]]:
    """The name and value of each, with those that the lab has covered."""
    found = [(name, os.environ.get(name, "")) for name in filter(_names_key, os.environ)]
    hidden = [pair for each in list(covered.values()) for pair in each.items()]
    for name, value in [*found, *hidden]:
        if value not in known and _names_key(name) and len(value.strip()) >= _SHORTEST:
            is_setting = value.startswith(("/", "http")) or _is_words(value)
            if name.endswith(("API_KEY", "_TOKEN")) or not is_setting:
                yield name, value.strip()
    for name, value in list(os.environ.items()):  # such as DATABASE_URL
        if "@" in value and (url := _PASSWORD_IN_URL.search(value)) and not _is_words(url[1]):
            yield from [(name, url[1])] if len(url[1]) >= SHORTEST_PASSWORD else ()


def _is_credential_header(name: str) -> bool:
    return bool(_HEADER.search(name)) and "idempotency" not in name.lower()


class Secrets:
    """Knows the keys in the environment from the start, and learns more as requests come."""

    def __init__(self, rules: Sequence[Finder] = ()) -> None:
        self._rules = rules
        self._known: dict[str, None] = {}
        self.learn_variables()

    def add(self, secret: str, shortest: int = _SHORTEST) -> None:
        secret = secret.strip()
        if len(secret) >= shortest and secret not in self._known:
            once = _escaped(secret)
            forms = dict.fromkeys([secret, *once, *(f for each in once for f in _escaped(each))])
            # Replaced and not changed, since another thread may be reading it.
            self._known = dict(list(self._known.items())[-_MOST_KNOWN:]) | forms

    def learn_variables(self) -> None:
        for _, value in secret_variables(self._known):
            self.add(value, SHORTEST_PASSWORD)

    def learn_settings(self, value: object, under: str = "") -> None:
        """Takes the credentials that a request gives the provider for a third party."""
        if isinstance(value, list):
            for item in value:
                self.learn_settings(item, under)
        elif isinstance(value, dict):
            for name, item in value.items():
                if not isinstance(item, str):
                    self.learn_settings(item, name)
                elif under == "headers":
                    self.learn_headers([(name, item)])
                elif _SETTING.fullmatch(name) or (
                    under == "authentication" and is_credential_parameter(name)
                ):
                    words = item.split()
                    if 0 < len(words) <= 2:  # perhaps after a scheme, and not a sentence
                        self.add(words[-1])

    def learn_headers(self, headers: Iterable[tuple[str, str]]) -> None:
        for name, value in headers:
            if name.lower() == "cookie":
                for cookie in value.split(";"):
                    self.add(cookie.partition("=")[2])
            elif _is_credential_header(name):
                self.add(value.rpartition(" ")[2])

    def learn_parameters(self, parameters: Iterable[tuple[str, str]]) -> None:
        for name, value in parameters:
            # Azure Functions takes its key as `code`, which elsewhere is part of what is asked.
            if is_credential_parameter(name) or (name == "code" and not _is_words(value)):
                self.add(value)

    def learn_command(self, words: Sequence[str]) -> None:
        """Takes the values of `--api-key VALUE`, `TOKEN=VALUE` and `user:VALUE@` in a URL."""
        line = " ".join(words)
        named = r"(?i)(?:key|token|secret|password)(?:=|:? )(?:Bearer )?([^\s'\"&]+)"
        variable = r"\$\w+ "  # the word after `$API_TOKEN` is not its value
        for found in re.finditer(f"{named}|{_PASSWORD_IN_URL.pattern}|{variable}", line):
            if value := found[1] or found[2]:
                is_prose = _is_words(value) and not found[2]
                self.add(value, _SHORTEST if is_prose else SHORTEST_PASSWORD)

    def by_rules(self, text: str) -> list[Span]:
        return [span for rule in self._rules for span in rule(text) if span[0] < span[1]]

    def spans(self, text: str) -> list[Span]:
        """Where the secrets are, in order and with no overlap."""
        spans = [*self.by_rules(text), *self._keys(text)]
        if spans:  # a mask counts as a secret, so that masking twice changes nothing
            spans += [found.span() for found in re.finditer(re.escape(MASK), text)]
        merged: list[Span] = []
        for start, end in sorted(spans):
            if merged and start < merged[-1][1]:
                merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
            else:
                merged.append((start, end))
        return merged

    def _keys(self, text: str) -> list[Span]:
        armoured = _private_keys(text) if "PRIVATE KEY" in text else ()
        return [*_shaped(text), *self._occurrences(text), *armoured]

    def _occurrences(self, text: str) -> Iterator[Span]:
        """Also of a known secret's start alone, which is what a cut text holds."""
        for secret in self._known:
            opening, end = secret[:_SHORTEST], 0
            while (start := text.find(opening, end)) >= 0:
                end = start + len(os.path.commonprefix([secret, text[start : start + len(secret)]]))
                if end - start == len(secret) or not _is_words(text[start:end]):
                    yield start, end

    def mask(self, text: str) -> str:
        return edited(text, [(start, end, MASK) for start, end in self.spans(text)])

    def mask_headers(self, headers: dict[str, str]) -> dict[str, str]:
        """A header that is named as a credential is masked whole, however short its value."""
        return {
            name: MASK if name == "cookie" or _is_credential_header(name) else self.mask(value)
            for name, value in headers.items()
        }


class RulesAlone(Secrets):
    def _keys(self, text: str) -> list[Span]:
        return []


def edited(text: str, edits: Iterable[tuple[int, int, str]]) -> str:
    """The text with each `(start, end)`, in order, replaced."""
    pieces, at = [], 0
    for start, end, replacement in edits:
        pieces += [text[at:start], replacement]
        at = end
    return "".join(pieces) + text[at:] if pieces else text


@functools.lru_cache(maxsize=1024)
def _names_key(variable: str) -> bool:
    return bool(_VARIABLE.search(variable))


def _escaped(text: str) -> list[str]:
    """The text as it stands in a URL, and in each way of writing JSON."""
    in_json = json.dumps(text)[1:-1]
    return [
        quote(text, safe="", errors="replace"),
        in_json,
        in_json.replace("/", "\\/"),
        json.dumps(text, ensure_ascii=False)[1:-1],
    ]


def _is_words(text: str) -> bool:
    """Whether it reads as a name, such as `learn-pipeline-tutorial`, and not as random."""
    return all(map(_WORD.fullmatch, re.split(r"[-_./]", text)))


def _shaped(text: str) -> Iterator[Span]:
    at, data = 0, None
    while found := _SHAPE.search(text, at):
        start, end = found.span()
        at = start + 1
        if not (
            _UNMISTAKABLE.match(found[0]) or _BOUNDARY.search(text[max(start - 24, 0) : start])
        ):
            at = end if end - start > 4096 else at  # or a long run would be scanned many times
            continue
        at = end
        if (body := found["key"] or found["token"]) and _is_words(body):
            continue
        if data is None:
            data = [run.span() for run in _ENCODED.finditer(text)][::-1]
        while data and data[-1][1] <= start:
            data.pop()
        # Long base64 is bound to hold the first letters of a key somewhere.
        is_inside = bool(data) and data[-1][0] < start < end <= data[-1][1]
        if not (is_inside and _is_random(text[data[-1][0] : data[-1][0] + 256], found[0])):
            yield start, end


def _is_random(data: str, candidate: str) -> bool:
    return len(set(data)) > 48 and not candidate.startswith(("sk-proj-", "sk-ant-", "github_pat_"))


def _private_keys(text: str) -> Iterator[Span]:
    """PEM and PGP blocks. A line of armour with no key after it, as in a search, is no secret."""
    marks = list(_ARMOUR.finditer(text))
    for begin, following in zip(marks, [*marks[1:], None], strict=False):
        if begin[1] != "BEGIN":
            continue
        end, gap = begin.end(), _ARMOUR_HEADERS
        for line in _ARMOURED_LINE.finditer(
            text, end, following.start() if following else len(text)
        ):
            if line.start() - end > gap:
                break
            end = line.end()
            gap = gap if ":" in text[line.start() - 24 : line.start()] else _LINE_PREFIX
        if end > begin.end():
            is_closed = following and following[1] == "END" and following.start() - end < 80
            yield begin.start(), following.end() if following and is_closed else end


# The secrets of the scope or run whose request is being handled, for code that clips a text.
in_force: contextvars.ContextVar[Callable[[], Secrets]] = contextvars.ContextVar(
    "secrets", default=Secrets
)


def masked_command(words: Sequence[str]) -> str:
    """A command line that can be shown."""
    secrets = Secrets()
    secrets.learn_command(words)
    return shlex.join(map(secrets.mask, words))
