"""The simulated prompt cache. It gives the best case: nothing expires, and no hit is missed."""

import os
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise

from lab.billing import tokens, tool_text
from lab.conversation import (
    Conversation,
    Media,
    Message,
    OfferedTool,
    Part,
    Result,
    Unknown,
    message_size,
)
from lab.errors import clip
from lab.plumbing.memo import Memo
from lab.redaction import credentials

_STEP = 128
_LOOK_BACK = 20
_TOKEN_BYTES = array("I").itemsize

# Says whether a prefix was stored before, and stores it if asked to.
WasCached = Callable[[int, bool], bool]
# Gives the tokens read and written, from a request, its size and the shortest prefix that is kept.
Policy = Callable[[Conversation, int, int, WasCached], tuple[int, int]]


def _written(part: Message | OfferedTool) -> str:
    if isinstance(part, OfferedTool):
        return tool_text.blocks((part,))
    return part.text + "".join(f"\n{call.name} {call.arguments}" for call in part.calls)


def _tokenised(part: Message | OfferedTool) -> bytes:
    role = part.role if isinstance(part, Message) else "function"
    ids = array("I", tokens.encode(f"<{role}>\n{_written(part)}"))
    if isinstance(part, Message) and part.opaque:  # an image is 0 tokens, yet part of the prefix
        ids[0] = zlib.crc32(repr(list(_opaque(part.parts))).encode())
    return ids.tobytes()


def _opaque(parts: tuple[Part, ...]) -> Iterator[str]:
    for part in parts:
        if isinstance(part, Result):
            yield from _opaque(part.content)
        elif isinstance(part, Media | Unknown):
            yield part.digest if isinstance(part, Media) else part.json


_TOKENS = Memo(_tokenised, lambda p: message_size(p) if isinstance(p, Message) else len(p.schema))


def _parts(conversation: Conversation) -> list[Message | OfferedTool]:
    return [*conversation.tools, *conversation.messages]


def automatic(
    conversation: Conversation, total: int, minimum: int, was_cached: WasCached
) -> tuple[int, int]:
    """OpenAI: tokens read from the longest prefix seen before, in steps of 128."""
    prompt = b"".join(map(_TOKENS.__getitem__, _parts(conversation)))
    size = _STEP * _TOKEN_BYTES
    prefix, read = hash(conversation.model), 0
    for end in range(size, len(prompt) + 1, size):
        prefix = hash((prefix, prompt[end - size : end]))
        if was_cached(prefix, True):
            read = end // _TOKEN_BYTES
    read = min(read, (total - 1) // _STEP * _STEP)
    return (read if read >= minimum else 0), 0


def explicit(
    conversation: Conversation, total: int, minimum: int, was_cached: WasCached
) -> tuple[int, int]:
    """Anthropic: tokens read and tokens written, at the request's `cache_control` marks."""
    parts = _parts(conversation)
    encoded = [_TOKENS[part] for part in parts]
    ends = [min(size // _TOKEN_BYTES, total - 1) for size in accumulate(map(len, encoded))]
    roles = [part.role if isinstance(part, Message) else "system" for part in parts]
    # Another `tool_choice` keeps the tools and the system prompt, and invalidates the messages.
    choice = conversation.tool_choice, conversation.forced_tool
    keyed = [(each, role == "system" or choice) for each, role in zip(encoded, roles, strict=True)]
    prefixes = list(accumulate(keyed, lambda a, b: hash((a, b)), initial=hash(conversation.model)))
    # In looking back, a run of results counts as one block.
    blocks = list(accumulate(pair != ("tool", "tool") for pair in pairwise(["", *roles])))
    marks = [i for i, part in enumerate(parts) if part.cache_point and ends[i] >= minimum]
    near = {
        i for mark in marks for i in range(bisect_left(blocks, blocks[mark] - _LOOK_BACK), mark + 1)
    }
    read = max((ends[i] for i in near if was_cached(prefixes[i + 1], False)), default=0)
    for mark in marks:
        was_cached(prefixes[mark + 1], True)
    return read, (ends[marks[-1]] - read if marks else 0)


def first_break(before: Conversation, after: Conversation, whole: bool) -> str:
    """Where `after` stops repeating `before`. Unless `whole`, only tools and system count."""
    old_names, new_names = ([tool.name for tool in each.tools] for each in (before, after))
    if old_names != new_names:
        what = "order of the tools" if sorted(old_names) == sorted(new_names) else "list of tools"
        return f"the {what}: {clip(', '.join(old_names))} became {clip(', '.join(new_names))}"
    for index, (old, new) in enumerate(zip(_parts(before), _parts(after), strict=False)):
        if isinstance(old, OfferedTool):
            where = f"the tool {old.name}"
        elif old.role == "system":
            where = "the system prompt"
        elif whole:
            where = f"message {index - len(old_names)} ({old.role})"
        else:
            break
        if old is not new and _TOKENS[old] != _TOKENS[new]:
            if _written(old) == _written(new):
                return f"{where}, in a part that is not text"
            return f"{where}, {_first_change(_written(old), _written(new))}"
    return ""


def _first_change(old: str, new: str) -> str:
    old, new = map(credentials.in_force.get()().mask, (old, new))
    same = len(os.path.commonprefix([old, new]))
    start = max(old.rfind("\n", 0, same) + 1, same - 30)
    was, now = (text[start : same + 30].partition("\n")[0] for text in (old, new))
    line = old.count("\n", 0, same) + 1
    return f"line {line}: {was!r} became {now!r}"
