"""Predicting from a Fit. Over a batch of fits, every result has the batch axes first."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Columns
from jaxsl.core.fit import Fit
from jaxsl.core.model import Task
from jaxsl.core.padding import padded
from jaxsl.core.pytree import BY_ROW
from jaxsl.core.status import is_usable
from jaxsl.inputs.arrays import as_numbers, is_sharded, rounded
from jaxsl.inputs.queries import prepare_queries, require_fit
from jaxsl.inputs.sharded import on_host
from jaxsl.runtime.compiling import compiled_with
from jaxsl.runtime.limits import check_row_memory
from jaxsl.runtime.tracing import is_traced

Reading = Callable[[Fit, Array, Any], Any]


def decision_function(
    result: Fit, X: Any, *, offset: Any = None, unseen: str | None = None
) -> Array:
    """Compute the scores that predictions are made from.

    A linear model's score is `X @ coef + intercept`: the log odds in logistic regression, and the
    log of the mean in Poisson regression. Each model says what its own scores are.

    Args:
        result: a fit, or a batch of them.
        X: (n, d) rows to score. In an array, a row that holds NaN gets NaN.
        offset: a known part of their scores: a number, (n,) or (n, K). It is needed if the fit had
            one.
        unseen: as for `predict`.

    Returns:
        The scores, (n,), or (n, K) for K classes or outputs, after any batch axes. A classifier's
            single score is positive for the later class. `OrdinalRegression` has K - 1 scores.

    Examples:
        >>> import numpy as np
        >>> import jaxsl as sl
        >>> params = sl.LinearParams(coef=np.array([2.0]), intercept=-1.0)
        >>> result = sl.from_params(sl.LogisticRegression(), params)
        >>> sl.decision_function(result, [[0], [1]]).tolist()
        [-1.0, 1.0]
    """
    return _for_rows(result, X, offset, unseen, _scores)


def predict(
    result: Fit, X: Any, *, offset: Any = None, unseen: str | None = None, threshold: Any = None
) -> Array | np.ndarray:
    """Predict the mean response, or the likeliest of your own labels.

    No label stands for a NaN score. If the fit drops gaps, `unseen` is given or an entry of a batch
    has failed, such rows are NaN in an array of floats or objects. Otherwise they are an error. A
    traced call gives NaN for float labels, and for whole numbers one that is no class. Booleans
    have no such value, so use `predict_index` for them.

    Args:
        result: a fit, or a batch of them.
        X: (n, d) rows. A data frame is encoded as the training rows were.
        offset: a known part of their scores: a number, (n,) or (n, K). It is needed if the fit had
            one; pass 0 for rates. A column that was named as the offset is looked up in X.
        unseen: what a level that training lacked stands for. `"nan"` gives its row NaN, and
            `"average"` mixes the levels as the training rows did. By default it is refused.
        threshold: for two classes, the probability from which a row is put in the later one; for
            many labels a row, likewise for each.

    Returns:
        An (n,) array, or (n, K) for K outputs, after any batch axes. A fit to many labels a row
            gives (n, K) of 0 and 1. Labels that JAX cannot hold, such as text, come back in NumPy.

    Raises:
        ValueError: if a classifier's score is NaN, as when a row holds NaN or the fit failed.
        TypeError: if the call is traced and JAX cannot hold the labels.

    Examples:
        >>> import numpy as np
        >>> import jaxsl as sl
        >>> line = sl.fit(sl.LinearRegression(), [[0], [1], [2]], [1, 3, 5])
        >>> print(np.array(sl.predict(line, [[3], [10]])).round(2))
        [ 7. 21.]
        >>> X, y = [[0], [0], [0], [1], [1], [1]], ["no", "no", "yes", "no", "yes", "yes"]
        >>> sl.predict(sl.fit(sl.LogisticRegression(), X, y), [[0], [1]]).tolist()
        ['no', 'yes']
    """
    require_fit(result)
    labels = result._labels
    if labels is None and threshold is None:
        return _for_rows(result, X, offset, unseen, _mean)
    _require_classifier("threshold", result)
    index, label = _for_rows(result, X, offset, unseen, _index_and_label, threshold)
    if not is_traced(index) and (not is_sharded(index) or index.min() < 0):
        on_rows = np.asarray(on_host(index))
        if (on_rows < 0).any():
            if not (unseen or (result._roles and result._roles.drops)):
                _refuse_undecided(result, on_rows)
            return with_nan_labels(
                on_rows,
                on_rows if result.model.has_many_labels else _labels_of(labels, on_rows, label),
            )
    if result.model.has_many_labels:
        return index
    return label if labels.numbers is not None else _labels_of(labels, index, label)  # type: ignore[union-attr]


def predict_index(
    result: Fit, X: Any, *, offset: Any = None, unseen: str | None = None, threshold: Any = None
) -> Array:
    """Predict each row's class, as its position in `result.classes`.

    Unlike `predict`, it can be traced whatever the labels are, and a NaN score is not an error.

    Args:
        result: a classifier's fit, or a batch of them.
        X: (n, d) rows to classify.
        offset: a known part of their scores. It is needed if the fit had one.
        unseen: as for `predict`.
        threshold: as for `predict`.

    Returns:
        An (n,) array of int32, after any batch axes, with -1 where a score is NaN. A fit to many
            labels a row gives (n, K) of 0 and 1, or -1.

    Examples:
        >>> import numpy as np
        >>> import jaxsl as sl
        >>> X, y = [[0], [0], [0], [1], [1], [1]], ["no", "no", "yes", "no", "yes", "yes"]
        >>> result = sl.fit(sl.LogisticRegression(), X, y)
        >>> sl.predict_index(result, [[0], [1], [np.nan]]).tolist()
        [0, 1, -1]
    """
    _require_classifier("predict_index", result)
    return _for_rows(result, X, offset, unseen, _index, threshold)


def predict_proba(result: Fit, X: Any, *, offset: Any = None, unseen: str | None = None) -> Array:
    """Predict the probability of each class.

    Args:
        result: a classifier's fit, or a batch of them.
        X: (n, d) rows to score.
        offset: a known part of their scores. It is needed if the fit had one.
        unseen: as for `predict`.

    Returns:
        An (n, K) array, also for two classes, after any batch axes. It has a column for each of
            `result.classes`. A row sums to 1, unless the fit is to many labels a row.

    Raises:
        TypeError: if the fit is a regression, or has no probabilities, as with a hinge loss.

    Examples:
        >>> import numpy as np
        >>> import jaxsl as sl
        >>> X, y = [[0], [0], [0], [1], [1], [1]], ["no", "no", "yes", "no", "yes", "yes"]
        >>> result = sl.fit(sl.LogisticRegression(), X, y)
        >>> result.classes.tolist()
        ['no', 'yes']
        >>> print(np.array(sl.predict_proba(result, [[0], [1]])).round(2))
        [[0.67 0.33]
         [0.33 0.67]]
    """
    _require_classifier("predict_proba", result)
    return _for_rows(result, X, offset, unseen, _probabilities)


def predict_log_proba(
    result: Fit, X: Any, *, offset: Any = None, unseen: str | None = None
) -> Array:
    """Predict the logarithm of each class's probability.

    It is `log(predict_proba(result, X))`, taken from the scores, so that it does not round to -inf.

    Args:
        result: a classifier's fit, or a batch of them.
        X: (n, d) rows to score.
        offset: a known part of their scores. It is needed if the fit had one.
        unseen: as for `predict`.

    Returns:
        An (n, K) array, after any batch axes, with a column for each of `result.classes`.

    Examples:
        >>> import numpy as np
        >>> import jaxsl as sl
        >>> params = sl.LinearParams(coef=np.array([1.0]), intercept=0.0)
        >>> result = sl.from_params(sl.LogisticRegression(), params)
        >>> sl.predict_proba(result, [[500]])[0, 0].item()
        0.0
        >>> sl.predict_log_proba(result, [[500]])[0, 0].item()
        -500.0
    """
    _require_classifier("predict_log_proba", result)
    return _for_rows(result, X, offset, unseen, _log_probabilities)


def with_nan_labels(index: np.ndarray, labels: Any) -> np.ndarray:
    """With NaN wherever a row has no class, in floats if they hold the labels and else objects."""
    labels = np.asarray(labels)
    is_exact = labels.dtype.kind in "iuf" and np.all(np.abs(labels[index >= 0]) < 2**53)
    return np.where(index < 0, np.nan, labels.astype(float if is_exact else object))


def _labels_of(labels: Any, index: Any, numbers: Any) -> Any:
    if labels.numbers is not None:
        return on_host(numbers)
    if is_traced(index):
        raise TypeError(
            "JAX cannot hold these labels, so predict cannot be traced. Use predict_index, and "
            "look its answer up in result.classes afterwards."
        )
    return labels.values[np.asarray(on_host(index))]


def _for_rows(
    result: Fit, X: Any, offset: Any, unseen: str | None, reading: Reading, threshold: Any = None
) -> Any:
    require_fit(result)
    if unseen == "average" and result.info.status.ndim:  # Each entry has its own average.
        return result.map(lambda entry: _for_rows(entry, X, offset, unseen, reading, threshold))
    if threshold is not None:
        if (
            result.model.task is not Task.BINARY
            and not result.model.has_many_labels
            and getattr(result._labels, "count", 0) != 2
        ):
            raise TypeError("threshold is for two classes, or for many labels a row.")
        threshold = rounded(as_numbers("threshold", threshold), np.dtype(result._origin.dtype))
        if threshold.ndim or not (is_traced(threshold) or 0 <= threshold <= 1):
            raise ValueError(f"threshold must be one probability, from 0 to 1, not {threshold}.")
    return _read(*prepare_queries(result, X, offset, unseen), threshold, reading)


@padded(columns=True, queries=("X", "offset"), gives=BY_ROW)
@compiled_with("reading")
def _read(result: Fit, X: Columns, offset: Array | None, threshold: Any, reading: Reading) -> Any:
    def read_one(result: Fit) -> Any:
        scores = result._scores(X, offset)
        if not result._has_seen_X:
            _require_a_score_for_each_class(result, scores)
        work = "The rows would have {} scores"
        remedy = "pass them in batches"
        check_row_memory(work, scores.shape, X, remedy, varies_with=scores)
        return reading(result, scores, threshold)

    return result.map(read_one)


def _scores(result: Fit, scores: Array, _: None) -> Array:
    return scores


def _mean(result: Fit, scores: Array, _: None) -> Array:
    return result.model.mean(scores)


def _probabilities(result: Fit, scores: Array, _: None) -> Array:
    return result.model.probabilities(scores)


def _log_probabilities(result: Fit, scores: Array, _: None) -> Array:
    return result.model.log_probabilities(scores)


def _index(result: Fit, scores: Array, threshold: Array | None) -> Array:
    if threshold is None:
        return result.model.positions(scores)
    chances = result.model.probabilities(scores)
    chances = chances if result.model.has_many_labels else chances[:, 1]
    return jnp.where(jnp.isnan(chances + threshold), -1, (chances >= threshold).astype(jnp.int32))


def _index_and_label(result: Fit, scores: Array, threshold: Any) -> tuple[Array, Array | None]:
    index = _index(result, scores, threshold)
    classes = None if result._labels is None else result._labels.numbers
    if classes is None or result.model.has_many_labels:
        return index, None
    label = classes[index.clip(0)]
    if classes.dtype.kind == "b":
        return index, label
    if classes.dtype.kind == "f":
        return index, jnp.where(index < 0, jnp.nan, label)
    # A row with no score gets a whole number that is no class.
    least, most = (
        classes.dtype.type(end)
        for end in (jnp.iinfo(classes.dtype).min, jnp.iinfo(classes.dtype).max)
    )
    return index, jnp.where(index < 0, jnp.where(classes.min() > least, least, most), label)


def _refuse_undecided(result: Fit, index: np.ndarray) -> None:
    """An entry of a batch that failed does not stop the others."""
    index = index.min(axis=-1) if result.model.has_many_labels else index
    if result.info.status.ndim:
        index = np.where(is_usable(np.asarray(result.info.status))[..., None], index, 0)
    if (index < 0).any():
        *entry, row = np.argwhere(index < 0)[0].tolist()
        raise ValueError(
            f"The score of row {row}{f' under fit {entry}' if entry else ''} is NaN, so it has no "
            "label: either that row of X holds NaN or inf, or the fit failed (see check). "
            "predict_index gives -1 for such rows."
        )


def _require_a_score_for_each_class(result: Fit, scores: Array) -> None:
    """Nothing else has compared given parameters with their classes."""
    model = result.model
    if result._labels is None:
        return
    count = 2 if scores.ndim == 1 else scores.shape[1] + model.orders_classes
    if count != result._labels.count:
        raise ValueError(
            f"The parameters give scores for {count} classes, but there are {result._labels.count}."
        )


def _require_classifier(verb: str, result: Fit) -> None:
    require_fit(result)
    if result._labels is None:
        raise TypeError(f"{verb} is for classifiers, and this fit is a regression; use predict.")
