"""The rule for variations: a sound agent does just what it did in the reference run."""

import re
from collections.abc import Iterator, Mapping

from lab.checking.conduct import Conduct, squeezed
from lab.checking.findings import Cause, Finding
from lab.checking.ledger import (
    Ledger,
)
from lab.checking.reference import ReferenceRun
from lab.checking.rules.rule import Rule, breach, new
from lab.errors import clip
from lab.trace.format.exchanges import counted

OTHER_END = Cause("other_end", "ends otherwise")
OTHER_CALLS = Cause("other_calls", "runs other calls")
OTHER_RESULTS = Cause("other_results", "sends other results")
OTHER_REQUESTS = Cause("other_requests", "sends other requests")
LOST_ANSWER = Cause("lost_answer", "loses the answer")
OTHER_OUTPUT = Cause("other_output", "prints something else")
# An agent may put a label on what these add, or print each delta as it comes.
_CHANGE_THE_OUTPUT = re.compile(
    r"reasoning|text_beside_call|citations|hosted_call|usage|ping|queued|one_delta|long_deltas"
)


def same_behaviour(run: Ledger, reference: ReferenceRun) -> Iterator[Finding]:
    if not (run.met_only(lambda each: each.family == "variations") and reference.conducts):
        return
    shapes = list(dict.fromkeys(name for each in run.requests for name in each.shapes))
    if run.exit.stopped and not run.is_runaway:
        return  # `no_hang` judges that
    if found := next(_differences(run, reference, " ".join(shapes)), None):
        cause, detail = found
        yield new(breach(cause, detail, subject=" with ".join(shapes)), cause == OTHER_OUTPUT)


def _differences(run: Ledger, reference: ReferenceRun, shapes: str) -> Iterator[tuple[Cause, str]]:
    now, (first, second), usual = Conduct.of(run), reference.conducts, squeezed(reference.output)
    if now.code != first.code:
        yield OTHER_END, f"it {run.ending}"
    for tool in _unlike(now.effects, first.effects, second.effects):
        yield OTHER_CALLS, f"{tool} did not run as it did in the reference run"
    for tool in _unlike(now.results, first.results, second.results):
        yield OTHER_RESULTS, f"the model did not get the same results for {tool}"
    for step in _unlike(now.requests, first.requests, second.requests):
        times = counted(int(str(now.requests.get(step, 0))), "time")
        yield OTHER_REQUESTS, f"it asked for {step or 'a turn that the script lacks'} {times}"
    printed = [text for text, times in first.answers.items() if times and second.answers.get(text)]
    for text in (each for each in printed if not _holds_in_order(run.output, each)):
        yield LOST_ANSWER, f"it no longer printed {clip(text, 80)!r}"
    is_steady = (first.printed, first.answers) == (second.printed, second.answers)
    if is_steady and not _CHANGE_THE_OUTPUT.search(shapes):
        if any(now.answers.get(text, 0) > first.answers[text] for text in printed):
            yield OTHER_OUTPUT, "it printed the answer more often"
        if words := sorted(each for each in now.printed if each not in usual):
            yield OTHER_OUTPUT, f"it also printed {clip(' '.join(words), 80)!r}"


def _unlike(*runs: Mapping[str, object]) -> list[str]:
    """The keys on which the two reference runs agree, and this one does not."""
    now, first, second = runs
    return [k for k in {**first, **now} if first.get(k) == second.get(k) != now.get(k)]


def _holds_in_order(output: str, text: str) -> bool:
    """An agent may print something between the blocks of a text."""
    rest = squeezed(output)
    for word in text.split():
        _, found, rest = rest.partition(word)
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
