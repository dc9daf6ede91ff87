"""Which turn a conversation asks for.

Counting assistant messages is not enough: trimming rewinds the count, and examples add to it.
So every id that the lab issues is stamped with its branch and turn, and is read back here. Replies
that have no stamp are followed through the script by their content.
"""

import enum
import functools
import re
from collections.abc import Callable, Sequence
from itertools import compress, repeat, takewhile
from operator import eq

from msgspec import Struct
from msgspec.structs import replace

from lab.conversation import Call, Message, Reply, message_size
from lab.dialects.routes import ID_START
from lab.errors import clip
from lab.plumbing.jsontext import as_object, loads_or
from lab.plumbing.memo import Memo
from lab.script.faults import REFUSAL
from lab.script.model import PLACEHOLDER, Branch, Script, normal

_STAMP = r"lab([0-9]{1,6})t([0-9]{1,9})"
_IN_ID = re.compile(_STAMP)  # an agent may drop an id's punctuation, or add to it
_IN_TEXT = re.compile(ID_START + _STAMP)
_UNSTAMPED = -1
_OTHER_BRANCH = -2
_UNSTAMPED_REPLY = -3
_QUOTES_AN_ID = -4
_DISTINCTIVE = 20  # characters of a reply that no example would hold by chance
FINAL_TOOLS = ("final_answer", "final_result")


class Found(Struct, frozen=True):
    turn: int
    is_stamped: bool = True  # a stamp says which reply came last, or there was none to look at
    doubt: str = ""  # where the evidence is weak, what it is


class Clues(Struct, frozen=True):
    """What is known beside the messages."""

    has_prefill: bool = False
    may_be_cut: Callable[[int, int], bool] = lambda branch, turn: False
    arrived: Callable[[int], int] = lambda branch: 0  # the turn of a branch that goes by arrival


class _Likeness(enum.Enum):
    SAME = "is"
    LIKELY = "was taken for"
    UNLIKELY = "was not taken for"
    OTHER = "is not"


_ORDER = list(_Likeness)  # the likest first


def stamp(branch: int, turn: int) -> str:
    return f"lab{branch}t{turn}"


def _highest(branch: int, stamps: list[tuple[str, str]]) -> int:
    own = [int(turn) for owner, turn in stamps if int(owner) == branch]
    return max(own, default=_OTHER_BRANCH if stamps else _UNSTAMPED)


def _stamped_turn(branch: int, message: Message) -> int:
    """By the message's ids, or by an id in the text of a reply that was retold."""
    is_reply = message.role == "assistant"
    is_retold = is_reply and "lab" in message.text
    ids = " ".join([message.id, message.call_id, *(call.id for call in message.calls)])
    quoted = _IN_TEXT.findall(message.text) if is_retold else []
    mark = _highest(branch, _IN_ID.findall(ids) + quoted)
    if mark == _UNSTAMPED and (
        is_reply or ("lab" in message.text and _IN_TEXT.search(message.text))
    ):
        return _UNSTAMPED_REPLY if is_reply else _QUOTES_AN_ID
    return mark


def _may_tell_the_turn(message: Message) -> bool:
    has_id = bool(message.id or message.call_id or message.calls)
    return has_id or message.role == "assistant" or "lab" in message.text


@functools.lru_cache(maxsize=64)
def _stamps_of(branch: int) -> Memo[Message, int]:
    return Memo(functools.partial(_stamped_turn, branch), message_size)


def find(script: Script, branch: int, messages: Sequence[Message], clues: Clues) -> Found:
    if script.branches and script.branches[branch].by_arrival:
        return Found(clues.arrived(branch))
    if len(messages) <= 2 and not any(map(_may_tell_the_turn, messages)):
        return Found(0)  # the usual first request
    marks = list(map(_stamps_of(branch).__getitem__, messages))
    highest, doubt = max(marks or [_UNSTAMPED]), ""
    if highest < 0 and _QUOTES_AN_ID in marks:  # as an agent does that retells all as user text
        for index in (index for index, mark in enumerate(marks) if mark == _QUOTES_AN_ID):
            marks[index] = _highest(branch, _IN_TEXT.findall(messages[index].text))
        if (highest := max(marks)) >= 0:
            doubt = f"only an id quoted in text shows that turn {highest} was played"
    start = marks.index(highest) + 1 if highest >= 0 else 0
    replies = list(compress(messages[start:], map(eq, marks[start:], repeat(_UNSTAMPED_REPLY))))
    turn = max(highest, _UNSTAMPED) + 1
    if not replies:
        return Found(turn, True, doubt)
    last = replies[-1] if replies[-1] is messages[-1] and not replies[-1].calls else None
    if script.function:
        unstamped = len(replies) - bool(last and clues.has_prefill)
        return Found(turn + unstamped, not unstamped, doubt)
    own = script.branches[branch]
    if script.branches[1:]:
        others = {text for each in script.branches for text in each.first_saying}
        others -= own.first_saying.keys()
        replies = [reply for reply in replies if normal(reply.text) not in others]
    prefill = last if clues.has_prefill else None
    may_be_cut = functools.partial(clues.may_be_cut, branch)
    found = _follow(own, turn, replies, prefill, messages, may_be_cut)
    return replace(found, doubt=doubt or found.doubt)


def _follow(
    branch: Branch,
    first: int,
    replies: list[Message],
    prefill: Message | None,
    messages: Sequence[Message],
    may_be_cut: Callable[[int], bool],
) -> Found:
    """Follows replies that have no stamp through the script, from the turn `first` on.

    It goes on from where the last request's replies led, if these start with them.
    """
    known, since, state = branch.followed
    if prefill or since != first or replies[: len(known)] != known:
        known, state = [], (first, "", False)
    (turn, doubt, by_call_alone), is_settled = state, not prefill
    since_user = _since_the_user_spoke(messages) if len(replies) > len(known) else set()
    for count, message in enumerate(replies[len(known) :], len(known)):
        step = branch.step_at(turn)
        text = message.text
        if prefill and message is not prefill:
            text = text.removeprefix(prefill.text) or text
        arms = [arm.unfilled for arm in step.arms()] if step else []
        likeness, if_cut = (
            min(
                (_likeness(message, text, reply, is_cut) for reply in arms),
                default=_Likeness.OTHER,
                key=_ORDER.index,
            )
            for is_cut in (False, True)
        )
        if is_settled and (likeness is not if_cut or likeness is _Likeness.UNLIKELY):
            # From here on the outcome depends on more than the replies.
            branch.followed, is_settled = (
                (replies[:count], first, (turn, doubt, by_call_alone)),
                False,
            )
        likeness = if_cut if likeness is not if_cut and may_be_cut(turn) else likeness
        if message is prefill and likeness is not _Likeness.SAME:
            break
        later = branch.first_saying.get(normal(text), -1)
        if likeness is not _Likeness.SAME and later > turn:  # earlier turns were trimmed
            turn, by_call_alone = later + 1, False
            continue
        # After a stamp, or after the last word of the user, it is too late for an example.
        is_late = first or (likeness is _Likeness.UNLIKELY and id(message) in since_user)
        if is_late and likeness is not _Likeness.SAME:
            likeness = _Likeness.LIKELY
        if likeness in (_Likeness.LIKELY, _Likeness.UNLIKELY):
            quoted = clip(text or " ".join(f"{c.name} {c.arguments}" for c in message.calls), 60)
            doubt = doubt or f"the assistant message {quoted!r} {likeness.value} turn {turn}"
        if likeness in (_Likeness.SAME, _Likeness.LIKELY):
            turn, by_call_alone = turn + 1, bool(message.calls) and not first
        elif by_call_alone:  # an example that happened to start as the script does
            turn, by_call_alone = 0, False
    if is_settled:
        branch.followed = replies, first, (turn, doubt, by_call_alone)
    return Found(turn, turn == first, doubt)


def _since_the_user_spoke(messages: Sequence[Message]) -> set[int]:
    return {id(each) for each in takewhile(lambda m: m.role != "user", reversed(messages))}


def _likeness(message: Message, text: str, reply: Reply, may_be_cut: bool) -> _Likeness:
    if message.calls:
        return _call_likeness(message.calls[0], reply, may_be_cut)
    text, scripted = text.strip(), reply.text.strip()
    if text == REFUSAL or (normal(text) == normal(scripted) and (text or not reply.calls)):
        return _Likeness.SAME
    if scripted.startswith(text):  # what a content fault or `max_tokens` left
        return _Likeness.SAME if may_be_cut else _Likeness.LIKELY
    if any(re.search(rf"\b{re.escape(call.name)}\b", text) for call in reply.calls):
        return _Likeness.LIKELY  # a call, retold as text
    fixed = [part.strip() for part in PLACEHOLDER.split(scripted)[::2]]
    if scripted[:1] in ("{", "[") and len(fixed) > 1:
        text, fixed = "".join(text.split()), ["".join(part.split()) for part in fixed]
    if not scripted or not all(part in text for part in fixed):
        return _Likeness.OTHER
    if len(fixed) > 1:
        is_filled = text.startswith(fixed[0]) and text.endswith(fixed[-1])
        return _Likeness.SAME if is_filled else _Likeness.LIKELY
    is_set_off = re.search(rf"(^|[\n:>`\]]) *{re.escape(scripted)} *($|[\n<`\[])", text)
    return _Likeness.LIKELY if is_set_off or len(scripted) >= _DISTINCTIVE else _Likeness.UNLIKELY


def _call_likeness(call: Call, reply: Reply, may_be_cut: bool) -> _Likeness:
    if not reply.calls:
        return _Likeness.SAME if call.name in FINAL_TOOLS else _Likeness.OTHER
    named = [each.arguments for each in reply.calls if each.name == call.name]
    if not named:
        return _Likeness.OTHER
    if may_be_cut or any(
        normal(call.arguments) == normal(a) or PLACEHOLDER.search(a) for a in named
    ):
        return _Likeness.SAME
    sent = as_object(loads_or(call.arguments, None))
    has_defaults_added = any(sent | as_object(loads_or(each, None)) == sent for each in named)
    return _Likeness.LIKELY if has_defaults_added else _Likeness.UNLIKELY
