"""Polynomials in Newton's form on Leja points, which is well conditioned at any degree.

Column k + 1 is column k times `(x - nodes[k]) * scales[k]`, and `nodes[k]` is where column k is
largest. That is Gaussian elimination with partial pivoting on the Vandermonde matrix.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import Pytree
from jaxsl.linalg.doubled import Doubled
from jaxsl.runtime.limits import check_row_memory
from jaxsl.runtime.precision import power_of_two
from jaxsl.runtime.shards import row_at


class NewtonBasis(Pytree):
    """Scales are powers of two, so that they round nothing."""

    nodes: Array
    scales: Array

    @classmethod
    def on(cls, x: Array, weights: Array, degree: int) -> "NewtonBasis":
        def eliminate(column: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            node = row_at(x, jnp.argmax(jnp.abs(column)))
            column *= x - node
            scale = power_of_two(-jnp.frexp(jnp.abs(column).max())[1], node.dtype)
            return column * scale, (node, scale)

        x, weights = lax.stop_gradient((x, weights))
        return cls(*lax.scan(eliminate, jnp.sqrt(weights / weights.max()), length=degree)[1])

    def columns(self, x: Array) -> Doubled:
        """(rows, degree + 1), from the constant up."""
        work = "The polynomial would have {} powers"
        shape = (x.shape[0], len(self.nodes) + 1)
        check_row_memory(work, shape, x, "lower the degree", copies=4, varies_with=self)

        def raise_degree(column: Doubled, factor: NewtonBasis) -> tuple[Doubled, Doubled]:
            gap = Doubled.of(x * factor.scales, -factor.nodes * factor.scales)
            return column * gap, column

        one_more = NewtonBasis(jnp.pad(self.nodes, (0, 1)), jnp.pad(self.scales, (0, 1)))
        columns = lax.scan(raise_degree, Doubled.of(jnp.ones_like(x)), one_more)[1]
        return Doubled(columns.high.T, columns.low.T)

    def to_powers(self, coef: Doubled, origin: Array) -> Array:
        """Turn (degree + 1, K) coefficients into those of the powers of `x + origin`."""

        def horner(powers: Doubled, term: tuple[NewtonBasis, Doubled]) -> tuple[Doubled, None]:
            factor, constant = term
            raised = Doubled(jnp.roll(powers.high, 1, axis=0), jnp.roll(powers.low, 1, axis=0))
            product = (raised - powers * Doubled.of(factor.nodes, origin)) * Doubled.of(
                factor.scales
            )
            return product + as_constant(constant), None

        def as_constant(row: Doubled) -> Doubled:
            zeros = jnp.zeros_like(coef.high)
            return Doubled(zeros.at[0].set(row.high), zeros.at[0].set(row.low))

        return lax.scan(horner, as_constant(coef[-1]), (self, coef[:-1]), reverse=True)[0].high
