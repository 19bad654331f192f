"""Solving with a large definite matrix, by a left-looking Cholesky factorisation in panels.

    panel = A[j:, j] - sum over k < j of L[j:, k] L[j, k]'

JAX 0.12 runs LAPACK on one core. In panels, most of the work is XLA's products, which use them all.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxsl.runtime.placement import on_cpu

# A smaller matrix would not repay the compiling.
_MOST_WHOLE = 4096
_N_PANELS = 8


def cholesky_solver(matrix: Array) -> Callable[[Array], Array]:
    """Multiplies by the inverse of `matrix`, and gives NaN unless that is definite."""
    size = len(matrix)
    width = -(-size // _N_PANELS) if size > _MOST_WHOLE and on_cpu() else size
    # For each panel, its triangle and the rows under it.
    panels: list[tuple[Array, Array]] = []
    for start in range(0, size, width):
        panel = matrix[start:, start : start + width]
        for _, under in panels:
            panel -= under[-len(panel) :] @ under[-len(panel) :][:width].T
        # LAPACK reads by columns, so the transposes save copies.
        lower = lax.linalg.cholesky(panel[:width].T, symmetrize_input=False)
        under = panel[width:]
        panels.append(
            (lower, solve_triangular(lower, under.T, lower=True).T if len(under) else under)
        )

    def solve(rest: Array) -> Array:
        parts = []
        for lower, under in panels:
            parts.append(solve_triangular(lower, rest[:width], lower=True))
            rest = rest[width:] - under @ parts[-1] if len(under) else rest[width:]
        for (lower, under), part in zip(panels[::-1], parts[::-1], strict=True):
            part = part - (rest.T @ under).T if len(under) else part
            rest = jnp.concatenate([solve_triangular(lower, part, lower=True, trans="T"), rest])
        return rest

    return solve
