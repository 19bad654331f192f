"""Tables with large factors, from a pandas frame, against glum and pyfixest."""

import numpy as np
import pandas as pd
import pyfixest
from glum import GeneralizedLinearRegressor

import jaxsl as sl
from benchmarks._harness import largest_difference, ours, peak_memory, peer, timed
from benchmarks._peers import TOLERANCE, TOLS

PANEL = "x0 + x1 + x2 + x3 + x4 | f0 + f1"


def table(n_rows, sizes):
    """Five numbers and the factors, and a score that depends on them all."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 5))).add_prefix("x")
    score = frame.sum(axis=1).to_numpy() / 10
    for place, size in enumerate(sizes):
        codes = rng.integers(size, size=n_rows)
        frame[f"f{place}"] = pd.Categorical(codes)
        score = score + rng.normal(0, 0.2, size)[codes]
    return frame, score, rng


def pricing():
    """Poisson, 500,000 rows, factors of 10, 20, 50, 100 and 400 levels."""
    frame, score, rng = table(500_000, [10, 20, 50, 100, 400])
    y = rng.poisson(np.exp(score - 1))
    model = sl.Linear(sl.losses.Poisson(), l2=1e-5)

    def glum_coef(tol):
        options = {"family": "poisson", "alpha": 1e-5, "drop_first": False, "gradient_tol": tol}
        return GeneralizedLinearRegressor(**options).fit(frame, y).coef_

    error = largest_difference(glum_coef(1e-10))
    yield ours("jaxsl", lambda: sl.fit(model, frame, y).params.coef, error, TOLERANCE)
    yield peer("glum", glum_coef, error, TOLERANCE, TOLS)


def _clustered(loss, frame, y):
    result = sl.fit(sl.Pipeline([sl.features.Formula(PANEL)], sl.Linear(loss)), frame, y)
    summary = sl.inference.summary(result, frame, y, cov="cluster", groups=frame["f0"])
    return np.stack([summary.coef, summary.se])


def _panel(loss, estimator, respond):
    frame, score, rng = table(1_000_000, [50_000, 20])
    y = respond(rng, score)
    both = frame.assign(y=y)

    def theirs(_):
        fitted = estimator(f"y ~ {PANEL}", both, vcov={"CRV1": "f0"})
        return np.stack([fitted.coef(), fitted.se()])

    reference = theirs(None)

    def in_errors(answer):
        return float(np.max(np.abs(answer - reference) / reference[1]))

    yield ours("jaxsl", lambda: _clustered(loss, frame, y), in_errors, TOLERANCE)
    yield peer("pyfixest", theirs, in_errors, TOLERANCE)


def panel():
    """Least squares, 1,000,000 rows, effects of 50,000 and 20 levels, with clustered errors."""
    return _panel(sl.losses.Squared(), pyfixest.feols, lambda rng, score: rng.normal(score))


def poisson_panel():
    """The same with counts."""
    return _panel(sl.losses.Poisson(), pyfixest.fepois, lambda rng, z: rng.poisson(np.exp(z - 1)))


def growth():
    """The least-squares panel's first call, and at ten times the rows or the levels."""
    for n_rows, n_levels in [(1_000_000, 50_000), (10_000_000, 50_000), (1_000_000, 500_000)]:
        frame, score, rng = table(n_rows, [n_levels, 20])
        y = rng.normal(score)
        peak, (seconds, _) = peak_memory(
            lambda frame=frame, y=y: timed(lambda: _clustered(sl.losses.Squared(), frame, y))
        )
        yield f"{n_rows:,} rows, {n_levels:,} levels: {seconds:.1f} s, {peak / 1e6:,.0f} MB"


CASES = [pricing, panel, poisson_panel, growth]
