"""The perceptron as a model. `perceptron_rule.py` has its rule."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.dataset import Columns, Dataset, add_offset
from jaxsl.core.model import Model, Solution, Task
from jaxsl.core.pytree import NON_NEGATIVE, POSITIVE, number, require_count, static
from jaxsl.core.status import Status, first_status, translated
from jaxsl.linalg.design import Design
from jaxsl.losses.hinge import Hinge, MulticlassHinge
from jaxsl.models.linear import Linear, LinearParams
from jaxsl.models.perceptron_rule import Rows, Tally, batch_pass, row_pass, tally
from jaxsl.runtime.batching import select
from jaxsl.runtime.precision import nan_unless
from jaxsl.runtime.sizes import padded_size
from jaxsl.solvers.base import Run, iterate
from jaxsl.solvers.implicit import without_derivatives

_RULES = ("batch", "row")


class _Pocket(NamedTuple):
    latest: Tally
    best: Tally


class Perceptron(Model):
    """The perceptron: a linear classifier that takes a fixed step for each mistake.

    The steps go down `max(0, -margin)`, and a margin of zero counts as a mistake. The margin is
    `y * score` for two classes, with y of -1 or +1, and for K the true class's lead over its best
    rival. There are no probabilities, and the fit cannot be differentiated.

    `sl.fit` gives a `LinearParams` in `params`: `coef`, (d,) for two classes and (d, K) for more,
    and `intercept`. They are the weights that made the fewest mistakes, and `info.optimality` is
    the share of the rows that they get wrong. `info.status` is `CONVERGED` for no mistakes,
    `STALLED` for a change in the mean loss below `tol`, and `MAX_ITER` otherwise.

    Args:
        rule: "batch" steps along the mean gradient; "row" along each row's in turn, in an order
            that a `key` given to `fit` shuffles for each pass.
        step_size: what the gradient is multiplied by.
        max_iter: the most passes over the rows.
        tol: stop once a pass changes the mean loss by less than this. With 0, none does.
        fit_intercept: if False, the intercept is zero.
        history: whether to keep the weights after every pass in `info.history`.

    Examples:
        Learning the logical "and":

        >>> import jaxsl as sl
        >>> X = [[0, 0], [0, 1], [1, 0], [1, 1]]
        >>> result = sl.fit(sl.Perceptron(), X, [0, 0, 0, 1])
        >>> sl.predict(result, X).tolist(), float(result.info.optimality)
        ([0, 0, 0, 1], 0.0)

    References:
        Rosenblatt (1958), "The perceptron: a probabilistic model for information storage and
        organization in the brain", *Psychological Review*.

        Gallant (1990), "Perceptron-based learning algorithms", *IEEE Transactions on Neural
        Networks*.
    """

    _: KW_ONLY
    rule: str = static(default="batch")
    step_size: ArrayLike = number(POSITIVE, default=1.0)
    max_iter: int = static(default=10_000)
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

    def padded_rows(self, n_rows: int, n_columns: int, cost: int) -> int | None:
        if self.rule == "row":
            return None  # More rows would be shuffled into another order.
        return padded_size(n_rows, n_columns * cost * self.relative_work)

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
        run = model._train(data, nan_unless(data.valid, linear.stack(params)), key)
        best = run.state.best
        info = run.report()

        def unstack(x: Array) -> LinearParams:
            return linear.unstack(x, linear.score_shape(data))

        info = info.replace(history=translated(info.history, unstack))
        info = info.replace(objective=best.loss, optimality=best.mistakes)
        return Solution(unstack(best.x), info)

    def explain_stop(self, status: Status) -> str | None:
        cause = {Status.MAX_ITER: "its last pass", Status.STALLED: "its loss stopped changing"}
        return cause.get(status) and (
            f"the perceptron still makes mistakes after {cause[status]}, and keeps the weights "
            "that made the fewest. A narrow margin needs more passes, or standardised columns. If "
            "the classes overlap, use LogisticRegression or a Hinge loss."
        )

    def _linear(self, n_classes: int | None) -> Linear:
        loss = Hinge(margin=0) if n_classes == 2 else MulticlassHinge(margin=0, worst_rival=True)
        return Linear(loss, fit_intercept=self.fit_intercept)

    def _train(self, data: Dataset, x: Array, key: Array | None) -> Run:
        design = Design(data.X.values, -data.X.origin, intercept=self.fit_intercept)
        rows = _rows(data, x)

        def stand_at(run: Run, now: Tally, best: Tally, change: ArrayLike) -> Run:
            status = first_status(
                (~jnp.isfinite(now.loss) | ~jnp.isfinite(now.x).all(), Status.NONFINITE),
                (now.mistakes == 0, Status.CONVERGED),
                (jnp.abs(change) < self.tol, Status.STALLED),
            )
            best = select(now.mistakes < best.mistakes, now, best)
            return run.replace(x=now.x, value=now.loss, status=status, state=_Pocket(now, best))

        def advance(run: Run, active: Array) -> Run:
            last, best = run.state
            if self.rule == "batch":
                x = batch_pass(last, self.step_size)
            else:
                shuffle = None if key is None else jax.random.fold_in(key, run.n_iter)
                x = row_pass(design, rows, last.x, self.step_size, shuffle)
            now = tally(design, rows, x)
            return stand_at(run, now, best, now.loss - last.loss)

        first = tally(design, rows, x)
        run = Run.start(x, first.loss, self.max_iter, self.history)
        return iterate(advance, stand_at(run, first, first, jnp.inf), self.max_iter)


def _rows(data: Dataset, x: Array) -> Rows:
    n_rows = len(data.y)
    zero = jnp.zeros((n_rows, *x.shape[1:]) if x.shape[1] > 1 else n_rows, x.dtype)
    weight = data.row_weights
    return Rows(data.y, weight, add_offset(zero, data.offset).reshape(n_rows, -1))
