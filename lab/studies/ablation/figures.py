"""A study's outcomes as tables."""

import random
from collections.abc import Callable, Sequence
from decimal import Decimal
from statistics import fmean

from lab.plumbing.jsontext import Object, as_list
from lab.report.table import Column, Table
from lab.studies.ablation.study import Arm, Study, component_of
from lab.studies.ablation.trial import Outcome

_RESAMPLES = 2000

# For each: its heading, how one trial scores, and how a difference is shown.
_MEASURES: dict[str, tuple[str, Callable[[Outcome], float], str]] = {
    "accepted": ("accepted", lambda o: o.accepted, "{:+.0%}"),
    "escaped_defects": ("escaped defects", lambda o: o.accepted and not o.correct, "{:+.0%}"),
    "repeated_actions": ("repeated actions", lambda o: o.repeated, "{:+.1f}"),
    "tokens": ("tokens", lambda o: o.tokens, "{:+,.0f}"),
}


def tables(study: Study, outcomes: Sequence[Outcome]) -> list[Table]:
    by_arm = {name: [each for each in outcomes if each.arm == name] for name in study.arms}
    # An arm that exists only to be one half of a pair is shown with its pair.
    lesser = {a.name for a, b in study.pairs if len(study.arms) > 2 and a.name != b.name}
    lesser -= {b.name for _, b in study.pairs}
    totals = [
        Column("case", "arm"),
        Column("accepted", "accepted"),
        Column("escaped_defects", "escaped"),
        Column("repeated_actions", "repeats"),
        Column("tokens", "tokens"),
        Column(
            "cost_usd",
            "cost, a guess" if any(each.guessed for each in outcomes) else "cost",
            "${:.2f}" if len(outcomes) > 100 else "",
        ),
        Column("wall_seconds", "wall", "{:5.1f} s"),
    ]
    form = study.form
    made = [
        Table(
            "matrix",
            f"{len(form.tasks)} tasks, {form.trials} trials each",
            totals,
            [_totals(name, by_arm[name]) for name in study.arms if name not in lesser],
            "Totals. An escaped defect is accepted work that the grader fails. A repeat is a call "
            "that the model had already made.",
        ),
        Table(
            "without",
            "the arms that lack one component",
            totals,
            [_totals(name, by_arm[name]) for name in study.arms if name in lesser],
            "The same tasks, seeds and limits.",
        ),
        Table(
            "pairs",
            "what adding one component changes, per trial",
            [Column("case", "component"), *(_shown(key) for key in _MEASURES)],
            [_paired(pair, by_arm, form.seed) for pair in study.pairs],
            "The mean paired difference, and under it a 95% interval from resampling the tasks. An "
            "interval that reaches 0 does not show an effect.",
        ),
    ]
    return [table for table in made if table.rows]


def _totals(name: str, outcomes: Sequence[Outcome]) -> Object:
    counts = {key: sum(map(score, outcomes)) for key, (_, score, _) in _MEASURES.items()}
    cost = sum((each.cost for each in outcomes), Decimal(0))
    wall = sum(each.seconds for each in outcomes)
    return {"case": name, "trials": len(outcomes), **counts, "cost_usd": cost, "wall_seconds": wall}


def _paired(pair: tuple[Arm, Arm], by_arm: dict[str, list[Outcome]], seed: int) -> Object:
    without, having = (by_arm[arm.name] for arm in pair)
    row: Object = {"case": component_of(pair), "without": pair[0].name, "with": pair[1].name}
    for key, (_, score, _) in _MEASURES.items():
        by_task: dict[str, list[float]] = {}
        for a, b in zip(without, having, strict=True):
            by_task.setdefault(a.task, []).append(score(b) - score(a))
        means = [fmean(differences) for differences in by_task.values()]
        row[key] = round(fmean(means), 6)
        row[f"{key}_interval"] = interval(means, seed)
    extra_cost = sum((b.cost - a.cost for a, b in zip(without, having, strict=True)), Decimal(0))
    row["cost_usd"] = extra_cost / len(having)
    return row


def interval(task_means: Sequence[float], seed: int) -> list[float] | None:
    """A 95% interval. It resamples the tasks, since the trials of one are not independent."""
    if len(task_means) < 2:
        return None
    rng = random.Random(seed)
    means = sorted(fmean(rng.choices(task_means, k=len(task_means))) for _ in range(_RESAMPLES))
    tail = _RESAMPLES // 40
    return [round(means[tail], 6), round(means[-1 - tail], 6)]


def _shown(key: str) -> Column:
    heading, _, template = _MEASURES[key]

    def cell(row: Object) -> str:
        bounds = "..".join(template.format(each) for each in as_list(row[f"{key}_interval"]))
        return f"{template.format(row[key])}\n{bounds or 'one task'}"

    return Column(key, heading.replace(" ", "\n"), cell)


def failures(outcomes: Sequence[Outcome]) -> list[Object]:
    return [
        {"arm": o.arm, "task": o.task, "trial": o.number, "reason": o.reason, "trace": o.trace}
        for o in outcomes
        if not o.succeeded
    ]


def describe_failures(outcomes: Sequence[Outcome]) -> str:
    failed = [each for each in outcomes if not each.succeeded]
    lines = [
        f"{o.arm}, {o.task}, trial {o.number}: {o.reason}\n  {o.trace or 'no trace was written'}"
        for o in failed
    ]
    return "\n".join([*lines, f"{len(failed)} of {len(outcomes)} trials failed."])
