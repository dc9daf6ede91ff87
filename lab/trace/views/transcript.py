"""The text of `llm.transcript`: whole prompts, line by line, grouped by conversation.

Its order follows from what was sent, and not from when. So attempts that were repeated are left
out, since which of several callers meets a fault is a matter of timing.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

from lab.conversation import Call, Media, Message, Part, Reasoning, Result, Text, Unknown
from lab.plumbing.jsontext import Object, canonical, dumps, loads_or
from lab.plumbing.prefixes import common_start
from lab.trace.format import reading
from lab.trace.format.exchanges import Exchange, Trace
from lab.trace.matching import lineage, presets
from lab.trace.matching.ignore import Ignore
from lab.trace.views import summary, tool_calls
from lab.trace.views.request_lines import digest

_INDENT = "  "


def transcript(trace: Trace, ignore: Sequence[str]) -> str:
    writer = _Writer(Ignore([*presets.IN_SNAPSHOTS, *ignore]))
    nodes = lineage.nodes(trace)
    below: dict[lineage.Node, list[str]] = {}
    for node in reversed(nodes):  # children first
        forks = sorted(below.pop(child) for child in node.children)
        rest = [line for fork in forks[:-1] for line in ("fork:", *_indented(fork))]
        below[node] = [*writer.turn(node), *rest, *(forks[-1] if forks else ())]
    titled = [
        (f"conversation {_branch(node.exchange)}".strip(), lines) for node, lines in below.items()
    ]
    others = {
        each: writer.other(each) for each in trace.exchanges.values() if not each.is_for_model
    }
    answered = [lines[:-1] for each, lines in others.items() if each.response and not each.fault]
    titled += [
        ("request", lines)
        for each, lines in others.items()
        if not each.fault or lines[:-1] not in answered
    ]
    blocks = ("\n".join([f"{title}:", *_indented(lines)]) for title, lines in sorted(titled))
    return summary.printable("\n\n".join(blocks))


def _branch(exchange: Exchange) -> str:
    return exchange.response.branch if exchange.response else ""


def _indented(lines: Sequence[str]) -> list[str]:
    return [_INDENT + line for line in lines]


class _Writer:
    def __init__(self, ignore: Ignore) -> None:
        self._ignore = ignore

    def other(self, exchange: Exchange) -> list[str]:
        """A request that is not for a reply. The last line is its status."""
        request = exchange.request
        body = self._ignore.pruned(exchange.body) or request.text or request.base64
        status = exchange.response.status if exchange.response else 0
        return [f"to: {self._target(exchange)}", *self._tree("body", body), f"status: {status}"]

    def turn(self, node: lineage.Node) -> list[str]:
        settings, messages = self._read(node.exchange)
        parent = node.parent.exchange if node.parent else None
        old_settings, old = self._read(parent) if parent else ({}, ())
        is_stored = node.is_stored
        lines = []
        for key in sorted(settings | old_settings, key=lambda key: (key != "to", key)):
            if key not in settings:
                lines.append(f"{key}: (no longer sent)")
            elif key not in old_settings or canonical(settings[key]) != canonical(
                old_settings[key]
            ):
                lines += self._tree(key, settings[key])
        if (previous := node.exchange.parse_request().previous_id) or is_stored:
            lines.append(f"(it goes on from {'the stored reply above' if is_stored else previous})")
        lines += self._messages(old, messages, parent, is_stored)
        return lines + self._reply(node.exchange)

    def _read(self, exchange: Exchange) -> tuple[Object, tuple[Message, ...]]:
        body = self._ignore.pruned(exchange.body)
        messages = reading.parse(exchange.route, body).conversation.messages
        apart = exchange.route.dialect.message_keys if messages else ()
        settings = {key: value for key, value in body.items() if key not in apart}
        return settings | {"to": self._target(exchange)}, messages

    def _target(self, exchange: Exchange) -> str:
        request = exchange.request
        method = "" if request.method in ("", "POST") else f"{request.method} "
        return self._ignore.text(method + request.target)

    def _messages(
        self,
        old: tuple[Message, ...],
        new: tuple[Message, ...],
        parent: Exchange | None,
        is_stored: bool,
    ) -> Iterator[str]:
        """What the request adds to the one before it, or else all from where it leaves that one."""
        reply = parent.parsed.reply if parent else None
        old_lead, lead = (len(list(_leading(each))) for each in (old, new))
        if not parent or self._blocks(old[:old_lead]) != self._blocks(new[:lead]):
            yield from ["(no system prompt now)"] if old_lead and not lead else ()
            yield from (line for block in self._blocks(new[:lead]) for line in block)
        earlier = reply.calls if reply and is_stored else ()
        was, now = self._blocks(old[old_lead:]), self._blocks(new[lead:], earlier)
        same = 0 if is_stored else common_start(was, now)
        if reply and not is_stored:
            if same < len(was):
                yield f"(the history is rewritten from message {same} on)"
            elif now[same : same + 1] == self._blocks(
                [Message.of("assistant", reply.parts, extra=reply.extra)]
            ):
                same += 1
            else:
                yield "(the reply did not come back as it went)"
        yield from (line for block in now[same:] for line in block)

    def _blocks(self, messages: Sequence[Message], calls: Sequence[Call] = ()) -> list[list[str]]:
        blocks, answered = [], dict(_answers(calls, messages, 0))
        for index, message in enumerate(messages):
            answered |= _answers(message.calls, messages, index + 1)
            title = " ".join(filter(None, [message.role, message.name]))
            if message.role == "tool":
                claim = " ".join(filter(None, [message.name, self._ignore.text(message.call_id)]))
                title = answered.get(index) or f"result of no call ({claim})"
            lines = self._parts(message.parts, message.extra)
            if message.cache_point:
                lines.append("(cache point)")
            blocks.append([f"{title}:", *_indented(lines)])
        return blocks

    def _reply(self, exchange: Exchange) -> list[str]:
        parsed, reply = exchange.parsed, exchange.parsed.reply
        lines = self._parts(reply.parts)
        if parsed.error:
            lines += self._tree(f"error {parsed.error.status}", parsed.error.message)
        elif not parsed.whole or reply.finish != "stop":
            lines.append(f"(ended by {reply.finish if parsed.whole else 'a broken reply'})")
        return [f"reply {_branch(exchange)}".strip() + ":", *_indented(lines)]

    def _parts(self, parts: Sequence[Part], extra: str = "") -> list[str]:
        lines = [line for part in parts for line in self._part(part)]
        return lines + (self._tree("also", loads_or(extra, extra)) if extra else [])

    def _part(self, part: Part) -> list[str]:
        match part:
            case Text():
                lines = self._text(part.text)
            case Reasoning():
                signed = f" (signed #{digest(part.signature)})" if part.signature else ""
                lines = [f"reasoning{signed}:", *_indented(self._text(part.text))]
            case Call():
                lines = self._tree(f"call {part.name}", tool_calls.arguments_of(part) or {})
            case Result():
                lines = ["(an error)"] if part.is_error else []
                lines += self._parts(part.content)
            case Media():
                return [f"{part.kind} #{part.digest}"]
            case _:
                assert isinstance(part, Unknown)
                return self._tree(part.kind, loads_or(part.json, part.json))
        return lines + self._parts((), part.extra)

    def _text(self, text: str) -> list[str]:
        lines = self._ignore.text(text).split("\n") if text else []
        return [f"| {line}" if line else "|" for line in lines]

    def _tree(self, name: str, value: object) -> list[str]:
        """A JSON value, with each key, and each line of a text, on a line of its own."""
        label = name if name == "-" else f"{name}:"
        if isinstance(value, str) and "\n" in value:
            lines = self._text(value)
        elif isinstance(value, dict) and value:
            named = (
                (summary.on_one_line(self._ignore.text(key)), value[key]) for key in sorted(value)
            )
            lines = [line for key, item in named for line in self._tree(key, item)]
        elif isinstance(value, list) and any(
            isinstance(item, dict) or "\\n" in dumps(item) for item in value
        ):
            lines = [line for item in value for line in self._tree("-", item)]
        else:
            return [f"{label} {dumps(self._ignore.value(value))}"]
        return [label, *_indented(lines)]


def _leading(messages: Sequence[Message]) -> Iterator[Message]:
    return takewhile(lambda message: message.role == "system", messages)


def _answers(calls: Sequence[Call], messages: Sequence[Message], start: int) -> dict[int, str]:
    """The titles of the results of these calls, by their places among the messages."""
    if not calls:
        return {}
    following = list(takewhile(lambda message: not message.calls, islice(messages, start, None)))
    places = [i for i, message in enumerate(following, start) if message.role == "tool"]
    titles = {}
    for position, result in tool_calls.paired(calls, following):
        places.remove(place := next(i for i in places if messages[i] is result))
        number = f" (call {position + 1})" if calls[1:] else ""
        name = calls[position].name
        misnamed = "" if result.name in ("", name) else f" (named {result.name})"
        titles[place] = f"result of {name}{number}{misnamed}"
    return titles
