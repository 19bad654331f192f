"""Effects beside the fit that they come from, and the families with parameters of their own."""

import jax
import numpy as np
import statsmodels.api as sm
from scipy.special import expit
from statsmodels.miscmodels.ordinal_model import OrderedModel

import jaxsl as sl
from benchmarks._harness import largest_difference, ours, peer
from benchmarks._peers import TOLERANCE


def rows(n_rows, n_columns):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_columns), np.float32)
    return X, X @ rng.normal(0, 0.7 / n_columns**0.5, n_columns), rng


def effects():
    """Average effects of a logistic regression, with their errors, on 1,000,000 x 50."""
    X, score, rng = rows(1_000_000, 50)
    y = rng.random(len(X)) < expit(score)
    on_device = jax.device_put(X)
    model = sl.LogisticRegression()
    result = sl.fit(model, on_device, y)

    coef = np.asarray(result.params.coef, float)
    chances = expit(X @ coef + float(result.params.intercept))
    error = largest_difference(np.mean(chances * (1 - chances)) * coef)
    fitting = ours("the fit", lambda: sl.fit(model, on_device, y), lambda _: 0, 0)
    found = ours(
        "effects",
        lambda: sl.inference.effects(result, on_device, y),
        lambda table: error(table.estimate),
        1e-6,
    )
    yield from (fitting, found)
    yield f"the effects take {found.seconds / fitting.seconds:.1f} times as long as the fit"


def _against_statsmodels(model, X, y, theirs, methods):
    with jax.enable_x64(True):
        error = largest_difference(np.asarray(sl.fit(model, X.astype(float), y).params.coef))
    yield ours("jaxsl", lambda: sl.fit(model, X, y).params.coef, error, TOLERANCE)
    for method in methods:
        yield peer(f"statsmodels {method}", lambda _, m=method: theirs(m), error, TOLERANCE)


def negative_binomial():
    """With its dispersion estimated, 100,000 x 20."""
    X, score, rng = rows(100_000, 20)
    y = rng.poisson(np.exp(1 + score) * rng.gamma(2, 0.5, len(X)))
    design = sm.add_constant(X.astype(float))

    def theirs(method):
        fitted = sm.NegativeBinomial(y, design).fit(
            method=method, disp=0, maxiter=200, skip_hessian=True
        )
        return fitted.params[1:-1]

    model = sl.Linear(sl.losses.NegativeBinomial(alpha=None))
    return _against_statsmodels(model, X, y, theirs, ("bfgs", "lbfgs", "newton"))


def ordinal():
    """Five classes under the logit, 100,000 x 20."""
    X, score, rng = rows(100_000, 20)
    y = np.digitize(score + rng.logistic(size=len(X)), [-2, -0.5, 0.5, 2])

    def theirs(method):
        model = OrderedModel(y, X.astype(float), distr="logit")
        return model.fit(method=method, disp=0, skip_hessian=True).params[:20]

    return _against_statsmodels(sl.OrdinalRegression(), X, y, theirs, ("bfgs", "lbfgs"))


CASES = [effects, negative_binomial, ordinal]
