"""The columns that are made of others while a frame is read."""

from typing import Any, NamedTuple

import numpy as np

from jaxsl.inputs.headers import select
from jaxsl.inputs.levels import listed, spelling
from jaxsl.inputs.series import Coded, Column, as_coded, brief
from jaxsl.inputs.vectors import numbers_in


class Reader(NamedTuple):
    """What an expression asks of the columns. In rows to be fitted, a level must occur."""

    columns: dict[str, Column]
    is_new: bool

    def numbers(self, name: str) -> Any:
        column = select(self.columns, [name])[name]
        return numbers_in(column, column.read())

    def equals(self, name: str, level: str) -> np.ndarray:
        column = select(self.columns, [name])[name]
        coded = as_coded(column.read(as_levels=True))
        levels = [spelling(value) for value in coded.values]
        if self.is_new and spelling(level) not in levels:
            raise ValueError(
                f"{column.title} has no level {brief(level)}; it has {listed(levels)}."
            )
        return coded.spread(
            [float(own == spelling(level)) if own else np.nan for own in levels], np.nan
        )


def with_derived(columns: dict[str, Column], formula: Any, is_new: bool) -> dict[str, Column]:
    """With a column for each of the formula's comparisons and cuts."""
    derived = formula.derived(Reader(columns, is_new)) if formula else {}
    return columns | {
        name: Column(
            brief(name),
            None,  # type: ignore[arg-type]
            Coded(cells[0], cells[1], True) if isinstance(cells, tuple) else cells,
        )
        for name, cells in derived.items()
    }
