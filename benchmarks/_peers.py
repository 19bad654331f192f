"""The peers' calls and settings that several suites share."""

import glum
from sklearn.linear_model import LogisticRegressionCV

# How far a coefficient may be from a float64 reference.
TOLERANCE = 1e-3
TOLS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7)
LOGISTIC_SOLVERS = ("newton-cholesky", "lbfgs", "newton-cg")


def glum_coef(family, X, y, tol, offset=None):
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
