"""A Fit from parameters that were trained elsewhere."""

from typing import Any

import jax
import numpy as np

from jaxsl.core.fit import UNSEEN, Fit
from jaxsl.core.labels import Labels
from jaxsl.core.model import Model, Task, require_model
from jaxsl.core.modules import trained, wrapped
from jaxsl.core.status import Info, Status
from jaxsl.inputs.arrays import as_numbers, working_dtype
from jaxsl.inputs.hyperparameters import checked
from jaxsl.inputs.labels import given_classes
from jaxsl.inputs.parameters import read_params
from jaxsl.models.linear import Linear, require_params
from jaxsl.runtime.placement import on_device


def from_params(model: Model, params: Any, *, classes: Any = None) -> Fit:
    """Make a `Fit` from parameters that were trained elsewhere.

    It predicts, prints and is saved like any other. Its status is `UNCHECKED`.

    Args:
        model: what the parameters are for. It cannot have a formula.
        params: shaped like those of `init_params`. The fit has their precision.
        classes: a classifier's labels, in the order of its scores, or with one score the negative
            first. By default they count from 0, where the model shows how many there are.

    Returns:
        A `Fit`. Having seen no data frame, it reads columns by position.

    Examples:
        >>> import numpy as np
        >>> import jaxsl as sl
        >>> params = sl.LinearParams(coef=np.array([2.0]), intercept=-1.0)
        >>> result = sl.from_params(sl.LogisticRegression(), params, classes=["no", "yes"])
        >>> sl.predict(result, [[0], [1]]).tolist()
        ['no', 'yes']
    """
    require_model(model)
    if model.formula:
        raise TypeError(
            "A formula's columns come from a data frame. Fit one, and use "
            "result.replace(params=params)."
        )
    leaves = [leaf for leaf in jax.tree.leaves(trained(params)) if hasattr(leaf, "dtype")]
    dtypes = [working_dtype(as_numbers("params", leaf)) for leaf in leaves or [0.0]]
    dtype = np.result_type(*dtypes)
    params = read_params("params", wrapped(params), dtype)
    labels = _labels(model, params, classes)
    shape: tuple[int, ...] = UNSEEN
    if isinstance(model, Linear):
        shape = np.shape(getattr(params, "coef", 0))[:1] or (1,)
        scores = None if labels is None else (labels.count,) * (model.task is Task.MULTICLASS)
        require_params(params, shape[0], scores)
    zero: Any = np.zeros((), dtype)
    origin: Any = np.zeros(shape, dtype)
    info = Info(np.int32(Status.UNCHECKED), np.int32(0), zero, zero)  # type: ignore[arg-type]
    result = Fit(checked(model, dtype), params, info, None, labels, None, origin, False, False)
    return on_device(result)


def _labels(model: Model, params: Any, classes: Any) -> Labels | None:
    name = type(model).__name__
    if model.task is Task.REGRESSION:
        if classes is not None:
            raise TypeError(f"classes= is for classifiers, not for this {name}.")
        return None
    if classes is None and model.task is Task.BINARY:
        classes = np.arange(2)
    elif classes is None and isinstance(model, Linear):
        classes = np.arange(max(2, np.size(getattr(params, "intercept", 0))))
    elif classes is None:
        raise TypeError(f"This {name} does not show how many classes there are; pass classes=.")
    labels = given_classes(classes)
    if model.task is Task.BINARY and labels.count != 2:
        raise ValueError(f"This {name} separates two classes, but classes lists {labels.count}.")
    return labels
