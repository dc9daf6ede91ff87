"""The first place where two traces part."""

from collections.abc import Sequence
from itertools import zip_longest

import msgspec
from msgspec.structs import replace

from lab.jsontext import Object, as_object
from lab.trace import bodies, events
from lab.trace.compare import first_difference
from lab.trace.exchanges import Trace
from lab.trace.ignore import Ignore

# Ids, times and padding differ between two real runs that did the same thing.
_INCIDENTAL = ("run_id", "seq", "time", "parent", "operation_id", "record")


def divergence(old: Trace, new: Trace, ignore: Sequence[str] = ()) -> str:
    rules = Ignore(
        [*old.header.ignore, *new.header.ignore, *ignore], old.header.folders, new.header.folders
    )
    both_harness = old.header.source == new.header.source == "harness"
    told = (
        [
            e
            for e in trace.events[1:]
            if both_harness or isinstance(e, events.Request | events.Response)
        ]
        for trace in (old, new)
    )
    turn, is_exact = 0, min(old.header.format, new.header.format) > 1
    for a, b in zip_longest(*told):
        if a is None or b is None:
            shorter, event = (old, b) if a is None else (new, a)
            return f"after turn {turn}, {shorter.name} ends; the other goes on with a {event.type}"
        if isinstance(a, events.Request):
            turn = old.exchanges[a.seq].turn
        if a.type != b.type:
            return f"at turn {turn}, {old.name} has a {a.type} where {new.name} has a {b.type}"
        was, now = _view(old, a, rules, is_exact), _view(new, b, rules, is_exact)
        if msgspec.json.encode(was) == msgspec.json.encode(now):
            continue
        difference = first_difference(rules.value(was), rules.value(now))
        if difference:
            return f"the {a.type} of turn {turn} differs {difference.explain(old.name, new.name)}"
    return ""


def _view(trace: Trace, event: events.Event, rules: Ignore, is_exact: bool) -> Object:
    if isinstance(event, events.Request):
        asked: Object = {"path": event.path}
        if is_exact:
            asked |= {"(method)": event.method, "(query)": event.query}
            asked["(not a JSON object)"] = event.text or event.base64
        return asked | rules.pruned(trace.exchanges[event.seq].body)
    if isinstance(event, events.Response):
        exchange = trace.exchanges[event.request]
        parsed = exchange.parsed
        if not exchange.is_for_model:
            text = bodies.of_response(event).decode(errors="backslashreplace")
            return {"status": event.status, "body": event.body or text}
        return {
            "status": event.status,
            "error": parsed.error and parsed.error.message,
            "text": parsed.reply.text,
            "calls": [{"name": c.name, "arguments": c.arguments} for c in parsed.reply.calls],
            "finish": parsed.reply.finish if parsed.whole else event.end,
            "usage": msgspec.to_builtins(event.usage and replace(event.usage, estimated=False)),
        }
    return comparable(event)


def comparable(event: events.Event) -> Object:
    fields = as_object(msgspec.json.decode(msgspec.json.encode(event)))
    return {key: value for key, value in fields.items() if key not in _INCIDENTAL}
