"""A loss on the scores `gram @ a + b`, plus the penalty `l2 / 2 * a @ gram @ a`.

By the representer theorem (Kimeldorf and Wahba, 1971) that is the whole problem in the kernel's
space. At its minimum `l2 * a + weights * gradients = 0`, and with an intercept `sum(a) = 0`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import Pytree
from jaxsl.runtime.precision import epsilon, inner
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.piecewise.pieces import Pieces

if TYPE_CHECKING:
    from jaxtyping import Float


class KernelProblem(Pytree):
    """Its unknown `x` is (1 + rows, K): the intercept b, which may be held at zero, above a.

    Attributes:
        constant: the same loss and rows, as a problem that has nothing but the intercept to fit.
    """

    gram: Float[Array, "rows rows"]
    constant: LinearProblem
    l2: Float[Array, ""]

    @property
    def has_intercept(self) -> bool:
        return self.constant.design.intercept

    @property
    def shape(self) -> tuple[int, int]:
        """Of the scores."""
        return len(self.gram), self.constant.rows.n_outputs

    @property
    def live(self) -> Array:
        return self.constant.weights[:, None] > 0

    @property
    def diagonal(self) -> Float[Array, "rows 1"]:
        return jnp.where(self.live, jnp.diagonal(self.gram)[:, None], 0)

    def start(self) -> Array:
        """The best constant that the loss knows of, or NaN for input that is not valid."""
        level = self.constant.informed_start(None)[:1]
        return jnp.vstack([level, jnp.zeros(self.shape, level.dtype)])

    def times(self, a: Float[Array, "rows K"]) -> Float[Array, "rows K"]:
        # With a on the left, a batch of them is one product and needs no transposing.
        return (a.T @ self.gram).T

    def scores(self, x: Array) -> Float[Array, "rows K"]:
        """Before any offset, and zero on deleted rows."""
        return jnp.where(self.live, self.times(x[1:]) + x[:1], 0)

    def penalty(self, x: Array, scores: Array) -> Array:
        return self.l2 * inner(x[1:], scores - x[:1]) / 2

    def residual(self, x: Array, gradients: Array) -> Array:
        """What x lacks of the conditions for a minimum, given the rows' weighted `gradients`."""
        balance = x[1:].sum(axis=0) if self.has_intercept else x[0]
        return jnp.vstack([balance, self.l2 * x[1:] + gradients])

    def rounding(self, x: Array) -> Array:
        """About how far a score is out, since it sums large terms of both signs."""
        terms = jnp.sqrt(self.diagonal.max() * jnp.sum(self.diagonal * x[1:] ** 2, axis=0))
        return epsilon(x) * (terms + jnp.abs(x[0])).max()

    def duality_gap(
        self,
        program: Pieces,
        x: Array,
        scores: Array,
        duals: Array,
        typical: Array,
        unsolved: ArrayLike,
    ) -> tuple[Array, Array]:
        """The objective, and how far it can be above its minimum, as a fraction of itself.

        `unsolved` is what the Lagrangian could still gain at these dual variables.
        """
        pieces = program.pieces(scores)
        rounding = 4 * (self.rounding(x) + epsilon(x) * jnp.abs(scores).max(axis=1))
        gap = program.slack(pieces, duals, rounding) + unsolved
        return program.value_and_gap(gap, scores, pieces, self.penalty(x, scores), typical)
