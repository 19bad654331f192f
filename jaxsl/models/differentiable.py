"""Any differentiable function of any pytree, under any loss."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxsl.core.dataset import Columns, Dataset, add_offset, replace_rows
from jaxsl.core.model import Solution, Task
from jaxsl.core.pytree import NON_NEGATIVE, number, static
from jaxsl.losses.base import Loss, unusable_rows
from jaxsl.losses.unknowns import require_known
from jaxsl.models.loss_based import LossBased, missing_class_hint
from jaxsl.solvers.auto import Auto
from jaxsl.solvers.base import Solver
from jaxsl.solvers.dispatch import guard_kinks, minimize_tree, require_served


class Differentiable(LossBased):
    """Minimise `sum(w * loss(apply(params, X), y)) / sum(w) + l2 / 2 * |params|^2`.

    Args:
        apply: `apply(params, X)` gives scores, (n,) or (n, K). X may have any number of axes.
        init: the first parameters, as any pytree, or `init(key, X)`, which makes them.
        loss: one of `jaxsl.losses`, or a plain function `loss(score, y)` of one row.
        l2: a penalty on every leaf.
        solver: one of `jaxsl.solvers`; None is `Auto()`. It finds a local minimum.
    """

    function: Callable[[Any, Array], Array] = static()
    init: Any
    loss: Loss
    l2: ArrayLike = number(NON_NEGATIVE)
    solver: Solver | None
    relative_work: ClassVar[int] = 20

    def __init__(
        self,
        apply: Callable[[Any, Array], Array],
        init: Any,
        loss: Loss | Callable[[Array, Array], Array],
        *,
        l2: ArrayLike = 0.0,
        solver: Solver | None = None,
    ) -> None:
        vars(self).update(function=apply, init=init, loss=loss, l2=l2, solver=solver)
        self.__post_init__()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_known(self.loss, "Differentiable")
        if not callable(self.function):
            raise TypeError(f"apply must be a function apply(params, X), not {self.function!r}.")
        # A callable with leaves of its own is a module, and so the parameters themselves.
        if callable(self.init) and jax.tree_util.all_leaves([self.init]):
            vars(self)["init"] = Partial(self.init)

    def replace(self, **fields: Any) -> "Differentiable":
        renamed = {"function" if name == "apply" else name: v for name, v in fields.items()}
        return super().replace(**renamed)

    def arrange(self, X: Any) -> Any:
        if not X.ndim:
            raise ValueError("X must have one entry for each row, but it is a single number.")
        return X

    @property
    def pads_queries(self) -> bool:
        return False  # `apply` sees all the rows at once, and may count them.

    def init_params(self, data: Dataset, key: Array | None) -> Any:
        params = self.init
        if isinstance(params, Partial):
            if key is None:
                raise ValueError("init is a function of a key, so pass key=jax.random.key(0).")
            params = params(key, data.mask_deleted_rows().dense())
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, data.X.dtype), params)

    def fit(self, data: Dataset, init: Any, key: Array | None) -> Solution:
        start = self.init_params(data, key) if init is None else init
        start = jax.tree.map(lambda leaf: jnp.asarray(leaf, data.X.dtype), start)
        require_served(self.loss, self.solver or Auto(), is_linear=False)
        found = minimize_tree(lambda p: self.objective(p, data), start, self.solver, data.valid)
        return Solution(*guard_kinks(self.loss, found))

    def apply(self, params: Any, X: Columns) -> Array:
        scores = jnp.asarray(self.function(params, X.dense()), X.dtype)
        if scores.ndim not in (1, 2) or len(scores) != X.shape[0]:
            raise ValueError(
                f"apply must return ({X.shape[0]},) or ({X.shape[0]}, K) scores, one row for each "
                f"row of X, not shape {scores.shape}."
            )
        return scores[:, 0] if self.task is Task.BINARY and scores.shape[1:] == (1,) else scores

    def objective(self, params: Any, data: Dataset) -> Array:
        X = data.mask_deleted_rows()
        if data.weight is not None:
            # A deleted row that overflows would put NaN in the gradient from inside `apply`.
            scores = add_offset(self._scores(lax.stop_gradient(params), X, data), data.offset)
            unusable = unusable_rows(self.loss, scores, self.target(data), data.normalised_weights)
            X = X.replace(values=replace_rows(unusable, X.values, data.normalised_weights))
        squares = sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(params))
        return self.mean_loss(self._scores(params, X, data), data) + self.l2 * squares / 2

    def _scores(self, params: Any, X: Columns, data: Dataset) -> Array:
        scores = self.apply(params, X)
        expected = (X.shape[0], *self.score_shape(data))
        if scores.shape != expected:
            raise ValueError(
                f"apply must return scores of shape {expected} for this y and loss, not "
                f"{scores.shape}.{missing_class_hint(scores.shape[1:], data)}"
            )
        return scores
