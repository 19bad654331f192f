"""Proof that an objective has no minimum: a direction along which it falls for ever."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.status import Status
from jaxsl.linalg.design import Design
from jaxsl.linalg.sparse_design import absolute_matvec
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.precision import epsilon
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.loop import Run, first_status


def can_separate(problem: LinearProblem) -> bool:
    scores = jax.ShapeDtypeStruct((len(problem.y), problem.rows.n_outputs), problem.design.dtype)
    return jax.eval_shape(problem.rows.margins, scores, problem.y) is not None


def recedes(problem: LinearProblem, direction: Array, negligible: Array | float) -> Array:
    """Whether the unpenalised part of `direction` raises some margins and lowers none.

    A coefficient that moves no score by more than `negligible` is taken for zero. A margin may
    fall by the rounding of its own terms and no more: measured against the largest rise, one
    far-off row would pass for separation.
    """
    reach = problem.design.largest_entries(problem.shares)
    falls, rises = margin_moves(problem, free_part(problem, direction, reach, negligible))
    return ~falls & rises


def free_part(
    problem: LinearProblem, direction: Array, reach: Array, negligible: Array | float
) -> Array:
    """`direction` less what is penalised, or negligible on columns of magnitude `reach`."""
    # Rivals of an absent or separated class move together, and most classes stay where they are.
    ignores = problem.rows.ignores_shifts(direction.dtype)
    if ignores is not None:
        middle = jnp.sort(direction, axis=1)[:, direction.shape[1] // 2, None]
        direction -= jnp.where(ignores, middle, 0)
    matters = (problem.ridge[:, None] == 0) & (jnp.abs(direction) * reach[:, None] > negligible)
    return jnp.where(matters, direction, 0)


def margin_moves(problem: LinearProblem, direction: Array) -> tuple[Array, Array]:
    """Whether `direction` lowers some margin, and whether it raises one."""
    design, live = problem.design, problem.shares[:, None] > 0

    def change(block: Design) -> tuple[Array, Array]:
        terms = absolute_matvec(block, jnp.abs(direction).max(axis=1, keepdims=True))
        return block.matvec(direction), terms

    scores, terms = design.per_row(change)
    margins = problem.rows.margins(scores, problem.y)
    assert margins is not None
    slack = epsilon(direction) ** 0.5 * terms
    return ~jnp.all(~live | (margins >= -slack)), jnp.any(live & (margins > 16 * slack))


def separates(problem: LinearProblem, x: Array) -> Array:
    """Whether the unpenalised part of `x` gives every row a positive margin."""
    free = jnp.where(problem.ridge[:, None] == 0, x, 0)
    margins = problem.rows.margins(problem.replace(offset=None).scores(free), problem.y)
    assert margins is not None
    return jnp.all((problem.shares[:, None] == 0) | (margins > 0))


def proves_separation(
    problem: LinearProblem, suspect: Array, x: Array, step: Array, long_step: Array
) -> Array:
    """If `suspect`, whether `x`, or the `step` that led there, shows that there is no minimum.

    `long_step` is a change in score that matters.
    """
    if not can_separate(problem):
        return jnp.array(False)
    negligible = epsilon(x) ** 0.25 * long_step
    return only_if(
        suspect,
        lambda: separates(problem, x) | recedes(problem, step, negligible),
        jnp.array(False),
    )


def with_separation(problem: LinearProblem, run: Run) -> Run:
    """Mark a run whose last iterate separates the rows completely."""
    if not can_separate(problem):
        return run
    proof = (separates(problem, run.x), Status.SEPARATED)
    return run.replace(status=first_status(proof, otherwise=run.status))
