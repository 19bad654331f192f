"""How much each row sways a fit, and how much each term repeats the others.

Belsley, Kuh and Welsch, Regression Diagnostics, 1980; for GLMs, Pregibon, Annals of Statistics 9.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.model import Task
from jaxsl.core.padding import padded
from jaxsl.core.pytree import BY_ROW, static
from jaxsl.core.status import Status
from jaxsl.core.tabular import Tabular
from jaxsl.inference.distribution import Distribution
from jaxsl.inference.inputs import (
    Method,
    needs_fallback,
    prepare_training_rows,
    require_one_response,
    require_own_rows,
)
from jaxsl.inference.leverage import deletions, is_near_one, leverages
from jaxsl.inference.names import coefficient_names, coefficient_terms
from jaxsl.inference.sandwich import Sandwich, bundles, estimates_dispersion, sandwich_of
from jaxsl.inference.view import require_fixed_effects, view_of
from jaxsl.inputs.queries import require_fit
from jaxsl.linalg.sparse_design import in_dense_blocks
from jaxsl.models.view import View
from jaxsl.reports.table import Table, crossed, positions
from jaxsl.reports.text import counted
from jaxsl.runtime.compiling import compiled, compiled_with
from jaxsl.runtime.fallback import fallback, fallbacks_on_demand
from jaxsl.runtime.limits import check_row_memory
from jaxsl.runtime.precision import inner, nan_unless, safe_divide

_BY_ROW = (
    "score",
    "leverage",
    "cooks_distance",
    "pearson",
    "deviance",
    "standardized",
    "studentized",
)
_SHOWN_ROWS = 5
_SHOWN_TERMS = 12


class Diagnostics(Tabular):
    """Each row's residuals and influence, and each term's collinearity, from `diagnostics`.

    The figures by row are `(n,)`, and NaN for a row of zero weight. It prints the most influential
    rows.

    Attributes:
        score: The fitted score.
        leverage: The diagonal of the hat matrix, `h`.
        cooks_distance: How far the coefficients move without the row, relative to their errors.
        pearson: The residual over the root of the family's variance function.
        deviance: The signed root of the row's deviance.
        standardized: The deviance residual over `sqrt(dispersion * (1 - h))`.
        studentized: R's `rstudent`, which leaves the row out of the dispersion.
        dfbeta: `(n, names)`, each coefficient less what it would be without the row.
        vif: `(terms,)`, the generalised variance inflation factor of each of `terms`.
        status: The fit's `Status` code.
        names: The name of each coefficient.
        terms: The name of each term but the intercept. A factor or a spline is one term.

    Examples:
        >>> import jaxsl as sl, numpy as np
        >>> X, y = [[0], [1], [2], [3]], [1, 0, 3, 2]
        >>> result = sl.fit(sl.LinearRegression(), X, y)
        >>> found = sl.inference.diagnostics(result, X, y)
        >>> print(np.array(found.leverage).round(2))
        [0.7 0.3 0.3 0.7]
    """

    score: Array
    leverage: Array
    cooks_distance: Array
    pearson: Array
    deviance: Array
    standardized: Array
    studentized: Array
    dfbeta: Array
    vif: Array
    status: Array
    names: tuple[str, ...] = static()
    terms: tuple[str, ...] = static()

    def _columns(self) -> dict[str, Any]:
        keys = crossed(positions(self.status.shape), {"row": np.arange(self.score.shape[-1])})
        changes = np.asarray(self.dfbeta).reshape(-1, len(self.names)).T
        figures = {name: np.asarray(getattr(self, name)).ravel() for name in _BY_ROW}
        return (
            keys | figures | {f"dfbeta[{n}]": c for n, c in zip(self.names, changes, strict=True)}
        )

    def _table(self) -> Table:
        columns = self._columns()
        keys = ["row", *positions(self.status.shape)]
        shown = ["leverage", "cooks_distance", "studentized"]
        worst = np.argsort(-np.nan_to_num(columns["cooks_distance"], nan=-1), kind="stable")
        rows = [
            [*(columns[key][at] for key in keys), *(f"{columns[name][at]:.4g}" for name in shown)]
            for at in worst[:_SHOWN_ROWS]
        ]
        vif = np.asarray(self.vif).reshape(self.status.size, -1).max(axis=0)
        largest = np.argsort(-vif, kind="stable")[:_SHOWN_TERMS]
        inflation = ", ".join(f"{self.terms[j]} {vif[j]:.4g}" for j in largest)
        title = f"The most influential of {counted(self.score.shape[-1], 'row')}"
        return Table(
            [*keys, *shown], rows, [title], [f"largest vif: {inflation}"] if inflation else []
        )


def diagnostics(result: Fit, X: Any, y: Any = None, **options: Any) -> Diagnostics:
    r"""Leverage, residuals and influence for a model with one score a row and a smooth loss.

    For a row with Pearson residual `r` and leverage `h`, in a fit with dispersion `phi` and `p`
    effective parameters (its rank, if there is no penalty), Cook's distance is

    $$
    D = \frac{r^2 h}{(1 - h)^2 \phi p}
    $$

    Deleting a row is exact for least squares, and one Newton step otherwise. With frequency
    weights, one repeat is deleted.

    Args:
        result: A `Fit`, or a batch of them.
        X: The inputs that were fitted.
        y: The responses or labels that were fitted, unless the fit keeps their name.
        **options: Those of `summary`, such as `sample_weight=`. `cov=` bears on `vif` alone.

    Returns:
        A `Diagnostics`, with an entry for each row.

    Examples:
        The last row lies far from the others.

        >>> import jaxsl as sl
        >>> X, y = [[0], [1], [2], [3], [10]], [1, 0, 3, 2, 2]
        >>> found = sl.inference.diagnostics(sl.fit(sl.LinearRegression(), X, y), X, y)
        >>> print(f"row {found.cooks_distance.argmax()}, of leverage {found.leverage[4]:.2f}")
        row 4, of leverage 0.94

    References:
        Belsley, Kuh and Welsch (1980), *Regression Diagnostics*, Wiley.

        Pregibon (1981), "Logistic regression diagnostics", *Annals of Statistics*.

        Fox and Monette (1992), "Generalized collinearity diagnostics", *Journal of the American
        Statistical Association*.
    """

    def for_one(result: Fit) -> Diagnostics:
        fitted, data, method = prepare_training_rows(result, X, y, **options)
        require_one_response("diagnostics", data)
        by_row, loadings, distribution, status = fallbacks_on_demand(
            _diagnose, fitted, data, method
        )
        require_own_rows(result, status)
        first, terms = coefficient_terms(result, len(loadings))
        owners = np.repeat(np.arange(len(terms), dtype=np.int32), [term.width for term in terms])
        vif = _inflation(loadings, distribution, owners, len(terms), first)
        names = coefficient_names(result, len(loadings))
        return Diagnostics(
            **by_row, vif=vif, status=status, names=names, terms=tuple(t.name for t in terms)
        )

    require_fit(result)
    return result.map(for_one)


@padded(gives=((BY_ROW,),))
@compiled
def _diagnose(result: Fit, data: Dataset, method: Method) -> tuple[Any, Array]:
    require_fixed_effects("Diagnostics", result)
    view = view_of(result, data).with_one_score("Diagnostics")
    if not view.loss.smooth:
        raise TypeError(
            "Diagnostics need curvature, which a kinked loss lacks; use plot.residuals."
        )
    work = "dfbeta would have {} entries"
    check_row_memory(work, (len(data.y), len(view.x)), data.X, "use fewer rows or levels", copies=2)
    classical = method.replace(information="expected")
    if view.loss.is_likelihood or view.loss.depends_on_residual:
        classical = classical.replace(cov="classical", groups=None)
    sandwich = sandwich_of(view, classical)
    by_row = _by_row(view, sandwich, method)
    by_row["score"] = result._scores(data.X.finite(), data.offset)
    is_usable = (view.weight > 0) & (view.status != Status.INVALID_INPUT.value)
    is_usable &= jnp.isfinite(sandwich.distribution.matrix).all()
    is_same = (method.cov, method.information) == (classical.cov, classical.information)
    distribution = (sandwich if is_same else sandwich_of(view, method)).distribution
    loadings = distribution.of_rows(view.to_user)[:, 0]
    is_wanted = needs_fallback(view, jnp.where(view.weight > 0, by_row["cooks_distance"], 0))
    return (jax.vmap(nan_unless)(is_usable, by_row), loadings, distribution, view.status), is_wanted


def _by_row(view: View, sandwich: Sandwich, method: Method) -> dict[str, Array]:
    information = sandwich.information
    bundle = bundles(view, method)
    slopes = information.slopes[:, 0]
    leverage = leverages(view, information, bundle)
    complement = jnp.where(view.weight > 0, 1 - leverage, 1)
    to_user = view.to_user @ information.basis.whitener @ information.inverse
    pulls = in_dense_blocks(information.design).per_row(lambda block: block.matvec(to_user.T))
    dfbeta = -pulls * (bundle / view.weight.sum() * slopes / complement)[:, None]

    def by_deletion() -> tuple[Array, Array]:
        found = deletions(view, information, complement, safe_divide(bundle, view.weight), 1)
        is_used = is_near_one(complement[found.rows])
        steps = jax.vmap(nan_unless)(found.complements > 0, -(view.to_user @ found.steps).T)
        return (
            complement.at[found.rows].set(
                jnp.where(is_used, found.complements, complement[found.rows])
            ),
            dfbeta.at[found.rows].set(jnp.where(is_used[:, None], steps, dfbeta[found.rows])),
        )

    complement, dfbeta = fallback(is_near_one(complement).any(), by_deletion, (complement, dfbeta))
    identified = information.coordinates.identifies(view.to_user)
    dfbeta = jax.vmap(nan_unless, (0, 1), 1)(identified, dfbeta)

    sign = _direction(view, slopes)
    pearson = (
        sign * jnp.abs(slopes) * jnp.sqrt(safe_divide(bundle, information.curvatures[:, 0, 0]))
    )
    deviance = sign * jnp.sqrt(2 * bundle * information.losses.clip(0))
    studentized = sign * jnp.sqrt(deviance**2 + leverage * pearson**2 / complement)
    if estimates_dispersion(view, method):
        left = 2 * inner(view.weight, information.losses) - deviance**2 / complement
        studentized /= jnp.sqrt(left.clip(0) / (sandwich.df_residual - 1))
    else:
        studentized /= jnp.sqrt(sandwich.dispersion)
    scale = sandwich.dispersion * information.n_parameters
    return {
        "leverage": leverage,
        "cooks_distance": (pearson / complement) ** 2 * leverage / scale,
        "pearson": pearson,
        "deviance": deviance,
        "standardized": deviance / jnp.sqrt(sandwich.dispersion * complement),
        "studentized": studentized,
        "dfbeta": dfbeta,
    }


def _direction(view: View, slopes: Array) -> Array:
    """The sign of y less its mean, which is against the slope unless the link falls."""
    if view.loss.task is not Task.REGRESSION or view.loss.depends_on_residual:
        return -jnp.sign(slopes)
    scores = view.usable_rows()[0][:, 0]
    rises = jax.jvp(view.loss.mean, (scores,), (jnp.ones_like(scores),))[1]
    return jnp.where(rises < 0, 1, -1) * jnp.sign(slopes)


@compiled_with("n_terms", "first")
def _inflation(
    loadings: Array, distribution: Distribution, owners: Array, n_terms: int, first: int
) -> Array:
    """`det(C[t, t]) * det(inv(C)[t, t])` for the slopes' correlations C (Fox and Monette, 1992)."""
    slopes = loadings[first:]
    if not len(slopes):
        return slopes[:, 0]
    units = slopes / distribution.standard_errors(slopes)[:, None]
    # From a triangular root of C, which has half its condition number.
    directions, upper = jnp.linalg.qr(units.T)
    root = upper.T @ jnp.linalg.cholesky(directions.T @ distribution.whole @ directions)
    identity = jnp.eye(len(root), dtype=root.dtype)
    inverse_root = jax.scipy.linalg.solve_triangular(root, identity, lower=True).T
    is_same_term = owners[:, None] == owners[None]

    def log_pivots(root: Array) -> Array:
        blocks = jnp.where(is_same_term, root @ root.T, 0)
        return 2 * jnp.log(jnp.diagonal(jnp.linalg.cholesky(blocks)))

    return jnp.exp(
        jax.ops.segment_sum(log_pivots(root) + log_pivots(inverse_root), owners, n_terms)
    )
