"""What a provider remembers between requests: stored responses, and the prompt cache."""

from msgspec.structs import replace

from lab.billing import cache
from lab.conversation import Conversation, Message, Usage
from lab.dialects.wire import Stored
from lab.plumbing import limits
from lab.plumbing.memo import Recent

_BYTES_PER_TOKEN = 5
_ENTRY_BYTES = 500


class SharedRoom:
    """The bound that several stores share, so that many scopes cost no more than one."""

    def __init__(self) -> None:
        self.stored: Recent[tuple[object, str], tuple[Message, ...]] = Recent(limits.STORE_BYTES)
        self.prefixes: Recent[tuple[object, int], bool] = Recent(limits.STORE_BYTES // _ENTRY_BYTES)
        self.prompts: Recent[tuple[object, int], Conversation] = Recent(limits.STORE_BYTES)


class ScopeStore:
    """One scope's entries. No other scope sees them."""

    def __init__(self, room: SharedRoom) -> None:
        self._room = room
        self._owner = object()

    def recall(self, stored_id: str) -> tuple[Message, ...] | None:
        return self._room.stored.get((self._owner, stored_id))

    def keep(self, stored: Stored, usage: Usage) -> None:
        for stored_id, messages in stored:
            held = usage.output + (usage.input if len(messages) > 1 else 0)
            self._room.stored.put((self._owner, stored_id), messages, _weight(held))

    def through_cache(
        self, policy: cache.Policy, minimum: int, request: Conversation, branch: int, usage: Usage
    ) -> tuple[Usage, str]:
        """The usage with the cache's share in it, and where the prefix broke, if it did."""
        read, written = policy(request, usage.input, minimum, self._was_cached)
        before = self._room.prompts.get((self._owner, branch))
        self._room.prompts.put((self._owner, branch), request, _weight(usage.input))
        broke = ""
        if before and usage.input >= minimum:
            broke = cache.first_break(before, request, whole=request.turn > before.turn)
        return replace(usage, cached=max(read, 0), written=max(written, 0)), broke

    def _was_cached(self, prefix: int, store: bool) -> bool:
        known = self._room.prefixes.get((self._owner, prefix))
        if store:
            self._room.prefixes.put((self._owner, prefix), True)
        return bool(known)


def _weight(tokens: int) -> int:
    return tokens * _BYTES_PER_TOKEN + 2 * _ENTRY_BYTES
