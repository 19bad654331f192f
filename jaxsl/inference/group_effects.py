"""Random effects: their spread, and each level's own."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.padding import padded
from jaxsl.core.pytree import static
from jaxsl.core.tabular import Tabular
from jaxsl.inference.estimates import Estimates
from jaxsl.inference.figures import MAX_ROWS
from jaxsl.inference.inputs import (
    Method,
    describe_method,
    needs_fallback,
    prepare_training_rows,
    require_own_rows,
)
from jaxsl.inference.sandwich import sandwich_of
from jaxsl.inference.view import view_of
from jaxsl.inputs.levels import listed
from jaxsl.inputs.queries import require_fit
from jaxsl.reports.table import Table, crossed, positions, sampled
from jaxsl.runtime.compiling import compiled_with
from jaxsl.runtime.fallback import fallbacks_on_demand
from jaxsl.runtime.precision import nan_unless

Names = dict[str, tuple[tuple[str, ...], ...]]


class Spread(Tabular):
    """How the random effects vary between levels, as `summary(...).random` has it.

    Attributes:
        sd: For each grouping by name, the standard deviations of its r effects.
        correlation: Likewise their correlations, `(r, r)`.
        n_levels: Each grouping's count of levels, in the formula's order.
        names: Each grouping's name, with the names of each of its terms' effects.

    Examples:
        >>> import jaxsl as sl, pandas as pd
        >>> frame = pd.DataFrame({"farm": list("aabbcc"), "y": [1, 3, 4, 6, 7, 9]})
        >>> result = sl.fit(sl.LinearRegression(), frame, "y ~ (1 | farm)")
        >>> print(f"{sl.inference.summary(result, frame).random.sd['farm'][0]:.2f}")
        2.83
    """

    sd: dict[str, Array]
    correlation: dict[str, Array]
    n_levels: tuple[int, ...] = static()
    names: tuple[tuple[str, tuple[tuple[str, ...], ...]], ...] = static()

    @property
    def _batch(self) -> tuple[int, ...]:
        return next(iter(self.sd.values())).shape[:-1]

    def _columns(self) -> dict[str, Any]:
        """A row for each standard deviation, and one for each correlation that was estimated."""
        keys, values = [], []
        for group, terms in self.names:
            effects = [(name, k) for k, term in enumerate(terms) for name in term]
            sd, correlation = np.asarray(self.sd[group]), np.asarray(self.correlation[group])
            for i, (name, term) in enumerate(effects):
                keys.append((group, name, "sd"))
                values.append(sd[..., i])
                for j, (other, own) in enumerate(effects[:i]):
                    if own == term:
                        keys.append((group, f"{other}, {name}", "correlation"))
                        values.append(correlation[..., i, j])
        named = dict(zip(("group", "term", "figure"), zip(*keys, strict=True), strict=True))
        return crossed(positions(self._batch), named) | {"value": np.stack(values, -1).ravel()}

    def _table(self) -> Table:
        columns, batch = self._columns(), positions(self._batch)
        counts = {group: n for (group, _), n in zip(self.names, self.n_levels, strict=True)}

        def row(index: int) -> list[Any]:
            group, term, figure, value = (
                columns[c][index] for c in ("group", "term", "figure", "value")
            )
            places = (columns[axis][index] for axis in batch)
            return [f"{figure}({term} | {group})", *places, f"{value:.5g}", f"{counts[group]:,}"]

        rows = sampled(len(columns["value"]), MAX_ROWS, row)
        return Table(["random effect", *batch, "estimate", "levels"], rows)


def spread_of(result: Fit, sd: dict[str, Array], correlation: dict[str, Array]) -> Spread:
    names = result.model.formula.effect_names(result._schema)
    levels = result.model.formula.group_levels(result._schema)
    return Spread(sd, correlation, tuple(len(levels[n]) for n in names), tuple(names.items()))


def random_effects(
    result: Fit, X: Any, y: Any = None, *, group: str | None = None, **options: Any
) -> Estimates:
    r"""Each level's random effects, with their errors, as lme4's `ranef` gives them.

    An effect is its likeliest value given the data. Its error is its posterior standard deviation,
    which allows for the errors of the fixed effects, and takes the variances as known:

    $$
    \mathrm{se} = \sqrt{\phi \, (H^{-1})_{jj}}
    $$

    Args:
        result: A `Fit` whose formula has random effects, or a batch of them.
        X: The inputs that were fitted.
        y: The responses or labels that were fitted, unless the fit keeps their name.
        group: The grouping's name, if there are several.
        **options: Those of `summary`, such as `sample_weight=` and `level=`.

    Returns:
        An `Estimates`, with an entry for each effect of each level. `exp()` turns them into ratios.

    Examples:
        >>> import jaxsl as sl, numpy as np, pandas as pd
        >>> frame = pd.DataFrame({"farm": list("aabbcc"), "y": [1, 3, 4, 6, 7, 9]})
        >>> result = sl.fit(sl.LinearRegression(), frame, "y ~ (1 | farm)")
        >>> found = sl.inference.random_effects(result, frame)
        >>> print(found.names[2], f"{found.estimate[2]:.2f} +- {found.se[2]:.2f}")
        farm[c] 2.67 +- 1.81
    """

    def for_one(result: Fit) -> Estimates:
        fitted, data, method = prepare_training_rows(result, X, y, **options)
        estimate, se, df, status = fallbacks_on_demand(_effects, fitted, data, method, chosen)
        require_own_rows(result, status)
        level, text = jax.device_put(method.level), describe_method(result, data, method)
        return Estimates(estimate, se, df, level, status, names, None, "Random effects", text)

    require_fit(result)
    formula = result.model.formula
    every: Names = formula.effect_names(result._schema) if formula else {}
    if not every:
        raise TypeError("This fit has no random effects, such as a formula's (1 | group).")
    chosen = next(iter(every)) if group is None and len(every) == 1 else group
    if chosen not in every:
        raise ValueError(f"group must be one of {listed(every)}, not {group!r}.")
    suffixes = [f":{name}" * (name != "intercept") for term in every[chosen] for name in term]
    levels = formula.group_levels(result._schema)[chosen]
    names = tuple(f"{chosen}[{level}]{suffix}" for level in levels for suffix in suffixes)
    return result.map(for_one)


@padded()
@compiled_with("group")
def _effects(result: Fit, data: Dataset, method: Method, group: str) -> tuple[Any, Array]:
    view = view_of(result, data)
    if view.x.shape[1] > 1:
        raise TypeError("The errors of random effects need one score a row; see params.random.")
    sandwich = sandwich_of(view, method)
    own, prior = result.params.random[group], view.prior
    assert prior is not None
    n_levels, width = own.effects.shape
    size = n_levels * width

    def asked(name: str, grouping: Any) -> Any:
        if name != group:
            values = jnp.zeros((size, grouping.shape[1]), view.x.dtype)
            return grouping.replace(codes=jnp.zeros(size, jnp.int32), values=values)
        codes = jnp.arange(size, dtype=jnp.int32) // width
        return grouping.replace(codes=codes, values=jnp.tile(own._to_user, (n_levels, 1)))

    groupings = tuple(map(asked, prior.groupings, prior.hierarchy.groupings))
    se = sandwich.score_errors(view, jnp.zeros((size, len(view.x)), view.x.dtype), groupings)
    se = nan_unless(jnp.isfinite(sandwich.distribution.matrix).all(), se)
    figures = own.effects.ravel(), se, sandwich.distribution.df, view.status
    return figures, needs_fallback(view, se)
