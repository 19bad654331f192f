"""Rosenblatt's perceptron."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.dataset import Columns, Dataset, add_offset
from jaxsl.core.model import Model, Solution, Task
from jaxsl.core.padding import padded_size
from jaxsl.core.pytree import NON_NEGATIVE, POSITIVE, number, require_count, static
from jaxsl.core.status import Status, translated
from jaxsl.linalg.design import Design
from jaxsl.losses.hinge import Hinge, MulticlassHinge, leads
from jaxsl.models.linear import Linear, LinearParams
from jaxsl.runtime.batching import repeat_while, select
from jaxsl.runtime.precision import poison_unless
from jaxsl.solvers.implicit import without_derivatives
from jaxsl.solvers.linear.rows import weighted
from jaxsl.solvers.loop import Run, first_status, iterate

_RULES = ("batch", "row")
# The most times in a row that one heavy row is presented; beyond it, in larger portions.
_MAX_REPEATS = 64


class _Rows(NamedTuple):
    y: Array
    weight: Array
    offset: Array


class _Tally(NamedTuple):
    """Weighted means over the rows, at `x`."""

    x: Array
    loss: Array
    mistakes: Array
    gradient: Array


class Perceptron(Model):
    """Take fixed steps down `max(0, -margin)`, counting a margin of zero as a mistake.

    The margin is `y * score` for two classes, and for K the true class's lead over its best rival.
    The result has the weights that made the fewest mistakes, and `info.optimality` is their share
    of the rows. `info.status` is CONVERGED for no mistakes, STALLED for a change in the mean loss
    below `tol`, and MAX_ITER otherwise.

    Args:
        rule: "batch" steps along the mean gradient; "row" along each row's in turn, in an order
            that a `key` shuffles for each pass.
        max_iter: the most passes over the rows.
        history: whether to keep the weights after every pass in `info.history`.

    >>> import jaxsl as sl
    >>> X = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> sl.predict(sl.fit(sl.Perceptron(), X, [0, 0, 0, 1]), X).tolist()
    [0, 0, 0, 1]
    """

    _: KW_ONLY
    rule: str = static(default="batch")
    step_size: ArrayLike = number(POSITIVE, default=1.0)
    max_iter: int = static(default=1000)
    tol: ArrayLike = number(NON_NEGATIVE, default=0.0)
    fit_intercept: bool = static(default=True)
    history: bool = static(default=False)
    relative_work: ClassVar[int] = 100

    def __post_init__(self) -> None:
        require_count("max_iter", self.max_iter, least=0)
        if self.rule not in _RULES:
            raise ValueError(f"rule must be one of {_RULES}, not {self.rule!r}.")

    @property
    def task(self) -> Task:
        return Task.MULTICLASS

    def padded_shape(self, n_rows: int, n_columns: int, cost: int) -> tuple[int, int] | None:
        if self.rule == "row":
            return None  # More rows would be shuffled into another order.
        return padded_size(n_rows, n_columns * cost * self.relative_work), n_columns

    def init_params(self, data: Dataset, key: Array | None) -> LinearParams:
        return self._linear(data.n_classes).init_params(data, key)

    def apply(self, params: LinearParams, X: Columns) -> Array:
        return self._linear(2).apply(params, X)

    def objective(self, params: LinearParams, data: Dataset) -> Array:
        return self._linear(data.n_classes).objective(params, data)

    def fit(self, data: Dataset, init: Any, key: Array | None) -> Solution:
        model, data, init = without_derivatives((self, data, init), "a perceptron has no minimum")
        linear = model._linear(data.n_classes)
        params = linear.init_params(data, key) if init is None else linear.checked(init, data)
        run = model._train(data, poison_unless(data.valid, linear.stack(params)), key)
        best, info = run.memory[1], run.report()

        def unstack(x: Array) -> LinearParams:
            return linear.unstack(x, linear.score_shape(data))

        info = info.replace(history=translated(info.history, unstack))
        info = info.replace(objective=best.loss, optimality=best.mistakes)
        return Solution(unstack(best.x), info)

    def explain_stop(self, status: Status) -> str | None:
        cause = {Status.MAX_ITER: "its last pass", Status.STALLED: "its loss stopped changing"}
        return cause.get(status) and (
            f"the perceptron still makes mistakes after {cause[status]}, and keeps the weights "
            "that made the fewest. If the classes overlap, use LogisticRegression or a Hinge loss."
        )

    def _linear(self, n_classes: int | None) -> Linear:
        loss = Hinge(margin=0) if n_classes == 2 else MulticlassHinge(margin=0, worst_rival=True)
        return Linear(loss, fit_intercept=self.fit_intercept)

    def _train(self, data: Dataset, x: Array, key: Array | None) -> Run:
        """The run's memory is the latest tally and the best."""
        design = Design(data.X.values, -data.X.origin, intercept=self.fit_intercept)
        rows = _rows(data, x)

        def stand_at(run: Run, now: _Tally, best: _Tally, change: ArrayLike) -> Run:
            status = first_status(
                (~jnp.isfinite(now.loss) | ~jnp.isfinite(now.x).all(), Status.NONFINITE),
                (now.mistakes == 0, Status.CONVERGED),
                (jnp.abs(change) < self.tol, Status.STALLED),
            )
            best = select(now.mistakes < best.mistakes, now, best)
            return run.replace(x=now.x, value=now.loss, status=status, memory=(now, best))

        def advance(run: Run, active: Array) -> Run:
            last, best = run.memory
            if self.rule == "batch":
                x = last.x - self.step_size * last.gradient
            else:
                shuffle = None if key is None else jax.random.fold_in(key, run.n_iter)
                x = _row_by_row(design, rows, last.x, self.step_size, shuffle)
            now = _tally(design, rows, x)
            return stand_at(run, now, best, now.loss - last.loss)

        first = _tally(design, rows, x)
        run = Run.start(x, first.loss, self.max_iter, self.history)
        return iterate(advance, stand_at(run, first, first, jnp.inf), self.max_iter)


def _rows(data: Dataset, x: Array) -> _Rows:
    n_rows = len(data.y)
    zero = jnp.zeros((n_rows, *x.shape[1:]) if x.shape[1] > 1 else n_rows, x.dtype)
    weight = data.row_weights
    return _Rows(data.y, weight, add_offset(zero, data.offset).reshape(n_rows, -1))


def _judge(score: Array, y: Array) -> tuple[Array, Array, Array]:
    """One row's loss, whether it is a mistake, and its slope, which tied rivals share equally."""

    def shortfall(score: Array) -> Array:
        if len(score) == 1:
            return jnp.where(y == 1, -score[0], score[0])
        return -leads(score, y).min()

    behind, slope = jax.value_and_grad(shortfall)(score)
    return jnp.maximum(behind, 0), (behind >= 0).astype(score.dtype), slope * (behind >= 0)


def _tally(design: Design, rows: _Rows, x: Array) -> _Tally:
    def visit(block: Design, weight: Array, rows: _Rows) -> tuple[Array, Array, Array]:
        judged = jax.vmap(_judge)(block.matvec(x) + rows.offset, rows.y)
        loss, mistakes, slope = (weighted(weight, part) for part in judged)
        return loss.sum(), mistakes.sum(), block.rmatvec(slope)

    # Whole weights are summed exactly, so that rounding never breaks a tie in mistakes.
    totals = design.total(visit, rows.weight, rows)
    return _Tally(x, *(total / rows.weight.sum() for total in totals))


def _row_by_row(
    design: Design, rows: _Rows, x: Array, step_size: ArrayLike, key: Array | None
) -> Array:
    """One pass. A row of weight w is presented w times running."""

    def visit(x: Array, index: Array) -> tuple[Array, None]:
        row = design.take(index[None]).dense()[0]
        y, weight, offset = (array[index] for array in rows)
        portion = jnp.maximum(1, weight / _MAX_REPEATS)

        def slope_at(x: Array) -> Array:
            return _judge((row[:, None] * x).sum(axis=0) + offset, y)[2]

        def correct(state: tuple[Array, Array]) -> tuple[Array, Array]:
            x, left = state
            slope = slope_at(x)
            x -= step_size * jnp.minimum(portion, left) * jnp.outer(row, slope)
            return x, jnp.where(slope.any(), left - portion, 0)

        return repeat_while(lambda state: state[1] > 0, correct, (x, weight))[0], None

    n_rows = design.n_rows
    order = jnp.arange(n_rows) if key is None else jax.random.permutation(key, n_rows)
    return lax.scan(visit, x, order)[0]
