"""The text of `llm.trace`, in which any change to a request shows.

A request's line leaves out what a reader would assume: that earlier messages are as they were,
that the model's reply came back as it went, that results answer the calls in order, and that a
message is its text and calls and no more. So each line implies one request. Where the real one is
another, the line gets a mark: a digest of the difference.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from lab.conversation import Call, Media, Message, Part, Reasoning, Result, Text, Unknown
from lab.dialects.routes import has_usual_query
from lab.plumbing.jsontext import canonical, loads_or
from lab.trace.format import events
from lab.trace.format.exchanges import Exchange, Trace
from lab.trace.matching import presets
from lab.trace.matching.ignore import Ignore
from lab.trace.views import summary
from lab.trace.views.request_lines import Described, RequestLines, Sent, digest

_WIDEST = 200
_Form = tuple[object, ...]  # all of a message that matters, so that equal forms mean the same


def snapshot(trace: Trace, ignore: Sequence[str]) -> str:
    """One line for each event, without figures and times."""
    rules = Ignore([*presets.IN_SNAPSHOTS, *ignore])

    def quote(text: str) -> str:
        text = rules.text(text)
        text = text if len(text) <= _WIDEST else f"{text[: _WIDEST - 1]}… #{digest(text)}"
        return text.replace("\n", "\\n")

    requests, marks, lines = RequestLines(trace, quote, rules), _Marks(trace, rules), []
    for event in trace.events[1:]:
        if isinstance(event, events.Request):
            described = requests.describe(trace.exchanges[event.seq])
            text = " | ".join([described.words, *marks.of(described)])
        else:
            text = summary.words(trace, event, quote)
        lines.append(f"{event.type:<8} {summary.on_one_line(text)}")
    return "\n".join(lines)


class _Marks:
    def __init__(self, trace: Trace, ignore: Ignore) -> None:
        self._ignore = ignore
        exchanges = list(trace.exchanges.values())
        self._issued = {i: n for n, each in enumerate(exchanges) for i in each.parsed.ids}
        self._own_forms: dict[Message, _Form] = {}
        self._forms: dict[int, list[_Form]] = {}  # by the number of the request

    def of(self, described: Described) -> Iterator[str]:
        sent, earlier = described.sent, described.earlier
        request = sent.exchange.request
        has_body = request.text != ""
        before = earlier.exchange.request if earlier and earlier.body else request
        is_usual = request.method in ("", "POST" if has_body else "GET")
        is_shown = request.path == before.path or not sent.exchange.is_for_model
        if not (is_usual and is_shown and has_usual_query(sent.exchange.route)):
            yield f"sent as {request.method} {self._ignore.text(request.target)}"
        hidden = [*self._settings(sent, earlier), *self._messages(described)]
        if hidden:
            yield f"also #{digest(canonical([each for _, each in hidden]))}: {hidden[0][0]}"

    def _settings(self, sent: Sent, earlier: Sent | None) -> Iterator[tuple[str, object]]:
        apart = sent.exchange.route.dialect.message_keys if sent.messages else ()
        for key, old in earlier.body.items() if earlier else ():
            new = sent.body.get(key)
            # To Python, 1 is True.
            if (
                key not in apart
                and old is not new
                and old == new
                and canonical(old) != canonical(new)
            ):
                yield f"{key} changed its type", self._ignore.value(new)
        if named := sent.previous_id:
            usual = earlier and (earlier.exchange.parsed.ids[:1] or (earlier.previous_id,))
            is_retry = earlier and not earlier.exchange.is_reply and named == earlier.previous_id
            if usual != (named,) and not is_retry:
                yield (
                    "it continues another response",
                    self._issued.get(named, self._ignore.text(named)),
                )

    def _messages(self, described: Described) -> Iterator[tuple[str, object]]:
        sent, earlier, messages = described.sent, described.earlier, described.sent.messages
        reply = earlier.exchange.parsed.reply if earlier and earlier.exchange.is_reply else None
        unanswered = reply.calls if reply and sent.previous_id else ()
        forms = list(self._paired(messages, unanswered))
        self._forms[sent.exchange.request.seq] = forms
        implied, echo_at = self._implied(described)
        if earlier and echo_at is not None and messages[echo_at:]:
            echo = messages[echo_at]
            if _refers_to_reply(echo, earlier.exchange):
                implied[echo_at] = forms[echo_at]
            elif {*echo.id.split()} - {*earlier.exchange.parsed.ids} or (
                reply
                and any(
                    a.id and a.id != b.id for a, b in zip(reply.calls, echo.calls, strict=False)
                )
            ):
                implied[echo_at] = ("its ids",)
        for index, (form, usual) in enumerate(itertools.zip_longest(forms, implied)):
            if form != usual:
                what = f"message {index} is not as the lines imply"
                if index == echo_at:
                    is_back = messages[index:] and messages[index].role == "assistant"
                    what = f"the reply {'came back changed' if is_back else 'did not come back'}"
                yield what, [index, form]

    def _implied(self, described: Described) -> tuple[list[_Form], int | None]:
        """The messages that a reader would assume, and where among them the last reply stands."""
        sent, (same, told, is_rewritten), earlier, _ = described
        old = self._forms[earlier.exchange.request.seq] if earlier else []
        shown = [(*self._own_form(_as_read(each)), None) for each in told]
        if not (earlier and earlier.messages and sent.messages):
            return shown, None
        if is_rewritten:
            kept = len(sent.messages) - same - len(shown)
            # A new prompt or summary stands before what was kept, and new turns after it.
            lead = 1 if kept and told and told[0].role != "assistant" else 0
            return [*old[:same], *shown[:lead], *(old[-kept:] if kept else []), *shown[lead:]], None
        if sent.previous_id and shown:
            has_own = told[0].role == "system"
            return [
                *(form for form in old[:1] if form[0] == "system" and not has_own),
                *shown,
            ], None
        reply = earlier.exchange.parsed.reply
        if shown and earlier.exchange.is_reply and reply.parts:
            echo = self._own_form(Message.of("assistant", reply.parts, extra=reply.extra))
            return [*old, (*echo, None), *shown], len(old)
        return [*old, *shown], None

    def _paired(self, messages: Iterable[Message], unanswered: Iterable[Call]) -> Iterator[_Form]:
        """Each message's form, with the call that a result answers unless that is the next one."""
        waiting = deque(unanswered)
        for message in messages:
            answers: object = None
            if message.role == "tool":
                is_next = waiting and waiting[0].id == message.call_id
                if not (is_next and message.name in ("", waiting[0].name)):
                    places = (i for i, call in enumerate(waiting) if call.id == message.call_id)
                    answers = [next(places, self._ignore.text(message.call_id)), message.name]
                if call := next((c for c in waiting if c.id == message.call_id), None):
                    waiting.remove(call)
                    result = message.parts[0]
                    if isinstance(result, Result) and result.kind not in ("function", call.kind):
                        answers = [answers, result.kind]
            waiting += message.calls
            yield *self._own_form(message), answers

    def _own_form(self, message: Message) -> _Form:
        if message not in self._own_forms:
            foreign = [each for each in message.id.split() if each not in self._issued]
            name = "" if message.role == "tool" else message.name
            parts = list(map(_part, message.parts))
            details = [name, foreign, _json(message.extra), message.cache_point, parts]
            self._own_forms[message] = message.role, canonical(self._ignore.value(details))
        return self._own_forms[message]


def _as_read(message: Message) -> Message:
    """The message that its words on a line stand for."""
    calls = tuple(Call(call.name, call.arguments, kind=call.kind) for call in message.calls)
    text = message.text
    # A line shows a line break and a backslash with an n alike. In JSON it is read as the latter.
    if len(text) <= _WIDEST and ("\n" in text or "\\n" in text):
        escaped = text.replace("\n", "\\n")
        is_json = isinstance(loads_or(escaped, None), dict | list | str)
        text = escaped if is_json else escaped.replace("\\n", "\n")
    return Message(message.role, text, calls)


def _refers_to_reply(message: Message, exchange: Exchange) -> bool:
    """Whether it is only the ids of all the reply's items, which the provider has stored."""
    has_content = any(isinstance(part, Text | Media | Unknown) for part in message.parts)
    is_bare = not has_content and not any(call.name for call in message.calls)
    return is_bare and bool(message.id) and tuple(message.id.split()) == exchange.parsed.ids[1:]


def _json(text: str) -> object:
    return loads_or(text, text) if text else None


def _part(part: Part) -> object:
    match part:
        case Text():
            return "text", part.text, _json(part.extra)
        case Reasoning():
            return "reasoning", part.text, part.signature, _json(part.extra)
        case Call():  # many agents parse the arguments and write them again
            return part.kind, part.name, _json(part.arguments.strip() or "{}"), _json(part.extra)
        case Result():
            content = [_part(each) for each in part.content if each != Text("")]
            return "result", content, part.is_error, _json(part.extra)
        case Media():
            return part.kind, part.digest
    assert isinstance(part, Unknown)
    return part.kind, _json(part.json)
