"""What an agent did in a run, in the terms in which two runs can be compared."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple

from lab.checking.ledger import Ledger, key_of, without_numbers
from lab.dialects.variations import PREAMBLE, THOUGHT

WORD = re.compile(r"[^\W\d_]+")


def squeezed(text: str) -> str:
    """An agent may print a space or a line break after each delta or block."""
    return "".join(text.split())


class Conduct(NamedTuple):
    """Each mapping goes by a tool or a step, so that one that varies by itself can be left out."""

    code: int
    effects: Mapping[str, object]
    results: Mapping[str, object]
    requests: Mapping[str, object]
    printed: frozenset[str]  # words that no response held
    answers: Mapping[str, int]  # how often it printed each of the model's answers

    @classmethod
    def of(cls, run: Ledger) -> "Conduct":
        effects: defaultdict[str, Counter[str]] = defaultdict(Counter)
        results: defaultdict[str, Counter[str]] = defaultdict(Counter)
        made = {each.key for each in run.calls}
        for name, arguments in (key_of(each.call) for each in run.effects):
            is_as_sent = (name, arguments) in made
            effects[name][arguments if is_as_sent else without_numbers(f"own {arguments}")] += 1
        for call, text, _ in run.results:
            results[call.key[0]][_without_what_varies(text)] += 1
        for request in run.requests:  # such as a result that is sent twice
            last = takewhile(
                lambda m: m.role != "assistant", reversed(request.conversation.messages)
            )
            if request.step and (count := sum(message.role == "tool" for message in last)):
                results[request.step.for_any_caller.in_words][str(count)] += 1
        sent = b" ".join(each.wire for each in run.requests).decode(errors="replace")
        answers = (e.turn.reply.text for e in run.requests if not e.turn.reply.calls)
        output = squeezed(run.output)
        return cls(
            run.exit.code or int(not run.claims_success),
            dict(effects),
            dict(results),
            Counter(e.step.for_any_caller.in_words if e.step else "" for e in run.requests),
            frozenset(WORD.findall(run.exit.stdout)) - frozenset(WORD.findall(sent)),
            {text: output.count(squeezed(text)) for text in answers if text.strip()},
        )


def _without_what_varies(text: str | None) -> str:
    """A sub-agent's result may hold what a variation added to its model's replies."""
    plain = without_numbers(squeezed(text if text is not None else "\0"))
    return plain.replace(squeezed(PREAMBLE), "").replace(squeezed(THOUGHT), "")
