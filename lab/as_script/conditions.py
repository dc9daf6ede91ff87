"""A `when` that tells some recorded requests from all the others."""

from collections.abc import Iterator, Mapping, Sequence

import msgspec

from lab.as_script.traits import Traits
from lab.conversation import Conversation
from lab.plumbing.jsontext import Object
from lab.script import conditions
from lab.script.schema import When


def holds(when: Mapping[str, object], requests: Sequence[Conversation]) -> Iterator[bool]:
    typed = msgspec.convert(when, When)
    return (not isinstance(conditions.check(typed, each), str) for each in requests)


def distinguishing(
    own: Sequence[Conversation], others: Sequence[Conversation], traits: Traits
) -> Object | None:
    """The plainest `when` that holds for all of `own`, and for none of `others`."""
    shared: list[Object] = [{**when} for when in traits.of(own[0]) if all(holds(when, own))]
    for when in shared:
        if not any(holds(when, others)):
            return when
    for when in shared:
        like = [each for each, held in zip(others, holds(when, others), strict=True) if held]
        for second in shared:
            if not (second.keys() & when.keys() or any(holds(second, like))):
                return when | second
        for theirs in traits.of(like[0]):
            if all(holds(theirs, like)) and not any(holds(theirs, own)):
                return when | {"not": theirs}
    return None
