"""Which request continues which: the conversations of a trace, however they were interleaved."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from lab.conversation import Conversation, Message, Reply
from lab.jsontext import canonical, loads_or
from lab.trace.exchanges import Exchange, Trace

_LOOK_BACK = 50  # messages of a request, and earlier turns that gave the same reply


@dataclass(eq=False)
class Node:
    """One turn of one conversation: a request, with every attempt at it."""

    attempts: list[Exchange]
    opening: tuple[str, str]  # the system prompt's first message, and the user's
    last: str  # the text of the last message
    digest: int  # of all messages
    parent: "Node | None" = None
    children: list["Node"] = field(default_factory=list)
    echo_at: int | None = None  # where the parent's reply stands among the messages

    @property
    def exchange(self) -> Exchange:
        return self.attempts[-1]


def gist(said: Message | Reply) -> tuple[object, ...]:
    """What stays the same of a reply when an agent sends it back."""
    calls = [(call.name, _plain(call.arguments.strip() or "{}")) for call in said.calls]
    return _plain(said.text.strip()), *calls


def _plain(text: str) -> str:
    return canonical(loads_or(text, text)) if text[:1] in ("{", "[") else text


def _ids(said: Message | Reply) -> tuple[str, ...]:
    return tuple(call.id for call in said.calls if call.id)


def nodes(trace: Trace) -> list[Node]:
    """Those of all requests to a model, in the order of their first attempts."""
    linker = _Linker()
    for exchange in trace.exchanges.values():
        if exchange.is_for_model and not exchange.is_negotiation:
            linker.add(exchange)
    return linker.nodes


def threads(found: list[Node]) -> list[list[Node]]:
    """Each conversation's turns. Where one forks, the later side is a conversation of its own."""
    whole: list[list[Node]] = []
    ending_in: dict[Node | None, list[Node]] = {}
    for node in found:
        thread = ending_in.get(node.parent)
        if thread is None:
            whole.append(thread := [])
        thread.append(node)
        if node.exchange.is_reply:
            ending_in.pop(node.parent, None)
            ending_in[node] = thread
    return whole


class _Linker:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._by_key: defaultdict[object, list[Node]] = defaultdict(list)
        self._unserved: defaultdict[object, list[Node]] = defaultdict(list)

    def add(self, exchange: Exchange) -> None:
        request = exchange.parse_request()
        conversation, run = request.conversation, exchange.request.run_id
        messages = conversation.messages
        digest = hash(messages)
        asked = run, exchange.request.path, conversation.model, request.previous_id, digest
        waiting = self._unserved[asked] = [n for n in self._unserved[asked] if not n.children]
        if waiting:
            node = waiting.pop(0)
            node.attempts.append(exchange)
        else:
            last = messages[-1].text if messages else ""
            node = Node([exchange], _opening(conversation), last, digest)
            stored = self._by_key[run, "id", request.previous_id] if request.previous_id else []
            node.parent, node.echo_at = (
                (stored[-1], None) if stored else self._parent(node, messages)
            )
            if node.parent:
                node.parent.children.append(node)
            self.nodes.append(node)
        if not exchange.is_sound:
            waiting.append(node)
        if exchange.is_reply:
            reply = exchange.parsed.reply
            keys = [("reply", gist(reply), _ids(reply)), ("reply", gist(reply))]
            keys += [("id", each) for each in exchange.parsed.ids[:1]]
            for key in (*keys, ("request", len(messages), node.last)):
                self._by_key[(run, *key)].append(node)

    def _parent(self, node: Node, messages: tuple[Message, ...]) -> tuple[Node | None, int | None]:
        """The turn whose reply came back last, or else whose request this one goes on from."""
        run = node.exchange.request.run_id
        for at in range(len(messages) - 1, max(len(messages) - _LOOK_BACK, 0), -1):
            message, before = messages[at], messages[at - 1].text
            is_reply = message.role == "assistant"
            for key, is_proof in _keys(message, at, before):
                candidates = [
                    each
                    for each in islice(reversed(self._by_key.get((run, *key), ())), _LOOK_BACK)
                    if is_proof
                    or each.opening[1] == node.opening[1]
                    or (is_reply and each.last == before)
                ]
                if candidates:
                    digest = hash(messages[:at]) if candidates[1:] else 0
                    best = max(
                        candidates,
                        key=lambda each: (
                            each.digest == digest,
                            each.last == before,
                            each.opening[1] == node.opening[1],
                            each.opening[0] == node.opening[0],
                            -len(each.children),
                        ),
                    )
                    return best, at if is_reply else None
        return None, None


def _keys(message: Message, at: int, before: str) -> Iterator[tuple[tuple[object, ...], bool]]:
    """What to look a parent up by, best first, and whether that alone proves the link."""
    if message.role == "assistant":
        yield ("reply", gist(message), _ids(message)), bool(_ids(message))
        yield ("reply", gist(message)), False
    yield ("request", at, before), False


def _opening(conversation: Conversation) -> tuple[str, str]:
    start = conversation.messages[:_LOOK_BACK]
    system, user = (
        next((m.text for m in start if m.role == role), "") for role in ("system", "user")
    )
    return system, user
