"""The curvature of a fit, in coordinates where it is close to the identity."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax

from jaxsl.core.pytree import Pytree
from jaxsl.inference.distribution import Coordinates
from jaxsl.linalg.basis import Basis, find_basis
from jaxsl.linalg.cholesky import inverted
from jaxsl.linalg.design import Design
from jaxsl.linalg.segments import segment_totals
from jaxsl.linalg.sparse_design import curvature_gram
from jaxsl.losses.unknowns import Likelihood, filled, values_at
from jaxsl.models.view import View
from jaxsl.runtime.limits import check_matrix_memory, check_row_memory


class Information(Pytree):
    """Matrices are means over rows. A row has S arguments: C free scores, then the loss's own.

    Attributes:
        design: on whitened columns.
        jacobian: in its place where the K scores do not share columns: (n, C, columns).
        y, losses, slopes, curvatures: each row's, unweighted: (n,), (n,), (n, S) and (n, S, S).
        data: the information in the data.
        inverse: the inverse of that plus the penalty's.
    """

    design: Design
    jacobian: Array | None
    coordinates: Coordinates
    y: Array
    losses: Array
    slopes: Array
    curvatures: Array
    data: Any = None
    inverse: Any = None

    @property
    def basis(self) -> Basis:
        return self.coordinates.basis

    @property
    def n_parameters(self) -> Array:
        """The rank, less what a penalty takes away. The loss's own are not counted."""
        return jnp.sum(self.inverse * self.data) - self.coordinates.n_own

    def gram(self, rows: Array) -> Array:
        """The sum of `J' rows J`, for each row's (S, S) matrix and Jacobian J."""
        if self.jacobian is not None:
            return jnp.einsum("ncp,ncd,ndq->pq", self.jacobian, rows, self.jacobian)
        count = self.coordinates.free.shape[1]
        gram = curvature_gram(self.design, rows[:, :count, :count])
        if not self.coordinates.n_own:
            return gram
        cross = self.total(rows[:, :count, count:].reshape(len(rows), -1)).reshape(len(gram), -1)
        return jnp.block([[gram, cross], [cross.T, rows[:, count:, count:].sum(axis=0)]])

    def total(self, rows: Array) -> Array:
        """The whitened design's transpose, times `rows`."""
        plain = self.design.replace(basis=None)
        is_new = jnp.ones(len(rows), rows.dtype)
        product = plain.total(lambda block, w, own: block.rmatvec(w[:, None] * own), is_new, rows)
        return self.basis.whitener.T @ product

    def group_totals(self, rows: Array, groups: Array, count: int) -> Array:
        """The sum of `J' rows` in each group: (count, parameters)."""
        if self.jacobian is not None:
            return segment_totals(jnp.einsum("ncp,nc->np", self.jacobian, rows), groups, count)
        n_free = self.coordinates.free.shape[1]
        totals = self.design.group_totals(rows[:, :n_free], groups, count).reshape(count, -1)
        if not self.coordinates.n_own:
            return totals
        return jnp.hstack([totals, segment_totals(rows[:, n_free:], groups, count)])


def information_of(
    view: View, kind: str, kept: Array | None = None, density: Array | None = None
) -> Information:
    """`kind` is "observed", "expected", or "pooled" for the mean curvature on every row.

    A row that is 0 in `kept` counts as fitted exactly. `density` stands for the curvature of a
    loss that has none.
    """
    if view.factors:
        raise TypeError(
            "Absorbed effects have no errors of their own, so this cannot allow for them. Put "
            "the factors before the bar."
        )
    problem = view.problem
    _check_memory(view)
    weights = problem.weights
    scores, y = view.usable_rows()
    n_scores = scores.shape[1]
    losses, slopes, curvatures = problem.rows.derivatives(scores, y)
    of_scores = curvatures
    if view.own is not None:
        slopes, curvatures = _with_own(view, scores, y)
    if kind == "expected" and view.has_expected_information:
        # The only such loss with a parameter of its own has a mean that is orthogonal to it.
        expected = problem.rows.expected_curvatures(scores, of_scores)
        curvatures = (
            jax.vmap(jax.scipy.linalg.block_diag)(expected, curvatures[:, n_scores:, n_scores:])
            if view.n_own
            else expected
        )
    if kind == "pooled":
        curvatures = jnp.broadcast_to(jnp.tensordot(weights, curvatures, 1)[None], curvatures.shape)
    if density is not None:
        curvatures = density[:, None, None]

    if kept is not None:
        losses = kept * losses
        slopes = kept[:, None] * slopes
        curvatures = kept[:, None, None] * curvatures

    is_shift_invariant = bool(view.loss.is_shift_invariant)
    directions = scipy.linalg.helmert(n_scores).T if is_shift_invariant else np.eye(n_scores)
    free = jnp.asarray(directions, scores.dtype)
    if is_shift_invariant:
        slopes = slopes @ free
        curvatures = jnp.einsum("kc,nkl,ld->ncd", free, curvatures, free)
    diagonal = jnp.diagonal(curvatures, axis1=1, axis2=2)[:, : free.shape[1]]
    typical = weights * jnp.abs(diagonal).mean(axis=1)

    jacobian = None
    if view.jacobian is None:
        basis = find_basis(
            *lax.stop_gradient((problem.design, typical, problem.penalty.quadratic()))
        )
    else:
        jacobian = jnp.einsum("nkp,kc->ncp", view.jacobian, free)
        stacked = Design(jacobian.reshape(-1, len(view.x)))
        basis = find_basis(
            *lax.stop_gradient(
                (stacked, jnp.repeat(typical, free.shape[1]), problem.penalty.quadratic())
            )
        )
        jacobian @= basis.whitener
        free = jnp.ones((1, 1), free.dtype)

    design = problem.design.replace(basis=basis.whitener)
    coordinates = Coordinates(basis, free, view.n_own)
    information = Information(design, jacobian, coordinates, y, losses, slopes, curvatures)
    data = information.gram(weights[:, None, None] * curvatures)
    if view.nonlinearity is not None and (kind == "observed" or not view.has_expected_information):
        data += basis.whitener.T @ view.nonlinearity @ basis.whitener
    penalty = jnp.kron(
        basis.white_penalty(problem.penalty.quadratic()), jnp.eye(free.shape[1], dtype=free.dtype)
    )
    inverse = inverted(data + jnp.pad(penalty, (0, view.n_own)))
    return information.replace(data=data, inverse=inverse)


def _with_own(view: View, scores: Array, y: Array) -> tuple[Array, Array]:
    """Each row's slopes and curvatures in its scores and the loss's own coordinates."""
    assert view.own is not None
    loss = view.own.loss
    count = scores.shape[1]

    def of_row(arguments: Array, y: Array) -> Array:
        whole = Likelihood(filled(loss, values_at(loss, arguments[count:])))
        return view.problem.rows.replace(loss=whole)(arguments[:count], y)

    def slopes(arguments: Array, y: Array) -> tuple[Array, Array]:
        slope = jax.grad(of_row)(arguments, y)
        return slope, slope

    own = jnp.broadcast_to(view.own.coordinates[None], (len(scores), view.n_own))
    curvature, slope = jax.vmap(jax.jacfwd(slopes, has_aux=True))(jnp.hstack([scores, own]), y)
    return slope, curvature


def _check_memory(view: View) -> None:
    problem = view.problem
    remedy = "use fewer columns or classes, absorb a large factor with |, or use a bootstrap"
    varying = () if view.loss.is_quadratic else view.x  # Outputs and responses then share them.
    work = "Inference would invert a {} matrix"
    check_matrix_memory(
        work,
        view.x.size + view.n_own,
        view.x.dtype,
        remedy,
        varies_with=(varying, problem.weights, problem.penalty),
    )
    work = "Inference would hold {} curvatures"
    shape = (len(view.weight), *2 * [problem.rows.n_outputs + view.n_own])
    check_row_memory(
        work,
        shape,
        problem.design.values,
        remedy,
        copies=3,
        varies_with=(varying, problem.weights, problem.penalty),
    )
