"""Float64 answers that owe nothing to jaxsl: Newton's method, a linear program and LARS."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, sparse, special
from sklearn.linear_model import lars_path

from benchmarks._awkward import N_CLASSES

QUANTILE = 0.8


def logistic(z, y):
    p = special.expit(z)
    return np.logaddexp(0, np.where(y, -z, z)), p - y, p * special.expit(-z)


def probit(z, y):
    sign = 2 * y - 1
    mills = (2 / np.pi) ** 0.5 / special.erfcx(-sign * z / 2**0.5)
    return -special.log_ndtr(sign * z), -sign * mills, np.clip(mills * (mills + sign * z), 0, 1)


def poisson(z, y):
    return special.kl_div(y, np.exp(z)), np.exp(z) - y, np.exp(z)


def gamma(z, y):
    ratio = y / np.exp(z)
    return ratio - np.log(ratio) - 1, 1 - ratio, ratio


def tweedie(z, y):
    root = np.exp(z / 2)
    return 2 * (root - y**0.5) ** 2 / root, root - y / root, (root + y / root) / 2


def huber(z, y):
    size = np.abs(z - y)
    return special.huber(1, z - y), np.clip(z - y, -1, 1), np.where(size > 1, 1e-7 / size, 1)


def softmax(z, y):
    """The first class's score is zero, and z holds the others."""
    logs = special.log_softmax(np.pad(z, ((0, 0), (1, 0))), axis=1)
    p = np.exp(logs[:, 1:])
    curvature = p[:, None] * np.eye(N_CLASSES - 1) - p[:, None] * p[:, :, None]
    return -np.take_along_axis(logs, y.astype(int), 1), p - (y == [1, 2]), curvature


SMOOTH = {f.__name__: f for f in (logistic, probit, poisson, gamma, tweedie, huber, softmax)}


class Estimate(NamedTuple):
    coef: np.ndarray
    se: np.ndarray


class Rows:
    """The rows that count, in float64, with weights of mean one and a column of ones."""

    def __init__(self, table):
        live = table.weight > 0
        X = table.X[live].astype(float)
        self.y = table.y[live, None].astype(float)
        self.offset = table.offset[live, None].astype(float)
        self.weight = table.weight[live] / table.weight[live].mean(dtype=float)
        self.centre = np.median(X, axis=0)
        self.design = np.column_stack([np.ones(len(X)), X - self.centre])

    def gram(self, curvature):
        """For (rows, K, K) curvatures, with the K scores of each column together."""
        n_scores = curvature.shape[1]
        blocks = np.empty((self.design.shape[1], n_scores) * 2)
        for k, m in np.ndindex(n_scores, n_scores):
            blocks[:, k, :, m] = self.design.T * (self.weight * curvature[:, k, m]) @ self.design
        return blocks.reshape(len(blocks) * n_scores, -1)


def newton(family, rows, starts, max_iter=60):
    """The minimiser from the best of `starts`, or None if none is found."""

    def at(x):
        value, slope, curvature = SMOOTH[family](rows.design @ x + rows.offset, rows.y)
        total = rows.weight @ value[:, 0]
        return np.nan_to_num(total, nan=np.inf), slope, curvature.reshape(*slope.shape, -1)

    x = min(starts, key=lambda start: at(start)[0])
    value, slope, curvature = at(x)
    for _ in range(max_iter):
        hessian = rows.gram(curvature)
        scale = np.outer(*2 * [np.diag(hessian) ** -0.5])
        if not np.isfinite(hessian * scale).all():
            return None
        inverse, rank = linalg.pinvh(hessian * scale, atol=1e-14, return_rank=True)
        inverse *= scale
        gradient = rows.design.T * rows.weight @ slope
        step = -(inverse @ gradient.ravel()).reshape(x.shape)
        if np.all(np.abs(rows.design @ step) < 1e-6 * (1 + np.abs(rows.design @ x))):
            errors = _standard_errors(family, rows, inverse, slope, curvature).reshape(x.shape)
            return Estimate((x + step)[1:], errors[1:]) if rank == x.size else None
        for length in 0.3 ** np.arange(50):
            if (trial := at(x + length * step))[0] <= value * (1 + 1e-13):
                break
        x = x + length * step
        value, slope, curvature = trial
    return None


def _standard_errors(family, rows, inverse, slope, curvature):
    """The larger of the model's own and the sandwich, which allows for uneven weights."""
    squares = rows.weight[:, None, None] * slope[:, None] * slope[:, :, None]
    robust = np.diag(inverse @ rows.gram(squares) @ inverse)
    has_scale = family in ("gamma", "tweedie", "huber")
    dispersion = np.median(slope**2) / curvature.mean() if has_scale else 1
    return np.sqrt(np.maximum(robust, dispersion * np.diag(inverse)))


def lasso_penalties(rows):
    """A tenth of the least penalty, in units of each column's spread, that zeroes them all."""
    X, y = _centred(rows)
    spread = np.linalg.norm(X, axis=0)
    return spread * np.abs(y @ X / np.where(spread > 0, spread, 1)).max() / 10 / len(y)


def kinked_objective(family, rows, x):
    z = rows.design @ x[:, 0]
    y = rows.y[:, 0]
    if family == "lasso":
        return rows.weight @ (z - y) ** 2 / 2 / len(y) + lasso_penalties(rows) @ np.abs(x[1:, 0])
    if family == "hinge":
        return rows.weight @ np.maximum(1 - (2 * y - 1) * z, 0) / len(y)
    return rows.weight @ np.maximum(QUANTILE * (y - z), (QUANTILE - 1) * (y - z)) / len(y)


def kinked_minimiser(family, rows):
    return _by_lars(rows) if family == "lasso" else _by_dual_program(family, rows)


def _centred(rows):
    both = np.column_stack([rows.design[:, 1:], rows.y])
    both = (both - np.average(both, 0, rows.weight)) * rows.weight[:, None] ** 0.5
    return both[:, :-1], both[:, -1]


def _by_lars(rows):
    X, y = _centred(rows)
    penalties = lasso_penalties(rows)
    size = y.std()
    units = np.where(penalties > 0, np.linalg.norm(X, axis=0) / len(y) ** 0.5, 1)
    least = (penalties / units).max() / size
    coef = lars_path(X / units, y / size, alpha_min=least, method="lasso")[2][:, -1] * size / units
    intercept = np.average(rows.y[:, 0] - rows.design[:, 1:] @ coef, weights=rows.weight)
    return np.append(intercept, coef)[:, None]


def _by_dual_program(family, rows):
    """The dual has a constraint for each column, whose multiplier is the coefficient."""
    y = rows.y[:, 0]
    if family == "hinge":
        target = 2 * y - 1
        bounds = np.column_stack([np.minimum(target, 0), np.maximum(target, 0)])
    else:
        target = y
        bounds = np.tile([QUANTILE - 1, QUANTILE], (len(y), 1))
    sizes = np.ma.median(np.ma.masked_equal(np.abs(rows.design), 0), axis=0).filled(1)
    solved = optimize.linprog(
        -target,
        A_eq=sparse.csr_array((rows.design / sizes).T),
        b_eq=np.zeros(len(sizes)),
        bounds=bounds * rows.weight[:, None],
    )
    return -(solved.eqlin.marginals / sizes)[:, None] if solved.success else None
