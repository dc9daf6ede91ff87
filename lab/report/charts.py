"""The geometry of a small chart. The template draws it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

Point = tuple[float, float]

_RIGHT, _TOP, _BOTTOM = 408, 10, 160
_DIGIT_WIDTH, _GAP = 8, 12
_MOST_DOTS = 30


@dataclass(frozen=True)
class Chart:
    title: str
    x_name: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    line: str
    dots: list[tuple[float, float, str]]
    bars: list[tuple[float, float, str]]
    bar_width: float
    left: int
    right: int = _RIGHT
    bottom: int = _BOTTOM


def _step(span: float) -> float:
    """A round step that divides the span into about four."""
    unit = 10.0 ** math.floor(math.log10(span / 4))
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 4 >= span)


def chart(
    title: str,
    x_name: str,
    points: Sequence[Point],
    y_format: str,
    *,
    bars: bool = False,
    curve: Sequence[Point] = (),
) -> Chart:
    last = max((x for x, _ in points), default=0)
    highest = max((y for _, y in points), default=0) or 4
    y_step, x_step = _step(highest), max(1, round(_step(last or 1)))
    rungs = math.ceil(highest / y_step)

    def label(y: float) -> str:
        return y_format.format(Decimal(f"{y:.12g}"))  # a small float is written as 2e-05

    labels = [label(i * y_step) for i in range(rungs + 1)]
    left = round(max(map(len, labels)) * _DIGIT_WIDTH) + _GAP
    slot = (_RIGHT - left) / (last + 1)

    def at(x: float, y: float) -> Point:
        height = y / (rungs * y_step) * (_BOTTOM - _TOP)
        return round(left + (x + 0.5) * slot, 1), round(_BOTTOM - height, 1)

    marks = [(*at(x, y), f"{x_name} {x:g}: {label(y)}") for x, y in points]
    return Chart(
        title,
        x_name,
        [(at(x, 0)[0], str(x)) for x in range(0, int(last) + 1, x_step)],
        [(at(0, i * y_step)[1], text) for i, text in enumerate(labels)],
        "" if bars else " ".join("{},{}".format(*at(x, y)) for x, y in curve or points),
        [] if bars or len(marks) > _MOST_DOTS else marks,
        marks if bars else [],
        round(slot if slot < 3 else min(slot * 0.7, 48), 2),
        left,
    )
