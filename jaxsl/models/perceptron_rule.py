"""The perceptron's rule (Rosenblatt, Psychological Review 65, 1958).

    for each row that is a mistake:  x <- x + step * y * row

The best weights so far are kept, as in Gallant's pocket algorithm (1990).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.linalg.design import Design
from jaxsl.losses.hinge import leads
from jaxsl.runtime.batching import repeat_while
from jaxsl.solvers.linear.rows import weighted

# The most times in a row that one heavy row is presented; beyond it, in larger portions.
_MAX_REPEATS = 64


class Rows(NamedTuple):
    y: Array
    weight: Array
    offset: Array


class Tally(NamedTuple):
    """Weighted means over the rows, at `x`."""

    x: Array
    loss: Array
    mistakes: Array
    gradient: Array


class _Repeats(NamedTuple):
    x: Array
    weight_left: Array


def batch_pass(last: Tally, step_size: ArrayLike) -> Array:
    """The rule, averaged over all the rows at once."""
    return last.x - step_size * last.gradient


def row_pass(
    design: Design, rows: Rows, x: Array, step_size: ArrayLike, key: Array | None
) -> Array:
    """One pass. A row of weight w is presented w times running."""

    def visit(x: Array, index: Array) -> tuple[Array, None]:
        row = design.take(index[None]).dense()[0]
        y, weight, offset = (array[index] for array in rows)
        portion = jnp.maximum(1, weight / _MAX_REPEATS)

        def slope_at(x: Array) -> Array:
            return _judge((row[:, None] * x).sum(axis=0) + offset, y)[2]

        def correct(state: _Repeats) -> _Repeats:
            x, left = state
            slope = slope_at(x)
            # A mistake's slope is -y.
            x -= step_size * jnp.minimum(portion, left) * jnp.outer(row, slope)
            return _Repeats(x, jnp.where(slope.any(), left - portion, 0))

        end = repeat_while(lambda state: state.weight_left > 0, correct, _Repeats(x, weight))
        return end.x, None

    n_rows = design.n_rows
    order = jnp.arange(n_rows) if key is None else jax.random.permutation(key, n_rows)
    return lax.scan(visit, x, order)[0]


def tally(design: Design, rows: Rows, x: Array) -> Tally:
    def visit(block: Design, weight: Array, rows: Rows) -> tuple[Array, Array, Array]:
        judged = jax.vmap(_judge)(block.matvec(x) + rows.offset, rows.y)
        loss, mistakes, slope = (weighted(weight, part) for part in judged)
        return loss.sum(), mistakes.sum(), block.rmatvec(slope)

    # Whole weights are summed exactly, so that rounding never breaks a tie in mistakes.
    totals = design.total(visit, rows.weight, rows)
    return Tally(x, *(total / rows.weight.sum() for total in totals))


def _judge(score: Array, y: Array) -> tuple[Array, Array, Array]:
    """One row's loss, whether it is a mistake, and its slope, which tied rivals share equally."""

    def shortfall(score: Array) -> Array:
        if len(score) == 1:
            return jnp.where(y == 1, -score[0], score[0])
        return -leads(score, y).min()

    behind, slope = jax.value_and_grad(shortfall)(score)
    return jnp.maximum(behind, 0), (behind >= 0).astype(score.dtype), slope * (behind >= 0)
