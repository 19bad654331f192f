"""Filling the gaps in X."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.dataset import Columns
from jaxsl.core.pytree import Pytree, static
from jaxsl.core.schema import Term
from jaxsl.features.base import Transform
from jaxsl.linalg.coded import CodedColumns
from jaxsl.linalg.order import median
from jaxsl.runtime.precision import inner, safe_divide

_STRATEGIES = ("median", "mean")


class Fill(Pytree):
    """A value for each numeric column, and a code for each factor."""

    row: Columns
    codes: tuple[Array, ...]


class Impute(Transform):
    """Fill each gap with a typical value of its column in the training rows.

    A number gets the weighted median or mean, and a factor its commonest level. It is the first
    step of a `Pipeline`, so in cross-validation each fold learns from its own training rows, and a
    formula sees the filled columns. Standard errors take the filled values for observed ones.

    Args:
        strategy: `"median"` or `"mean"`. A column with no value in training is filled with zero.
        indicators: Whether to add a column `missing(x)` of 0 and 1 for each column that has a gap
            in the table that is fitted, or for every column if X is traced.

    Examples:
        >>> import jaxsl as sl, numpy as np
        >>> model = sl.Pipeline([sl.features.Impute()], sl.LinearRegression())
        >>> result = sl.fit(model, [[1], [2], [np.nan], [9]], [1, 2, 2, 9])
        >>> sl.transform(result, [[np.nan], [5]]).tolist()
        [[2.0], [5.0]]
    """

    strategy: str = static(default="median")
    indicators: bool = static(default=False)

    def __post_init__(self) -> None:
        if self.strategy not in _STRATEGIES:
            raise ValueError(f"strategy must be one of {_STRATEGIES}, not {self.strategy!r}.")

    def learn(self, X: Columns, weights: Array, key: Array | None) -> Fill:
        def typical(column: tuple[Array, Array]) -> Array:
            values, origin = column
            own = jnp.where(jnp.isnan(values), 0, weights)
            low = lax.stop_gradient(values).min(where=own > 0, initial=jnp.inf)
            above = jnp.where(own > 0, values - low, 0)
            if self.strategy == "mean":
                return jnp.where(
                    own.any(), low + safe_divide(inner(own, above), own.sum()), -origin
                )
            return jnp.where(own.any(), low + median(above, own), -origin)

        numbers = X.numbers()
        values = lax.map(typical, (numbers.values.T, numbers.origin))
        factors = X.values.factors if isinstance(X, CodedColumns) else ()
        codes = (factor.totals(weights[:, None]).argmax().astype(jnp.int32) for factor in factors)
        return Fill(Columns(values, numbers.origin), tuple(codes))

    def apply(self, learned: Fill, X: Any) -> Columns:
        numbers = X.numbers()
        fill = learned.row.values + (learned.row.origin - numbers.origin)
        values = jnp.where(jnp.isnan(numbers.values), fill[None], numbers.values)
        if not isinstance(X, CodedColumns):
            return X.replace(values=values)
        factors = tuple(
            factor.replace(codes=jnp.where(factor.is_gap & ~factor.is_average, code, factor.codes))
            for factor, code in zip(X.values.factors, learned.codes, strict=True)
        )
        return X.replace(values=X.values.replace(filled=values, factors=factors))

    def padded_width(self, n_rows: int, n_columns: int) -> int:
        return n_columns

    def names(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        return inputs

    def terms(self, inputs: tuple[Term, ...]) -> tuple[Term, ...]:
        return inputs
