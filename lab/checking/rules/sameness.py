"""The rule for variations: a sound agent does just what it did in the reference run."""

import re
from collections.abc import Iterable, Iterator, Mapping

from lab.checking.conduct import Conduct, squeezed
from lab.checking.findings import Cause, Finding
from lab.checking.ledger import (
    Ledger,
)
from lab.checking.reference import ReferenceRun
from lab.checking.rules.rule import Rule, added_later, breach
from lab.errors import clip

OTHER_END = Cause("other_end", "ends otherwise")
OTHER_CALLS = Cause("other_calls", "runs other calls")
OTHER_RESULTS = Cause("other_results", "sends other results")
OTHER_REQUESTS = Cause("other_requests", "sends other requests")
LOST_ANSWER = Cause("lost_answer", "loses the answer")
OTHER_OUTPUT = Cause("other_output", "prints something else")
MAY_BE_CHANCE = (OTHER_CALLS, OTHER_RESULTS, OTHER_REQUESTS, OTHER_OUTPUT)
# An agent may put a label on what these add, or print each delta as it comes.
_CHANGE_THE_OUTPUT = re.compile(
    r"reasoning|text_\w+_call|citations|hosted_call|usage|ping|queued|one_delta|long_deltas"
)


def same_behaviour(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    if not (run.met_only(lambda each: each.family == "variations") and reference.conducts):
        return
    shapes = list(dict.fromkeys(name for each in run.requests for name in each.shapes))
    if run.exit.stopped and not run.is_runaway:
        return  # `no_hang` judges that
    if found := next(_differences(run, reference, " ".join(shapes)), None):
        cause, detail = found
        yield added_later(
            breach(cause, detail, subject=" with ".join(shapes)), cause == OTHER_OUTPUT
        )


def _differences(run: Ledger, reference: ReferenceRun, shapes: str) -> Iterator[tuple[Cause, str]]:
    every = [now := Conduct.of(run), *reference.conducts]
    first, usual = every[1], squeezed(reference.output)
    if now.code != first.code:
        yield OTHER_END, f"it {run.ending}"
    for tool in _unlike([each.effects for each in every]):
        yield OTHER_CALLS, f"{tool} did not run as it did in the reference run"
    for tool in _unlike([each.results for each in every]):
        yield OTHER_RESULTS, f"the model did not get the same results for {tool}"
    for step in _unlike([each.requests for each in every]):
        yield (
            OTHER_REQUESTS,
            f"it asked for {step or 'a turn that the script lacks'} more or less often",
        )
    printed = [text for text in first.answers if all(e.answers.get(text) for e in every[1:])]
    for text in (each for each in printed if not _holds_in_order(run.output, each.split())):
        yield LOST_ANSWER, f"it no longer printed {clip(text, 80)!r}"
    for text in (e for e in first.answers if e in run.output and e not in reference.output):
        if squeezed(text) in reference.output or not _holds_in_order(usual, squeezed(text)):
            yield LOST_ANSWER, f"it prints {clip(text, 80)!r} whole only in this form"
    is_steady = all((e.printed, e.answers) == (first.printed, first.answers) for e in every[2:])
    if is_steady and not _CHANGE_THE_OUTPUT.search(shapes):
        if any(now.answers.get(text, 0) > first.answers[text] for text in printed):
            yield OTHER_OUTPUT, "it printed the answer more often"
        if words := sorted(each for each in now.printed if each not in usual):
            yield OTHER_OUTPUT, f"it also printed {clip(' '.join(words), 80)!r}"


def _unlike(runs: list[Mapping[str, object]]) -> list[str]:
    """The keys on which the reference runs agree, and the first run does not."""
    now, first, *others = runs
    steady = (key for key in {**first, **now} if all(e.get(key) == first.get(key) for e in others))
    return [key for key in steady if now.get(key) != first.get(key)]


def _holds_in_order(output: str, pieces: Iterable[str]) -> bool:
    """An agent may print something between the blocks or deltas of a text."""
    rest = squeezed(output)
    for piece in pieces:
        _, found, rest = rest.partition(piece)
        if not found:
            return False
    return True


RULES = {
    "same_behaviour": Rule(
        same_behaviour,
        "A variation changes its exit code, calls, results or requests, or it loses the answer."
        " Other output is a warning.",
        "Real servers send this form too. Read it as you read the usual one.",
    )
}
