"""Deleting a row whose leverage is near one.

The usual formulas divide by `1 - leverage`, which is then mostly rounding. But Newton's step
without the row lies along `inverse @ row`, and a line search on the other rows finds its length
from sums in which nothing cancels.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.inference.information import Information
from jaxsl.linalg.design import Design
from jaxsl.linalg.sparse_design import in_dense_blocks
from jaxsl.models.view import View
from jaxsl.runtime.precision import epsilon, safe_divide

# `1 - leverage` keeps under three digits once it is below this many roundings.
_LEAST_ROUNDINGS = 8192
# Each refinement of a direction gains most of the working digits.
_REFINEMENTS = 4
# What is left of a row's leverage must be this many roundings of the other rows' scores.
_RESOLUTION = 16


class Deletions(NamedTuple):
    """For the m rows of most leverage, at `rows`.

    Attributes:
        steps: (columns, m) changes in the problem's coefficients.
        changes: what each step does to its own row's score.
        complements: `1 - leverage`, or NaN for a row that alone determines some coefficient.
    """

    rows: Array
    steps: Array
    changes: Array
    complements: Array


def leverages(view: View, information: Information, bundle: Array) -> Array:
    """Of `bundle` observations at each row."""
    spread = in_dense_blocks(information.design).per_row(
        lambda block: jnp.sum(block.matvec(information.inverse) * block.dense(), axis=1)
    )
    return bundle / view.weight.sum() * information.curvatures[:, 0, 0] * spread


def is_near_one(complement: Array) -> Array:
    return complement < _LEAST_ROUNDINGS * epsilon(complement)


def deletions(
    view: View, information: Information, complement: Array, removed: Array, penalty_left: Any
) -> Deletions:
    """For a loss with one score a row.

    Args:
        complement: each row's `1 - leverage`, which need only be rough.
        removed: the share of each row's weight that a deletion takes.
        penalty_left: the share of the penalty that it leaves, for each row or for all.
    """
    problem = view.problem
    design = in_dense_blocks(problem.design)
    n_rows = design.n_rows
    # Leverages sum to at most the number of columns.
    rows = lax.top_k(-lax.stop_gradient(complement), min(n_rows, design.n_columns))[1]
    own = design.take(rows).dense().T
    ridge = (
        problem.penalty.quadratic()[:, None] * jnp.broadcast_to(penalty_left, n_rows)[None, rows]
    )
    curvatures = information.curvatures[:, 0, 0]
    by_row = jnp.arange(n_rows, dtype=rows.dtype), curvatures, information.slopes[:, 0]
    whitener = information.basis.whitener

    def solve(vectors: Array) -> Array:
        return whitener @ (information.inverse @ (whitener.T @ vectors))

    def along(directions: Array) -> tuple[Array, Array, Array, Array]:
        """Without each row: the Hessian times its direction, and the curvature and slope there."""

        def visit(block: Design, weights: Array, parts: Any) -> tuple[Array, ...]:
            numbers, curvature, slope = parts
            left = jnp.where(numbers[:, None] == rows[None], 1 - removed[rows][None], 1)
            left *= weights[:, None]
            moves = jnp.where(left > 0, block.matvec(directions), 0)
            terms = jnp.where(left > 0, jnp.abs(block.dense()) @ jnp.abs(directions), 0)
            stiffness = left * curvature[:, None]
            sums = stiffness * moves**2, left * slope[:, None] * moves, stiffness * terms**2
            return block.rmatvec(stiffness * moves), *(part.sum(axis=0) for part in sums)

        product, curved, rise, size = design.total(visit, problem.weights, by_row)
        held = ridge * directions
        curved += (held * directions).sum(axis=0)
        return product + held, curved, rise + (held * view.x).sum(axis=0), size

    def corrected(directions: Array, _: None) -> tuple[Array, tuple[Array, ...]]:
        product, curved, rise, size = along(directions)
        reach = (own * directions).sum(axis=0)
        refined = directions - solve(product - safe_divide(curved, reach)[None] * own)
        return refined, (directions, curved, rise, size, reach)

    directions, curvatures, rises, sizes, reaches = lax.scan(
        corrected, solve(own), length=_REFINEMENTS
    )[1]
    curved = curvatures[-1]
    # Where the other rows say nothing along a direction, its curvature falls with each refinement.
    is_determined = (curved > curvatures[-2] / 2) & (
        curved > (_RESOLUTION * epsilon(curved)) ** 2 * sizes[-1]
    )
    curved = jnp.where(is_determined, curved, 1)
    marker = jnp.where(is_determined, 1, jnp.nan).astype(curved.dtype)
    length = -rises[-1] / curved
    complements = safe_divide(curved, reaches[-1])
    steps = length[None] * directions[-1]
    return Deletions(rows, steps, length * reaches[-1], marker * complements)
