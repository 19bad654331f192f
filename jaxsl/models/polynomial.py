"""Least squares on the powers of one input."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.dataset import Columns, Dataset, add_offset, replace_rows
from jaxsl.core.model import Model, Solution, Task
from jaxsl.core.pytree import Pytree, require_count, static
from jaxsl.core.status import Info, Status, first_status
from jaxsl.linalg.basis import find_basis
from jaxsl.linalg.design import Design
from jaxsl.linalg.doubled import Doubled
from jaxsl.linalg.newton_form import NewtonBasis
from jaxsl.linalg.refinement import Refined, refine
from jaxsl.losses.base import mean_loss
from jaxsl.losses.regression import Squared
from jaxsl.models.linear import LinearParams
from jaxsl.models.view import Change, View, Viewable
from jaxsl.penalties.separable import Ridge
from jaxsl.runtime.limits import check_matrix_memory
from jaxsl.runtime.precision import safe_divide
from jaxsl.runtime.shards import row_at
from jaxsl.runtime.sizes import padded_size
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.linear.rows import RowLoss

_CORRECTIONS = 3


class NewtonForm(Pytree):
    """The fitted polynomial of `x - origin`, with (degree + 1, K) coefficients."""

    origin: Array
    basis: NewtonBasis
    coef: Doubled

    def columns(self, X: Columns) -> Doubled:
        return self.basis.columns(X.values[:, 0] + (X.origin[0] - self.origin))


class PolynomialRegression(Model, Viewable):
    r"""Least squares for a polynomial of one input, where X is (n,) or (n, 1).

    For degree p, the prediction is

    $$
    b + \beta_1 x + \beta_2 x^2 + \dots + \beta_p x^p
    $$

    It fits and predicts in a well-conditioned basis, up to interpolation of n points by degree
    n - 1. With too few distinct points it takes the lowest degree that fits; see `info.rank`. For
    several inputs or a penalty, use a `Pipeline` with `features.Polynomial`.

    `sl.fit` gives a `LinearParams` in `params`: `intercept`, and `coef`, (degree,), where `coef[j]`
    multiplies `x**(j + 1)`. For an (n, K) y they are (K,) and (degree, K).

    Args:
        degree: the highest power, as a Python int below the number of rows.

    Examples:
        >>> import jaxsl as sl
        >>> params = sl.fit(sl.PolynomialRegression(2), [0, 1, 2, 3], [1, 6, 17, 34]).params
        >>> print(f"{params.intercept:.2f} + {params.coef[0]:.2f} x + {params.coef[1]:.2f} x^2")
        1.00 + 2.00 x + 3.00 x^2
    """

    degree: int = static()

    def __post_init__(self) -> None:
        require_count("degree", self.degree, least=0)

    @property
    def task(self) -> Task:
        return Task.REGRESSION

    def arrange(self, X: Any) -> Any:
        if X.ndim == 0 or X.shape[1:] not in ((), (1,)):
            raise ValueError(
                f"PolynomialRegression takes one input, but X has shape {X.shape}. For several, "
                "use Pipeline([features.Polynomial(degree)], LinearRegression())."
            )
        return X.reshape(X.shape[0], 1)

    @property
    def shifts_with_y(self) -> bool:
        return True

    takes_powers: ClassVar[bool] = True

    def padded_rows(self, n_rows: int, n_columns: int, cost: int) -> int | None:
        if self.degree >= n_rows:
            return None
        return padded_size(n_rows, (self.degree + 1) * cost)

    def init_params(self, data: Dataset, key: Array | None) -> LinearParams:
        zeros = jnp.zeros((self.degree + 1, *data.y.shape[1:]), data.X.dtype)
        return LinearParams(zeros[1:], zeros[0])

    def fit(self, data: Dataset, init: Any, key: Array | None) -> Solution:
        if self.degree >= len(data.y):
            raise ValueError(
                f"degree must be below the number of rows, {len(data.y)}, not {self.degree}."
            )
        work = "PolynomialRegression would factorise a {} matrix"
        check_matrix_memory(work, self.degree + 1, data.X.dtype, "lower the degree")
        x = data.mask_deleted_rows().values[:, 0]
        weights = data.normalised_weights
        basis = NewtonBasis.on(x, weights, self.degree)
        columns = basis.columns(x)
        target = exact_response(data)
        overflows = (weights == 0) & ~(jnp.abs(jnp.hstack([columns.high, target.high])) < 1e9).all(
            axis=1
        )
        columns, target = (
            Doubled(
                replace_rows(overflows, part.high, weights),
                replace_rows(overflows, part.low, weights),
            )
            for part in (columns, target)
        )
        coef, value, change, rank = _least_squares(columns, target, weights)
        powers = basis.to_powers(coef, data.X.origin[0]).reshape(-1, *data.y.shape[1:])
        status = first_status((jnp.isfinite(value), Status.CONVERGED), otherwise=Status.NONFINITE)
        info = Info(status, jnp.int32(_CORRECTIONS), value, change, rank=rank)
        return Solution(
            LinearParams(powers[1:], powers[0]), info, NewtonForm(data.X.origin[0], basis, coef)
        )

    def apply(self, params: LinearParams, X: Columns) -> Array:
        if jnp.shape(params.coef)[:1] != (self.degree,):
            raise ValueError(f"coef must have {self.degree} rows, not shape {params.coef.shape}.")
        x = jnp.expand_dims(X.dense()[:, 0], range(1, params.coef.ndim))
        zeros = jnp.zeros((x.shape[0], *params.coef.shape[1:]), x.dtype)
        terms = lax.scan(
            lambda value, c: ((value + c[None]) * x, None), zeros, params.coef, reverse=True
        )
        return terms[0] + params.intercept[None]

    def apply_fitted(self, params: LinearParams, state: NewtonForm | None, X: Columns) -> Array:
        if state is None:
            return self.apply(params, X)
        scores = (state.columns(X)[:, :, None] * state.coef[None]).sum(axis=1).high
        return scores.reshape(scores.shape[0], *params.intercept.shape)

    def objective(self, params: LinearParams, data: Dataset) -> Array:
        scores = add_offset(self.apply(params, data.mask_deleted_rows()), data.offset)
        return mean_loss(Squared(), scores, data.y, data.normalised_weights)

    def view(self, params: Any, state: NewtonForm | None, data: Dataset) -> View:
        """Posed on the residuals, which doubled precision gives exactly, so its minimum is zero."""
        if state is None:
            raise TypeError(
                "This Fit's params were replaced, so it has no standard errors; fit it again."
            )
        columns = state.columns(data.mask_deleted_rows())
        y = exact_response(data)
        weights = data.normalised_weights
        residuals = _residuals(columns, y, state.coef).high.reshape(data.y.shape)
        zeros = jnp.zeros_like(state.coef.high)
        rows = Design(columns.high, zeros[:, 0]), RowLoss(Squared(), data.y.shape[1:]), residuals
        problem = LinearProblem(*rows, weights, None, Ridge(zeros[:, 0]), None, data.valid)
        coef = jnp.concatenate([params.intercept[None], params.coef]).reshape(zeros.shape)
        identity = Doubled.of(jnp.eye(len(zeros), dtype=zeros.dtype))
        to_user = state.basis.to_powers(identity, state.origin)
        heaviest = jax.tree.map(lambda part: row_at(part, jnp.argmax(weights))[None], y)
        return View(problem, zeros, coef, to_user, data.row_weights, (y - heaviest).high)

    def view_rows(self, params: Any, state: NewtonForm, centre: Any, X: Columns) -> Array:
        return state.columns(X).high

    def moved(self, params: Any, state: NewtonForm, change: Change) -> tuple[Any, Any]:
        return change.applied_to(params), state.replace(coef=state.coef + Doubled.of(change.x))


def exact_response(data: Dataset) -> Doubled:
    """y less any offset, as (n, K)."""
    y = Doubled.of(data.y, data.y_remainder)
    y -= Doubled.of(add_offset(jnp.zeros_like(data.y), data.offset))
    return Doubled(y.high.reshape(len(data.y), -1), y.low.reshape(len(data.y), -1))


def _least_squares(
    columns: Doubled, y: Doubled, weights: Array
) -> tuple[Doubled, Array, Array, Array]:
    """Coefficients in doubled precision, which the conversion to powers needs."""
    design = Design(columns.high)
    no_ridge = jnp.zeros(columns.high.shape[1], weights.dtype)
    basis = find_basis(*lax.stop_gradient((design, weights, no_ridge)))
    # The identity but for rounding. Solving with it makes the steps differentiable.
    gram = design.replace(basis=basis.whitener).gram(weights) + basis.white_penalty(no_ridge)
    inverse = basis.whitener @ jnp.linalg.solve(gram, basis.whitener.T)

    def corrected(coef: Doubled) -> Refined:
        residuals = _residuals(columns, y, coef)
        weighted = residuals * Doubled.of(weights[:, None])
        step = inverse @ (columns[:, :, None] * weighted[:, None]).sum(axis=0).high
        coef += Doubled.of(step)
        change = lax.stop_gradient(safe_divide(jnp.abs(step).max(), jnp.abs(coef.high).max()))
        return Refined(coef, weights @ jnp.sum(residuals.high**2, axis=1) / 2, change)

    start = Doubled.of(jnp.zeros((design.n_columns, y.high.shape[1]), weights.dtype))
    return *refine(corrected, start, _CORRECTIONS)[0], basis.rank


def _residuals(columns: Doubled, y: Doubled, coef: Doubled) -> Doubled:
    return y - (columns[:, :, None] * coef[None]).sum(axis=1)
