"""A preconditioner for conjugate gradients on a tall design: the Gram matrix of a sample.

Indicators of related categories are collinear, and the diagonal then leaves hundreds of products to
take. On other designs a sample costs more than it saves, so it waits until a step has been slow.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.linalg.cholesky import inverse_root
from jaxsl.linalg.design import ByColumn, Design
from jaxsl.linalg.sampling import spread_rows
from jaxsl.linalg.sparse import SparseMatrix
from jaxsl.solvers.linear.problem import LinearProblem

_ROWS_PER_COLUMN = 32
# Past this, to apply the factor costs as much as a product with the design.
_MAX_COLUMNS = 512
# A stored entry takes as long as this many multiplications in a Gram matrix, and so does an entry
# of the sample to write out.
_ENTRY_COST = 100
_DENSE_ENTRY_COST = 16
# About what a step takes with the sample.
_QUICK_PRODUCTS = 8
_MOST_PRODUCTS = 100


def break_even(problem: LinearProblem) -> int | None:
    """How many products in one step would repay a sample, or None if it could never serve."""
    matrix = problem.design.values
    n_columns, n_outputs = problem.shape
    count = _ROWS_PER_COLUMN * n_columns
    if n_outputs > 1 or n_columns > _MAX_COLUMNS:
        return None
    if isinstance(matrix, SparseMatrix):
        product = _ENTRY_COST * (matrix.by_row.values.size + matrix.filled.size + 1)
    elif type(problem.design) in (Design, ByColumn) and not problem.has_cheap_hessian():
        product = _DENSE_ENTRY_COST * (matrix.size + 1)
    else:
        return None
    n_products = _QUICK_PRODUCTS + count * n_columns * (n_columns + _ENTRY_COST) // product
    return n_products if count <= len(problem.y) and n_products <= _MOST_PRODUCTS else None


def sampled_root(problem: LinearProblem, curvatures: Array, means: Array, scale: Array) -> Array:
    """A matrix whose `root.T @ root` is near the inverse Hessian, on columns less their `means`.

    Args:
        curvatures: each row's weight in the Hessian, and so its chance of being drawn.
        scale: for each column, about the inverse root of its diagonal entry.
    """
    count = _ROWS_PER_COLUMN * len(scale)
    rows = problem.design.take(spread_rows(curvatures, count)).dense()
    rows = (rows - means[None]) * (jnp.sqrt(curvatures.sum() / count) * scale[None])
    rows = lax.optimization_barrier(rows)  # Fused with the product, it takes twice as long.
    # One row's worth on the diagonal stands for whatever the sample missed.
    gram = rows.T @ rows + jnp.diag(problem.penalty.quadratic() * scale**2 + 1 / count)
    root = inverse_root(gram, 0.1 / count).root
    return jnp.where(jnp.isfinite(root).all(), root * scale[None], jnp.diag(scale))
