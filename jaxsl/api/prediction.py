"""Predicting from a Fit. Over a batch of fits, every result has the batch axes first."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Columns
from jaxsl.core.fit import Fit
from jaxsl.core.padding import padded
from jaxsl.core.pytree import BY_ROW
from jaxsl.inputs.arrays import is_sharded
from jaxsl.inputs.queries import prepare_queries, require_fit
from jaxsl.inputs.sharded import on_host
from jaxsl.runtime.compiling import compiled_with
from jaxsl.runtime.limits import check_row_memory
from jaxsl.runtime.tracing import is_traced

Reading = Callable[[Fit, Array], Any]


def decision_function(result: Fit, X: Any, *, offset: Any = None) -> Array:
    """Compute the scores that predictions are made from.

    A linear model's score is `X @ coef + intercept`: the log odds in logistic regression, and the
    log of the mean in Poisson regression. Each model says what its own scores are.

    Args:
        result: a fit, or a batch of them.
        X: (n, d) rows to score. In an array, a row that holds NaN gets NaN.
        offset: a known part of their scores: a number, (n,) or (n, K). It is needed if the fit had
            one.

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
    return _read(*prepare_queries(result, X, offset), _scores)


def predict(result: Fit, X: Any, *, offset: Any = None) -> Array | np.ndarray:
    """Predict the mean response, or the likeliest of your own labels.

    No label stands for a NaN score, so for a classifier one is an error. A traced call cannot
    raise: it gives NaN for float labels, and the first class for whole numbers. Prefer
    `predict_index` there.

    Args:
        result: a fit, or a batch of them.
        X: (n, d) rows. A data frame is encoded as the training rows were.
        offset: a known part of their scores: a number, (n,) or (n, K). It is needed if the fit had
            one; pass 0 for rates.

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
    queries = prepare_queries(result, X, offset)
    if labels is None:
        return _read(*queries, _mean)
    index, label = _read(*queries, _index_and_label)
    if not is_traced(index) and (not is_sharded(index) or index.min() < 0):
        on_rows = np.asarray(on_host(index))
        _refuse_undecided(on_rows.min(axis=-1) if result.model.has_many_labels else on_rows)
    if result.model.has_many_labels:
        return index
    if labels.numbers is not None:
        return label
    if is_traced(index):
        raise TypeError(
            "JAX cannot hold these labels, so predict cannot be traced. Use predict_index, and "
            "look its answer up in result.classes afterwards."
        )
    return labels.values[np.asarray(on_host(index))]


def predict_index(result: Fit, X: Any, *, offset: Any = None) -> Array:
    """Predict each row's class, as its position in `result.classes`.

    Unlike `predict`, it can be traced whatever the labels are, and a NaN score is not an error.

    Args:
        result: a classifier's fit, or a batch of them.
        X: (n, d) rows to classify.
        offset: a known part of their scores. It is needed if the fit had one.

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
    return _read(*prepare_queries(result, X, offset), _index)


def predict_proba(result: Fit, X: Any, *, offset: Any = None) -> Array:
    """Predict the probability of each class.

    Args:
        result: a classifier's fit, or a batch of them.
        X: (n, d) rows to score.
        offset: a known part of their scores. It is needed if the fit had one.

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
    return _read(*prepare_queries(result, X, offset), _probabilities)


def predict_log_proba(result: Fit, X: Any, *, offset: Any = None) -> Array:
    """Predict the logarithm of each class's probability.

    It is `log(predict_proba(result, X))`, taken from the scores, so that it does not round to -inf.

    Args:
        result: a classifier's fit, or a batch of them.
        X: (n, d) rows to score.
        offset: a known part of their scores. It is needed if the fit had one.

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
    return _read(*prepare_queries(result, X, offset), _log_probabilities)


@padded(columns=True, queries=("X", "offset"), gives=BY_ROW)
@compiled_with("reading")
def _read(result: Fit, X: Columns, offset: Array | None, reading: Reading) -> Any:
    def read_one(result: Fit) -> Any:
        scores = result._scores(X, offset)
        if not result._has_seen_X:
            _require_a_score_for_each_class(result, scores)
        work = "The rows would have {} scores"
        remedy = "pass them in batches"
        check_row_memory(work, scores.shape, X, remedy, varies_with=scores)
        return reading(result, scores)

    return result.map(read_one)


def _scores(result: Fit, scores: Array) -> Array:
    return scores


def _mean(result: Fit, scores: Array) -> Array:
    return result.model.mean(scores)


def _probabilities(result: Fit, scores: Array) -> Array:
    return result.model.probabilities(scores)


def _log_probabilities(result: Fit, scores: Array) -> Array:
    return result.model.log_probabilities(scores)


def _index(result: Fit, scores: Array) -> Array:
    return result.model.positions(scores)


def _index_and_label(result: Fit, scores: Array) -> tuple[Array, Array | None]:
    index = _index(result, scores)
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


def _refuse_undecided(index: np.ndarray) -> None:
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
