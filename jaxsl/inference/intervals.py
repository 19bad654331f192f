"""Intervals for new rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.model import Task
from jaxsl.core.padding import padded
from jaxsl.core.pytree import BY_ROW
from jaxsl.core.tabular import Tabular
from jaxsl.inference.inputs import (
    Method,
    needs_fallback,
    prepare_training_rows,
    require_own_rows,
)
from jaxsl.inference.sandwich import sandwich_of
from jaxsl.inference.smoother import half_widths
from jaxsl.inference.student import critical_value
from jaxsl.inference.view import query_rows, view_of
from jaxsl.inputs.queries import prepare_queries, require_fit
from jaxsl.models.local import LocalRegression
from jaxsl.models.on_features import innermost
from jaxsl.models.view import View
from jaxsl.reports.table import Table, of_columns
from jaxsl.runtime.compiling import compiled_with
from jaxsl.runtime.fallback import fallbacks_on_demand
from jaxsl.runtime.precision import nan_unless


class Interval(Tabular):
    """Predictions and their ends, from `confidence_interval` or `prediction_interval`.

    Each has an entry for each new row. The ends are NaN for a row that the data do not identify,
    or whose prediction a penalty biases.

    Attributes:
        mean: The predicted mean, or the probability of the later of two classes.
        lower: The lower end.
        upper: The upper end.

    Examples:
        >>> import jaxsl as sl, numpy as np
        >>> X, y = [[0], [1], [2], [3]], [1, 0, 3, 2]
        >>> result = sl.fit(sl.LinearRegression(), X, y)
        >>> band = sl.inference.confidence_interval(result, X, y, [[1.5], [3.0]])
        >>> print(np.array(band.upper - band.lower).round(1))  # Narrowest at the mean of X.
        [5.4 9.1]
    """

    mean: Array
    lower: Array
    upper: Array

    def _columns(self) -> dict[str, Any]:
        places = np.indices(self.mean.shape).reshape(self.mean.ndim, -1)
        keys = ["row"] if len(places) == 1 else [f"axis_{axis}" for axis in range(len(places))]
        figures = {name: np.ravel(getattr(self, name)) for name in ("mean", "lower", "upper")}
        return dict(zip(keys, places, strict=True)) | figures

    def _table(self) -> Table:
        return of_columns(self._columns())


def confidence_interval(
    result: Fit,
    X: Any,
    y: Any = None,
    X_new: Any = None,
    *,
    new_offset: Any = None,
    unseen: str | None = None,
    **options: Any,
) -> Interval:
    r"""An interval for each new row's mean response, or its chance of the later of two classes.

    It is symmetric on the scale of the link `g`. For a score `s`, and the quantile `q` of the t or
    z that `summary` uses, the ends are

    $$
    g^{-1}(s \pm q \, \mathrm{se}(s))
    $$

    It serves `summary`'s models that have one score a row, and `LocalRegression`.

    Args:
        result: A `Fit`, or a batch of them.
        X: The inputs that were fitted.
        y: The responses or labels that were fitted. If the fit keeps their name, leave them out.
        X_new: The `m` rows to predict.
        new_offset: Their offset, which is required if the fit had one. 0 gives rates.
        unseen: As for `predict`.
        **options: Those of `summary`, such as `sample_weight=`, `cov=` and `level=`.

    Returns:
        An `Interval`, whose `mean`, `lower` and `upper` are `(m,)`, or `(m, outputs)`.

    Examples:
        >>> import jaxsl as sl
        >>> X, y = [[0], [1], [2], [3]], [1, 0, 3, 2]
        >>> result = sl.fit(sl.LinearRegression(), X, y)
        >>> band = sl.inference.confidence_interval(result, X, y, [[1.5]])
        >>> print(f"{band.mean[0]:.1f}, from {band.lower[0]:.1f} to {band.upper[0]:.1f}")
        1.5, from -1.2 to 4.2
    """
    return _for_each_fit(result, X, y, X_new, new_offset, unseen, options, with_noise=False)


def prediction_interval(
    result: Fit,
    X: Any,
    y: Any = None,
    X_new: Any = None,
    *,
    new_offset: Any = None,
    unseen: str | None = None,
    **options: Any,
) -> Interval:
    r"""An interval for one new observation, of weight 1, at each new row, under Gaussian noise.

    It adds the variance of the noise to that of the prediction `s`. With the quantile `q` of the t
    or z that `summary` uses, the ends are

    $$
    s \pm q \sqrt{\mathrm{se}(s)^2 + \sigma^2}
    $$

    Args:
        result: A `Fit`, or a batch of them.
        X: The inputs that were fitted.
        y: The responses or labels that were fitted. If the fit keeps their name, leave them out.
        X_new: The `m` rows to predict.
        new_offset: Their offset, which is required if the fit had one. 0 gives rates.
        unseen: As for `predict`.
        **options: Those of `summary`, such as `sample_weight=`, `cov=` and `level=`.

    Returns:
        An `Interval`, whose `mean`, `lower` and `upper` are `(m,)`, or `(m, outputs)`.

    Raises:
        TypeError: If the model is neither least squares nor a `LocalRegression`.

    Examples:
        >>> import jaxsl as sl
        >>> X, y = [[0], [1], [2], [3]], [1, 0, 3, 2]
        >>> result = sl.fit(sl.LinearRegression(), X, y)
        >>> band = sl.inference.prediction_interval(result, X, y, [[1.5]])
        >>> print(f"{band.mean[0]:.1f}, from {band.lower[0]:.1f} to {band.upper[0]:.1f}")
        1.5, from -4.6 to 7.6
    """
    return _for_each_fit(result, X, y, X_new, new_offset, unseen, options, with_noise=True)


def _for_each_fit(
    result: Fit,
    X: Any,
    y: Any,
    X_new: Any,
    offset: Any,
    unseen: str | None,
    options: Any,
    with_noise: bool,
) -> Interval:
    def for_one(result: Fit) -> Interval:
        if result._used_offset and offset is None and not (result._roles and result._roles.offset):
            raise ValueError(
                "This model has an offset, so pass new_offset= for X_new; 0 gives rates."
            )
        training = prepare_training_rows(result, X, y, serves_local=True, **options)
        queries = prepare_queries(result, X_new, offset, unseen)[1:]
        interval, status = fallbacks_on_demand(_interval, *training, *queries, with_noise)
        require_own_rows(result, status)
        return interval

    require_fit(result)
    if X_new is None:
        if y is None or not (result._roles and result._roles.response):
            raise TypeError("Pass X_new, the rows to give intervals for, after X and y.")
        y, X_new = None, y
    return result.map(for_one)


@padded(columns=True, queries=("X", "offset"), gives=((BY_ROW,),))
@compiled_with("with_noise")
def _interval(
    result: Fit, data: Dataset, method: Method, X: Columns, offset: Array | None, with_noise: bool
) -> tuple[tuple[Interval, Array], Array]:
    scores = result._scores(X, offset)
    if isinstance(innermost(result.model), LocalRegression):
        half_width, status = half_widths(result, data, method, X, with_noise)
        return (Interval(scores, scores - half_width, scores + half_width), status), jnp.array(
            False
        )
    view = view_of(result, data)
    loss = view.loss
    if result.model.task is Task.MULTICLASS or loss.score_names:
        others = "" if loss.score_names or loss.has_cutpoints else ", or draw from laplace"
        raise TypeError(f"Intervals need one score a row; use delta{others}.")
    rows = query_rows(result, view.centre, X)
    if with_noise and not loss.is_quadratic:
        raise TypeError(
            f"A prediction interval needs Gaussian noise, which {type(loss).__name__} does not "
            "have; use confidence_interval for the mean."
        )

    def reach(view: View) -> Array:
        sandwich = sandwich_of(view, method)
        distribution = sandwich.distribution
        se = distribution.standard_errors(distribution.of_rows(rows))[:, 0]
        if view.prior is not None and view.prior.groupings:
            named = result.model.groupings(result.params.transforms, X)  # type: ignore[attr-defined]
            groupings = tuple(named[name] for name in view.prior.groupings)
            se = 0 * se + sandwich.score_errors(view, rows, groupings)
            for name, own in named.items() if with_noise else ():
                spread = jnp.linalg.norm(own.values @ result.params.random[name]._root, axis=1)
                se = jnp.hypot(se, (own.codes == own.n_levels) * spread)
        se = jnp.hypot(se, jnp.sqrt(sandwich.dispersion)) if with_noise else se
        return se * critical_value(method.level, distribution.df)

    def respond(scores: Array) -> Array:
        return (
            result.model.probabilities(scores)[:, 1]
            if loss.task is Task.BINARY
            else loss.mean(scores)
        )

    half_width = view.per_output(reach)
    is_wanted = needs_fallback(view, half_width)
    is_biased = jnp.any((rows != 0) & (view.problem.penalty.quadratic() > 0)[None], axis=1)
    half_width = jax.vmap(nan_unless)(~is_biased | (view.prior is not None), half_width)
    limits = loss.score_range or (None, None)
    ends = [respond((scores + sign * half_width).clip(*limits)) for sign in (-1, 1)]
    interval = Interval(respond(scores), jnp.minimum(*ends), jnp.maximum(*ends))
    return (interval, view.status), is_wanted
