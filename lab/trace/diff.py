"""The first place where two traces part."""

from collections.abc import Sequence
from itertools import zip_longest

import msgspec

from lab.jsontext import Object, as_object
from lab.trace import events
from lab.trace.compare import Ignore, first_difference
from lab.trace.exchanges import Trace

# Ids, times and padding differ between two real runs that did the same thing.
_INCIDENTAL = ("run_id", "seq", "time", "parent", "operation_id", "record")


def divergence(old: Trace, new: Trace, ignore: Sequence[str] = ()) -> str:
    rules = Ignore([*old.header.ignore, *new.header.ignore, *ignore])
    both_harness = old.header.source == new.header.source == "harness"
    told = (
        [
            e
            for e in trace.events[1:]
            if both_harness or isinstance(e, events.Request | events.Response)
        ]
        for trace in (old, new)
    )
    turn = 0
    for a, b in zip_longest(*told):
        if a is None or b is None:
            shorter, event = (old, b) if a is None else (new, a)
            return f"after turn {turn}, {shorter.name} ends; the other goes on with a {event.type}"
        if isinstance(a, events.Request):
            turn = old.exchanges[a.seq].turn
        if a.type != b.type:
            return f"at turn {turn}, {old.name} has a {a.type} where {new.name} has a {b.type}"
        was, now = _view(old, a, rules), _view(new, b, rules)
        if msgspec.json.encode(was) == msgspec.json.encode(now):
            continue
        difference = first_difference(rules.value(was), rules.value(now))
        if difference:
            return f"the {a.type} of turn {turn} differs {difference.explain(old.name, new.name)}"
    return ""


def _view(trace: Trace, event: events.Event, rules: Ignore) -> Object:
    if isinstance(event, events.Request):
        return {"path": event.path, **rules.pruned(trace.exchanges[event.seq].body)}
    if isinstance(event, events.Response):
        parsed = trace.exchanges[event.request].parsed
        return {
            "status": event.status,
            "error": parsed.error and parsed.error.message,
            "text": parsed.reply.text,
            "calls": [{"name": c.name, "arguments": c.arguments} for c in parsed.reply.calls],
            "finish": parsed.reply.finish if parsed.whole else event.end,
            "usage": msgspec.to_builtins(event.usage),
        }
    return comparable(event)


def comparable(event: events.Event) -> Object:
    fields = as_object(msgspec.json.decode(msgspec.json.encode(event)))
    return {key: value for key, value in fields.items() if key not in _INCIDENTAL}
