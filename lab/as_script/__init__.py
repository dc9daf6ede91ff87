"""Turns a recording into a script, so that a failure seen once becomes a test.

Each conversation becomes a branch. The script is then played against the recorded requests, and
those that it cannot follow by their history are served in their order of arrival instead.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from lab.as_script import conditions, steps
from lab.as_script.traits import Traits
from lab.billing.prices import DEFAULT_PRICES, SCRIPT_DATE, listed
from lab.conversation import Conversation, Media, Message, Reply, Unknown
from lab.dialects.wire import InvalidRequest
from lab.errors import LabError, ScriptError, clip
from lab.plumbing import documents
from lab.plumbing.jsontext import Object, as_object, encode
from lab.plumbing.prefixes import PrefixCache
from lab.script import load, turns
from lab.script.model import Script
from lab.script.respond import respond
from lab.script.schedule import Schedule
from lab.trace.format import bodies, files, reading
from lab.trace.format.exchanges import Exchange, Trace, counted
from lab.trace.matching import lineage
from lab.trace.matching.lineage import Node

_MOST_BRANCHES = 100
_TAGGED_BLOCK = re.compile(r"(?s)\s*(#[^\n]*\s+)?<([\w-]+)[^>]*>.*</[\w-]+>\s*")


class Written(NamedTuple):
    text: str
    warnings: list[str]  # what the script does not keep


@dataclass(eq=False)
class _Branch:
    threads: list[list[Node]]
    when: Object | None = None
    by_arrival: bool = False

    @property
    def nodes(self) -> list[Node]:
        """Those that become steps. Where its threads go alike, the longest stands for all."""
        if not self.by_arrival:
            return max(self.threads, key=len)
        every = (node for thread in self.threads for node in thread)
        return sorted(every, key=lambda node: node.exchange.request.seq)

    @property
    def samples(self) -> list[Conversation]:
        ends = (node for thread in self.threads for node in dict.fromkeys([thread[0], thread[-1]]))
        return [node.exchange.conversation() for node in ends]


def as_script(trace: Trace, keeps_usage: bool = False) -> Written:
    nodes = lineage.nodes(trace)
    if not nodes:
        raise LabError(f"{trace.name}: it holds no request to a model")
    nodes = _without_own_refusals(nodes) or nodes
    threads = lineage.threads(nodes)
    main = max(threads, key=len)
    head = _head(trace, nodes, main) | ({"tools": trace.header.tools} if trace.header.tools else {})
    ends = (node.exchange.body for thread in threads for node in (thread[0], thread[-1]))
    branches = _branches(main, threads, Traits(trace.header, ends))
    while True:
        script = head | _body(branches, keeps_usage)
        wrong = _mismatches(load.load(script), branches, nodes)
        at_fault = [each for each in branches if any(n in wrong for t in each.threads for n in t)]
        if not at_fault or (len(branches) == 1 and branches[0].by_arrival):
            break
        if all(each.by_arrival for each in at_fault):
            branches = at_fault = [_Branch(threads)]
        for branch in at_fault:
            branch.by_arrival = True
    warnings = [
        f"turn {node.exchange.turn} is not reproduced: {cause}" for node, cause in wrong.items()
    ]
    if by_arrival := sum(len(each.nodes) for each in branches if each.by_arrival):
        warnings.append(
            f"{counted(by_arrival, 'request')} cannot be told apart by what they hold, so they "
            "are answered in the order of their arrival"
        )
    return Written(documents.dump(script), [*warnings, *_not_kept(trace, nodes, keeps_usage)])


def script_from(source: load.ScriptSource) -> tuple[Script, list[str]]:
    """A script, or one that is made from a trace, with what that could not keep."""
    if not (isinstance(source, str | os.PathLike) and files.is_trace(Path(source))):
        return load.load(source), []
    written = as_script(files.read(Path(source)))
    value = documents.parse(written.text.encode(), str(source)).value
    return load.load(as_object(value)), written.warnings


def _without_own_refusals(nodes: list[Node]) -> list[Node]:
    """A request that the lab refuses too never reaches a step, so its 400 is no fault of one."""
    responses = (each.response for node in nodes for each in node.attempts)
    if not any(each and each.status == 400 for each in responses):
        return nodes
    store, kept = _Store(), []
    for node in nodes:
        if left := [each for each in node.attempts if not _is_refused_here(each, store)]:
            node.attempts = left
            kept.append(node)
            store.keep(node, store.recalled(node) + node.exchange.conversation().messages)
        elif node.parent:
            node.parent.children.remove(node)
    return kept


def _is_refused_here(exchange: Exchange, store: "_Store") -> bool:
    if not exchange.response or exchange.response.status != 400 or exchange.fault:
        return False
    data, route = bodies.of_request(exchange.request) or encode(exchange.body), exchange.route
    try:
        return bool(route.dialect.parse_request(data, route, store.get).violations)
    except InvalidRequest:
        return True


class _Store(dict[str, tuple[Message, ...]]):
    """The histories that the lab would hold, by the ids of responses and of conversations."""

    def recalled(self, node: Node) -> tuple[Message, ...]:
        request = node.exchange.parse_request()
        return self.get(request.previous_id or request.stored_in, ())

    def keep(self, node: Node, messages: tuple[Message, ...], stamp: str = "") -> None:
        exchange = node.exchange
        if exchange.is_reply and exchange.route.dialect.to_store:
            reply = Message.of("assistant", exchange.parsed.reply.parts, id=stamp)
            names = filter(None, [*exchange.parsed.ids[:1], exchange.parse_request().stored_in])
            self.update(dict.fromkeys(names, (*(m for m in messages if m.role != "system"), reply)))


def _head(trace: Trace, nodes: list[Node], main: list[Node]) -> Object:
    said = [m.text for m in main[0].exchange.conversation().messages if m.role == "user" and m.text]
    # An example comes before the task, and a block about the environment is set off in tags.
    task = [text for text in said if not _TAGGED_BLOCK.fullmatch(text)] or said or [""]
    head: Object = {"description": f"Recorded in {trace.name}.", "task": task[-1]}
    prices = trace.header.prices
    models = {node.model[:200] for node in nodes}
    if prices and prices != DEFAULT_PRICES:
        head["prices"] = [float(price) for price in (prices.input, prices.cached, prices.output)]
    elif not prices and all(listed(model, SCRIPT_DATE) for model in models):
        head["prices"] = models.pop() if len(models) == 1 else "by_model"
    return head


def _branches(main: list[Node], threads: list[list[Node]], traits: Traits) -> list[_Branch]:
    """In the order in which they are tried. The last has no `when`, and holds the main thread."""
    left = [_Branch([thread]) for thread in threads if thread is not main]
    if len(left) > _MOST_BRANCHES:
        return [_Branch(threads, by_arrival=True)]
    rest, found = _Branch([main]), list[_Branch]()
    while left:
        for branch in left:
            others = [
                each for other in (*left, rest) if other is not branch for each in other.samples
            ]
            if when := conditions.distinguishing(branch.samples, others, traits):
                branch.when = when
                found.append(branch)
                left.remove(branch)
                break
        else:  # some are alike, and have to share a branch
            branch = left.pop()
            alike = (
                other
                for other in left
                if not conditions.distinguishing(branch.samples, other.samples, traits)
                and not conditions.distinguishing(other.samples, branch.samples, traits)
            )
            partner = next(alike, rest)
            partner.threads += branch.threads
    return [*found, rest]


def _body(branches: list[_Branch], keeps_usage: bool) -> Object:
    written: list[Object] = []
    for branch in branches:
        played = steps.of(branch.nodes, branch.by_arrival, keeps_usage)
        keys = {"when": branch.when, "order": "arrival" if branch.by_arrival else None}
        written.append({k: v for k, v in keys.items() if v} | {"turns": played})
    if branches[-1].by_arrival:
        return {"branches": written}
    return written[-1] | ({"branches": written[:-1]} if written[:-1] else {})


def _mismatches(script: Script, branches: list[_Branch], nodes: list[Node]) -> dict[Node, str]:
    """The turns at which the script would give something else than was recorded, and why."""
    wrong: dict[Node, str] = {}
    arrived: Counter[int] = Counter()
    served: dict[Node, str] = {}  # the stamp that each reply would have
    store = _Store()
    stamped = _WithStamps()
    clues = turns.Clues(False, lambda b, t: Schedule().may_cut(script, b, t), arrived.__getitem__)
    for node in nodes:
        request = node.exchange.parse_request()
        messages = request.conversation.messages
        if node.parent and node.parent in served and node.echo_at is not None:
            stamped.stamp(messages[node.echo_at], served[node.parent])
        messages = store.recalled(node) + tuple(stamped.histories.results(messages))
        conversation = replace(request.conversation, messages=messages)
        try:
            turn = respond(script, conversation, replace(clues, has_prefill=request.has_prefill))
        except ScriptError as error:
            wrong[node] = clip(str(error), 200)
            continue
        if node.exchange.is_reply:
            served[node] = turn.stamp
            store.keep(node, messages, turn.stamp)
            arrived[turn.branch] += 1
        if cause := _mismatch(node, turn.reply, bool(turn.faults)):
            wrong[node] = cause
    return wrong


def _mismatch(node: Node, reply: Reply, has_faults: bool) -> str:
    failed = len(node.attempts) > 1 or not node.exchange.is_reply
    if failed and not has_faults and any(map(steps.fault_of, node.attempts)):
        return "its failure would not be met"
    was = node.exchange.parsed.reply
    is_same = was.text == reply.text and lineage.gist(was) == lineage.gist(reply)
    if node.exchange.is_reply and not is_same:
        return "it would get another reply"
    return ""


class _WithStamps(dict[Message, Message]):
    """Recorded messages, as an agent would hold them had the lab issued their ids."""

    def __init__(self) -> None:
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.histories: PrefixCache[Message, Message] = PrefixCache(partial(map, self.__getitem__))

    def __missing__(self, message: Message) -> Message:
        calls = tuple(replace(call, id="") for call in message.calls)
        self[message] = replace(message, calls=calls, call_id="", id="")
        return self[message]

    def stamp(self, message: Message, stamp: str) -> None:
        """Only a call's id is sure to come back."""
        was_held = message in self
        if any(call.id for call in message.calls) and not self[message].id:
            self[message] = replace(self[message], id=stamp)
            if was_held:
                self._start_afresh()


def _refusal(exchange: Exchange) -> str:
    request = reading.parse(exchange.route, exchange.body)
    has_full_history = not (request.previous_id or request.stored_in)
    return request.violations[0].message if request.violations and has_full_history else ""


def _not_kept(trace: Trace, nodes: list[Node], keeps_usage: bool) -> Iterator[str]:
    responses = [node.exchange.parsed for node in nodes]
    parts = [part for each in responses for part in each.reply.parts]
    lost = [part.kind for part in parts if isinstance(part, Unknown | Media)]
    if lost := [*lost, *(name for each in responses for name in each.hosted)]:
        kinds = ", ".join(dict.fromkeys(lost))
        yield f"a script cannot hold what the provider itself added: {kinds}"
    calls = [call for each in responses for call in each.reply.calls]
    if names := dict.fromkeys(call.name for call in calls if call.kind == "built_in"):
        yield f"these become plain function calls: {', '.join(names)}"
    if any(e.parsed.error and e.is_stream and not e.fault for node in nodes for e in node.attempts):
        yield "an error inside a stream becomes the lab's own, after half of the next reply"
    for node in nodes:  # a later request holds the earlier ones, so only the last is looked at
        if node.exchange.is_reply and not node.children and (refused := _refusal(node.exchange)):
            yield f"the request of turn {node.exchange.turn} needs --lenient: {clip(refused, 200)}"
    if any(node.stored_in for node in nodes):
        yield (
            "the requests name a `conversation`. Under a script it starts empty, and one that is "
            "used again goes on from its last turn, so the script may run out"
        )
    if any(each.alternatives for each in responses):
        yield "of several choices, only the first is kept"
    if any(each.is_pending for each in responses):
        yield "a response that went on in the background is not kept"
    paths = (
        each.request.path
        for each in trace.exchanges.values()
        if each.route.operation in ("other", "retrieve")
    )
    if others := list(dict.fromkeys(paths)):
        yield f"a script cannot answer the requests for {clip(', '.join(others), 200)}"
    if (
        not keeps_usage
        and trace.header.source == "record"
        and any(each.reply.usage for each in responses)
    ):
        yield "tokens are counted afresh; --usage keeps the recorded counts"
