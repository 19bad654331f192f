"""Fitting a model."""

from typing import Any

import jax
from jax import Array, lax

from jaxsl.api.named import read_call
from jaxsl.api.outcome import (
    mark_invalid,
    raise_if_invalid,
    warn_unless_converged,
)
from jaxsl.core.dataset import Dataset
from jaxsl.core.fingerprint import fingerprint, is_quick_on_host
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model
from jaxsl.core.modules import wrapped
from jaxsl.core.padding import padded
from jaxsl.core.status import Status, any_wants_fallback, is_usable
from jaxsl.inputs.fittable import fittable
from jaxsl.inputs.parameters import read_params
from jaxsl.inputs.shares import level_shares
from jaxsl.inputs.training import Prepared, prepare_inputs
from jaxsl.inputs.weights import counted, require_kind
from jaxsl.models.on_features import behind_features, innermost
from jaxsl.runtime.compiling import compiled_with
from jaxsl.runtime.contexts import for_one_eager_fit
from jaxsl.runtime.fallback import fallbacks_on_demand
from jaxsl.runtime.placement import on_device
from jaxsl.runtime.tracing import is_eager, is_traced


def fit(
    model: Model,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    weights: str | None = None,
    offset: Any = None,
    classes: Any = None,
    missing: str = "raise",
    init: Any = None,
    key: Array | None = None,
) -> Fit:
    """Fit a model to data.

    This is a pure function, so `jit`, `vmap` and `grad` apply to it. Under `vmap` it gives a batch
    of fits, which the prediction functions take whole.

    Bad input raises, and a fit that does not converge warns. Traced values allow neither, so under
    a transform read `result.info.status`, or call `check` on the result afterwards. Bad traced
    input gives `INVALID_INPUT` and NaN parameters, for that entry of a batch alone.

    Args:
        model: what to fit, such as `LogisticRegression(l2=1e-3)`.
        X: (n, d) numbers, as an array or a data frame, or for a linear model a SciPy sparse matrix.
            A frame's text columns become indicators. The fit has X's precision, which is float32
            unless JAX's x64 is on.
        y: (n,) labels, or (n,) or (n, K) responses. Labels are any values that sort, and the last
            of two classes is positive. For the `Softmax` loss y may be (n, K) probabilities, and
            for `OneVsRest` (n, K) of 0 and 1, with many labels a row. For a data frame it may be a
            column's name, or a formula such as `"y ~ a + b"`. The weights and offset may be names
            too. Named columns are no features, and the fit keeps the names for later calls.
        sample_weight: (n,) repeat counts. A row of weight zero is deleted, whatever it holds. In
            k-NN a positive weight multiplies the row's vote instead.
        weights: what `sample_weight` means: `"frequency"`, `"precision"`, `"trials"` or
            `"sampling"`. The fit keeps it for `inference`. It changes only a fit that estimates
            variances, as with smooths and random effects.
        offset: a known part of the score: a number, (n,) or (n, K). A fit that has one needs one to
            predict.
        classes: every label, in order, where y may lack some. By default they have the order of
            a categorical y, or else are sorted. A K-class model needs them if y is traced.
        missing: `"drop"` deletes each row that has a gap in a column that is used, and counts it in
            `n_dropped`. The fit then predicts NaN for such rows.
        init: parameters, or an earlier `Fit`, to start from.
        key: the source of any randomness in the model, from `jax.random.key`.

    Returns:
        A `Fit`, with what was learned in `params` and the solver's report in `info`.

    Raises:
        ValueError: if shapes disagree, or if concrete input has NaN or inf in a row that counts, a
            bad label, only one class, or a weight or hyperparameter out of range.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import jaxsl as sl
        >>> X, y = [[0], [0], [0], [1], [1], [1]], ["no", "no", "yes", "no", "yes", "yes"]
        >>> result = sl.fit(sl.LogisticRegression(), X, y)
        >>> sl.predict(result, [[0], [1]]).tolist()
        ['no', 'yes']

        Three ridge penalties at once:

        >>> def ridge(l2):
        ...     return sl.fit(sl.LinearRegression(l2=l2), [[0], [1], [2]], [1, 3, 5])
        >>> path = jax.vmap(ridge)(np.array([0.0, 1.0, 2.0]))
        >>> print(np.array(path.params.coef)[:, 0].round(2))
        [2.  0.8 0.5]
    """
    loss = getattr(behind_features(model), "loss", None)
    require_kind(weights, loss)
    call = read_call(model, X, y, sample_weight, offset, missing)
    prepared = prepare_inputs(call.wrapped(model), *call.rows, classes)
    prepared = prepared._replace(data=counted(prepared.model, loss, prepared.data, weights))
    if init is not None:
        params = init.params if isinstance(init, Fit) else init
        init = read_params("init", wrapped(params), prepared.data.X.dtype)
    shares = level_shares(prepared.data, prepared.schema)
    result = call.told(fit_prepared(prepared, init, key)).replace(_weights=weights, _shares=shares)
    if is_traced(prepared.data.weight):
        result = _without_deleted_rows(result, prepared.data.weight)
    raise_if_invalid(result)
    status = result.info.status
    if is_traced((status, prepared.data)):
        warn_unless_converged(result.info, result.model)
    elif not is_usable(Status(int(status))):
        from jaxsl.api.causes import warn_of_trouble  # Slow to import.

        warn_of_trouble(result, prepared.data, init, key)
    return result


def _without_deleted_rows(result: Fit, weight: Any) -> Fit:
    """Fits of a batch share the rows that any of them has, until here."""

    def keeps_rows(node: Any) -> bool:
        return hasattr(type(node), "_without_deleted")

    def own(node: Any) -> Any:
        return node._without_deleted(weight) if keeps_rows(node) else node

    params = jax.tree.map(own, result._wrapped_params, is_leaf=keeps_rows)
    return result.replace(params=params, _state=result._state)


def fit_prepared(prepared: Prepared, init: Any, key: Array | None) -> Fit:
    model, data, labels, schema = prepared
    model = model.for_y(data.y)
    data = fittable(model, data)
    has_inference = hasattr(innermost(model), "view")
    rows = fingerprint(data) if has_inference and is_quick_on_host(data) else None
    arguments = model, data, init, key, has_inference and rows is None
    with for_one_eager_fit(is_eager()):
        (params, state), info, found = fallbacks_on_demand(_fit, *arguments)
    rows = found if rows is None else rows
    held, origin, rows = on_device((model.as_fitted(state), data.X.origin, rows))
    used_weights = data.weight is not None
    used_offset = data.offset is not None
    return Fit(
        held, params, info, schema, labels, state, origin, used_weights, used_offset, None, rows
    )


@padded(columns=True)
@compiled_with("takes_fingerprint")
def _fit(
    model: Model, data: Dataset, init: Any, key: Array | None, takes_fingerprint: bool
) -> tuple[Any, Array]:
    # Data that the user's own jit closes over would be constant-folded, for seconds.
    data = jax.tree.map(lax.optimization_barrier, data)
    solution = model.fit(data, init, key)
    rows = fingerprint(data) if takes_fingerprint else None
    learned, info = mark_invalid(data.valid, (solution.params, solution.state), solution.info)
    is_wanted = any_wants_fallback(data.valid, info.status, learned)
    return (learned, info, rows), is_wanted
