"""Every model, as the contract test takes it."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

import jaxsl as sl


class Entry(NamedTuple):
    """`model(h)` builds the model from a number in (0, 1), which must change its scores.

    `response` is "real", "positive", "count", "inflated", "binary", "multiclass" or "separable"
    (three classes). A model with no traceable number has `tunable=False`. Where a weight is not a
    repeat count, `repeats=False` tests zero weights alone. The user's own numbers have no domain,
    so `checks_numbers=False`. A few that compile fast are `quick`, and `make test` runs those.
    """

    model: Callable
    response: str
    n_features: int = 3
    tunable: bool = True
    repeats: bool = True
    checks_numbers: bool = True
    quick: bool = False


def bent_line(params, X):
    return params["level"] + jnp.arcsinh(X @ params["slopes"])


def pseudo_huber(score, y):
    return jnp.sqrt(1 + (score - y) ** 2)


class ShrunkenMeans(sl.Model):
    kind = "multiclass"
    shrinkage: float = 0.0

    def learn(self, X, y, weight, key):
        members = weight[:, None] * y
        return (1 - self.shrinkage) * members.T @ X / members.sum(axis=0)[:, None]

    def scores(self, means, X):
        return -jnp.sum((X[:, None] - means[None]) ** 2, axis=2)


ENTRIES = {
    "least squares": Entry(lambda h: sl.LinearRegression(l2=h), "real"),
    "huber": Entry(lambda h: sl.Linear(sl.losses.Huber(delta=h)), "real"),
    "own loss": Entry(lambda h: sl.Linear(pseudo_huber, l2=h, solver=sl.solvers.LBFGS()), "real"),
    "logistic": Entry(lambda h: sl.LogisticRegression(l2=h), "binary", quick=True),
    "probit": Entry(lambda h: sl.ProbitRegression(l2=h * jnp.arange(3.0)), "binary"),
    "softmax": Entry(lambda h: sl.SoftmaxRegression(l2=h), "multiclass"),
    "tweedie": Entry(lambda h: sl.Linear(sl.losses.Tweedie(power=1 + h)), "count"),
    "negative binomial": Entry(
        lambda h: sl.Linear(sl.losses.NegativeBinomial(alpha=None), l2=h), "count"
    ),
    "zero-inflated": Entry(
        lambda h: sl.Linear(sl.losses.ZeroInflated(sl.losses.Poisson()), l2=h), "inflated"
    ),
    "zero-inflated negative binomial": Entry(
        lambda h: sl.Linear(sl.losses.ZeroInflated(sl.losses.NegativeBinomial(alpha=None)), l2=h),
        "inflated",
    ),
    "ordinal": Entry(lambda h: sl.OrdinalRegression(l2=h), "multiclass"),
    "firth": Entry(lambda h: sl.FirthRegression(l2=h), "binary"),
    "polynomial": Entry(lambda h: sl.PolynomialRegression(4), "real", n_features=1, tunable=False),
    "pipeline": Entry(
        lambda h: sl.Pipeline(
            [sl.features.Standardize(), sl.features.Nystroem(8, bandwidth=1 + h)],
            sl.LinearRegression(l2=0.01),
        ),
        "real",
    ),
    "quantile": Entry(lambda h: sl.Linear(sl.losses.Quantile(0.21 + h)), "real"),
    "lasso": Entry(lambda h: sl.LinearRegression(l1=h), "real"),
    "perceptron": Entry(lambda h: sl.Perceptron(step_size=h), "separable", quick=True),
    "one vs rest": Entry(lambda h: sl.OneVsRest(sl.Perceptron(step_size=h)), "separable"),
    "balanced": Entry(lambda h: sl.Balanced(sl.LogisticRegression(l2=h)), "binary"),
    "one vs one": Entry(lambda h: sl.OneVsOne(sl.LinearRegression(l2=h)), "multiclass"),
    "output code": Entry(
        lambda h: sl.OutputCode(sl.Perceptron(step_size=h), decoding="loss"), "separable"
    ),
    "differentiable": Entry(
        lambda h: sl.Differentiable(
            bent_line, {"level": 0.0, "slopes": jnp.zeros(3)}, sl.losses.Logistic(), l2=h
        ),
        "binary",
    ),
    "own model": Entry(ShrunkenMeans, "multiclass", checks_numbers=False, quick=True),
    "kernel ridge": Entry(lambda h: sl.KernelMachine(sl.LinearRegression(l2=h)), "real"),
    "kernel svm": Entry(
        lambda h: sl.KernelMachine(sl.Linear(sl.losses.Hinge(), l2=0.01), bandwidth=1 + h),
        "binary",
    ),
    "lda": Entry(lambda h: sl.LDA(shrinkage=h), "multiclass", quick=True),
    "qda": Entry(lambda h: sl.QDA(shrinkage=h), "multiclass"),
    "k-nn classifier": Entry(
        lambda h: sl.KNNClassifier(5, weights="kernel", bandwidth=5 * h),
        "multiclass",
        repeats=False,
    ),
    "k-nn regressor": Entry(
        lambda h: sl.KNNRegressor(5, distance=sl.distances.Minkowski(1 + h), weights="distance"),
        "real",
        repeats=False,
    ),
    "local": Entry(lambda h: sl.LocalRegression(span=0.5 + h), "real"),
}
