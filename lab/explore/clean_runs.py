"""Takes what is expected of an agent from two runs with no fault."""

from collections import Counter, defaultdict

from lab.errors import LabError, clip_start
from lab.explore.model import Clean
from lab.observe import rules
from lab.observe.observation import Asked, CallKey, Observation, key_of
from lab.observe.rules import Expected
from lab.provider.scope import NO_REQUEST


class CannotExplore(LabError):
    """The agent's happy path does not work, or a case no longer fits it."""


def check_passed(seen: Observation, which: str, hint: str = "") -> None:
    refusal = next((step.refusal for step in seen.asked if step.refusal), "")
    output = seen.output
    if not seen.asked:
        cause = f"{NO_REQUEST}, and it {seen.ending}. {hint}".strip()
    elif refusal:
        cause = f"it sent a request that the real API refuses: {refusal}"
    elif seen.errors or not seen.claims_success:
        cause = "\n".join(seen.errors) or f"it {seen.ending}"
    elif seen.check and (breaches := rules.judge(seen, Expected(), "check")):
        cause, output = breaches[0].detail, f"{seen.check.stdout}{seen.check.stderr}".strip()
    else:
        return
    printed = f"\nIt printed:\n{clip_start(output, 2000)}" if output else ""
    raise CannotExplore(f"the {which} run with no fault failed: {cause}{printed}")


def learn(first: Observation, second: Observation) -> Clean:
    once, twice = (
        Counter(step.place for step in run.steps if step.place) for run in (first, second)
    )
    for place in (once - twice) + (twice - once):
        raise CannotExplore(
            f"two runs with no fault took different steps: {place} came {once[place]} and then "
            f"{twice[place]} times. Each run must start from the same state."
        )
    results: defaultdict[CallKey, set[str]] = defaultdict(set)
    for answer in (*first.answers, *second.answers):
        if answer.result is not None and not answer.was_broken:
            results[key_of(answer.call)].add(answer.result)
    whole = [step for step in first.asked if step.is_whole]
    arrivals: dict[str, int | None] = {}
    for step in whole:  # a body that got several replies has to go on being counted
        arrivals[step.digest] = (
            step.turn if arrivals.get(step.digest, step.turn) == step.turn else None
        )
    expected = Expected(
        {key: frozenset(texts) for key, texts in results.items()},
        effects=Counter(each.name for each in first.effects),
        calls=Counter(call.name for step in whole for call in step.reply.calls),
        last=_last_of_main(whole),
        replies={
            place: tuple(c for s in whole if s.place == place for c in s.reply.calls)
            for place in once
            if "#" not in place
        },
        steps=len(first.steps),
        writes=Counter(each.key for each in first.effects),
    )
    return Clean(expected, {(step.branch, step.turn): step.reply for step in whole}, arrivals)


def _last_of_main(steps: list[Asked]) -> Asked | None:
    """The main conversation is the script's `turns`, or else the one branch that is longest."""
    lengths = Counter(
        branch for branch, _ in {(s.branch, s.turn) for s in steps if s.answers or not s.turn}
    )
    longest = [branch for branch in lengths if lengths[branch] == max(lengths.values())]
    main = 0 if 0 in lengths else longest[0] if len(longest) == 1 else None
    return max(
        (step for step in steps if step.branch == main), key=lambda step: step.turn, default=None
    )
