"""Intervals and sets of classes that cover at a stated rate, whatever the model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.fingerprint import TOLERANCE, has_fingerprint
from jaxsl.core.fit import Fit
from jaxsl.core.labels import Labels
from jaxsl.core.model import Model
from jaxsl.core.padding import padded
from jaxsl.core.pytree import BY_ROW, static
from jaxsl.core.status import is_usable
from jaxsl.core.tabular import Tabular
from jaxsl.inference.intervals import Interval
from jaxsl.inputs.queries import prepare_queries, require_fit
from jaxsl.inputs.scoring import or_zero
from jaxsl.inputs.weights import kind_of_weights
from jaxsl.models.on_features import behind_features
from jaxsl.reports.fits import class_names
from jaxsl.reports.table import Table, by_row, crossed, of_columns, positions
from jaxsl.runtime.batching import over_batch
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.precision import epsilon, nan_unless
from jaxsl.runtime.tracing import is_traced
from jaxsl.selection.judging import new_rows
from jaxsl.selection.shared_data import SharedData


class ClassSets(Tabular):
    """For each row, the classes that cannot be ruled out, as `Conformal.predict` returns them.

    Attributes:
        contains: `(n, K)` booleans, with a column for each of `classes`. A row that has no score
            holds every class.

    Examples:
        >>> import jaxsl as sl
        >>> result = sl.fit(sl.LogisticRegression(l2=0.1), [[-1], [1]], ["a", "b"])
        >>> sure = sl.selection.conformal(result, [[-2], [-1], [2]], ["a", "a", "b"], level=0.75)
        >>> sure.predict([[-3], [3]]).contains.tolist()
        [[True, False], [False, True]]
    """

    contains: Array
    _labels: Labels

    @property
    def classes(self) -> Any:
        """The K labels."""
        return self._labels.values

    def _columns(self) -> dict[str, Any]:
        contains = np.asarray(self.contains)
        names = np.array(list(map(str, class_names(self._labels) or ())))
        sets = ["{" + ", ".join(names[row]) + "}" for row in contains.reshape(-1, len(names))]
        figures = {"set": np.reshape(sets, contains.shape[:-1]), "has": contains}
        return by_row(contains.shape[:-2], figures, tuple(names))

    def _table(self) -> Table:
        columns = self._columns()
        return of_columns({name: c for name, c in columns.items() if not name.startswith("has[")})


class Conformal(Tabular):
    """A fit, and how far the truth may be from what it predicts, as `conformal` returns them.

    Attributes:
        threshold: The largest nonconformity that is allowed, or one for each output. It is infinite
            if the rows were too few for the `level`, and NaN if the fit failed.
        level: The least chance that a new row is covered.
        n_rows: How many rows it was found from.

    Examples:
        >>> import jaxsl as sl
        >>> result = sl.fit(sl.LinearRegression(), [[0], [1]], [0, 1])
        >>> sure = sl.selection.conformal(result, [[2], [3], [4]], [3, 1, 7], level=0.5)
        >>> print(f"{sure.threshold:.1f}")
        2.0
    """

    threshold: Array
    level: Array
    n_rows: Array
    _fit: Fit
    _unseen: str | None = static(default=None)

    def predict(self, X: Any, *, offset: Any = None, unseen: str | None = None) -> Any:
        """Give each new row an interval, or a set of classes.

        Args:
            X: The rows, as for `predict`.
            offset: What is added to each row's score.
            unseen: As for `predict`. By default it is what `conformal` was given.

        Returns:
            For a regression, an `Interval` with `mean`, `lower` and `upper`. For a classifier,
                `ClassSets`, whose `contains` is `(n, K)`.
        """
        unseen = unseen or self._unseen
        if unseen == "average" and self._fit.info.status.ndim:  # Each entry has its own average.
            return jax.vmap(lambda entry: entry.predict(X, offset=offset, unseen=unseen))(self)
        labels = self._fit._labels
        found = _predict(*prepare_queries(self._fit, X, offset, unseen), self.threshold)
        return Interval(*found) if labels is None else ClassSets(found[0], labels)

    def _columns(self) -> dict[str, Any]:
        batch = self.level.shape
        thresholds = np.asarray(self.threshold).reshape(self.level.size, -1)
        outputs = {"output": range(thresholds.shape[1])} if self.threshold.ndim > len(batch) else {}
        fits = positions(batch) | {"level": np.ravel(self.level), "n_rows": np.ravel(self.n_rows)}
        return crossed(fits, outputs) | {"threshold": thresholds.ravel()}

    def _table(self) -> Table:
        return of_columns(self._columns(), "Split conformal prediction")


def conformal(
    result: Fit,
    X: Any,
    y: Any = None,
    *,
    level: Any = 0.9,
    sample_weight: Any = None,
    weights: str | None = None,
    offset: Any = None,
    unseen: str | None = None,
) -> Conformal:
    r"""Calibrate intervals, or sets of classes, on rows that the fit has not seen.

    A row's nonconformity `s` is its absolute residual, or minus the log probability of its class;
    for a model with no probabilities, minus that class's score. The threshold is the k-th least of
    the n rows', with

    $$
    k = \lceil (n + 1) \, \mathrm{level} \rceil
    $$

    A new row from the same source is then covered with a chance of at least `level`. That is an
    average over rows, and no promise for any one kind of row.

    Args:
        result: A `Fit`, or a batch of them.
        X: Rows that were held out of the fit.
        y: Their responses or labels, or a column's name. None takes the name that the fit keeps.
        level: The share of new rows to cover.
        sample_weight: `(n,)` weights, or a column's name. A row of weight zero is deleted.
        weights: What they mean, as for `fit`. Only `"frequency"` makes a row count more than once.
        offset: What is added to each row's score.
        unseen: As for `predict`.

    Returns:
        A `Conformal`, whose `predict(X)` gives the intervals or the sets.

    Examples:
        The residuals are 1, 2 and 3, and the second of three is the threshold for a half.

        >>> import jaxsl as sl
        >>> result = sl.fit(sl.LinearRegression(), [[0], [1]], [0, 1])
        >>> sure = sl.selection.conformal(result, [[2], [3], [4]], [3, 1, 7], level=0.5)
        >>> found = sure.predict([[5]])
        >>> print(f"{found.lower[0]:.1f} to {found.upper[0]:.1f}")
        3.0 to 7.0

    References:
        Lei, G'Sell, Rinaldo, Tibshirani and Wasserman (2018), "Distribution-free predictive
        inference for regression", *Journal of the American Statistical Association*.

        Sadinle, Lei and Wasserman (2019), "Least ambiguous set-valued classifiers with bounded
        error levels", *Journal of the American Statistical Association*.
    """
    require_fit(result)
    if not is_traced(level) and not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, not {level}.")
    if unseen == "average" and result.info.status.ndim:
        options = {
            "level": level,
            "sample_weight": sample_weight,
            "weights": weights,
            "offset": offset,
        }
        return result.map(lambda entry: conformal(entry, X, y, **options, unseen=unseen))
    fitted, rows = new_rows(result, X, y, sample_weight, offset, unseen)
    if rows.labels is not None and rows.data.y.ndim > 1:
        raise ValueError("conformal needs one label for each row.")
    loss = getattr(behind_features(result.model), "loss", None)
    kind = kind_of_weights(weights or result._weights, loss, rows.data)
    if kind == "sampling":
        raise ValueError("A survey's rows are not exchangeable with new ones, as conformal needs.")
    fitted = fitted.replace(_fingerprint=result._fingerprint)
    rows = rows.anonymous().replace(has_repeats=kind == "frequency")
    level = level if is_traced(level) else np.asarray(level, rows.data.X.dtype)
    threshold, level, n_rows, is_own = _calibrate(fitted, rows, level)
    if not is_traced(is_own) and np.any(is_own):
        raise ValueError(
            "These are the rows that were fitted, whose errors are too small. Hold some rows out "
            "of the fit, and pass those."
        )
    return Conformal(threshold, level, n_rows, result, unseen)


@padded(columns=True, queries=("rows",))
@compiled
def _calibrate(result: Fit, rows: SharedData, level: Array) -> tuple[Array, ...]:
    data = rows.data
    counts = data.row_weights if rows.has_repeats else jnp.sign(data.row_weights)
    # A product that is a whole number must not be rounded up to the next.
    rank = jnp.ceil((counts.sum() + 1) * level * (1 - epsilon(level)))

    def order_statistic(values: Array) -> Array:
        order = jnp.argsort(jnp.where(counts > 0, values, jnp.inf))
        place = jnp.sum(jnp.cumsum(counts[order]) < rank)
        found = jnp.append(values[order], jnp.inf)[place]
        return nan_unless(~jnp.any(jnp.isnan(values) & (counts > 0)), found)

    def of_one(entry: Fit) -> tuple[Array, ...]:
        scores = rows.scores(entry)
        if data.n_classes is None:
            values = jnp.abs((data.y - entry.model.mean(scores)) + or_zero(data.y_remainder))
        else:
            own = jnp.take_along_axis(_nonconformity(entry.model, scores), data.y[:, None], 1)[:, 0]
            values = jnp.where(data.y < 0, jnp.nan, own)
        threshold = jax.vmap(order_statistic, 1)(values.reshape(len(values), -1))
        is_own = _are_fitted_rows(entry, data)
        is_sound = is_usable(entry.info.status) & ~is_own & (level > 0) & (level < 1)
        return (
            nan_unless(is_sound, threshold.reshape(values.shape[1:])),
            level,
            counts.sum(),
            is_own,
        )

    return result.map(of_one)


@padded(columns=True, queries=("X", "offset"), gives=BY_ROW)
@compiled
def _predict(result: Fit, X: Columns, offset: Array | None, threshold: Array) -> tuple[Array, ...]:
    def of_one(both: tuple[Fit, Array]) -> tuple[Array, ...]:
        entry, threshold = both
        scores = entry._scores(X, offset)
        if entry._labels is not None:
            return (~(_nonconformity(entry.model, scores) > threshold),)
        mean = entry.model.mean(scores)
        return mean, mean - threshold[None], mean + threshold[None]

    return over_batch(of_one, result._batch_ndim)((result, threshold))


def _are_fitted_rows(result: Fit, data: Dataset) -> Array:
    """As far as the fit can tell. Two halves of a table of factors can share a fingerprint."""
    if result._fingerprint is None:
        return jnp.array(False)
    if result.model.is_mixed:  # It has no objective in its parameters.
        return has_fingerprint(data, result._fingerprint)
    objective = result.model.objective(result._wrapped_params, data)
    has_objective = jnp.isclose(objective, result.info.objective, TOLERANCE, 0)
    return has_objective & has_fingerprint(data, result._fingerprint)


def _nonconformity(model: Model, scores: Array) -> Array:
    """Of each row with each class."""
    try:
        return -model.log_probabilities(scores)
    except TypeError:  # As with a hinge.
        return -scores if scores.ndim == 2 else jnp.stack([scores, -scores], axis=1)
