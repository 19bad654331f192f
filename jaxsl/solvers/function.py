"""The problem of minimising any smooth function of a vector."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxsl.core.pytree import Pytree
from jaxsl.linalg.cholesky import solve_symmetric
from jaxsl.linalg.conjugate import conjugate_gradients
from jaxsl.runtime.precision import safe_divide
from jaxsl.runtime.tiles import map_rows

# The most parameters for which a Hessian is written out unasked.
MAX_DENSE_HESSIAN = 2048
# Each row of a Hessian has its own copy of the function's scratch memory.
_HESSIAN_ROWS_AT_ONCE = 64


class Point(NamedTuple):
    """The objective and its gradient at `x`.

    Attributes:
        magnitude: the size of the terms that `value` sums, which sets its rounding error.
        optimality: the size of the gradient, free of units where the problem allows.
    """

    x: Array
    value: Array
    gradient: Array
    magnitude: Array
    optimality: Array

    @property
    def finite(self) -> Array:
        return jnp.isfinite(self.value) & jnp.isfinite(self.gradient).all()


Evaluate = Callable[[Array], Point]


class FunctionProblem(Pytree):
    objective: Partial

    def evaluator(self, start: Array) -> Evaluate:
        """Gradients are measured against 1, or against the first one if that is smaller."""
        value_and_gradient = jax.jit(jax.value_and_grad(self.objective))
        unit = jnp.minimum(1, jnp.abs(value_and_gradient(start)[1]).max())

        def evaluate(x: Array) -> Point:
            value, gradient = value_and_gradient(x)
            optimality = safe_divide(jnp.abs(gradient).max(), unit)
            return Point(x, value, gradient, jnp.abs(value), optimality)

        return evaluate

    def hessian(self, x: Array) -> Array:
        if x.size <= _HESSIAN_ROWS_AT_ONCE:
            return jax.hessian(self.objective)(x)
        product = jax.linearize(jax.grad(self.objective), x)[1]
        return map_rows(product, jnp.eye(x.size, dtype=x.dtype), _HESSIAN_ROWS_AT_ONCE)

    def solve_hessian(self, x: Array, vector: Array) -> Array:
        if x.size > MAX_DENSE_HESSIAN:
            product = jax.linearize(jax.grad(self.objective), x)[1]
            return conjugate_gradients(product, vector, jnp.ones_like(x))
        return solve_symmetric(self.hessian(x), vector)
