"""A table of measurements, before it is shown as text, JSON or a page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from lab.billing.prices import dollars
from lab.plumbing.jsontext import Object
from lab.report.charts import Chart


class Column(NamedTuple):
    key: str
    heading: str
    template: str | Callable[[Object], str] = ""


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    columns: Sequence[Column]
    rows: list[Object]
    shows: str  # the line under it
    chart: Chart | None = None

    def cells(self) -> list[list[str]]:
        return [[_cell(column, row) for column in self.columns] for row in self.rows]

    def is_numeric(self, column: Column) -> bool:
        values = (row.get(column.key) for row in self.rows)
        return all(value is None or type(value) in (int, float, Decimal) for value in values)


def _cell(column: Column, row: Object) -> str:
    value = row.get(column.key)
    if callable(column.template):
        return column.template(row)
    if value is None:
        return "-"
    if column.template:
        return column.template.format(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Decimal):
        return dollars(value)
    return f"{value:,}" if isinstance(value, int) else str(value)
