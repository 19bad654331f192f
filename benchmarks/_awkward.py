"""Seeded tables with the flaws of real ones: codes for missing values, rare levels, odd units."""

from dataclasses import dataclass, field

import numpy as np
from scipy import special

N_CLASSES = 3
CLASSIFIERS = ("logistic", "probit", "softmax", "hinge")


@dataclass
class Table:
    """`X` is what was recorded, and `causes` is what y depends on."""

    X: np.ndarray
    causes: np.ndarray
    y: np.ndarray = None
    weight: np.ndarray = None
    offset: np.ndarray = None
    flaws: list = field(default_factory=list)


def missing_value_code(rng, X, causes):
    rows = rng.choice(len(X), rng.choice([1, 5, len(X) // 40]), replace=False)
    X[rows, : rng.integers(1, 3)] = rng.choice([-999, 9999, 99999999])


def rare_indicator(rng, X, causes):
    X[:, 0] = rng.permutation(len(X)) < rng.choice([8, 30, 150])
    causes[:, 0] = 3 * X[:, 0]


def rare_reference_level(rng, X, causes):
    level = np.where(rng.permutation(len(X)) < 25, -1, rng.integers(3, size=len(X)))
    X[:] = causes[:] = level[:, None] == np.arange(3)


def cauchy_tails(rng, X, causes):
    X[:, 0] = rng.standard_cauchy(len(X))
    causes[:, 0] = np.arctan(X[:, 0])


def incomes(rng, X, causes):
    X[:, 0] = np.exp(10 + rng.uniform(1, 3) * X[:, 0])


def mostly_zero_amounts(rng, X, causes):
    causes[:, 0] = rng.random(len(X)) < rng.choice([0.003, 0.05])
    X[:, 0] = causes[:, 0] * rng.lognormal(7, 1.5, len(X))


def near_copies(rng, X, causes):
    X[:, 1] = causes[:, 1] = X[:, 0] + 10 ** rng.uniform(-4, -1) * X[:, 1]


def years_and_powers(rng, X, causes):
    years = rng.integers(1, 60, len(X))[:, None]
    X[:] = years ** np.arange(1.0, 4)
    causes[:] = (years / 30 - 1) ** np.arange(1, 4)


def timestamps(rng, X, causes):
    causes[:, 0] = np.linspace(-1.7, 1.7, len(X))
    X[:, 0] = 1.7e9 + 3e7 * causes[:, 0]


def odd_units(rng, X, causes):
    X *= 10.0 ** rng.integers(-8, 10, 3)


def weekdays(rng, X, causes):
    X[:, 0] = causes[:, 0] = np.arange(len(X)) % rng.choice([2, 7, 24, 365]) == 0


# Each is given three columns of its own to spoil.
FLAWS = (
    missing_value_code,
    rare_indicator,
    rare_reference_level,
    cauchy_tails,
    incomes,
    mostly_zero_amounts,
    near_copies,
    years_and_powers,
    timestamps,
    odd_units,
    weekdays,
)
WEIGHTS = {
    "even": lambda rng, n: np.ones(n),
    "mostly zero": lambda rng, n: 1.0 * (rng.random(n) < 0.1),
    "populations": lambda rng, n: rng.uniform(1e7, 1e9, n),
    "uneven": lambda rng, n: rng.lognormal(0, 2, n),
    "a few huge": lambda rng, n: np.where(rng.permutation(n) < 10, 1e5, 1),
}


def awkward_table(seed, family, n_rows, n_columns):
    """Float32 data with one to three flaws, and at times rare events, weights or sorted rows."""
    rng = np.random.default_rng([seed, *family.encode()])
    X = rng.normal(size=(n_rows, n_columns))
    table = Table(X, X.copy())
    for place, flaw in enumerate(rng.choice(FLAWS, rng.integers(1, 4), replace=False)):
        own = slice(3 * place, 3 * place + 3)
        flaw(rng, X[:, own], table.causes[:, own])
        table.flaws.append(flaw.__name__)

    slopes = rng.normal(size=(n_columns, N_CLASSES)) * rng.uniform(0.3, 2) / n_columns**0.5
    scores = table.causes @ slopes
    offset = np.zeros(n_rows)
    if family in ("poisson", "gamma", "tweedie") and rng.random() < 0.3:
        offset = np.log(rng.uniform(0.01, 1, n_rows))
        table.flaws.append("exposure")
    y = _response(rng, family, scores + offset[:, None])

    kind = rng.choice(list(WEIGHTS), p=[0.6, 0.1, 0.1, 0.1, 0.1])
    weight = WEIGHTS[kind](rng, n_rows)
    table.flaws.append(f"{kind} weights")
    order = np.argsort(y, kind="stable") if rng.random() < 0.3 else np.arange(n_rows)
    table.X, table.weight, table.offset = (a[order].astype(np.float32) for a in (X, weight, offset))
    table.y = y[order].astype(np.int32 if family in CLASSIFIERS else np.float32)
    return table


def _response(rng, family, scores):
    n_rows = len(scores)
    score = scores[:, 0]
    rate = rng.choice([0.5, 0.5, 0.02, 30 / n_rows])
    if family == "softmax":
        scores[:, -1] += np.log(rate)
        return np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)
    if family in CLASSIFIERS:
        noise = (special.ndtri if family == "probit" else special.logit)(rng.random(n_rows))
        return score + noise > np.quantile(score + noise, 1 - rate)
    if family in ("huber", "quantile", "lasso"):
        noise = rng.standard_t(rng.choice([1.5, 3, 30]), n_rows)
        return 10 ** rng.uniform(-2, 3) * (score + noise) + rng.choice([0, 1000])
    mean = rng.choice([rate, 3, 1e4]) * np.exp(score.clip(-10, 10))
    if family == "poisson":
        return rng.poisson(mean)
    if family == "gamma":
        shape = rng.choice([0.5, 2, 30])
        return rng.gamma(shape, mean / shape)
    return rng.gamma(2 * rng.poisson(np.sqrt(mean)), 100 * np.sqrt(mean))
