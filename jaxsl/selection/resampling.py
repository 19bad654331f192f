"""Percentile intervals from refits to resampled rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.fit import Fit
from jaxsl.core.model import Model
from jaxsl.core.pytree import require_count, static
from jaxsl.core.status import Info
from jaxsl.core.tabular import Tabular
from jaxsl.models.linear import LinearParams
from jaxsl.reports.table import Table, crossed, positions, sampled
from jaxsl.reports.terms import entries_of, feature_names
from jaxsl.reports.text import counted, describe
from jaxsl.runtime.compiling import compiled, compiled_for_each
from jaxsl.runtime.fallback import with_fallbacks
from jaxsl.runtime.precision import nan_unless
from jaxsl.selection.budget import DEFAULT_MEMORY, map_fits
from jaxsl.selection.shared_data import SharedData, needs_fallback, warn_of_failures
from jaxsl.selection.splits import resample_counts

_MAX_ROWS = 30
_FIGURES = ("estimate", "lower", "upper")


class BootstrapInterval(Tabular):
    """A statistic of the full fit, its percentile interval, and its value on each resample.

    A resample whose fit failed is NaN in `draws`, is left out of the interval, and shows in `info`.
    """

    estimate: Any
    lower: Any
    upper: Any
    draws: Any
    info: Info
    _names: tuple[str, ...] | None = static(default=None)

    def _columns(self) -> dict[str, Any]:
        batch = self.info.status.shape[:-1]
        figures = {name: entries_of(getattr(self, name), batch) for name in _FIGURES}
        names = {"term": self._names or figures["estimate"].names}
        values = {name: terms.values.ravel() for name, terms in figures.items()}
        return crossed(positions(batch), names) | values

    def _table(self) -> Table:
        columns = self._columns()
        headings = ["term", *(name for name in columns if name != "term")]

        def row(index: int) -> list[str]:
            return [columns["term"][index], *(describe(columns[h][index]) for h in headings[1:])]

        status = np.asarray(self.info.status)
        title = f"Percentile intervals from {counted(status.shape[-1], 'resample')}"
        failures = int(np.count_nonzero(status))
        below = [f"{counted(failures, 'fit')} failed, and had no part."] if failures else []
        rows = sampled(len(columns["term"]), _MAX_ROWS, row)
        return Table(["", *headings[1:]], rows, [title], below)


def _params(result: Fit) -> Any:
    return result.params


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
    offset: Any = None,
    classes: Any = None,
    memory: float = DEFAULT_MEMORY,
) -> BootstrapInterval:
    """Resample rows, with their weights, for a traceable `statistic(fit)`: by default `params`."""
    require_count("n_resamples", n_resamples, least=2)
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, not {level}.")
    for_model = jax.random.fold_in(key, n_resamples)
    model, shared = SharedData.prepare(model, X, y, sample_weight, offset, classes, for_model)
    whole = shared.fit(model)
    keys = jax.random.split(key, n_resamples)
    common = shared, model, whole.params, jax.tree_util.Partial(statistic)
    draws, info = map_fits(memory, _resample, common, keys)
    warn_of_failures(info)
    lower, upper = _percentiles(draws, level)
    estimate = statistic(whole)
    names = None
    if statistic is _params and isinstance(estimate, LinearParams) and estimate.coef.ndim == 1:
        slopes = feature_names(model, whole.feature_names, len(estimate.coef))
        names = (*slopes, "intercept") if whole.feature_names else None
    return BootstrapInterval(estimate, lower, upper, draws, info, names)


@compiled_for_each
def _resample(common: Any, key: Array) -> tuple[tuple[Any, Info], Array]:
    shared, model, start, statistic = common
    counts = resample_counts(key, shared.n_rows).astype(shared.data.X.dtype)
    result = shared.fit(model, counts, init=start)
    with with_fallbacks():
        values = jax.tree.map(lambda leaf: jnp.asarray(leaf, counts.dtype), statistic(result))
    return (nan_unless(result.info.converged, values), result.info), needs_fallback(result)


@compiled
def _percentiles(draws: Any, level: Array) -> tuple[Any, Any]:
    def at(fraction: Array) -> Any:
        return jax.tree.map(functools.partial(jnp.nanquantile, q=fraction, axis=0), draws)

    return at((1 - level) / 2), at((1 + level) / 2)
