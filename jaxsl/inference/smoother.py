"""Errors for local regression, whose every prediction is a weighted sum of y.

Cleveland and Devlin, Journal of the American Statistical Association 83, 1988, section 4.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.status import Status, first_status
from jaxsl.inference.inputs import Method
from jaxsl.inference.student import critical_value
from jaxsl.models.local import LocalRegression
from jaxsl.models.memory import Memory
from jaxsl.models.pipeline import Pipeline
from jaxsl.runtime.limits import check_memory
from jaxsl.runtime.precision import epsilon, inner, nan_unless, safe_divide


def half_widths(
    result: Fit, data: Dataset, method: Method, X: Columns, with_noise: bool
) -> tuple[Array, Array]:
    """Of the interval at each row of X, and the fit's status on these rows."""
    model = result.model
    params = result.params
    while isinstance(model, Pipeline):
        data = model.features(params.transforms, data)
        X = model.transform(params.transforms, X)
        model = model.model
        params = params.model
    assert isinstance(model, LocalRegression)
    _require_served(model, data, method)
    rows = params.rows
    weight = rows.weight
    work = "The errors of a local regression would hold {} weights"
    shape = (max(len(weight), X.shape[0]), len(weight))
    check_memory(
        work,
        shape,
        X.dtype,
        "use fewer rows, or a bootstrap",
        copies=4,
        varies_with=(model, params),
    )

    # With rows scaled by the roots of their weights, the noise has one variance.
    root = jnp.sqrt(weight)
    is_live = weight > 0
    hat = jnp.where(is_live[:, None], model.smoother(params, rows.X.values), 0)
    # Measured from a fitted value, since the weights of each row sum to one.
    y = jnp.where(is_live, rows.y - rows.y[jnp.argmax(weight)], 0)
    residuals = y - hat @ y
    leftover = jnp.diag(is_live).astype(X.dtype) - root[:, None] * safe_divide(hat, root[None])
    n_repeats = weight.sum() - is_live.sum(dtype=X.dtype) if method.weights == "frequency" else 0
    first = jnp.sum(leftover**2) + n_repeats
    second = jnp.sum((leftover @ leftover.T) ** 2) + n_repeats
    variance = inner(weight, residuals**2) / first
    variance = variance if method.dispersion is None else jnp.asarray(method.dispersion)

    squares = model.smoother(params, rows.relative(X)) ** 2
    if method.cov == "classical":
        spread = variance * (squares @ safe_divide(1, weight))
    else:
        shares = safe_divide(1, weight) if method.weights == "frequency" else 1
        spread = squares @ (shares * residuals**2)
    df = first**2 / second if method.dispersion is None else jnp.full_like(first, jnp.inf)
    reach = jnp.sqrt(spread + variance * with_noise) * critical_value(method.level, df)
    status = first_status(
        (~_are_kept(rows, data), Status.INVALID_INPUT), otherwise=result.info.status
    )
    return nan_unless(status == Status.CONVERGED.value, reach), status


def _require_served(model: LocalRegression, data: Dataset, method: Method) -> None:
    if model.robust_iterations or data.y.ndim > 1:
        raise TypeError(
            "The errors of a local regression need one response and no robust iterations; use a "
            "bootstrap."
        )
    if method.cov not in ("classical", "HC0"):
        raise ValueError('A local regression has cov="classical" or "HC0".')


def _are_kept(rows: Memory, data: Dataset) -> Array:
    if rows.X.shape != data.X.shape:
        raise ValueError(f"The fit kept {len(rows.y)} rows, but X has {len(data.y)}.")
    given = jax.lax.stop_gradient(Memory.of(data))
    tolerance = epsilon(rows.y) ** 0.5
    misses = jnp.abs(rows.relative(given.X) - rows.X.values).max(axis=1)
    is_same = misses <= tolerance * jnp.abs(rows.X.values).max()
    is_same &= jnp.abs(given.y - rows.y) <= tolerance * jnp.abs(rows.y).max()
    return jnp.all(is_same | (rows.weight == 0))
