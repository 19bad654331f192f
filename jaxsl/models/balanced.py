"""A classifier to which every class matters equally."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Model, Solution, Task, require_model
from jaxsl.core.pytree import along
from jaxsl.models.on_features import OnFeatures
from jaxsl.runtime.precision import safe_divide


class Balanced(OnFeatures):
    r"""Fit a classifier as if its classes were equally common, as `class_weight="balanced"` does.

    With K classes among the training rows, a row of class k has its weight multiplied by

    $$
    \frac{\sum_i w_i}{K \sum_{i : y_i = k} w_i}
    $$

    Each fit takes this from its own rows, and for fitting alone: a fold's test rows are scored as
    they are. Its parameters are the model's, and its probabilities are those of a balanced world.

    Args:
        model: any classifier that has one label a row.

    Examples:
        >>> import jaxsl as sl
        >>> result = sl.fit(sl.Balanced(sl.LogisticRegression()), [[0]] * 4, [0, 0, 0, 1])
        >>> print(f"{sl.predict_proba(result, [[0]])[0, 1]:.2f}")
        0.50
    """

    model: Model = along()

    def __post_init__(self) -> None:
        require_model(self.model)
        if self.model.task is Task.REGRESSION:
            raise TypeError(f"Balanced takes a classifier, not this {type(self.model).__name__}.")

    @property
    def table_support(self) -> None:
        return None

    @property
    def takes_sparse(self) -> bool:
        return self.model.takes_sparse

    @property
    def formula(self) -> Any:
        return self.model.formula

    @property
    def imputer(self) -> Any:
        return self.model.imputer

    @property
    def blanks_noise(self) -> bool:
        return self.model.blanks_noise

    @property
    def pads_queries(self) -> bool:
        return self.model.pads_queries

    def padded_rows(self, n_rows: int, n_columns: int, cost: int) -> int | None:
        return self.model.padded_rows(n_rows, n_columns, cost)

    def arrange(self, X: Any) -> Any:
        return self.model.arrange(X)

    def check_rows(self, X: Any, required: np.ndarray) -> None:
        self.model.check_rows(X, required)

    def init_params(self, data: Dataset, key: Array | None) -> Any:
        return self.model.init_params(_balanced(data), key)

    def fit(self, data: Dataset, init: Any, key: Array | None) -> Solution:
        return self.model.fit(_balanced(data), init, key)

    def apply(self, params: Any, X: Columns) -> Array:
        return self.model.apply(params, X)

    def apply_fitted(self, params: Any, state: Any, X: Columns) -> Array:
        return self.model.apply_fitted(params, state, X)

    def objective(self, params: Any, data: Dataset) -> Array:
        return self.model.objective(params, _balanced(data))


def _balanced(data: Dataset) -> Dataset:
    weight = data.row_weights
    members = jax.nn.one_hot(data.y, data.n_classes or 0, dtype=weight.dtype)
    totals = weight @ members
    factors = safe_divide(totals.sum() / jnp.sum(totals > 0, dtype=weight.dtype), totals)
    return data.replace(weight=weight * (members @ factors))
