"""The peers' calls and settings that several suites share."""

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegressionCV

# How far a coefficient may be from a float64 reference.
TOLERANCE = 1e-3
TOLS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7)
LOGISTIC_SOLVERS = ("newton-cholesky", "lbfgs", "newton-cg")


def wrong_neighbours(X, queries, k, checked=200):
    """The error of a search: the share of some queries whose neighbours differ from float64's."""
    blocks = [cdist(queries[:checked], block, "sqeuclidean") for block in np.array_split(X, 256)]
    exact = np.sort(np.hstack(blocks).argpartition(k)[:, :k])
    return lambda index: float((np.sort(np.asarray(index)[:checked]) != exact).any(axis=1).mean())


def glum_coef(family, X, y, tol, offset=None):
    import glum  # The accelerator's suite runs without it.

    model = glum.GeneralizedLinearRegressor(family=family, alpha=0, gradient_tol=tol)
    return model.fit(X, y, offset=offset).coef_


def logistic_cv(X, y, Cs, folds, solver, tol, scoring):
    model = LogisticRegressionCV(
        Cs=Cs,
        cv=folds,
        solver=solver,
        tol=tol,
        max_iter=1000,
        refit=False,
        l1_ratios=(0,),
        scoring=scoring,
        use_legacy_attributes=False,
    )
    return model.fit(X, y)
