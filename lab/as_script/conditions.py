"""A `when` that tells some recorded requests from all the others."""

from collections.abc import Iterator, Mapping, Sequence

import msgspec

from lab.conversation import Conversation
from lab.plumbing.jsontext import Object
from lab.script import conditions
from lab.script.schema import When

_LONGEST = 200  # characters of a text to match
_MOST_LINES = 30


def holds(when: Mapping[str, object], requests: Sequence[Conversation]) -> Iterator[bool]:
    typed = msgspec.convert(when, When)
    return (not isinstance(conditions.check(typed, each), str) for each in requests)


def distinguishing(own: Sequence[Conversation], others: Sequence[Conversation]) -> Object | None:
    """The plainest `when` that holds for all of `own`, and for none of `others`."""
    shared: list[Object] = [{**when} for when in _traits(own[0]) if all(holds(when, own))]
    for when in shared:
        if not any(holds(when, others)):
            return when
    for when in shared:
        like = [each for each, held in zip(others, holds(when, others), strict=True) if held]
        for second in shared:
            if not (second.keys() & when.keys() or any(holds(second, like))):
                return when | second
        for theirs in _traits(like[0]):
            if all(holds(theirs, like)) and not any(holds(theirs, own)):
                return when | {"not": theirs}
    return None


def _traits(request: Conversation) -> Iterator[dict[str, str]]:
    """What is true of a request, with what is likeliest to outlast an edit first."""
    if request.response_format and request.response_format.name:
        yield {"schema": request.response_format.name}
    yield from ({"system": piece} for piece in _pieces(request.system))
    said = [message.text for message in request.messages if message.role == "user"]
    for text in dict.fromkeys(said[::-1][:3] + said[:1]):
        yield from ({"user": piece} for piece in _pieces(text))
    yield from ({"offers": tool.name} for tool in request.tools[:_MOST_LINES])
    if request.model:
        yield {"model": request.model}


def _pieces(text: str) -> list[str]:
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    near_the_ends = lines[:_MOST_LINES] + lines[-_MOST_LINES:]
    cut = [piece for line in near_the_ends for piece in (line[:_LONGEST], line[-_LONGEST:])]
    return list(dict.fromkeys(cut))
