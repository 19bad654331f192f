"""Finding gaps and unseen levels, and refusing them all in one message."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsl.core.schema import Schema, Source
from jaxsl.inputs.levels import UNSEEN, UnseenLevelError, listed, unseen_level
from jaxsl.inputs.series import Column, as_coded, brief
from jaxsl.runtime.tracing import is_traced

UNSEEN_CHOICES = (None, "nan", "average")
_FOR_GAPS = (
    'Or fit with missing="drop" to delete such rows, or with features.Impute() first in a Pipeline '
    "to fill them. A row with a sample_weight of 0 may have gaps."
)
_FOR_UNSEEN = 'To predict all the same, pass unseen="average" or unseen="nan".'


def gaps_in(source: Source, vector: Any) -> Any:
    if source.levels is None:
        return (jnp if is_traced(vector) else np).isnan(vector)
    return vector == -1


def indicators_for(schema: Schema, vectors: list[Any], live: np.ndarray) -> Schema:
    """A source for each column that has a gap on the `live` rows, or may have."""
    names = dict.fromkeys(
        source.name
        for source, vector in zip(schema, vectors, strict=True)
        if is_traced(vector) or (gaps_in(source, vector) & live).any()
    )
    return tuple(Source(f"missing({name})", None, "gap", (name,)) for name in names)


def refuse_faults(
    columns: dict[str, Column],
    gaps: dict[str, np.ndarray],
    unseen: Iterable[tuple[Source, np.ndarray]],
    required: np.ndarray,
) -> None:
    """Raise if any `required` row has one of these gaps, or an unseen level in these positions."""
    spoiled = [name for name, gap in gaps.items() if (gap & required).any()]
    rows = {source: (positions == UNSEEN) & required for source, positions in unseen}
    strange = [source for source, bad in rows.items() if bad.any()]
    if strange:
        source, *others = strange
        column = columns[source.name]
        coded = as_coded(column.read(as_levels=True))
        row = int(rows[source].argmax())
        words = [unseen_level(column, coded.values[coded.codes[row]], row, source.levels or ())]
        if others:
            words.append(f"There are unseen levels in {_every(each.name for each in others)} too.")
        words.append(_FOR_UNSEEN)
        if spoiled:
            words += [f"There are gaps in {_every(spoiled)}: fill them in.", _FOR_GAPS]
        raise UnseenLevelError(" ".join(words))
    if spoiled:
        raise ValueError(_about_gaps(columns[spoiled[0]], spoiled, gaps, required))


def _about_gaps(
    column: Column, spoiled: list[str], gaps: dict[str, np.ndarray], required: np.ndarray
) -> str:
    name, *others = spoiled
    bad = gaps[name] & required
    row = int(bad.argmax())
    if len(gaps) > 1 and all(gap[row] for gap in gaps.values()):
        return (
            f"X's {column.row(row)} is empty: {brief(name)} and every other column are missing. "
            f'Drop such rows from the table, as pandas\' dropna(how="all") does. {_FOR_GAPS}'
        )
    if len(bad) > 1 and gaps[name].all():
        advice = "The whole column is empty: fill it in, or fit without it."
    else:
        advice = f"Fill it in or drop the row; that column has {bad.sum():,} missing."
    if name.startswith("cut("):
        advice += " A value outside the breaks counts as missing."
    if others:
        advice += f" There are gaps in {_every(others)} too."
    place = f"row {row}, column {brief(name)}{column.index_note(row)}"
    return f"X has a missing value in {place}. {advice} {_FOR_GAPS}"


def _every(names: Iterable[str]) -> str:
    return listed(names, most=100)
