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
from jaxsl.models.view import View
from jaxsl.runtime.limits import check_matrix_memory
from jaxsl.solvers.dispatch import minimize_tree
from jaxsl.solvers.linear.problem import LinearProblem


class FirthRegression(Linear):
    r"""Logistic regression with Firth's correction, which removes most small-sample bias.

    The estimate is finite even where a plane separates the classes. It is the posterior mode under
    Jeffreys' prior. With `Linear`'s objective L, its Hessian H and weights w, the fit minimises

    $$
    L - \frac{\log \det H}{2 \sum_i w_i}
    $$

    H is the information of an average row, plus any `l2`. The correction shrinks as `sum(w)` grows,
    so the weights count as numbers of rows. X must be dense.

    `sl.fit` gives a `LinearParams` in `params`: `coef`, (d,), and `intercept`, ().

    Args:
        loss: `Logistic()`, or `Binomial()` for proportions, with the trials as `sample_weight`.
        l2: a ridge penalty: one number, or one for each feature. It leaves out the intercept.
        l1: must be None.
        fit_intercept: if False, the intercept is zero.
        solver: one of `jaxsl.solvers`; None is `Auto()`.

    Examples:
        These classes are separated. In each group the correction adds half a row to each class, so
        the probabilities are 0.5 / 3 and 2.5 / 3.

        >>> import numpy as np
        >>> import jaxsl as sl
        >>> result = sl.fit(sl.FirthRegression(), [[0], [0], [1], [1]], [0, 0, 1, 1])
        >>> print(np.array(sl.predict_proba(result, [[0], [1]]))[:, 1].round(2))
        [0.17 0.83]

    References:
        Firth (1993), "Bias reduction of maximum likelihood estimates", *Biometrika*.

        Heinze and Schemper (2002), "A solution to the problem of separation in logistic
        regression", *Statistics in Medicine*.
    """

    loss: Loss = Logistic()

    def __post_init__(self) -> None:
        super().__post_init__()
        is_logit = isinstance(self.loss, Binomial) and self.loss.link == "logit"
        if not (is_logit or isinstance(self.loss, Logistic)):
            raise TypeError(f"FirthRegression takes Logistic() or Binomial(), not {self.loss}.")
        self.require_separable("FirthRegression")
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

    def view(self, params: Any, state: Any, data: Dataset) -> View:
        """Its objective depends on the collinear columns dropped, and on the weights' scale."""
        return super().view(params, state, data).replace(has_same_objective=False)

    @staticmethod
    def log_prior(problem: LinearProblem, x: Array) -> Array:
        """For inference, which profiles the likelihood with it."""
        return _log_prior(problem, _basis(problem), x)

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
    return find_basis(
        *lax.stop_gradient((problem.design, problem.weights, problem.penalty.quadratic()))
    )


def _log_prior(problem: LinearProblem, basis: Basis, x: Array) -> Array:
    """Jeffreys' prior, on the information of one average row."""
    information = problem.design.replace(basis=basis.whitener).gram(problem.curvature(x)[:, 0, 0])
    information += basis.white_penalty(problem.penalty.quadratic())
    return jnp.linalg.slogdet(information)[1] / 2 - basis.log_volume
