"""The delta method: the error of a function of a fit, from its gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jaxsl.core.fit import Fit
from jaxsl.inference.distribution import Distribution
from jaxsl.inference.estimates import Estimates
from jaxsl.inference.inputs import (
    describe_method,
    prepare_training_rows,
    require_one_response,
    require_own_rows,
)
from jaxsl.inference.linearised import Chart, linearised
from jaxsl.inputs.queries import require_fit
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.fallback import fallbacks_on_demand
from jaxsl.runtime.limits import check_memory
from jaxsl.runtime.precision import nan_unless
from jaxsl.runtime.tracing import is_traced


def delta(
    result: Fit, X: Any, y: Any = None, *, of: Callable[[Fit], Any], **options: Any
) -> Estimates:
    r"""Estimate any function of a fit, with a standard error by the delta method.

    JAX takes the function's gradient `g` in the parameters, whose covariance is `V`:

    $$
    \mathrm{se} = \sqrt{g^\top V g}
    $$

    Args:
        result: A `Fit`, or a batch of them.
        X: The inputs that were fitted.
        y: The responses or labels that were fitted, unless the fit keeps their name.
        of: A traceable function of one `Fit`, which gives numbers as an array or any pytree.
        **options: Those of `summary`, such as `cov=` and `level=`, but not `reference=`.

    Returns:
        An `Estimates`, whose `estimate`, `se`, `statistic` and `p_value` are each shaped as
            `of(result)` is. `conf_int` has a last axis for its two ends.

    Examples:
        Where does the line cross zero?

        >>> import jaxsl as sl
        >>> X, y = [[0], [1], [2], [3], [4]], [4.1, 2.9, 2.2, 0.8, 0.1]
        >>> result = sl.fit(sl.LinearRegression(), X, y)
        >>> def crossing(fit):
        ...     return -fit.params.intercept / fit.params.coef[0]
        >>> root = sl.inference.delta(result, X, y, of=crossing)
        >>> print(f"{root.estimate:.3f} +- {root.se:.3f}")
        4.000 +- 0.145
    """
    if "reference" in options:
        raise TypeError("delta takes no reference=; subtract that class's coefficients in of.")
    if not callable(of):
        raise TypeError(f"of must be a function of the Fit, not {of!r}.")

    def for_one(result: Fit) -> Estimates:
        fitted, data, method = prepare_training_rows(result, X, y, **options)
        require_one_response("delta", data)
        reported, chart, status = fallbacks_on_demand(linearised, fitted, data, method)
        require_own_rows(result, status)
        distribution = reported.distribution
        estimate, se, test_se, is_flat = _propagated(Partial(of), result, chart, distribution)
        if not is_traced(is_flat) and is_flat:
            raise ValueError(
                "of does not change with the parameters, as labels do not, so the delta method "
                "can give it no error. Use probabilities or scores, such as predict_proba's."
            )
        text = describe_method(result, data, method)
        return Estimates(
            estimate,
            se,
            distribution.df,
            jax.device_put(method.level),
            status,
            method=text,
            _test_se=test_se,
        )

    require_fit(result)
    return result.map(for_one)


@compiled
def _propagated(of: Partial, result: Fit, chart: Chart, distribution: Distribution) -> Any:
    dtype = chart.x.dtype

    def evaluate(fit: Fit) -> Any:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), of(fit))

    def after(dx: Array, du: Array) -> Array:
        return ravel_pytree(evaluate(chart.moved(result, dx, du)))[0]

    estimate = evaluate(result)
    flat, unravel = ravel_pytree(estimate)
    if not flat.size:
        raise ValueError("of must return at least one number.")
    work = "The delta method would hold {} derivatives"
    check_memory(work, (flat.size, chart.x.size), dtype, "ask for fewer at a time", copies=4)
    jacobian = jax.jacrev if flat.size < chart.x.size else jax.jacfwd
    gradients = jacobian(after, (0, 1))(*chart.origin)
    is_flat = ~jnp.hstack([part.reshape(flat.size, -1) for part in gradients]).any(axis=1)
    se = distribution.standard_errors(chart.loadings(distribution, *gradients))
    se = jax.vmap(nan_unless)(~is_flat, se)
    test_se = jax.vmap(nan_unless)(~distribution.is_biased(gradients[0]), se)
    return estimate, unravel(se), unravel(test_se), is_flat.all()
