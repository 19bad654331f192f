"""Percentile intervals from refits to resampled rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.api.named import looked_up, on_live_rows, read_call
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model
from jaxsl.core.modules import trained
from jaxsl.core.pytree import require_count, static
from jaxsl.core.status import Info, is_usable
from jaxsl.core.tabular import Tabular
from jaxsl.inputs.labels import group_numbers
from jaxsl.inputs.training import one_for_each_row
from jaxsl.inputs.vectors import require_aligned
from jaxsl.models.differentiable import Differentiable
from jaxsl.models.on_features import innermost
from jaxsl.models.pipeline import PipelineParams
from jaxsl.reports.fits import class_names
from jaxsl.reports.table import Table, crossed, positions, sampled
from jaxsl.reports.terms import (
    cutpoint_names,
    entries_of,
    entry_names,
    feature_names,
    path_name,
    scores_of,
)
from jaxsl.reports.text import counted, describe
from jaxsl.runtime.compiling import compiled, compiled_for_each
from jaxsl.runtime.fallback import with_fallbacks
from jaxsl.runtime.limits import check_batch_memory, total_bytes
from jaxsl.runtime.precision import nan_unless, safe_divide
from jaxsl.runtime.tracing import is_traced
from jaxsl.selection.budget import DEFAULT_MEMORY, map_fits
from jaxsl.selection.shared_data import SharedData, needs_fallback, warn_of_failures
from jaxsl.selection.splits import resample_counts

_MAX_ROWS = 30
_FIGURES = ("estimate", "se", "lower", "upper")


class BootstrapInterval(Tabular):
    """A statistic of the full fit, its percentile interval, and its value on each resample.

    `bootstrap_interval` returns it. A resample whose fit failed is NaN in `draws`, is left out of
    the interval and of `se`, and shows in `info`.

    Attributes:
        estimate: The statistic of the fit to all the rows, as an array or any pytree.
        lower: The lower end of the interval, shaped as `estimate` is.
        upper: The upper end, likewise.
        draws: The statistic of each resample, on a first axis.
        info: How each resample's fit ended.
        se: The standard deviation of the draws, shaped as `estimate` is.

    Examples:
        >>> import jax, jaxsl as sl, numpy as np
        >>> X, y = np.arange(20.0)[:, None], np.arange(20.0) + np.tile([-1, 1], 10)
        >>> model = sl.LinearRegression()
        >>> found = sl.selection.bootstrap_interval(model, X, y, key=jax.random.key(0))
        >>> found.estimate.coef.shape, found.draws.coef.shape
        ((1,), (1000, 1))
    """

    estimate: Any
    lower: Any
    upper: Any
    draws: Any
    info: Info
    _names: tuple[str, ...] | None = static(default=None)
    se: Any = None

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each number in `estimate`, in the order of its leaves."""
        return self._names or entry_names(self.estimate, self.info.status.ndim - 1)

    def _columns(self) -> dict[str, Any]:
        batch = self.info.status.shape[:-1]
        figures = {name: entries_of(getattr(self, name), batch) for name in _FIGURES}
        names = {"term": self.names}
        values = {name: terms.values.ravel() for name, terms in figures.items()}
        return crossed(positions(batch), names) | values

    def _table(self) -> Table:
        columns = self._columns()
        headings = ["term", *(name for name in columns if name != "term")]

        def row(index: int) -> list[str]:
            return [columns["term"][index], *(describe(columns[h][index]) for h in headings[1:])]

        status = np.asarray(self.info.status)
        title = f"Percentile intervals from {counted(status.shape[-1], 'resample')}"
        failures = int(np.count_nonzero(~is_usable(status)))
        below = [f"{counted(failures, 'fit')} failed, and had no part."] if failures else []
        rows = sampled(len(columns["term"]), _MAX_ROWS, row)
        return Table(["", *headings[1:]], rows, [title], below)


def _params(result: Fit) -> Any:
    return trained(_coefficients(result.model, result.params))


def _coefficients(model: Any, params: Any) -> Any:
    """Without what a pipeline learned beside them. Absorbed effects hold the intercept."""
    if not isinstance(params, PipelineParams):
        return params
    inner = _coefficients(model.model, params.model)
    return PipelineParams((), inner if params.effects is None else inner.replace(intercept=None))


def bootstrap_interval(
    model: Model,
    X: Any,
    y: Any,
    *,
    key: Array,
    statistic: Callable[[Fit], Any] = _params,
    n_resamples: int = 1000,
    level: float = 0.95,
    sample_weight: Any = None,
    weights: str | None = None,
    offset: Any = None,
    classes: Any = None,
    missing: str = "raise",
    groups: Any = None,
    memory: float = DEFAULT_MEMORY,
) -> BootstrapInterval:
    """Refit to rows drawn with replacement, for a percentile interval of `statistic(fit)`.

    The ends are the quantiles `(1 - level) / 2` and `(1 + level) / 2` of the statistic over the
    resamples. It serves the models that `jaxsl.inference` does not, such as a lasso.

    Args:
        model: The model to fit.
        X: The inputs, with `n` rows, as for `fit`.
        y: The responses or labels, a column's name or a formula, as for `fit`.
        key: A random key, for the resamples and for a model that needs one.
        statistic: A traceable function of one `Fit`. By default it gives the `params`.
        n_resamples: How many resamples to fit.
        level: The coverage of the interval, between 0 and 1.
        sample_weight: `(n,)` weights. Rows are drawn with equal chances, and each one's weight
            multiplies its count.
        weights: What `sample_weight` means, as for `inference.summary`. With `"frequency"`,
            each repeat is drawn apart: a row comes up a Poisson number of times.
        offset: What is added to each row's score, as for `fit`.
        classes: All the labels, as for `fit`.
        missing: As for `fit`.
        groups: A label for each row, which cannot be traced. Whole groups are then drawn, and not
            rows.
        memory: About how many bytes of scratch a chunk of fits may take.

    Returns:
        A `BootstrapInterval`, whose `estimate`, `se`, `lower` and `upper` are each shaped as the
            statistic is.

    Examples:
        >>> import jax, jaxsl as sl, numpy as np
        >>> X, y = np.arange(20.0)[:, None], np.arange(20.0) + np.tile([-1, 1], 10)
        >>> model = sl.LinearRegression()
        >>> found = sl.selection.bootstrap_interval(model, X, y, key=jax.random.key(0))
        >>> print(f"{found.lower.coef[0]:.1f} to {found.upper.coef[0]:.1f}")
        0.9 to 1.1

    References:
        Efron and Tibshirani (1993), *An Introduction to the Bootstrap*, Chapman and Hall.
    """
    require_count("n_resamples", n_resamples, least=2)
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, not {level}.")
    for_model = jax.random.fold_in(key, n_resamples)
    call = read_call(model, X, y, sample_weight, offset, missing)
    model, shared = SharedData.prepare(call.wrapped(model), *call.rows, classes, for_model)
    shared = shared.for_resampling(model, weights) if groups is None or weights else shared
    whole = call.told(shared.fit(model))
    # Each has a key and a report too.
    check_batch_memory(n_resamples, total_bytes(whole.info) + total_bytes(whole.info.objective) * 4)
    keys = jax.random.split(key, n_resamples)
    common = (
        shared,
        model,
        whole._wrapped_params,
        jax.tree_util.Partial(statistic),
        _clusters(
            on_live_rows("groups", looked_up(X, "groups", groups), call.rows.sample_weight),
            X,
            shared,
        ),
    )
    draws, info = map_fits(memory, _resample, common, keys)
    warn_of_failures(info)
    lower, upper, se = _spread(draws, level)
    names = _parameter_names(whole) if statistic is _params else None
    return BootstrapInterval(statistic(whole), lower, upper, draws, info, names, se)


def _clusters(groups: Any, X: Any, shared: SharedData) -> tuple[Any, Any] | None:
    """Each row's group, and a zero for each group, whose number is a shape."""
    if groups is None:
        return None
    if is_traced(groups):
        raise TypeError("groups must be concrete, since their number sets the size of each draw.")
    require_aligned(X=X, groups=groups)
    numbers = one_for_each_row("groups", group_numbers("groups", groups), shared.n_rows)
    if not numbers.any():
        raise ValueError("groups must hold two or more labels.")
    return numbers, np.zeros(numbers.max() + 1, np.int32)


def _parameter_names(result: Fit) -> tuple[str, ...] | None:
    """With a data frame's names in place of the positions in `coef`."""
    coef = getattr(result.params, "coef", None)
    # The user's own parameters may have a coef that has nothing to do with the columns.
    is_users = isinstance(innermost(result.model), Differentiable)
    if result.feature_names is None or coef is None or is_users:
        return None
    columns = feature_names(result.model, result.feature_names, len(coef))
    classes = class_names(result._labels)
    scores = [""]
    if coef.ndim > 1:
        scores = [f" [{score}]" for score in scores_of(coef.shape[1], classes, result.model)[0]]
    known = {
        "coef": [column + score for column in columns for score in scores],
        "intercept": [f"intercept{score}" for score in scores],
        "cutpoints": cutpoint_names(classes or ()),
    }
    names: list[str] = []
    for path, leaf in jax.tree.leaves_with_path(_params(result)):
        last = path_name(path[-1:])
        names += known[last] if last in known else entry_names(leaf, 0, last)
    return tuple(names)


@compiled_for_each
def _resample(common: Any, key: Array) -> tuple[tuple[Any, Info], Array]:
    shared, model, start, statistic, clusters = common
    if clusters is None and shared.has_repeats:
        repeats = shared.data.weight
        counts = safe_divide(jax.random.poisson(key, repeats).astype(repeats.dtype), repeats)
    elif clusters is None:
        counts = resample_counts(key, shared.n_rows)
    else:
        counts = resample_counts(key, len(clusters[1]))[clusters[0]]
    counts = counts.astype(shared.data.X.dtype)
    result = shared.fit(model, counts, init=start)
    with with_fallbacks():
        values = jax.tree.map(lambda leaf: jnp.asarray(leaf, counts.dtype), statistic(result))
    return (nan_unless(is_usable(result.info.status), values), result.info), needs_fallback(result)


@compiled
def _spread(draws: Any, level: Array) -> tuple[Any, Any, Any]:
    def at(fraction: Array) -> Any:
        return jax.tree.map(functools.partial(jnp.nanquantile, q=fraction, axis=0), draws)

    se = jax.tree.map(functools.partial(jnp.nanstd, axis=0, ddof=1), draws)
    return at((1 - level) / 2), at((1 + level) / 2), se
