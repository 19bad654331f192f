"""The curvature of a fit, in coordinates where it is close to the identity."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax

from jaxsl.core.dataset import replace_rows
from jaxsl.core.model import Task
from jaxsl.core.pytree import Pytree
from jaxsl.inference.view import View
from jaxsl.linalg.basis import Basis, find_basis
from jaxsl.linalg.design import Design
from jaxsl.linalg.sparse_design import curvature_gram
from jaxsl.losses.base import unusable_rows
from jaxsl.losses.classification import Softmax
from jaxsl.runtime.limits import check_matrix_memory, check_row_memory
from jaxsl.runtime.precision import epsilon, safe_divide


class Information(Pytree):
    """Matrices are means over rows, on whitened columns and C free directions of the K scores.

    Attributes:
        free: (K, C) orthonormal directions. Softmax's leave out the shift that changes nothing.
        y, losses, slopes, curvatures: each row's, unweighted: (n,), (n,), (n, C) and (n, C, C).
        data: the information in the data.
        inverse: the inverse of that plus the penalty's.
    """

    design: Design
    basis: Basis
    free: Array
    y: Array
    losses: Array
    slopes: Array
    curvatures: Array
    data: Array
    inverse: Array

    @property
    def n_parameters(self) -> Array:
        """The rank, less what a penalty takes away."""
        return jnp.sum(self.inverse * self.data)

    def gram(self, rows: Array) -> Array:
        """The sum of `kron(outer(z, z), rows)` for a (C, C) matrix on each row."""
        return curvature_gram(self.design, rows)

    def functionals(self, rows: Array) -> Array:
        """Linear functions of the coefficients, (m, K, parameters); NaN if not identified."""
        white = rows @ self.basis.whitener
        return (
            jnp.einsum("mq,kc->mkqc", white, self.free).reshape(len(rows), len(self.free), -1)
            * jnp.where(self.identifies(rows), 1, jnp.nan).astype(rows.dtype)[:, None, None]
        )

    def identifies(self, rows: Array) -> Array:
        """Whether each function is the same at every minimiser: it ignores the null space."""
        basis, rows = lax.stop_gradient((self.basis, rows))
        missed = jnp.abs(rows @ basis.matrix @ basis.inverse - rows)
        sizes = jnp.abs(basis.inverse).max(axis=0)
        units = safe_divide(1, sizes)[None]
        scale = jnp.max(jnp.abs(rows) * units, axis=1, keepdims=True)
        negligible = jnp.where(units > 0, missed * units <= epsilon(rows) ** 0.5 * scale, rows == 0)
        return basis.kept.all() | negligible.all(axis=1)


def information_of(view: View, kind: str, kept: Array | None = None) -> Information:
    """`kind` is "observed", "expected", or "pooled" for the mean curvature on every row.

    A row that is 0 in `kept` counts as fitted exactly.
    """
    if view.factors:
        raise TypeError(
            "Absorbed effects have no errors of their own, so this cannot allow for them. Put "
            "the factors before the bar."
        )
    problem = view.problem
    _check_memory(view)
    scores = problem.scores(view.x)
    weights = problem.weights
    shaped = scores.reshape(len(scores), *problem.rows.score_shape)
    unusable = unusable_rows(view.loss, shaped, problem.y, weights)
    scores, y = (replace_rows(unusable, array, weights) for array in (scores, problem.y))
    losses, slopes, curvatures = problem.rows.derivatives(scores, y)
    if kind == "expected":
        curvatures = expected_curvatures(view, scores, curvatures)
    if kind == "pooled":
        curvatures = jnp.broadcast_to(jnp.tensordot(weights, curvatures, 1)[None], curvatures.shape)

    if kept is not None:
        losses = kept * losses
        slopes = kept[:, None] * slopes
        curvatures = kept[:, None, None] * curvatures

    n_scores = scores.shape[1]
    directions = (
        scipy.linalg.helmert(n_scores).T if isinstance(view.loss, Softmax) else np.eye(n_scores)
    )
    free = jnp.asarray(directions, scores.dtype)
    slopes = slopes @ free
    curvatures = jnp.einsum("kc,nkl,ld->ncd", free, curvatures, free)
    typical = weights * jnp.abs(jnp.diagonal(curvatures, axis1=1, axis2=2)).mean(axis=1)
    basis = find_basis(*lax.stop_gradient((problem.design, typical, problem.ridge)))
    design = problem.design.replace(basis=basis.whitener)
    data = curvature_gram(design, weights[:, None, None] * curvatures)
    penalty = jnp.kron(basis.white_penalty(problem.ridge), jnp.eye(free.shape[1], dtype=free.dtype))
    return Information(
        design, basis, free, y, losses, slopes, curvatures, data, jnp.linalg.inv(data + penalty)
    )


def _check_memory(view: View) -> None:
    problem = view.problem
    remedy = "use fewer columns or classes, absorb a large factor with |, or use a bootstrap"
    work = "Inference would invert a {} matrix"
    side = problem.n_parameters
    check_matrix_memory(work, side, view.x.dtype, remedy, varies_with=view.x)
    work = "Inference would hold {} curvatures"
    shape = (len(view.weight), *2 * view.x.shape[1:])
    check_row_memory(work, shape, problem.design.values, remedy, copies=3, varies_with=view.x)


def expected_curvatures(view: View, scores: Array, observed: Array) -> Array:
    """The curvature averaged over the responses that the model expects of each row."""
    loss = view.loss
    rows = view.problem.rows
    if not loss.is_likelihood or loss.depends_on_residual or isinstance(loss, Softmax):
        return observed
    if loss.task is Task.REGRESSION:
        # A family's curvature is linear in y.
        return rows.derivatives(scores, loss.mean(scores[:, 0]))[2]
    chances = jax.vmap(loss.probabilities)(scores.reshape(len(scores), *rows.score_shape))

    def if_class(index: Array) -> Array:
        y = loss.target(jnp.full(len(scores), index), scores.dtype)
        return rows.derivatives(scores, y)[2]

    by_class = lax.map(if_class, jnp.arange(chances.shape[1], dtype=jnp.int32))
    return jnp.einsum("nk,kncd->ncd", chances, by_class)
