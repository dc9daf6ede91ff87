"""The tool calls of a trace, each with the result that the agent sent back for it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lab.conversation import Call, Message
from lab.plumbing.jsontext import loads_or
from lab.trace.format import events
from lab.trace.format.exchanges import Trace
from lab.trace.matching import lineage


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: object  # parsed, or the text itself if it is not JSON
    result: str | None = None  # None if none came back


def arguments_of(call: Call) -> object:
    return call.arguments if call.kind == "custom" else loads_or(call.arguments, call.arguments)


def served(trace: Trace) -> list[ToolCall]:
    found: list[tuple[int, ToolCall]] = []
    for node in lineage.nodes(trace):
        for attempt in node.attempts:
            if not (
                attempt.response and attempt.is_reply and (calls := attempt.parsed.reply.calls)
            ):
                continue
            answers = results(node) if attempt is node.exchange else [None] * len(calls)
            for call, result in zip(calls, answers, strict=True):
                text = result.text if result else None
                found.append((attempt.response.seq, ToolCall(call.name, arguments_of(call), text)))
    return [call for _, call in sorted(found, key=lambda each: each[0])]


def effects(trace: Trace) -> list[ToolCall]:
    return [
        ToolCall(event.name, loads_or(event.arguments, event.arguments), event.result)
        for event in trace.events
        if isinstance(event, events.McpCall) and event.ran and event.name in trace.header.tools
    ]


def outcomes(trace: Trace) -> dict[str, Counter[str]]:
    """How often each tool was `called` by the model, and how often it `ran` or `failed`.

    The harness records only its own side, so a call that it sent and never heard of is `unknown`.
    """
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    waiting: set[tuple[str, int, int]] = set()
    for event in trace.events:
        if isinstance(event, events.Response):
            for call in trace.exchanges[event.request].parsed.reply.calls:
                counts[call.name]["called"] += 1
        elif isinstance(event, events.McpCall):  # a client may put a prefix before a tool's name
            names = (each for each in counts if each.endswith(f"_{event.name}"))
            name = event.name if event.name in counts else next(names, event.name)
            counts[name]["ran" if event.ran else "failed"] += 1
        elif isinstance(event, events.ToolStart):
            waiting.add((event.run_id, event.turn, event.position))
            counts[event.name]["unknown"] += 1
        elif isinstance(event, events.CallEvent):
            place = event.run_id, event.turn, event.position
            if place in waiting and (outcome := _outcome(event)):
                waiting.remove(place)
                counts[event.name].update({"unknown": -1, outcome: 1})
    return counts


def _outcome(event: events.CallEvent) -> str:
    match event:
        case events.ToolResult(source="tool" | "lookup"):
            return "failed" if event.is_error else "ran"
        case events.ToolFailure() if event.kind != "unknown":
            return "failed"
        case events.Reconciled(finding="not_done"):
            return "failed"
        case events.Question():
            return "asked"  # the call is sent again with the answer, and that is no second run
    return ""


def results(node: lineage.Node) -> list[Message | None]:
    """For each call of the turn's reply, the first result that a later request held."""
    calls = node.exchange.parsed.reply.calls
    found: list[Message | None] = [None] * len(calls)
    for child in node.children:
        messages = child.exchange.conversation().messages
        at = child.echo_at
        echoed = () if at is None else messages[at].calls
        start = 0 if at is None else at + 1
        if at is None and not child.is_stored:
            start = len(node.exchange.conversation().messages)
        # An agent may give the calls ids of its own.
        is_echoed = [each.name for each in echoed] == [each.name for each in calls]
        for position, result in paired(echoed if is_echoed else calls, messages[start:]):
            found[position] = found[position] or result
    return found


def paired(calls: Sequence[Call], messages: Sequence[Message]) -> Iterator[tuple[int, Message]]:
    """Each result with the position of its call: by id, and where ids do not tell, in order."""
    waiting = dict(enumerate(calls))
    for message in messages:
        if message.role == "tool":
            by_id = (i for i, call in waiting.items() if call.id and call.id == message.call_id)
            by_order = (
                i
                for i, call in waiting.items()
                if not (call.id and message.call_id) and message.name in ("", call.name)
            )
            if (position := next(by_id, next(by_order, None))) is not None:
                del waiting[position]
                yield position, message
