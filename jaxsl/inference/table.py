"""The table of coefficients that `summary` returns."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.pytree import Pytree, static
from jaxsl.core.status import Status
from jaxsl.inference.student import critical_value, two_sided_p
from jaxsl.inputs.arrays import is_traced


class Summary(Pytree):
    """Estimates and tests, the intercept first: (terms,), or (terms, K) for K scores.

    Attributes:
        se: NaN for a coefficient that is not identified, and for all if the fit failed.
        df: the degrees of freedom of `statistic`; infinite where it is a z and not a t.
        dispersion: Pearson's estimate where it is estimated: for least squares, RSS / df_residual.
        log_likelihood: NaN, like `aic`, for a loss that has none.
        r_squared: for least squares, else None. Without an intercept it is uncentred.
        noise_variance: for least squares, the Gaussian maximum-likelihood estimate RSS / n_obs.
        method: how the errors were estimated, and from which information matrix.
    """

    coef: Array
    se: Array
    df: Array
    level: Array
    dispersion: Array
    deviance: Array
    log_likelihood: Array
    aic: Array
    r_squared: Array | None
    noise_variance: Array | None
    n_obs: Array
    df_residual: Array
    rank: Array
    status: Array
    names: tuple[str, ...] = static()
    method: str = static()

    @property
    def statistic(self) -> Array:
        return self.coef / self.se

    @property
    def p_value(self) -> Array:
        """Two-sided."""
        return two_sided_p(self.statistic, self._beside_coef(self.df))

    @property
    def conf_int(self) -> Array:
        """The lower and upper ends at `level`, on a last axis."""
        reach = critical_value(self._beside_coef(self.level), self._beside_coef(self.df)) * self.se
        return jnp.stack([self.coef - reach, self.coef + reach], axis=-1)

    def __repr__(self) -> str:
        if is_traced(self) or not isinstance(self.status, Array) or self.status.ndim:
            return super().__repr__()
        return "\n".join([*self._coefficient_lines(), "", *self._footer_lines()])

    def _beside_coef(self, value: Array) -> Array:
        """Line up a number for each fit, or for each output, with the coefficients."""
        batch = self.status.ndim
        extra = range(batch, batch + self.coef.ndim - value.ndim)
        return jnp.expand_dims(value, extra)

    def _coefficient_lines(self) -> list[str]:
        letter, percent = "z" if np.isinf(self.df).all() else "t", f"{100 * float(self.level):g}%"
        names = list(self.names)
        if self.coef.ndim > 1:
            names = [f"{name} [{k}]" for name in names for k in range(self.coef.shape[1])]
        columns = [
            self.coef,
            self.se,
            self.statistic,
            self.p_value,
            *np.moveaxis(np.asarray(self.conf_int), -1, 0),
        ]
        width = max(map(len, names))
        headings = ["coef", "se", letter, "p", f"{percent} low", f"{percent} high"]
        lines = [" " * width + "".join(f"{heading:>12}" for heading in headings)]
        for name, (coef, *test) in zip(
            names, np.stack([np.ravel(c) for c in columns], axis=1), strict=True
        ):
            cells = "".join(f"{value:12.4g}" for value in test)
            lines.append(
                f"{name:{width}}{coef:12.5g}{self._why_no_test() if np.isnan(test[0]) else cells}"
            )
        return lines

    def _why_no_test(self) -> str:
        if self.status != Status.CONVERGED.value:
            return f"   no test: the fit is {Status(int(self.status)).name}"
        if np.all(self.df_residual < 0.5):
            return "   no test: no residual degrees of freedom"
        return "   no test: not identified"

    def _footer_lines(self) -> list[str]:
        def listed(**figures: Array | None) -> str:
            known = {
                name: v for name, v in figures.items() if v is not None and not np.isnan(v).all()
            }
            return ", ".join(
                f"{name} {' '.join(f'{x:.6g}' for x in np.ravel(v))}" for name, v in known.items()
            )

        return [
            listed(
                n_obs=self.n_obs,
                rank=self.rank,
                df_residual=self.df_residual,
                dispersion=self.dispersion,
            ),
            listed(
                deviance=self.deviance,
                log_likelihood=self.log_likelihood,
                aic=self.aic,
                r_squared=self.r_squared,
            ),
            self.method,
        ]
