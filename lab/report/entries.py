"""What the trace page says of one message, one response or one event."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from lab.conversation import Call, Media, Message, Part, Reasoning, Result, Text, Unknown
from lab.dialects.wire import ApiError
from lab.plumbing.jsontext import dumps, loads_or
from lab.trace.format import bodies, events
from lab.trace.format.exchanges import Exchange, counted
from lab.trace.views import summary

Tone = Literal["", "good", "care", "bad"]
Fields = tuple[tuple[str, str], ...]

_FINISHES = {
    "length": "cut off by the token limit",
    "content_filter": "stopped by the content filter",
    "refusal": "the model refused",
    "pause": "paused",
}
_RULINGS: dict[events.Ruling, tuple[str, Tone]] = {
    "approve": ("approved", "good"),
    "reject": ("rejected", "bad"),
    "done": ("settled as done", "care"),
    "not-done": ("settled as not done", "care"),
    "answer": ("answered", "good"),
}
_OUTCOMES: dict[str, Tone] = {"passed": "good", "failed": "bad", "inconclusive": "care"}
_FINDINGS = {
    "key_alive": "its idempotency key is still valid",
    "not_done": "it was not done",
    "no_way_to_tell": "there is no way to tell whether it was done",
}
_SOURCES = {"lookup": "found by a lookup", "cache": "from the cache", "harness": "from the harness"}
_DEEPEST, _MOST_FIELDS = 8, 40


class Entry(NamedTuple):
    """One line of an opened turn. `label` and `remark` are the lab's words; the rest is not."""

    label: str
    name: str = ""  # of a tool, a command or a path
    remark: str = ""
    text: str = ""
    is_prose: bool = False  # else `text` is shown as code
    fields: Fields = ()
    tone: Tone = ""
    badge: str = ""  # shown on the closed turn too
    link: str = ""  # the id of the place that `remark` leads to
    request: int | None = None  # the one that can be opened here


def _as_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return f"({counted(len(data), 'byte')}, not text)"


def _leaves(value: object, path: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each value by itself, so that a text has its own line breaks and no escapes."""
    items = value if isinstance(value, list) else []
    is_shallow = depth < _DEEPEST
    if isinstance(value, dict) and value and is_shallow:
        for key, each in value.items():
            yield from _leaves(each, f"{path}.{key}" if path else key, depth + 1)
    elif is_shallow and any(isinstance(e, dict | list) or "\\" in dumps(e) for e in items):
        for index, each in enumerate(items):
            yield from _leaves(each, f"{path}[{index}]", depth + 1)
    else:
        yield path, value if isinstance(value, str) and value else dumps(value)


def _with_json(entry: Entry, text: str) -> Entry:
    parsed = loads_or(text, None)
    if not (parsed and isinstance(parsed, dict | list | str)):
        return entry._replace(text=text)
    fields = tuple(_leaves(parsed, "a JSON string" * isinstance(parsed, str)))
    if len(fields) > _MOST_FIELDS or not fields[0][0]:  # a text can be folded
        return entry._replace(text="\n".join(": ".join(filter(None, each)) for each in fields))
    return entry._replace(fields=fields)


def _of_parts(parts: Sequence[Part], label: str) -> Iterator[Entry]:
    shows_reasoning = any(isinstance(part, Reasoning) and part.text for part in parts)
    for before, part in itertools.pairwise((None, *parts)):
        match part:
            case Text() if part.text:
                yield Entry(label, text=part.text, is_prose=True)
            case Reasoning(text="", extra="") if shows_reasoning and isinstance(
                before, Text | Call
            ):
                pass  # the signature of that reasoning, which Gemini sends on a later part
            case Reasoning():
                hidden = "" if part.text else "the reply does not hold its text"
                yield Entry("reasoning", remark=hidden, text=part.text, is_prose=True)
            case Call():
                yield _with_json(Entry("call", part.name), part.arguments)
            case Media() | Unknown():
                yield Entry(label, part.kind, "a part that is not text")


def of_message(message: Message, tool: str) -> Iterator[Entry]:
    """`tool` is the one whose result this is, if that is known."""
    if message.role != "tool":
        yield from _of_parts(message.parts, message.role)
        return
    is_error = any(isinstance(part, Result) and part.is_error for part in message.parts)
    remarks = {
        "marked as an error": is_error,
        "with a part that is not text": message.opaque,
        "empty": not (message.text or message.opaque),
    }
    remark = ", ".join(words for words, holds in remarks.items() if holds)
    yield _with_json(Entry("result", tool, remark, tone="bad" if is_error else ""), message.text)


def of_request(exchange: Exchange, remark: str = "") -> Entry:
    request = exchange.request
    target = f"{request.method} {request.target}"
    remarks = [remark, "secrets are masked" if request.masked else ""]
    entry = Entry("request", target.strip(), "; ".join(filter(None, remarks)))
    data = bodies.of_request(request)
    if data is None:
        return entry._replace(request=request.seq)
    remark = "its body is not a JSON object" if data else "no body"
    return entry._replace(remark=remark, text=_as_text(data))


def of_response(exchange: Exchange, event: events.Response) -> Iterator[Entry]:
    parsed = exchange.parsed
    said = list(_of_parts(parsed.reply.parts, "reply"))
    yield from said
    yield from (Entry("reply", kind, "run by the provider") for kind in parsed.hosted)
    if others := len(parsed.alternatives):
        yield Entry("note", remark=f"the response also holds {counted(others, 'other choice')}")
    if outcome := _outcome(exchange, event, has_parts=bool(said or parsed.hosted)):
        yield outcome
    if exchange.fault:
        yield _of_fault(exchange.fault)
    for name in ("Retry-After", "Retry-After-Ms"):
        if name.lower() in event.headers:
            yield Entry("header", remark=f"{name}: {event.headers[name.lower()]}")
    if event.cache_break:
        remark = f"the cached prefix broke in {event.cache_break}"
        yield Entry("cache", remark=remark, tone="care", badge="cache broke")
    yield from (Entry("note", remark=note) for note in event.notes)


def _of_fault(name: str) -> Entry:
    return Entry("fault", name, "injected by the lab", tone="care", badge=f"fault: {name}")


def _outcome(exchange: Exchange, event: events.Response, has_parts: bool) -> Entry | None:
    """How a response ended, unless it is a reply that simply did."""
    parsed, status = exchange.parsed, f"HTTP {event.status}"

    def failed(remark: str, badge: str, text: str = "") -> Entry:
        return Entry("error", remark=remark, text=text, tone="bad", badge=badge)

    if not event.status:
        return failed(summary.ending(event), "no answer")
    if parsed.error and event.status >= 300 and not _is_worded(parsed.error, event):
        return failed(status, status, _body(event))
    if parsed.error and (event.status == 200 or event.status >= 300):
        if exchange.is_negotiation:
            return Entry("response", remark=status, text=parsed.error.message, is_prose=True)
        remark = f"an error inside an {status}" if event.status == 200 else status
        entry = failed(remark, "error" if event.status == 200 else status, parsed.error.message)
        named = event.headers.get(exchange.route.dialect.error_header, "").partition(":")[0]
        return entry._replace(name=parsed.error.code or parsed.error.type or named, is_prose=True)
    if event.end != "complete" and not exchange.is_reply:
        return failed(summary.ending(event), "broken off", "" if has_parts else _body(event))
    if exchange.route.operation == "embed" and loads_or(_body(event), None):
        return Entry("response", remark=f"{status}, with vectors that the page leaves out")
    if not exchange.is_for_model:
        return _with_json(Entry("response", remark=status), _body(event))
    if not parsed.whole and exchange.is_stream:
        return failed(summary.ending(event), "incomplete", "" if has_parts else _body(event))
    if not parsed.whole:
        return failed(f"{status}, with a body that is not a reply", "not a reply", _body(event))
    if parsed.is_pending:
        return Entry("response", remark="it goes on in the background")
    if finish := _FINISHES.get(parsed.reply.finish, "" if has_parts else "an empty reply"):
        return Entry("finish", remark=finish, tone="care", badge=finish.partition(" by ")[0])
    return None


def _is_worded(error: ApiError, event: events.Response) -> bool:
    """Whether the message is the vendor's own, and not just the start of the body."""
    return bool(error.type or (event.body and not error.message.startswith("{")))


def _body(event: events.Response) -> str:
    return _as_text(bodies.of_response(event))


def of_mcp_call(event: events.McpCall) -> Iterator[Entry]:
    outcome = "ran" if event.ran else "did not run"
    entry = Entry("tool server", event.name, outcome, tone="" if event.ran else "care")
    yield _with_json(entry._replace(badge=f"{event.name} {outcome}"), event.arguments)
    if event.result:
        yield _with_json(Entry("it gave"), event.result)
    if event.fault:
        yield _of_fault(event.fault)


def of_call_event(event: events.CallEvent, is_write: bool) -> Entry:
    """What the harness did about one call."""
    name = event.name
    match event:
        case events.ApprovalRequired():
            return Entry("approval", name, "needs approval", tone="care", badge="needs approval")
        case events.Verdict():
            ruling, tone = _RULINGS[event.verdict]
            return Entry("verdict", name, ruling, event.reason, True, tone=tone, badge=ruling)
        case events.ToolStart():
            operation = f", as operation {event.operation_id}" if event.operation_id else ""
            return Entry("tool", name, f"started{operation}")
        case events.ToolProgress():
            return Entry("progress", name, text=event.message)
        case events.ToolFailure(kind="unknown"):
            remark = "outcome unknown"
            return Entry("tool", name, remark, event.message, tone="care", badge=remark)
        case events.ToolFailure():
            remark = "refused" if event.kind == "refused" else "failed"
            kind = f" ({event.kind})" if event.kind in ("transient", "permanent") else ""
            badge = f"{name} {remark}"
            return Entry("tool", name, remark + kind, event.message, tone="bad", badge=badge)
        case events.Reconciled():
            return Entry("reconciled", name, _FINDINGS[event.finding], event.detail)
        case events.TaskStarted():
            remark = f"the server goes on with it as task {event.task_id}"
            return Entry("task", name, remark, badge="task")
        case events.Question():
            asked = "\n".join(str(each.get("message", "")) for each in event.questions.values())
            return Entry("question", name, "asks", asked, True, tone="care", badge="question")
        case events.ToolResult():
            has_run = is_write and event.source in ("tool", "lookup") and not event.is_error
            remarks = [_SOURCES.get(event.source), "an error" if event.is_error else None]
            remark, badge = ", ".join(filter(None, remarks)), f"{name} ran" * has_run
            entry = Entry("result", name, remark, tone="bad" if event.is_error else "", badge=badge)
            return _with_json(entry, event.result)
    return Entry(event.type, name)


def of_run_event(event: events.Event) -> Iterator[Entry]:
    """Any other event of the harness."""
    match event:
        case events.Turn():
            if event.discarded:
                yield Entry("discarded", remark=event.discarded, tone="care", badge="discarded")
        case events.Retry():
            yield Entry("retry", remark=f"the next attempt follows in {event.wait:g} s")
        case events.UserMessage():
            yield Entry("user", text=event.text, is_prose=True)
        case events.Compaction() if not event.clipped_to:
            remark = f"{counted(event.dropped, 'message')} dropped"
            yield Entry("compaction", "", remark, event.summary, True, badge="compaction")
        case events.Compaction():
            yield Entry("compaction", remark=summary.describe(event, str), badge="compaction")
        case events.Check():
            for each in event.results:
                code = "" if each.exit_code is None else f", with exit code {each.exit_code}"
                tone, badge = _OUTCOMES[each.outcome], f"check {each.outcome}"
                remark = each.outcome + code
                yield Entry("check", each.command, remark, each.output, tone=tone, badge=badge)
        case events.Cancel():
            yield Entry("cancelled", remark="by the user", tone="care", badge="cancelled")
        case events.Resume():
            yield Entry("resumed", remark=summary.describe(event, str), badge="resumed")
        case events.RunStopped():
            tones: dict[str, Tone] = {"completed": "good", "failed": "bad"}
            yield Entry("stopped", event.status, event.reason, tone=tones.get(event.status, "care"))
        case _:
            yield Entry(event.type.replace("_", " "), remark=summary.describe(event, str))
