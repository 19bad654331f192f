"""Predicting each row by a fit that did not see it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.api.named import read_call
from jaxsl.api.prediction import with_nan_labels
from jaxsl.core.labels import Labels
from jaxsl.core.model import Model
from jaxsl.core.status import Info
from jaxsl.core.tabular import Tabular
from jaxsl.reports.fits import class_names
from jaxsl.reports.table import Table, by_row, of_columns
from jaxsl.runtime.compiling import compiled, compiled_for_each
from jaxsl.runtime.placement import on_device
from jaxsl.runtime.precision import where
from jaxsl.runtime.tracing import is_traced
from jaxsl.selection.budget import DEFAULT_MEMORY, map_fits
from jaxsl.selection.shared_data import SharedData, needs_fallback, warn_of_failures
from jaxsl.selection.splits import Splits, read_splits, require_tested_classes


class CrossPrediction(Tabular):
    """Each row's prediction from the split that held it out, as `cross_predict` returns them.

    A row that no split holds out, or that was deleted, has NaN.

    Attributes:
        decision_function: `(n,)` or `(n, K)` scores.
        probabilities: `(n, K)`, or None for a model that has none.
        info: How each split's fit ended.

    Examples:
        >>> import jaxsl as sl
        >>> X, y = [[0], [1], [0], [1]], ["a", "b", "a", "b"]
        >>> sl.selection.cross_predict(sl.LogisticRegression(l2=0.1), X, y, 2).prediction.tolist()
        ['a', 'b', 'a', 'b']
    """

    decision_function: Array
    probabilities: Array | None
    info: Info
    # The means, or the positions in the classes.
    _outcome: Array
    _labels: Labels | None

    @property
    def prediction(self) -> Any:
        """The means or the labels, as `predict` gives them."""
        labels = self._labels
        index: Any = self._outcome
        if labels is None:
            return index
        is_table = index.ndim > self.info.status.ndim
        if is_traced(self) or self.info.status.ndim > 1:
            if labels.numbers is not None and not is_table:
                return where(index < 0, jnp.nan, jnp.take_along_axis(labels.numbers, index, -1))
            if is_traced(self) and not is_table:
                raise TypeError(
                    "JAX cannot hold these labels, so read prediction outside jit and vmap."
                )
        if is_traced(self):
            return index
        index = np.asarray(index)
        values = index if is_table else np.asarray(labels.values)[index]
        return with_nan_labels(index, values) if (index < 0).any() else values

    def _columns(self) -> dict[str, Any]:
        figures = {"prediction": self.prediction, "probability": self.probabilities}
        return by_row(self.info.status.shape[:-1], figures, class_names(self._labels))

    def _table(self) -> Table:
        return of_columns(self._columns())


def cross_predict(
    model: Model,
    X: Any,
    y: Any,
    splits: Any = 5,
    *,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    missing: str = "raise",
    key: Array | None = None,
    memory: float = DEFAULT_MEMORY,
) -> CrossPrediction:
    """Predict each row by the fit of the split that holds it out.

    A pipeline's transforms are learned afresh in each split. The call can be traced.

    Args:
        model: The model to fit.
        X: The inputs, with `n` rows, as for `fit`.
        y: The responses or labels, a column's name or a formula, as for `fit`.
        splits: As for `cross_validate`. No two may hold out the same row.
        sample_weight: `(n,)` weights, which multiply the training weights.
        offset: What is added to each row's score, as for `fit`.
        classes: All the labels, as for `fit`.
        missing: As for `fit`.
        key: A random key, for a model that needs one.
        memory: About how many bytes of scratch a chunk of fits may take.

    Returns:
        A `CrossPrediction`, with a `prediction` and any `probabilities` for each row.

    Examples:
        The halves have slopes of 1 and 3, and each predicts the other.

        >>> import jaxsl as sl, numpy as np
        >>> X, y = [[-1], [1], [-1], [1]], [-1, 1, -3, 3]
        >>> found = sl.selection.cross_predict(sl.LinearRegression(), X, y, 2)
        >>> print(np.array(found.prediction).round(2))
        [-3.  3. -1.  1.]
    """
    call = read_call(model, X, y, sample_weight, offset, missing)
    model, shared = SharedData.prepare(call.wrapped(model), *call.rows, classes, key)
    splits = read_splits(splits, shared.data)
    require_tested_classes(splits, shared.data, shared.labels)
    if not is_traced(splits) and (counts := np.count_nonzero(splits.test, axis=0)).max() > 1:
        raise ValueError(
            f"Row {counts.argmax()} is held out by {counts.max()} splits, so it has no one "
            "prediction. Use splits that part the rows, such as kfold."
        )
    anonymous = shared.anonymous()
    scores, info = map_fits(memory, _scores_of_split, (anonymous, model), splits.train)
    warn_of_failures(info)
    scores, probabilities, outcome = _held_out(anonymous, model, splits, scores)
    return on_device(CrossPrediction(scores, probabilities, info, outcome, shared.labels))


@compiled_for_each
def _scores_of_split(common: tuple[SharedData, Model], train: Array) -> tuple[Any, Array]:
    shared, model = common
    result = shared.fit(model, train)
    return (shared.scores(result), result.info), needs_fallback(result)


@compiled
def _held_out(shared: SharedData, model: Model, splits: Splits, scores: Array) -> tuple[Any, ...]:
    model = model.for_y(shared.data.y)
    own = scores[splits.test.argmax(axis=0), jnp.arange(shared.n_rows)]
    has_one = (jnp.count_nonzero(splits.test, axis=0) == 1) & (shared.data.row_weights > 0)
    own = where(jnp.expand_dims(has_one, range(1, own.ndim)), own, jnp.nan)
    if shared.labels is None:
        return own, None, model.mean(own)
    try:
        probabilities = model.probabilities(own)
    except TypeError:  # As with a hinge.
        probabilities = None
    return own, probabilities, model.positions(own)
