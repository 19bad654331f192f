"""A data frame once it has been read: its numbers, and a code for each row of each factor."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsl.core.pytree import Pytree, static
from jaxsl.core.schema import Schema, count_features, first_features
from jaxsl.runtime.limits import check_memory
from jaxsl.runtime.tracing import is_traced


class Table(Pytree):
    """It stands for the matrix of `schema`'s features, without writing out the indicators.

    Attributes:
        numbers: (rows, numeric sources), with NaN for a gap.
        codes: for each factor, positions in its levels, or one past the last for a gap.
        is_named: whether a formula is to read it, and so needs the names.
        shares: each factor's indicators, in place of its codes, if a row may mix levels.
        averages: for each factor, any indicators that its code two past the last stands for.
    """

    numbers: Any
    codes: tuple[Any, ...]
    schema: Schema = static()
    is_named: bool = static(default=False)
    shares: tuple[Any, ...] | None = None
    averages: tuple[Any, ...] | None = None

    @classmethod
    def of_encoded(cls, X: Any, schema: Schema, *, can_mix: bool = False) -> Self:
        """From the matrix that `written_out` gives, which may be traced."""
        if X.ndim != 2 or X.shape[1] != count_features(schema):
            raise ValueError(
                f"X must be a data frame or a dict with the columns "
                f"{[source.name for source in schema]}, not an array of shape {X.shape}."
            )
        numeric = []
        codes = []
        blocks = []
        is_mixed = is_traced(X)
        for source, start in zip(schema, first_features(schema), strict=True):
            if source.levels is None:
                numeric.append(start)
            else:
                positions = np.arange(1, source.width + 1, dtype=np.int32)
                block = X[:, start : start + source.width]
                is_level = ((block == 0) | (block == 1)).all(axis=1) & (block.sum(axis=1) <= 1)
                if not is_traced(X) and (bad := ~is_level & ~np.isnan(block).any(axis=1)).any():
                    is_mixed = True
                    if not can_mix:
                        raise ValueError(
                            f"This needs one level of {source.name!r} in each row, but row "
                            f"{bad.argmax()} of X has indicators {block[bad.argmax()]}."
                        )
                blocks.append(block)
                code = ((block == 1) * positions[None]).sum(axis=1, dtype=np.int32)
                codes.append(code * is_level + np.int32(source.width + 1) * ~is_level)
        shares = tuple(blocks) if can_mix and is_mixed and blocks else None
        return cls(X[:, np.array(numeric, int)], tuple(codes), schema, True, shares)

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def shape(self) -> tuple[int, int]:
        return self.numbers.shape[0], count_features(self.schema)

    @property
    def ndim(self) -> int:
        return 2

    @property
    def dtype(self) -> np.dtype:
        return self.numbers.dtype

    def columns(self) -> list[Any]:
        """The numbers or the codes of each source."""
        numbers = iter(self.numbers.T)
        codes = iter(self.codes)
        return [next(numbers if source.levels is None else codes) for source in self.schema]

    def with_columns(self, columns: list[Any]) -> Self:
        pairs = list(zip(self.schema, columns, strict=True))
        numbers = [column for source, column in pairs if source.levels is None]
        codes = tuple(column for source, column in pairs if source.levels is not None)
        backend = jnp if is_traced(numbers) else np
        stacked = backend.array(numbers, self.dtype).reshape(len(numbers), len(columns[0]))
        return self.replace(numbers=stacked.T, codes=codes)

    def take(self, rows: Any) -> Self:
        taken = jax.tree.map(lambda column: column[rows], self.replace(averages=None))
        return taken.replace(averages=self.averages)

    def written_out(self) -> Any:
        """The matrix itself. A factor's gap is NaN in all its indicators."""
        if not self.codes:
            return self.numbers
        if self.shape[1] > 2 * len(self.schema):
            remedy = "merge rare levels, or use a linear model, which needs no indicators"
            check_memory("X and its indicators would be {} numbers", self.shape, self.dtype, remedy)
        # A feature at a time, so that each is written in one run.
        features = np.zeros(self.shape[::-1], self.dtype)
        numeric = []
        sources = zip(self.schema, first_features(self.schema), self.columns(), strict=True)
        for source, start, column in sources:
            block = features[start : start + source.width]
            if source.levels is None:
                numeric.append(start)
                continue
            is_gap = column > source.width
            rows = np.flatnonzero((column > 0) & ~is_gap)
            block[column[rows] - 1, rows] = 1
            block[:, is_gap] = np.nan
        if is_traced(self.numbers):
            return self._with_averages(
                jnp.asarray(features.T).at[:, np.array(numeric)].set(self.numbers)
            )
        features[numeric] = self.numbers.T
        return self._with_averages(features.T)

    def _with_averages(self, matrix: Any) -> Any:
        if self.averages is None:
            return matrix
        backend = jnp if is_traced((matrix, self.averages)) else np
        blocks = backend.split(matrix, first_features(self.schema)[1:], axis=1)
        factors = (place for place, source in enumerate(self.schema) if source.levels is not None)
        for place, codes, average in zip(factors, self.codes, self.averages, strict=True):
            if average is not None:
                is_average = codes[:, None] == len(average) + 2
                blocks[place] = backend.where(
                    is_average, average[None].astype(blocks[place].dtype), blocks[place]
                )
        return backend.hstack(blocks)
