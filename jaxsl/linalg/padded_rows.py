"""The rows, or the columns, of a sparse matrix, laid out so that a product is a gather.

A scatter is slow, and adds up a long column one rounding after another.
"""

import functools
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import Pytree, static

# The most strips that are summed in a row; a longer line is summed in runs of this many.
RUN = 256

# A function of each entry, which must keep zero at zero.
Entrywise = Callable[[Array], Array]


class PaddedRows(Pytree):
    """Each line's entries, cut into strips of one width and padded with zeros.

    Attributes:
        values, places: (strips, width). A place is an entry's position along its line.
        line: (strips,), ascending.
        first: each line's first strip, and then the end of the last.
        run_lines: the line of each run, where strip `i` is in run `line[i] + i // RUN`; None if
            no line is long.
        most_strips: a bound on the strips of one line.
    """

    values: Array
    places: Array
    line: Array
    first: Array
    run_lines: Array | None
    most_strips: int = static()

    needs_newer_generator: ClassVar[bool] = True
    # A step takes tens of products, where the estimate of a program's work assumes a few.
    relative_work: ClassVar[int] = 4

    def __len__(self) -> int:
        return len(self.first) - 1

    def without(self, lines: Array) -> Self:
        """With zeros on the flagged lines."""
        return self.replace(values=jnp.where(lines[self.line, None], 0, self.values))

    def times(self, x: Array, entrywise: Entrywise = jnp.positive) -> Array:
        """(places, K) to (lines, K)."""
        sums = self._fold(x, entrywise, jnp.add)
        if self.run_lines is None:
            return _sum_sorted(sums, self.line, len(self))
        runs = self.line + jnp.arange(len(sums), dtype=jnp.int32) // RUN
        return _sum_sorted(_sum_sorted(sums, runs, len(self.run_lines)), self.run_lines, len(self))

    def largest(self, x: Array) -> Array:
        """Each line's largest `|entry| * x`: (places,) to (lines,)."""
        strips = self._fold(x[:, None], jnp.abs, jnp.maximum)[:, 0]
        return jnp.zeros(len(self), x.dtype).at[self.line].max(strips, indices_are_sorted=True)

    def two_largest(self, x: Array) -> Array:
        """Each line's largest two of `|entry| * x`: (places,) to (lines, 2)."""
        entries = jnp.abs(self.values) * x[self.places]

        def along_lines(by_strip: Array) -> Array:
            return jnp.zeros(len(self), x.dtype).at[self.line].max(by_strip)

        first = along_lines(entries.max(axis=1))
        is_first = entries == first[self.line, None]
        is_tied = _sum_sorted(is_first.sum(axis=1), self.line, len(self)) > 1
        second = along_lines(jnp.where(is_first, 0, entries).max(axis=1))
        return jnp.stack([first, jnp.where(is_tied, first, second)], axis=1)

    def written_out(self, lines: Array, length: int) -> Array:
        """A few lines as a dense matrix."""
        strips = self.first[lines, None] + jnp.arange(self.most_strips, dtype=jnp.int32)[None]
        is_own = strips < self.first[lines + 1, None]
        values = jnp.where(is_own[..., None], self.values[strips], 0)
        rows = jnp.arange(len(lines), dtype=jnp.int32)[:, None, None]
        blank = jnp.zeros((len(lines), length), values.dtype)
        return blank.at[rows, self.places[strips]].add(values) if length else blank

    def _fold(self, x: Array, entrywise: Entrywise, combine: Callable[..., Array]) -> Array:
        """Unrolled, the gathers fuse into one kernel; a reduction would write them all out."""
        if not len(x):
            return jnp.zeros((len(self.values), x.shape[1]), x.dtype)
        # XLA would compute x anew in every gather. Before jax 0.12 a scatter stops that on a CPU,
        # and an optimisation barrier does not.
        x = x.at[self.places[0]].add(0)
        products = (
            entrywise(self.values[:, k, None]) * _gather(x, self.places[:, k, None])
            for k in range(self.values.shape[1])
        )
        return functools.reduce(combine, products)


def _gather(x: Array, places: Array) -> Array:
    """`x[places[:, 0]]`, without the checks for negative and stray indices."""
    axes = lax.GatherDimensionNumbers((1,), (0,), (0,))
    return lax.gather(x, places, axes, (1, x.shape[1]), mode="promise_in_bounds")


def _sum_sorted(values: Array, groups: Array, count: int) -> Array:
    return jax.ops.segment_sum(values, groups, count, indices_are_sorted=True)
