"""Local lines through 5,000 points, read at every point, within 1e-3 of a float64 lowess."""

import numpy as np
from statsmodels.nonparametric.smoothers_lowess import lowess

import jaxsl as sl
from benchmarks._harness import largest_difference, ours, peer

TOLERANCE = 1e-3


def compare(span, iterations):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 5000)
    y = np.sin(x) + rng.standard_t(3, len(x)) / 4
    model = sl.LocalRegression(span=span, robust_iterations=iterations)

    def with_lowess(delta):
        return lowess(y, x, frac=span, it=iterations, delta=delta, return_sorted=False)

    def with_jaxsl():
        return sl.predict(sl.fit(model, x[:, None], y), x[:, None])

    error = largest_difference(with_lowess(0))
    yield ours("jaxsl", with_jaxsl, error, TOLERANCE)
    yield peer("statsmodels lowess, exact", lambda _: with_lowess(0), error, TOLERANCE)
    shortcut = peer("lowess", with_lowess, error, TOLERANCE, (0.1, 0.03, 0.01, 0.003))
    yield f"interpolating, statsmodels takes {shortcut.seconds:.4f} s ({shortcut.name})"


def wide():
    """A span of 2/3 and 3 robust iterations, which are lowess's defaults."""
    yield from compare(2 / 3, 3)


def narrow():
    """A span of 0.05, and no robust iterations."""
    yield from compare(0.05, 0)


CASES = [wide, narrow]
