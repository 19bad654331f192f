"""A grid of L1 penalties that suits the data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.api.named import read_call
from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Model, require_model
from jaxsl.core.padding import padded
from jaxsl.core.pytree import require_count
from jaxsl.core.status import Status, any_wants_fallback
from jaxsl.inputs.fittable import fittable
from jaxsl.inputs.training import prepare_inputs
from jaxsl.losses.unknowns import fitted_loss, require_known
from jaxsl.models.linear import Linear
from jaxsl.models.on_features import innermost
from jaxsl.models.ordinal import OrdinalRegression
from jaxsl.models.pipeline import Pipeline
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.fallback import fallbacks_on_demand
from jaxsl.runtime.limits import check_memory
from jaxsl.runtime.precision import epsilon, nan_unless
from jaxsl.runtime.tracing import is_traced

# glmnet's least penalty, as a share of its largest, for tall data and for wide.
_TALL_RATIO = 1e-4
_WIDE_RATIO = 1e-2
# The largest penalty is raised by this many roundings, so that it leaves no coefficient a crumb.
_MARGIN = 32


def penalties(
    model: Model,
    X: Any,
    y: Any,
    *,
    n: int = 100,
    ratio: float | None = None,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    missing: str = "raise",
    key: Array | None = None,
) -> Array:
    r"""A grid of `l1` values that suits the data, as glmnet makes it.

    The first is the least that sets every coefficient to zero. That is the largest entry of the
    mean loss's gradient `g`, at the fit that has only an intercept. The rest fall evenly in their
    logarithm:

    $$
    \lambda_k = r^{k / (n - 1)} \max_j |g_j|, \quad k = 0, \dots, n - 1
    $$

    Args:
        model: A linear model with a smooth loss, an ordinal one, or a pipeline that ends in either
            and absorbs no factors. Its penalties are ignored.
        X: The inputs, as for `fit`.
        y: The responses or labels, a column's name or a formula, as for `fit`.
        n: How many values.
        ratio: `r`, the last over the first. By default 1e-4, or 0.01 with more columns than rows.
        sample_weight: A weight for each row, which counts as repeats of it.
        offset: What is added to each row's score, as for `fit`.
        classes: All the labels, as for `fit`.
        missing: As for `fit`.
        key: A random key, for a model that needs one.

    Returns:
        The `(n,)` values from the largest down, for `grid={"l1": ...}`.

    Examples:
        >>> import jaxsl as sl
        >>> grid = sl.selection.penalties(sl.LinearRegression(), [[0], [1], [2]], [0, 3, 6], n=3)
        >>> [f"{l1:.4f}" for l1 in grid]
        ['2.0000', '0.0200', '0.0002']

    References:
        Friedman, Hastie and Tibshirani (2010), "Regularization paths for generalized linear models
        via coordinate descent", *Journal of Statistical Software*.
    """
    require_model(model)
    require_count("n", n, least=1)
    check_memory("There would be {} penalties", (n,), float, "ask for fewer", copies=3)
    if ratio is not None and not 0 < ratio < 1:
        raise ValueError(f"ratio must be between 0 and 1, not {ratio}.")
    inner = innermost(model)
    is_linear = isinstance(inner, Linear) and type(inner).fit is Linear.fit and inner.loss.smooth
    if not (is_linear or isinstance(inner, OrdinalRegression)) or getattr(model, "absorbs", False):
        raise TypeError(
            "penalties needs a model that takes l1, with no absorbed factors: a linear one with a "
            "smooth loss, or an ordinal one."
        )
    call = read_call(model, X, y, sample_weight, offset, missing)
    model, data, _, _ = prepare_inputs(call.wrapped(model), *call.rows, classes, is_penalised=True)
    largest, is_wide = fallbacks_on_demand(_largest, model, fittable(model, data), key)
    if is_traced(largest):
        least = jnp.where(is_wide, _WIDE_RATIO, _TALL_RATIO) if ratio is None else ratio
        return largest * least ** jnp.linspace(0, 1, n, dtype=largest.dtype)
    if not float(largest) > 0:
        raise ValueError(
            "No penalty is needed to zero the coefficients, or the intercept alone has no fit: "
            "check that y and some column of X vary."
        )
    least = ratio or (_WIDE_RATIO if is_wide else _TALL_RATIO)
    return jax.device_put((float(largest) * least ** np.linspace(0, 1, n)).astype(largest.dtype))


@padded()
@compiled
def _largest(model: Any, data: Dataset, key: Array | None) -> tuple[tuple[Array, Array], Array]:
    while isinstance(model, Pipeline):
        learned, key = model.learn(data, key)
        data = model.features(learned, data)
        model = model.model
    if isinstance(model, OrdinalRegression):
        model = model.linear(data.n_classes or 0)
    dtype = data.X.dtype
    model = model.replace(l1=None, l2=jnp.zeros((), dtype), solver=None)
    params = model.init_params(data, None)
    status = jnp.int32(Status.CONVERGED)
    if model.fit_intercept:
        nothing = Columns(jnp.zeros((len(data.y), 0), dtype), jnp.zeros(0, dtype))
        null, info, anchor = model.fit(data.replace(X=nothing), None, None)
        params = null.replace(coef=params.coef)
        status = info.status
    else:
        require_known(model.loss, "Without an intercept, penalties")
    problem = model.replace(loss=fitted_loss(model.loss, params)).problem(data)
    x = jnp.zeros(problem.shape, dtype)
    if model.fit_intercept:
        x = x.at[0].set(
            (anchor.level.ravel() - problem.centring.response) + anchor.above_level.ravel()
        )
    slopes = problem.evaluate(x).point.gradient[int(model.fit_intercept) :]
    largest = jnp.abs(slopes).max(initial=0) * (1 + _MARGIN * epsilon(slopes))
    is_wide = jnp.sum(data.row_weights > 0) < len(slopes)
    largest = nan_unless(data.valid & (status == Status.CONVERGED.value), largest)
    return (largest, is_wide), any_wants_fallback(data.valid, status, largest)
