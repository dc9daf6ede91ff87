"""Which request continues which: the conversations of a trace, however they were interleaved."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

from lab.conversation import Conversation, Message, Reply
from lab.plumbing.jsontext import Object, canonical, loads_or
from lab.plumbing.prefixes import common_start
from lab.trace.format.exchanges import Exchange, Trace

_LOOK_BACK = 50  # messages of a request, and earlier turns that gave the same reply
_BLOCK = 128  # messages


@dataclass(eq=False)
class Node:
    """One turn of one conversation: a request, with every attempt at it."""

    attempts: list[Exchange]
    opening: tuple[str, str]  # the system prompt's first message, and the user's
    last: str  # the text of the last message
    digest: int  # of all messages
    settings: Object  # the rest of its body
    model: str
    stored_in: str  # the conversation that the provider holds, if the request names one
    parent: "Node | None" = None
    children: list["Node"] = field(default_factory=list)
    echo_at: int | None = None  # where the parent's reply stands among the messages

    @property
    def exchange(self) -> Exchange:
        return self.attempts[-1]

    @property
    def is_stored(self) -> bool:
        """Whether the provider holds the parent's turn, so the request has only what is new."""
        if self.parent is None:
            return False
        request, before = self.exchange.parse_request(), self.parent.exchange
        if request.previous_id:
            return request.previous_id in before.parsed.ids[:1]
        return bool(request.stored_in)


def gist(said: Message | Reply) -> tuple[object, ...]:
    """What stays the same of a reply when an agent sends it back."""
    calls = [(call.name, _plain(call.arguments.strip() or "{}")) for call in said.calls]
    return _plain(said.text.strip()), *calls


def _plain(text: str) -> str:
    return canonical(loads_or(text, text)) if text[:1] in ("{", "[") else text


def _ids(said: Message | Reply) -> tuple[str, ...]:
    return tuple(call.id for call in said.calls if call.id)


def nodes(trace: Trace) -> list[Node]:
    """The nodes of all requests to a model, in the order of their first attempts."""
    linker = _Linker()
    for exchange in trace.exchanges.values():
        if exchange.is_for_model and not exchange.is_negotiation:
            linker.add(exchange)
    return _with_restarts_apart(linker.nodes)


def _with_restarts_apart(found: list[Node]) -> list[Node]:
    """An agent that starts over sends its failed request again, which looks like a retry.

    Only the whole trace shows it: the turn before came a second time, and nothing follows that.
    """
    retried: dict[tuple[str, int], Node] = {}  # by the run and the digest of its parent
    parted = []
    for twin in found:
        run, began = twin.exchange.request.run_id, twin.attempts[0].request.seq
        node = retried.get((run, twin.digest))
        if node and not twin.children and twin.exchange.is_reply:
            later = [each for each in node.attempts if each.request.seq > twin.exchange.request.seq]
            if later and node.attempts[0].request.seq < began:
                again = replace(node, attempts=later, parent=twin)
                node.attempts = node.attempts[: -len(later)]
                node.children, twin.children = [], [again]
                for child in again.children:
                    child.parent = again
                parted.append(again)
                retried[run, twin.digest] = again
        if twin.parent and twin.attempts[1:]:
            retried[run, twin.parent.digest] = twin
    return sorted([*found, *parted], key=lambda each: each.attempts[0].request.seq)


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


class _Digests:
    """Hashes a history block by block, so that what it shares with the last is not hashed again."""

    def __init__(self) -> None:
        self._last: tuple[Message, ...] = ()
        self._chain = [0]  # the digest of no block of it, of one, of two and so on

    def of(self, messages: tuple[Message, ...]) -> int:
        chain = self._chain
        del chain[common_start(self._last, messages) // _BLOCK + 1 :]
        for end in range(len(chain) * _BLOCK, len(messages) + 1, _BLOCK):
            chain.append(hash((chain[-1], messages[end - _BLOCK : end])))
        self._last = messages
        return hash((chain[-1], messages[(len(chain) - 1) * _BLOCK :]))


class _Linker:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._by_key: defaultdict[object, list[Node]] = defaultdict(list)
        self._unserved: defaultdict[object, list[Node]] = defaultdict(list)
        self._digests = _Digests()

    def add(self, exchange: Exchange) -> None:
        request = exchange.parse_request()
        conversation, run = request.conversation, exchange.request.run_id
        messages = conversation.messages
        digest = self._digests.of(messages)
        kept_in = request.previous_id or request.stored_in
        wanted = conversation.model, conversation.tools, conversation.response_format
        asked = run, exchange.request.path, wanted, kept_in, digest
        waiting = self._unserved[asked] = [n for n in self._unserved[asked] if not n.children]
        apart = exchange.route.dialect.message_keys
        settings = {key: value for key, value in exchange.body.items() if key not in apart}
        if waiting:
            node = waiting.pop(0)
            node.attempts.append(exchange)
            node.settings = settings
        else:
            last = messages[-1].text if messages else ""
            opening, model = _opening(conversation), conversation.model
            node = Node([exchange], opening, last, digest, settings, model, request.stored_in)
            if stored := self._by_key.get((run, "id", kept_in)):
                # Requests that are the same get the same id, but a `conversation` has one end.
                alike = stored[-_LOOK_BACK:] if request.previous_id else stored[-1:]
                node.parent = min(reversed(alike), key=lambda each: len(each.children))
            elif not request.stored_in:
                node.parent, node.echo_at = self._parent(node, messages)
            if node.parent:
                node.parent.children.append(node)
            self.nodes.append(node)
        if not exchange.is_sound:
            waiting.append(node)
        if exchange.is_reply:
            reply = exchange.parsed.reply
            said = gist(reply)
            keys = [("exact", said, _ids(reply), digest), ("reply", said, _ids(reply))]
            keys += [("reply", said)]
            keys += [("id", each) for each in (*exchange.parsed.ids[:1], request.stored_in) if each]
            for key in (*keys, ("request", len(messages), node.last)):
                self._by_key[(run, *key)].append(node)

    def _parent(self, node: Node, messages: tuple[Message, ...]) -> tuple[Node | None, int | None]:
        """The turn whose reply came back last, or else whose request this one goes on from."""
        run = node.exchange.request.run_id
        for at in range(len(messages) - 1, max(len(messages) - _LOOK_BACK, 0), -1):
            message, before = messages[at], messages[at - 1].text
            is_reply = message.role == "assistant"
            for key, is_proof in self._keys(messages, at):
                candidates = [
                    each
                    for each in islice(reversed(self._by_key.get((run, *key), ())), _LOOK_BACK)
                    if is_proof
                    or each.opening[1] == node.opening[1]
                    or (is_reply and each.last == before)
                ]
                if candidates:
                    digest = self._digests.of(messages[:at]) if candidates[1:] else 0
                    best = max(
                        candidates,
                        key=lambda each: (
                            each.digest == digest,
                            each.last == before,
                            each.opening[1] == node.opening[1],
                            each.opening[0] == node.opening[0],
                            each.settings == node.settings,
                            -len(each.children),
                        ),
                    )
                    return best, at if is_reply else None
        return None, None

    def _keys(
        self, messages: tuple[Message, ...], at: int
    ) -> Iterator[tuple[tuple[object, ...], bool]]:
        """What to look a parent up by, best first, and whether that alone proves the link."""
        message = messages[at]
        if message.role == "assistant":
            yield ("exact", gist(message), _ids(message), self._digests.of(messages[:at])), True
            yield ("reply", gist(message), _ids(message)), bool(_ids(message))
            yield ("reply", gist(message)), False
        yield ("request", at, messages[at - 1].text), False


def _opening(conversation: Conversation) -> tuple[str, str]:
    start = conversation.messages[:_LOOK_BACK]
    system, user = (
        next((m.text for m in start if m.role == role), "") for role in ("system", "user")
    )
    return system, user
