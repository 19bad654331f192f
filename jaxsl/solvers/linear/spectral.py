"""Ridge regression at any number of penalties, from one eigendecomposition in float64.

    X' W X = V diag(values) V'        coef(l2) = V diag(1 / (values + l2)) V' X' W y

X and y are centred if there is an intercept.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsl.core.status import Info, Status, first_status
from jaxsl.linalg.design import Design
from jaxsl.runtime.float64 import in_float64
from jaxsl.runtime.precision import inner
from jaxsl.solvers.base import Report
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.linear.rows import weighted

# The columns cannot be rescaled, so eigenvalues this far below the largest have lost half of
# float64's digits.
_MAX_CONDITION = 1e8
_MAX_COLUMNS = 4096


class Spectrum(NamedTuple):
    """All that the fits need of the rows.

    Attributes:
        directions: V, as coefficients of the design, with the intercept that centres each.
        moments: `V' X' W y`.
        level: the coefficients at an infinite penalty.
        squares: the weighted sum of squared residuals there.
    """

    values: Array
    directions: Array
    moments: Array
    level: Array
    squares: Any

    def coordinates(self, l2: Array) -> Array:
        """For one penalty, or a row with one for each output."""
        return self.moments / (self.values[:, None] + l2)

    def scores(self, rotated: Array, l2: Array) -> Array:
        """`rotated @ coordinates(l2)` for one penalty, which divides the smaller of the two."""
        if len(rotated) < self.moments.shape[1]:
            return (rotated / (self.values + l2)[None]) @ self.moments
        return rotated @ self.coordinates(l2)

    def serves(self, l2: Array) -> Array:
        return self.values[-1] < _MAX_CONDITION * (self.values[0] + l2.min())


def has_spectrum(problem: LinearProblem) -> bool:
    design = problem.design
    is_ridge = problem.rows.loss.is_quadratic and problem.penalty.nonsmooth is None
    return is_ridge and type(design) is Design and 0 < design.values.shape[1] <= _MAX_COLUMNS


def spectrum_of(problem: LinearProblem) -> Spectrum:
    """For scoring. It may lack `squares`."""
    n_columns, n_outputs = problem.shape
    if n_outputs < n_columns:
        return in_float64(_spectrum, problem, dtype=problem.design.dtype)

    def rotate(problem: LinearProblem) -> tuple[Spectrum, Array]:
        spectrum = _spectrum(problem)
        return spectrum, problem.moves(spectrum.directions)

    # On orthogonal columns, the products with y need no more digits than y has.
    blank = problem.replace(y=problem.weights[:, None], offset=None)
    spectrum, rotated = in_float64(rotate, blank, dtype=problem.design.dtype)
    target = problem.target()
    level = jnp.zeros(problem.shape, target.dtype)
    level = level.at[0].set(problem.weights @ target) if problem.design.intercept else level
    moments = weighted(problem.weights, rotated).T @ (target - level[:1])
    return spectrum._replace(moments=moments, level=level, squares=None)


def ridge_by_spectrum(problem: LinearProblem, l2: Array) -> tuple[Array, Report]:
    """With a row of penalties. It is `STALLED` where they are too weak for the spectrum."""
    dtype = problem.design.dtype

    def solve(problem: LinearProblem, l2: Array) -> tuple[Array, Report]:
        spectrum = _spectrum(problem)
        coordinates = spectrum.coordinates(l2)
        x = spectrum.level + spectrum.directions @ coordinates
        value = (spectrum.squares - inner(coordinates, spectrum.moments)).clip(0) / 2
        status = first_status((spectrum.serves(l2), Status.CONVERGED), otherwise=Status.STALLED)
        info = Info(status, jnp.int32(1), value, jnp.zeros_like(value), rank=jnp.int32(len(x)))
        return Report.rounded(x, info, dtype)

    return in_float64(solve, problem, l2, dtype=dtype)


def _spectrum(problem: LinearProblem) -> Spectrum:
    gram, moments = problem.normal_equations()
    squares = inner(problem.weights[:, None], problem.target() ** 2)
    if not problem.design.intercept:
        values, directions = jnp.linalg.eigh(gram)
        return Spectrum(values, directions, directions.T @ moments, 0 * moments, squares)
    means = gram[0, 1:] / gram[0, 0]
    values, vectors = jnp.linalg.eigh(gram[1:, 1:] - jnp.outer(means, gram[0, 1:]))
    directions = jnp.vstack([-means @ vectors, vectors])
    level = jnp.zeros_like(moments).at[0].set(moments[0] / gram[0, 0])
    return Spectrum(
        values, directions, directions.T @ moments, level, squares - inner(level, moments)
    )
