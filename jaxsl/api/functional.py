"""A model as pure functions of its parameters, for use with any optimiser.

Parameters do not know which levels of a data frame they stand for. So `apply` and `objective` take
a Fit in place of its model, and then encode a frame as that fit's was.
"""

from typing import Any

from jax import Array

from jaxsl.core.dataset import Columns, Dataset, add_offset
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model, require_model
from jaxsl.core.modules import unwrapped, wrapped
from jaxsl.core.padding import padded
from jaxsl.core.pytree import BY_ROW
from jaxsl.core.schema import Schema
from jaxsl.inputs.arrays import arranged, rounded, working_dtype
from jaxsl.inputs.columns import as_columns
from jaxsl.inputs.frames import read_table
from jaxsl.inputs.hyperparameters import checked
from jaxsl.inputs.parameters import read_params
from jaxsl.inputs.training import prepare_inputs, read_offset
from jaxsl.inputs.vectors import require_aligned
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.precision import nan_unless


def init_params(
    model: Model,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    key: Array | None = None,
) -> Any:
    """Make parameters of the right shapes to start from: zeros, for a linear model.

    With `objective`, `apply` and `from_params`, it lets you train a model in a loop of your own.

    Args:
        model: what the parameters are for.
        X: (n, d) rows, as for `fit`.
        y: their labels or responses, which set the number of scores.
        sample_weight: (n,) repeat counts.
        offset: a known part of the score: a number, (n,) or (n, K).
        classes: every label, where y may lack some.
        key: the source of any randomness in the model, as when `Differentiable` draws its start.

    Returns:
        A pytree of the same type and shapes as the `params` of this model's fit.

    Examples:
        >>> import jaxsl as sl
        >>> params = sl.init_params(sl.SoftmaxRegression(), [[0], [1], [2]], ["a", "b", "c"])
        >>> params.coef.tolist(), params.intercept.tolist()
        ([[0.0, 0.0, 0.0]], [0.0, 0.0, 0.0])
    """
    model, data, _, _ = prepare_inputs(model, X, y, sample_weight, offset, classes)
    return unwrapped(_init_params(model, data, key))


def apply(model: Model | Fit, params: Any, X: Any, *, offset: Any = None) -> Array:
    """Score the rows of X, as a pure function of the parameters.

    Args:
        model: a model, or a `Fit`, so that a data frame is encoded as that fit's was.
        params: the parameters of one fit, shaped like those of `init_params`.
        X: (n, d) rows to score.
        offset: a known part of their scores: a number, (n,) or (n, K).

    Returns:
        The scores, (n,) or (n, K), as `decision_function` gives them.

    Examples:
        >>> import numpy as np
        >>> import jaxsl as sl
        >>> params = sl.LinearParams(coef=np.array([2.0]), intercept=1.0)
        >>> sl.apply(sl.LinearRegression(), params, [[0], [1], [2]]).tolist()
        [1.0, 3.0, 5.0]
    """
    model, schema = _model_and_schema(model)
    require_aligned(X=X, offset=offset)
    X = arranged(model, read_table(X, schema, None, model)[0])
    dtype = working_dtype(X)
    params = read_params("params", wrapped(params), dtype, allow_nan=True)
    offset = None if offset is None else rounded(read_offset(offset, X.shape[0]), dtype)
    return _apply(checked(model, dtype), params, as_columns(X, dtype), offset)


def objective(
    model: Model | Fit,
    params: Any,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
) -> Array:
    """Evaluate what `fit` minimises, as a scalar for `jax.grad` and `jax.hessian`.

    For a model with a loss, that is the weighted mean loss plus the penalty. For a multiclass
    wrapper, it is the sum of the members' objectives.

    Args:
        model: a model, or a `Fit`, so that a data frame and the labels are encoded as its were.
        params: where to evaluate it, shaped like those of `init_params`.
        X: (n, d) rows, as for `fit`.
        y: their labels or responses.
        sample_weight: (n,) repeat counts.
        offset: a known part of the score: a number, (n,) or (n, K).
        classes: every label. With it, the rows may all be of one class, as a minibatch's can.

    Returns:
        The objective, of shape ().

    Raises:
        TypeError: if the model is not fitted by minimising an objective, as LDA and k-NN are not.

    Examples:
        At zero, half the mean of `y**2`; and the slope in the intercept, which is `-mean(y)`:

        >>> import jax
        >>> import jaxsl as sl
        >>> model, X, y = sl.LinearRegression(), [[0], [1], [2]], [1, 3, 5]
        >>> params = sl.init_params(model, X, y)
        >>> value, slope = jax.value_and_grad(lambda p: sl.objective(model, p, X, y))(params)
        >>> print(f"{value:.2f} {slope.intercept:.2f}")
        5.83 -3.00
    """
    if isinstance(model, Fit) and classes is None:
        classes = model.classes
    model, schema = _model_and_schema(model)
    rows = X, y, sample_weight, offset, classes
    model, data, _, _ = prepare_inputs(
        model, *rows, allow_one_class=classes is not None, schema=schema
    )
    params = read_params("params", wrapped(params), data.X.dtype, allow_nan=True)
    return _objective(model, params, data)


def _model_and_schema(given: Model | Fit) -> tuple[Model, Schema | None]:
    if isinstance(given, Fit):
        return given.model, given._schema
    require_model(given)
    return given, None


@compiled
def _init_params(model: Model, data: Dataset, key: Array | None) -> Any:
    return model.for_y(data.y).init_params(data, key)


@padded(queries=("X", "offset"), gives=BY_ROW)
@compiled
def _apply(model: Model, params: Any, X: Columns, offset: Array | None) -> Array:
    return add_offset(model.apply(params, X), offset)


@padded()
@compiled
def _objective(model: Model, params: Any, data: Dataset) -> Array:
    return nan_unless(data.valid, model.for_y(data.y).objective(params, data))
