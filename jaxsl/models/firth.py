"""Logistic regression that stays finite on separated data."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.dataset import Dataset
from jaxsl.core.model import Solution
from jaxsl.core.status import translated
from jaxsl.linalg.basis import Basis, find_basis
from jaxsl.losses.base import Loss
from jaxsl.losses.classification import Logistic
from jaxsl.losses.families import Binomial
from jaxsl.models.linear import Linear, LinearParams
from jaxsl.runtime.limits import check_matrix_memory
from jaxsl.solvers.dispatch import minimize_tree
from jaxsl.solvers.glm.problem import LinearProblem


class FirthRegression(Linear):
    """Logistic regression with Firth's correction, which removes most small-sample bias.

    It subtracts `log det(information) / (2 * sum(w))` from `Linear`'s objective, so the weights
    count as numbers of rows. `loss` is `Logistic()`, or `Binomial()` for proportions.
    """

    loss: Loss = Logistic()

    def __post_init__(self) -> None:
        super().__post_init__()
        is_logit = isinstance(self.loss, Binomial) and self.loss.link == "logit"
        if not (is_logit or isinstance(self.loss, Logistic)):
            raise TypeError(f"FirthRegression takes Logistic() or Binomial(), not {self.loss}.")
        if self.l1 is not None:
            raise TypeError("FirthRegression takes no l1; use l2, or LogisticRegression(l1=).")

    @property
    def takes_sparse(self) -> bool:
        return False

    def problem(self, data: Dataset) -> LinearProblem:
        # The prior's derivatives take high powers of every row, deleted ones too.
        return super().problem(data.replace(X=data.mask_deleted_rows()))

    def fit(self, data: Dataset, init: Any, key: Array | None) -> Solution:
        problem = self.problem(data)
        basis = _basis(problem)

        def objective(white: Array) -> Array:
            x = basis.whitener @ white
            return problem.objective(x) - _log_prior(problem, basis, x) / data.total_weight

        start = lax.stop_gradient(problem).informed_start(self.start(problem, data, init))
        white, info = minimize_tree(objective, basis.to_white(start), self.solver, data.valid)
        info = info.replace(history=translated(info.history, lambda u: basis.whitener @ u))
        return self.solution(problem, data, basis.whitener @ white, info.replace(rank=basis.rank))

    def objective(self, params: LinearParams, data: Dataset) -> Array:
        plain = super().objective(params, data)
        problem = self.problem(data)
        x = problem.from_user(self.stack(params))
        return plain - _log_prior(problem, _basis(problem), x) / data.total_weight


def _basis(problem: LinearProblem) -> Basis:
    if problem.rows.score_shape:
        raise ValueError(f"FirthRegression takes one response, not {problem.rows.n_outputs}.")
    work = "FirthRegression would factorise a {} matrix"
    remedy = "use LogisticRegression with l2"
    check_matrix_memory(work, problem.n_parameters, problem.design.dtype, remedy)
    return find_basis(*lax.stop_gradient((problem.design, problem.weights, problem.ridge)))


def _log_prior(problem: LinearProblem, basis: Basis, x: Array) -> Array:
    """Jeffreys' prior, on the information of one average row."""
    information = problem.design.replace(basis=basis.whitener).gram(problem.curvature(x)[:, 0, 0])
    information += basis.white_penalty(problem.ridge)
    return jnp.linalg.slogdet(information)[1] / 2 - basis.log_volume
