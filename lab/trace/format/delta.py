"""A request as its changes from an earlier one, so that a trace grows with the conversation."""

from collections import deque
from typing import NamedTuple

import msgspec

from lab.dialects import routes
from lab.plumbing import jsontext, limits
from lab.plumbing.jsontext import Object, as_list
from lab.trace.format import bodies
from lab.trace.format.events import New, Piece, Request

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])
_CONVERSATIONS = 64
_FIELD_DEPTH = limits.JSON_DEPTH - 1  # the limit counts from the top of the body


class _Sent(NamedTuple):
    seq: int
    size: int
    fields: dict[str, bytes]
    lists: dict[str, list[bytes]]
    keys: list[str]


class Differ:
    """Compares bytes, not values, so that `1` is never taken for `true` or `1.0`."""

    def __init__(self) -> None:
        self._latest: deque[_Sent] = deque(maxlen=_CONVERSATIONS)  # of each conversation

    def request(self, path: str, data: bytes, seq: int) -> Request:
        try:
            return self._request(path, _split(data, seq))
        except ValueError:
            event = Request(path=path)
            bodies.put_in_request(event, data)
            return event

    def _request(self, path: str, sent: _Sent) -> Request:
        continued = self._continued(sent)
        before = continued or (self._latest[-1] if self._latest else _Sent(-1, 0, {}, {}, []))
        body = {
            key: jsontext.loads(raw, _FIELD_DEPTH)
            for key, raw in sent.fields.items()
            if raw != before.fields.get(key)
        }
        lists = {key: _pieces(before.lists.get(key, []), new) for key, new in sent.lists.items()}
        if continued:
            self._latest.remove(continued)
        self._latest.append(sent)
        while sum(each.size for each in self._latest) > limits.BODY_BYTES + sent.size:
            self._latest.popleft()
        implied_keys = list(dict.fromkeys([*before.keys, *body, *lists]))
        return Request(
            path=path,
            after=before.seq if before.seq >= 0 else None,
            keys=None if sent.keys == implied_keys else sent.keys,
            body=body,
            lists=lists,
        )

    def _continued(self, sent: _Sent) -> _Sent | None:
        for before in reversed(self._latest):
            for key, items in sent.lists.items():
                old = before.lists.get(key)
                if old and old[-1] in items[: len(old)][::-1]:
                    return before
        return None


def _split(data: bytes, seq: int) -> _Sent:
    fields = {key: bytes(raw) for key, raw in jsontext.decode(data, _FIELDS).items()}
    keys = list(fields)
    lists = {
        key: list(map(bytes, jsontext.decode(fields.pop(key), _ITEMS)))
        for key in routes.HISTORY_KEYS
        if fields.get(key, b"").startswith(b"[")
    }
    if any(len(items) > limits.MESSAGES for items in lists.values()):
        raise ValueError("too many messages")
    return _Sent(seq, len(data), fields, lists, keys)


def _pieces(old: list[bytes], new: list[bytes]) -> list[Piece]:
    if old and new[: len(old)] == old:
        return [
            (0, len(old)),
            *(New(jsontext.loads(item, _FIELD_DEPTH - 1)) for item in new[len(old) :]),
        ]
    places = {item: index for index, item in reversed(list(enumerate(old)))}
    pieces: list[Piece] = []
    for item in new:
        last = pieces[-1] if pieces else None
        if isinstance(last, tuple) and old[last[1] : last[1] + 1] == [item]:
            pieces[-1] = (last[0], last[1] + 1)
        elif item in places:
            pieces.append((places[item], places[item] + 1))
        else:
            pieces.append(New(jsontext.loads(item, _FIELD_DEPTH - 1)))
    return pieces


def expand(request: Request, before: Object) -> Object:
    """The whole body. It shares what did not change with `before`. Raises ValueError."""
    body = before | request.body
    for key, pieces in request.lists.items():
        old = as_list(before.get(key))
        items: list[object] = []
        for piece in pieces:
            if isinstance(piece, tuple) and not 0 <= piece[0] < piece[1] <= len(old):
                raise ValueError(f"`{key}` of the earlier request has no items {list(piece)}")
            items += [piece.new] if isinstance(piece, New) else old[piece[0] : piece[1]]
            if len(items) > limits.MESSAGES:
                raise ValueError(f"`{key}` is over the limit of {limits.MESSAGES:,} items")
        body[key] = items
    if request.keys is None:
        return body
    if missing := set(request.keys) - body.keys():
        raise ValueError(f"no request gives a value for {sorted(missing)}")
    return {key: body[key] for key in request.keys}


def kept(request: Request, key: str) -> int:
    """Up to where the list is as in the earlier request, but perhaps for its first entry."""
    match request.lists.get(key):
        case [(0, int(stop)), *_] | [New(), (1, int(stop)), *_]:
            return stop
    return 0
