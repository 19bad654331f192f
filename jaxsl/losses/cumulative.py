"""The loss of ordered classes (McCullagh, Journal of the Royal Statistical Society B 42, 1980)."""

from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxsl.core.pytree import static
from jaxsl.losses.base import Loss
from jaxsl.losses.special import expm1, log_normal_cdf, logit, normal_quantile, softplus
from jaxsl.losses.unknowns import estimated

LINKS: dict[str, tuple[Callable[[Array], Array], Callable[[Array], Array]]] = {
    "logit": (lambda z: -softplus(-z), logit),
    "probit": (log_normal_cdf, normal_quantile),
}
# The first guess gives even an absent class this share of the rows.
_LEAST_SHARE = 1e-5


class Cumulative(Loss):
    """`P(y <= k) = F(cutpoints[k] - score)`, where y is a position among `n_classes`.

    The first cutpoint is zero, since the score has an intercept. `gaps` leads to the others.
    """

    link: str = static()
    n_classes: int = static()
    gaps: Array | None = estimated("positive")

    is_likelihood: ClassVar[bool] = True
    has_cutpoints: ClassVar[bool] = True

    @property
    def estimate_shape(self) -> tuple[int, ...]:
        return (self.n_classes - 2,)

    @property
    def cutpoints(self) -> Array:
        return jnp.pad(jnp.cumsum(self.gaps), (1, 0))  # type: ignore[arg-type]

    def __call__(self, score: Array, y: Array) -> Array:
        cutpoints = self.cutpoints
        classes = jnp.arange(self.n_classes, dtype=y.dtype)

        def own(for_each_class: Array) -> Array:
            """A sum fuses with the rest, and its derivative needs no scatter."""
            return jnp.where(classes == y, for_each_class, 0).sum()

        lower = own(jnp.pad(cutpoints, (1, 0))) - score
        upper = own(jnp.pad(cutpoints, (0, 1))) - score
        gap = own(jnp.pad(self.gaps, 1, constant_values=1))  # type: ignore[arg-type]
        return -log_between(self.link, lower, upper, gap, y == 0, y == self.n_classes - 1)

    def probabilities(self, score: Array) -> Array:
        return jnp.exp(log_probabilities(self.link, score - self.cutpoints))

    def constant_score(self, y: Array, weights: Array) -> Array:
        return -self._marginal_cutpoints(y, weights)[0]

    def first_guess(self, y: Array, weights: Array) -> dict[str, Array]:
        return {"gaps": jnp.diff(self._marginal_cutpoints(y, weights))}

    def margins(self, score: Array, y: Array) -> Array:
        is_last = y == self.n_classes - 1
        return jnp.stack([jnp.where(y == 0, -score, score), jnp.where(is_last, score, -score)])

    def _marginal_cutpoints(self, y: Array, weights: Array) -> Array:
        totals = jnp.cumsum(jnp.maximum(class_shares(y, weights, self.n_classes), _LEAST_SHARE))
        return LINKS[self.link][1](totals[:-1] / totals[-1])


def class_shares(y: Array, weights: Array, n_classes: int) -> Array:
    is_member = y[:, None] == jnp.arange(n_classes, dtype=y.dtype)[None]
    return jnp.where(is_member, weights[:, None], 0).sum(axis=0)


def log_probabilities(link: str, excess: Array) -> Array:
    """Of one row's K classes, from its score less each of the K - 1 cutpoints."""
    classes = jnp.arange(len(excess) + 1, dtype=jnp.int32)
    gaps = jnp.pad(-jnp.diff(excess), 1, constant_values=1)
    lower = jnp.pad(-excess, (1, 0))
    upper = jnp.pad(-excess, (0, 1))
    return log_between(link, lower, upper, gaps, classes == 0, classes == len(excess))


def log_between(
    link: str, lower: Array, upper: Array, gap: Array, is_first: Array, is_last: Array
) -> Array:
    """`log(F(upper) - F(lower))`. The first class has no lower end, and the last no upper."""
    log_cdf = LINKS[link][0]
    is_inner = ~(is_first | is_last)
    if link == "logit":
        # The difference of two sigmoids is a product, in which nothing cancels.
        ends = jnp.where(is_last, 0, log_cdf(upper)) + jnp.where(is_first, 0, log_cdf(-lower))
        return ends + jnp.where(is_inner, jnp.log(-expm1(-gap)), 0)
    # Reflected into the left tail, where F keeps its digits.
    is_reflected = is_last | (is_inner & (lower + upper > 0))
    larger = log_cdf(jnp.where(is_reflected, -lower, upper))
    smaller = log_cdf(jnp.where(is_reflected, -upper, lower))
    log_ratio = jnp.where(is_inner, smaller - larger, -1)
    return larger + jnp.where(is_inner, jnp.log(-expm1(log_ratio)), 0)
