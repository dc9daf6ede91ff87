"""Which turn a conversation asks for.

Counting assistant messages is not enough: trimming rewinds the count, and examples add to it.
So every id that the lab issues is stamped with its branch and turn, and is read back here.
"""

import functools
import re
from collections.abc import Sequence

from lab.conversation import Message, Reply, message_size
from lab.memo import Memo
from lab.script.faults import REFUSAL
from lab.script.model import Branch, Script

_STAMP = re.compile(r"lab([0-9]{1,6})t([0-9]{1,9})")
_UNSTAMPED = -1
_OTHER_BRANCH = -2
FINAL_TOOLS = ("final_answer", "final_result")


def stamp(branch: int, turn: int) -> str:
    return f"lab{branch}t{turn}"


def _stamped_turn(branch: int, message: Message) -> int:
    if not (message.id or message.call_id or message.calls or "lab" in message.text):
        return _UNSTAMPED
    ids = " ".join([message.id, message.call_id, *(call.id for call in message.calls)])
    stamps = _STAMP.findall(ids) + _STAMP.findall(message.text)
    own = [int(turn) for owner, turn in stamps if int(owner) == branch]
    return max(own, default=_OTHER_BRANCH if stamps else _UNSTAMPED)


@functools.lru_cache(maxsize=8)
def _stamps_of(branch: int) -> Memo[Message, int]:
    return Memo(functools.partial(_stamped_turn, branch), message_size)


def turn_of(script: Script, branch: int, messages: Sequence[Message]) -> int:
    marks = list(map(_stamps_of(branch).__getitem__, messages))
    highest = max(marks, default=_UNSTAMPED)
    start = marks.index(highest) + 1 if highest >= 0 else 0
    replies = [
        message
        for message, mark in zip(messages[start:], marks[start:], strict=True)
        if message.role == "assistant" and mark == _UNSTAMPED
    ]
    if script.function or not replies:
        return max(highest, _UNSTAMPED) + 1 + len(replies)
    own = script.branches[branch]
    replies = [
        reply
        for reply in replies
        if reply.text in own.first_saying
        or not any(reply.text in other.first_saying for other in script.branches)
    ]
    return highest + 1 + len(replies) if highest >= 0 else _follow(own, replies)


def _follow(branch: Branch, replies: list[Message]) -> int:
    """With no stamp to go by, follows the replies through the script."""
    turn, by_name_alone = 0, False
    for message in replies:
        step = branch.step_at(turn)
        if step and any(_could_be(message, reply) for reply in step.choices()):
            turn, by_name_alone = turn + 1, bool(message.calls)
        elif branch.first_saying.get(message.text, -1) > turn:  # earlier turns were trimmed
            turn, by_name_alone = branch.first_saying[message.text] + 1, False
        elif by_name_alone:  # an example that happened to start as the script does
            turn = 0
    return turn


def _could_be(message: Message, reply: Reply) -> bool:
    if message.calls:
        names = [call.name for call in reply.calls] or FINAL_TOOLS
        return message.calls[0].name in names
    text = message.text.strip()
    if text == REFUSAL or reply.text.lstrip().startswith(text):  # what a content fault left
        return True
    if any(call.name in text for call in reply.calls):  # a call, retold as text
        return True
    parts = [part.strip() for part in re.split(r"\$\{\w+\}", reply.text)]
    return bool(reply.text) and all(part in text for part in parts)
