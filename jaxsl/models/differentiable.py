"""Any differentiable function of any pytree, under any loss."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxsl.core.dataset import Columns, Dataset, add_offset, replace_rows
from jaxsl.core.model import Solution, Task
from jaxsl.core.modules import ravel_trained, trained, unwrapped, with_trained, wrapped
from jaxsl.core.pytree import NON_NEGATIVE, number, static
from jaxsl.linalg.design import Design
from jaxsl.losses.base import Loss, unusable_rows
from jaxsl.losses.unknowns import require_known
from jaxsl.models.epochs import fit_in_epochs
from jaxsl.models.loss_based import LossBased, missing_class_hint
from jaxsl.models.view import Change, View, Viewable
from jaxsl.penalties.separable import Ridge
from jaxsl.runtime.limits import check_matrix_memory, check_row_memory
from jaxsl.runtime.precision import inner, nan_unless
from jaxsl.runtime.zeros import reached
from jaxsl.solvers.auto import Auto
from jaxsl.solvers.base import Solver
from jaxsl.solvers.dispatch import guard_kinks, minimize_tree, require_served
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.linear.rows import RowLoss


class Differentiable(LossBased, Viewable):
    r"""Any differentiable function of any parameters, such as a small network, under any loss.

    With weights w and the function f, the fit finds a local minimum over the parameters θ of

    $$
    \frac{\sum_i w_i \, \mathrm{loss}(f(\theta, x_i), y_i)}{\sum_i w_i}
    + \frac{l_2}{2} \sum_j \theta_j^2
    $$

    `sl.fit` gives θ in `params`, with the structure of `init`, or of what `init` returns.

    Args:
        apply: `apply(params, X)` gives scores, (n,) or (n, K). X may have any number of axes.
        init: the first parameters, as any pytree, or `init(key, X)`, which makes them from the
            `key=` of `fit`. Of an equinox or flax module the float arrays are trained, and the rest
            is held fixed.
        loss: one of `jaxsl.losses`, or a plain function `loss(score, y)` of one row.
        l2: one number, a penalty on everything that is trained, biases too; or a pytree like the
            parameters, with a number for each part. What `apply` stops the gradient of is spared.
        solver: one of `jaxsl.solvers`; None is `Auto()`. A loss with kinks needs `Optax` or
            `GradientDescent`.
        integers: whether `apply` and `init` get X as int32, as an embedding needs, and not floats.

    Examples:
        A quantity that halves at each step:

        >>> import jaxsl as sl
        >>> def decay(params, X):
        ...     return params["start"] * params["ratio"] ** X[:, 0]
        >>> model = sl.Differentiable(decay, {"start": 5.0, "ratio": 0.8}, sl.losses.Squared())
        >>> params = sl.fit(model, [[0], [1], [2]], [8, 4, 2]).params
        >>> print(f"{params['start']:.2f} * {params['ratio']:.2f}^x")
        8.00 * 0.50^x

        A table with an entry for each whole number:

        >>> import numpy as np
        >>> loss = sl.losses.Squared()
        >>> table = sl.Differentiable(lambda p, X: p[X], np.zeros(2), loss, integers=True)
        >>> print(np.array(sl.fit(table, [0, 0, 1], [1, 3, 5]).params).round(2))
        [2. 5.]
    """

    function: Callable[[Any, Array], Array] = static()
    init: Any
    loss: Loss
    l2: Any = number(NON_NEGATIVE, or_tree=True)
    solver: Solver | None
    integers: bool = static(default=False)
    relative_work: ClassVar[int] = 20

    is_linear: ClassVar[bool] = False

    def __init__(
        self,
        apply: Callable[[Any, Array], Array],
        init: Any,
        loss: Loss | Callable[[Array, Array], Array],
        *,
        l2: Any = 0.0,
        solver: Solver | None = None,
        integers: bool = False,
    ) -> None:
        vars(self).update(function=apply, init=init, loss=loss, l2=l2, solver=solver)
        vars(self).update(integers=integers)
        self.__post_init__()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_known(self.loss, "Differentiable")
        if not callable(self.function):
            raise TypeError(f"apply must be a function apply(params, X), not {self.function!r}.")
        # A callable with leaves of its own is a module, and so the parameters themselves.
        if callable(self.init) and jax.tree_util.all_leaves([self.init]):
            vars(self)["init"] = Partial(self.init)
        vars(self)["init"] = wrapped(self.init)

    def replace(self, **fields: Any) -> "Differentiable":
        renamed = {"function" if name == "apply" else name: v for name, v in fields.items()}
        return super().replace(**renamed)

    def arrange(self, X: Any) -> Any:
        if not X.ndim:
            raise ValueError("X must have one entry for each row, but it is a single number.")
        return X

    def check_rows(self, X: Any, required: np.ndarray) -> None:
        if not self.integers:
            return
        given = np.asarray(X)
        values = given.reshape(len(given), math.prod(given.shape[1:])).astype(float)
        limit = _integer_limit(jnp.result_type(float))
        if (bad := ~_is_integer(values, limit) & required[:, None]).any():
            raise ValueError(
                f"With integers=True, X must hold whole numbers of size under {limit:,}, but row "
                f"{bad.any(axis=1).argmax()} holds {values.flat[bad.argmax()]}."
            )

    @property
    def pads_queries(self) -> bool:
        return False  # `apply` sees all the rows at once, and may count them.

    def init_params(self, data: Dataset, key: Array | None) -> Any:
        params = self.init
        if isinstance(params, Partial):
            if key is None:
                raise ValueError("init is a function of a key, so pass key=jax.random.key(0).")
            params = params(key, self._inputs(data.mask_deleted_rows()))
        return _cast(params, data.X.dtype)

    def fit(self, data: Dataset, init: Any, key: Array | None) -> Solution:
        start = self.init_params(data, key) if init is None else _cast(init, data.X.dtype)
        require_served(self.loss, self.solver or Auto(), is_linear=False)
        if self.solver and self.solver.runs_epochs:
            self._scores(start, data.X, data)  # For its message about shapes.
            return fit_in_epochs(self, start, data, key)

        def objective(numbers: Any) -> Array:
            return self.objective(with_trained(start, numbers), data)

        found = minimize_tree(objective, trained(start), self.solver, data.valid)
        numbers, info = guard_kinks(self.loss, found)
        return Solution(with_trained(start, numbers), info)

    def apply(self, params: Any, X: Columns) -> Array:
        scores = jnp.asarray(self.function(unwrapped(params), self._inputs(X)), X.dtype)
        if scores.ndim not in (1, 2) or scores.shape[0] != X.shape[0]:
            raise ValueError(
                f"apply must return ({X.shape[0]},) or ({X.shape[0]}, K) scores, one row for each "
                f"row of X, not shape {scores.shape}."
            )
        if self.integers:
            is_whole = _is_integer(X.dense(), _integer_limit(X.dtype))
            scores = jax.vmap(nan_unless)(is_whole.all(axis=tuple(range(1, is_whole.ndim))), scores)
        return scores[:, 0] if self.task is Task.BINARY and scores.shape[1:] == (1,) else scores

    def objective(self, params: Any, data: Dataset) -> Array:
        X = data.mask_deleted_rows()
        if data.weight is not None:
            # A deleted row that overflows would put NaN in the gradient from inside `apply`.
            scores = add_offset(self._scores(lax.stop_gradient(params), X, data), data.offset)
            unusable = unusable_rows(self.loss, scores, self.target(data), data.normalised_weights)
            X = X.replace(values=replace_rows(unusable, X.values, data.normalised_weights))
        return self.mean_loss(self._scores(params, X, data), data) + self.penalty_at(params, data)

    def penalty_at(self, params: Any, data: Dataset) -> Array:
        pairs = zip(self._strengths(params, data), jax.tree.leaves(trained(params)), strict=True)
        return jnp.asarray(sum(strength * jnp.sum(leaf**2) for strength, leaf in pairs) / 2)

    def _strengths(self, params: Any, data: Dataset) -> list[Any]:
        """For each array that is trained. One that no derivative reaches is a frozen buffer."""
        numbers = trained(params)
        try:
            strengths = jax.tree.leaves(jax.tree.broadcast(self.l2, numbers))
        except ValueError as error:
            raise ValueError(
                f"l2 must be a number, or a pytree like the parameters: {error}"
            ) from error
        is_reached = reached(
            lambda own: self.apply(with_trained(params, own), data.X).sum(), numbers
        )
        return [strength * flag for strength, flag in zip(strengths, is_reached, strict=True)]

    def view(self, params: Any, state: Any, data: Dataset) -> View:
        """A linear model on the scores' Jacobian, as in the method of Gauss and Newton."""
        flat, unravel = ravel_trained(params)
        if data.y.ndim > 1:
            raise ValueError("Inference for a Differentiable model takes one response.")
        weights = data.normalised_weights
        X = data.X
        if data.weight is not None:
            X = X.replace(values=replace_rows(weights == 0, X.values, weights))

        def scores_at(flat: Array) -> Array:
            return self.apply(unravel(flat), X).reshape(len(weights), -1)

        rows = RowLoss(self.loss, self.score_shape(data))
        remedy = "use a smaller model, or a bootstrap"
        check_matrix_memory("Inference would invert a {} matrix", flat.size, flat.dtype, remedy)
        shape = (len(weights), rows.n_outputs, flat.size)
        check_row_memory("The scores would have {} derivatives", shape, X, remedy, copies=3)
        jacobian = jax.jacfwd(scores_at)(flat)
        scores = add_offset(self.apply(params, X), data.offset).reshape(len(weights), -1)
        y = self.target(data)
        gradients = rows.terms(scores, y, weights).gradient

        pairs = zip(self._strengths(params, data), jax.tree.leaves(trained(params)), strict=True)
        ridge = Ridge(jnp.concatenate([jnp.full(leaf.size, l2, flat.dtype) for l2, leaf in pairs]))
        design = Design(jacobian[:, 0])
        problem = LinearProblem(design, rows, y, weights, scores, ridge, None, data.valid)
        response = None
        if self.task is Task.REGRESSION and not rows.score_shape:
            response = (y if data.offset is None else y - data.offset.ravel())[:, None]
        coef, identity = flat[:, None], jnp.eye(len(flat), dtype=flat.dtype)
        return View(
            problem,
            jnp.zeros_like(coef),
            coef,
            identity,
            data.row_weights,
            response,
            nonlinearity=jax.hessian(lambda flat: inner(gradients, scores_at(flat)))(flat),
            jacobian=jacobian if rows.n_outputs > 1 else None,
        )

    def view_rows(self, params: Any, state: Any, centre: Any, X: Columns) -> Array:
        flat, unravel = ravel_trained(params)
        return jax.jacfwd(lambda flat: self.apply(unravel(flat), X))(flat)

    def moved(self, params: Any, state: Any, change: Change) -> tuple[Any, Any]:
        flat, unravel = ravel_trained(params)
        return unravel(flat + change.x[:, 0]), state

    def _inputs(self, X: Columns) -> Array:
        return X.dense().astype(jnp.int32) if self.integers else X.dense()

    def _scores(self, params: Any, X: Columns, data: Dataset) -> Array:
        scores = self.apply(params, X)
        expected = (X.shape[0], *self.score_shape(data))
        if scores.shape != expected:
            raise ValueError(
                f"apply must return scores of shape {expected} for this y and loss, not "
                f"{scores.shape}.{missing_class_hint(scores.shape[1:], data)}"
            )
        return scores


def _cast(params: Any, dtype: jnp.dtype) -> Any:
    return with_trained(params, jax.tree.map(lambda n: jnp.asarray(n, dtype), trained(params)))


def _integer_limit(dtype: jnp.dtype) -> int:
    """X passes through the fit's floats on its way to int32."""
    return min(2 ** (jnp.finfo(dtype).nmant + 1), 2**31)


def _is_integer(values: Any, limit: int) -> Any:
    return (abs(values) < limit) & (values == values.round())
