"""Any linear model, in the space of a kernel."""

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxsl.core.dataset import Columns, Dataset, zero_unless_finite
from jaxsl.core.model import Model, Solution, require_model
from jaxsl.core.pytree import POSITIVE, Pytree, along, number, require_count, static
from jaxsl.core.status import Info, Status, first_status
from jaxsl.features.base import plain
from jaxsl.features.gram import Kernel, kernel_matrix, median_distance
from jaxsl.features.kernels import whitener_of
from jaxsl.features.landmarks import Landmarks, every_row, sampled_rows
from jaxsl.linalg.sampling import typical_row
from jaxsl.losses.base import FunctionLoss
from jaxsl.models import dual
from jaxsl.models.lda import LDA
from jaxsl.models.linear import Linear
from jaxsl.models.on_features import OnFeatures, OuterParams
from jaxsl.models.ordinal import OrdinalRegression
from jaxsl.models.perceptron import Perceptron
from jaxsl.runtime.batching import only_if, pooled, select
from jaxsl.runtime.fallback import fallback
from jaxsl.runtime.float64 import in_float64
from jaxsl.runtime.limits import check_memory, check_row_memory, current_limit
from jaxsl.runtime.precision import nan_unless
from jaxsl.runtime.shards import map_shards
from jaxsl.runtime.sizes import padded_size
from jaxsl.runtime.zeros import without_slope
from jaxsl.solvers.kernel.system import MATRICES_HELD

_LEAST_PADDED_ROWS = 64


class KernelParams(OuterParams):
    """The score is `k(X, rows) @ coef + intercept`, where `coef` is that of `model`'s parameters.

    Attributes:
        rows: the training rows, or the landmarks; `rows.dense()` is their matrix.
        bandwidth: the one that was given, or that was chosen.
        model: the inner model's parameters.
        whitener: for a model that has no dual form, what `k(X, rows)` is first multiplied by.
    """

    rows: Columns = along()
    bandwidth: Array
    model: Any = along(columns_are_rows=True)
    whitener: Array | None = None

    @property
    def _n_kept(self) -> int:
        return self.rows.values.shape[-2]

    def _without_deleted(self, weight: Array) -> Self:
        is_every_row = self.rows.values.shape[:-1] == weight.shape
        return self.replace(rows=self.rows.without_deleted_rows(weight)) if is_every_row else self


class Remainder(Pytree):
    """What rounding took off the inner model's parameters, where a fit needed float64."""

    model: Any = along(columns_are_rows=True)


class KernelMachine(OnFeatures):
    r"""A linear model in the space of a kernel: kernel ridge regression, the SVM and others.

    With the inner model's loss and `l2`, and weights w, the fit finds the function f in the
    kernel's space and the intercept b that minimise

    $$
    \frac{\sum_i w_i \, \mathrm{loss}(f(x_i) + b, y_i)}{\sum_i w_i} + \frac{l_2}{2} \|f\|^2
    $$

    The answer is `f(x) = sum(coef[j] * k(x, rows[j]))`. The default kernel is the Gaussian,
    `exp(-|a - b|^2 / (2 * bandwidth^2))`.

    `sl.fit` gives `params` with `rows`, the m training rows or landmarks, whose matrix is
    `rows.dense()`; the `bandwidth` that was given or chosen; and `model`, the inner model's
    parameters. Their attributes can be read from `params` too: for a linear model `coef`, (m,) or
    (m, K), and `intercept`, and for a wrapper `members`. Where `params.whitener` is not None, as
    for `LDA`, the kernel values are multiplied by it before `coef`.

    Args:
        model: a linear model with one `l2 > 0` and no `l1`, or a multiclass wrapper of one, whose
            members then share the kernel matrix. `OrdinalRegression`, `Perceptron` and `LDA` serve
            too.
        bandwidth: one number, or one for each column. None is the median distance between rows for
            the Gaussian, and 1 for any other kernel.
        kernel: None for the Gaussian, `features.PolynomialKernel`, or any positive definite
            `k(a, b)` of two rows. It sees the rows divided by the bandwidth.
        n_components: how many training rows to draw as landmarks, with the `key=` of `fit`. None
            uses them all while their matrix fits in the memory limit, and as many as fit beyond
            that.

    Examples:
        A support vector machine for classes that no line separates:

        >>> import jaxsl as sl
        >>> X, y = [[0, 0], [1, 1], [0, 1], [1, 0]], ["same", "same", "other", "other"]
        >>> svm = sl.KernelMachine(sl.Linear(sl.losses.Hinge(), l2=1e-3))
        >>> result = sl.fit(svm, X, y)
        >>> sl.predict(result, [[0.9, 0.8], [0.1, 0.9]]).tolist()
        ['same', 'other']
        >>> result.params.coef.shape
        (4,)

    References:
        Schölkopf and Smola (2002), *Learning with Kernels*, MIT Press.

        Williams and Seeger (2001), "Using the Nyström method to speed up kernel machines",
        *Advances in Neural Information Processing Systems*.
    """

    model: Model
    _: KW_ONLY
    bandwidth: ArrayLike | None = number(POSITIVE, default=None, max_ndim=1)
    kernel: Kernel | None = None
    n_components: int | None = static(default=None)

    # Its loops take many more steps than those of Newton's method on a few columns.
    relative_work: ClassVar[int] = 4

    def __post_init__(self) -> None:
        require_model(self.model)
        for member in dual.members(self.model):
            _require_linear(member)
        if self.n_components is not None:
            require_count("n_components", self.n_components, least=1)
        if self.kernel is None:
            return
        if not callable(self.kernel) or isinstance(self.kernel, type):
            raise TypeError(
                "kernel must be None for the Gaussian, features.PolynomialKernel(degree), or a "
                f"function k(a, b) of two rows, not {self.kernel!r}."
            )
        if not isinstance(self.kernel, Pytree | Partial):
            vars(self)["kernel"] = Partial(self.kernel)

    @property
    def penalises_levels(self) -> bool:
        return not isinstance(self.kernel, Partial)  # The user's own may count the columns.

    def padded_rows(self, n_rows: int, n_columns: int, cost: int) -> int | None:
        if self.n_components is not None:
            if self.n_components >= n_rows:
                return None
            return self.model.padded_rows(n_rows, self.n_components, cost)
        # Padding is paid for in every entry of the matrix, so it goes no further than a power of 2.
        size = padded_size(n_rows, n_rows * cost, _LEAST_PADDED_ROWS)
        size = min(size, max(_LEAST_PADDED_ROWS, 1 << (n_rows - 1).bit_length()))
        stays_exact = _matrix_fits(size, np.dtype(np.float64))
        return size if stays_exact and dual.has_dual(self.model) else None

    def init_params(self, data: Dataset, key: Array | None) -> KernelParams:
        params, features, key = self._basis(data, key)
        params = params.replace(model=self.model.init_params(features, key))
        return params.replace(whitener=None) if dual.has_dual(self.model) else params

    def fit(self, data: Dataset, init: Any, key: Array | None) -> Solution:
        solution = self._solve(data, init, key)
        if not self._can_widen(data.X):
            return solution
        first = solution._replace(
            state=Remainder(jax.tree.map(jnp.zeros_like, solution.params.model))
        )
        status = solution.info.status
        has_failed = (status == Status.STALLED.value) | (status == Status.NONFINITE.value)
        has_failed &= data.valid
        careful = functools.partial(in_float64, _solve_and_split, self, data, dtype=data.X.dtype)
        params, info, state = fallback(has_failed, careful, first)
        # Float32 cannot solve for the derivatives either.
        guard = functools.partial(without_slope, has_failed)
        inner = jax.tree.map(guard, params.model, first.params.model)
        objective = guard(info.objective, first.info.objective)
        return Solution(params.replace(model=inner), info.replace(objective=objective), state)

    def _can_widen(self, X: Columns) -> bool:
        """Whether an exact fit may be done again in float64. A user's function may be traced."""
        losses = [getattr(member, "loss", None) for member in dual.members(self.model)]
        is_own = isinstance(self.kernel, Partial) or any(
            isinstance(loss, FunctionLoss) for loss in losses
        )
        is_exact = self._count_landmarks(X) is None and dual.has_dual(self.model)
        is_single = X.dtype == jnp.float32 and _matrix_fits(X.shape[0], np.dtype(np.float64))
        return is_single and is_exact and not is_own

    def _solve(self, data: Dataset, init: Any, key: Array | None) -> Solution:
        params, features, key = self._basis(data, key)
        if not dual.has_dual(self.model):
            start = init.model if isinstance(init, KernelParams) else None
            inner, info, state = self.model.fit(features, start, key)
            params = params.replace(model=inner)
        else:
            inner, info = self._expansion(params.whitener, features)
            params = params.replace(model=inner, whitener=None)
            state = None
        status = first_status((~features.valid, Status.INVALID_INPUT), otherwise=info.status)
        return Solution(*nan_unless(features.valid, (params, info.replace(status=status), state)))

    def apply(self, params: KernelParams, X: Columns) -> Array:
        return self.apply_fitted(params, None, X)

    def apply_fitted(self, params: KernelParams, state: Any, X: Columns) -> Array:
        if isinstance(state, Remainder):
            scores32 = self.apply(params, X)
            rough = lax.stop_gradient(scores32)
            is_rough = jnp.array([part.any() for part in jax.tree.leaves(state)]).any()
            careful = functools.partial(
                in_float64, _whole_scores, self, params, state, X, dtype=X.dtype
            )
            return select(
                is_rough, only_if(is_rough, careful, rough) + (scores32 - rough), scores32
            )

        def scores(tile: Array) -> Array:
            return self.model.apply_fitted(params.model, state, plain(_whitened(params, tile)))

        return self._kernel(X, _checked(params, X), scores)

    def objective(self, params: KernelParams, data: Dataset) -> Array:
        X = data.mask_deleted_rows()
        self._check_features(X, _checked(params, X)._n_kept, params)
        features = plain(self._kernel(X, params, lambda tile: _whitened(params, tile)))
        if params.whitener is not None:
            return self.model.objective(params.model, data.replace(X=features))
        loss = dual.without_penalty(self.model).objective(params.model, data.replace(X=features))
        gram = self._kernel(params.rows, params)
        return loss + dual.kernel_penalty(self.model, params.model, gram)

    def explain_invalid(self, state: Any, info: Info, classes: list[Any] | None) -> str | None:
        if dual.has_dual(self.model) and not self._is_penalised():
            return (
                "An exact kernel machine needs l2 > 0, such as 1 / n for scikit-learn's C=1 or "
                "alpha=1. Without a penalty it could pass through every row."
            )
        return (state is not None and super().explain_invalid(state, info, classes)) or (
            "The kernel overflows or is NaN on some pair of rows, or it is not positive definite. "
            "Standardise X, or raise the bandwidth."
        )

    def explain_stop(self, status: Status) -> str | None:
        if status == Status.STALLED:
            return (
                "the scores are lost in rounding, as when l2 is too small for this precision and "
                "bandwidth, or the kernel is not positive definite. Raise l2, or fit in float64."
            )
        return super().explain_stop(status)

    def _basis(self, data: Dataset, key: Array | None) -> tuple[KernelParams, Dataset, Any]:
        """Parameters that lack only the model's, the rows as it sees them, and its key.

        Without a whitener, the features are the kernel matrix.
        """
        if not data.X.shape[1]:
            raise ValueError("X has no columns, and KernelMachine needs at least one.")
        weights = data.row_weights
        # What is shared between folds must not depend on any one's weights.
        common = weights if data.weight is None else pooled(weights, unless_batched=data.X.values)
        X = data.X if data.weight is None else data.X.without_deleted_rows(common).finite()
        bandwidth = self._bandwidth(X, weights)
        own_key, key = (None, None) if key is None else jax.random.split(key)
        count = self._count_landmarks(X)
        if count is None and dual.has_dual(self.model):
            params = KernelParams(X, bandwidth, None)
            work = "KernelMachine would hold a {} kernel matrix"
            shape = 2 * X.shape[:1]
            check_memory(
                work, shape, X.dtype, "give one bandwidth", varies_with=(params, self.kernel)
            )
            features = self._kernel(X, params, weights=common)
            is_valid = self._is_penalised()
        else:
            landmarks = self._landmarks(X, weights, count, own_key)
            params = KernelParams(landmarks.rows, bandwidth, None)
            self._check_features(X, params._n_kept, params)
            active = landmarks.active
            gram = jnp.where(active[:, None] & active[None], self._kernel(params.rows, params), 0)
            whitener = active[:, None] * whitener_of(gram, landmarks)
            params = params.replace(whitener=whitener)
            features = self._kernel(X, params, lambda tile: _whitened(params, tile))
            is_valid = jnp.isfinite(whitener[-1, -1])
        if self.kernel is not None:
            is_live = weights > 0
            counts = is_live[:, None] & (is_live[None] if params.whitener is None else True)
            is_valid &= jnp.all(jnp.isfinite(features) | ~counts)
            features = zero_unless_finite(features)
        return params, data.replace(X=plain(features), valid=data.valid & is_valid), key

    def _expansion(self, whitener: Array | None, features: Dataset) -> tuple[Any, Info]:
        """Parameters whose `coef` multiply kernel values."""
        if whitener is None:
            return dual.in_dual(self.model).fit(features, None, None)[:2]
        matrix = features.X.values
        has_kinks = not all(member.loss.smooth for member in dual.members(self.model))
        if has_kinks and _matrix_fits(len(matrix), matrix.dtype):
            # An interior-point method would factorise many matrices for every member.
            valid = features.valid & self._is_penalised()
            gram = features.replace(X=plain(matrix @ matrix.T), valid=valid)
            params, info, _ = dual.in_dual(self.model).fit(gram, None, None)
            status = first_status((~valid, Status.INVALID_INPUT), otherwise=info.status)
            params = dual.with_coefficients(params, lambda a: (a.T @ matrix).T)
            info = info.replace(status=status)
        else:
            params, info, _ = dual.on_whitened(self.model, len(whitener)).fit(features, None, None)
        return dual.with_coefficients(params, lambda coef: whitener @ coef), info

    def _bandwidth(self, X: Columns, weights: Array) -> Array:
        if self.bandwidth is not None:
            return jnp.asarray(self.bandwidth)
        return median_distance(X, weights) if self.kernel is None else jnp.ones((), X.dtype)

    def _count_landmarks(self, X: Columns) -> int | None:
        """None for every row."""
        n_rows = X.shape[0]
        if self.n_components is not None:
            return self.n_components if self.n_components < n_rows else None
        remedy = "pass n_components= to approximate it from that many rows"
        work = "KernelMachine would factorise a {} kernel matrix"
        check_memory(work, (n_rows, n_rows), X.dtype, remedy, copies=MATRICES_HELD)
        return None

    def _landmarks(
        self, X: Columns, weights: Array, count: int | None, key: Array | None
    ) -> Landmarks:
        if count is None:
            return every_row(X, weights)
        if key is None:
            raise ValueError("Landmarks are drawn at random, so pass key=jax.random.key(0).")
        return sampled_rows(X, weights, count, key)

    def _kernel(
        self,
        X: Columns,
        params: KernelParams,
        then: Callable[[Array], Array] = lambda tile: tile,
        weights: Array | None = None,
    ) -> Array:
        centre = typical_row(lax.stop_gradient(params.rows.values), weights)
        arguments = params.rows, params.bandwidth, self.kernel, centre, then
        return map_shards(
            lambda values: kernel_matrix(X.replace(values=values), *arguments), X.values
        )

    def _check_features(self, X: Columns, count: int, params: KernelParams) -> None:
        remedy = "use fewer components"
        work = "KernelMachine would hold {} features"
        check_row_memory(work, (X.shape[0], count), X, remedy, varies_with=params)
        work = "KernelMachine would factorise a {} kernel matrix"
        check_memory(
            work, (count, count), X.dtype, remedy, copies=MATRICES_HELD, varies_with=params
        )

    def _is_penalised(self) -> Any:
        return jnp.all(jnp.stack([member.l2 > 0 for member in dual.members(self.model)]))


def _solve_and_split(model: KernelMachine, data: Dataset) -> Solution:
    params, info, _ = model._solve(data, None, None)
    # A compiler may drop a cast down and up again, but not this.
    leading = jax.tree.map(lambda part: lax.reduce_precision(part, 8, 23), params.model)
    remainder = Remainder(jax.tree.map(jnp.subtract, params.model, leading))
    return Solution(params.replace(model=leading), info, remainder)


def _whole_scores(
    model: KernelMachine, params: KernelParams, state: Remainder, X: Columns
) -> Array:
    return model.apply(params.replace(model=jax.tree.map(jnp.add, params.model, state.model)), X)


def _matrix_fits(n_rows: int, dtype: Any) -> bool:
    return MATRICES_HELD * n_rows**2 * dtype.itemsize <= current_limit()


def _whitened(params: KernelParams, tile: Array) -> Array:
    return tile if params.whitener is None else tile @ params.whitener


def _checked(params: Any, X: Columns) -> KernelParams:
    if not isinstance(params, KernelParams):
        raise TypeError(
            "A kernel machine's parameters come from its fit or from init_params, and these are "
            f"{type(params).__name__}."
        )
    if params.rows.shape[1] != X.shape[1]:
        raise ValueError(f"X has {X.shape[1]} columns, but the kept rows {params.rows.shape[1]}.")
    return params


def _require_linear(member: Any) -> None:
    if not isinstance(member, Linear | OrdinalRegression | Perceptron | LDA):
        raise TypeError(
            f"KernelMachine takes a linear model or a wrapper of one, not {type(member).__name__}. "
            "Transforms go outside: Pipeline([features.Standardize()], KernelMachine(model))."
        )
    if (
        member.reads_terms
        or getattr(member, "l1", None) is not None
        or np.ndim(getattr(member, "l2", 0))
    ):
        raise TypeError(
            "A kernel's space has no columns to single out, so KernelMachine takes one l2, and "
            "no l1 or penalty. For a few centres, use Pipeline([features.RBF(bandwidth)], model)."
        )
