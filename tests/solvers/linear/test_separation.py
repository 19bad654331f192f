import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog

import jaxsl as sl
from tests.support import assert_close, coefficients, column, expected, read_csv

QUASI = column(0, 0, 0, 0, 1, 1, 1), [0, 1, 0, 1, 1, 1, 1]
COMPLETE = column(0, 1, 2, 3, 4, 5, 6), [0, 0, 0, 1, 1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        sl.LogisticRegression(),
        sl.ProbitRegression(),
        sl.LogisticRegression(solver=sl.solvers.LBFGS()),
    ],
    ids=["logistic", "probit", "lbfgs"],
)
def test_separation_is_reported_and_a_penalty_cures_it(dtype, model):
    for X, y in (QUASI, COMPLETE):
        with pytest.warns(sl.SeparationWarning, match="Add a penalty"):
            result = sl.fit(model, X, y)
        assert result.info.status == sl.Status.SEPARATED
        assert np.isfinite(coefficients(result)).all()
        assert sl.fit(model.replace(l2=1e-7), X, y).info.converged


def test_the_finite_coefficients_reach_their_limits(dtype):
    X = read_csv("endometrial/endometrial.csv")
    y = X.pop("HG")
    with pytest.warns(sl.SeparationWarning):
        result = sl.fit(sl.LogisticRegression(), X, y)
    limit = expected("endometrial")["R"]["mle_limit_on_NV0_rows"]["coef"]
    assert_close(np.delete(coefficients(result), 1), limit, 2e-3, 1e-6)
    with pytest.warns(sl.SeparationWarning):
        sl.fit(sl.LogisticRegression(l2=[0, 1, 1]), X, y)


@pytest.mark.slow
def test_an_absent_class_keeps_its_column(dtype):
    X, y = column(0, 1, 2, 3, 4, 5, 6), [0, 1, 0, 1, 0, 1, 1]
    with pytest.warns(sl.SeparationWarning):
        result = sl.fit(sl.SoftmaxRegression(l2=0.1), X, y, classes=[0, 1, 2])
    assert_close(sl.predict_proba(result, X)[:, 2], np.zeros(7), 1e-3, 1e-6)


def is_separated(X, y, n_classes):
    """Whether some direction raises a margin and lowers none, by linear programming."""
    design = np.c_[np.ones(len(X)), X]
    design /= np.abs(design).max(axis=1, keepdims=True)
    unit = np.eye(n_classes)
    margins = np.array(
        [np.kron(row, unit[k] - other) for row, k in zip(design, y, strict=True) for other in unit]
    )
    return (
        linprog(-margins.sum(axis=0), -margins, np.zeros(len(margins)), bounds=(-1, 1)).fun < -1e-7
    )


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_verdict_agrees_with_a_linear_program(dtype, rng, n_classes):
    shape = (100, 12 * n_classes, 3)
    kinds = rng.normal(size=shape), rng.integers(0, 3, shape), rng.standard_cauchy(shape)
    X = np.concatenate([*kinds, rng.random(shape) < 0.25]).astype(np.float32).astype(dtype)
    logits = np.tanh(X - 0.3) @ rng.normal(size=(400, 3, n_classes))
    y = np.argmax(1.5 * logits + rng.gumbel(size=logits.shape), axis=2)
    y[:, :n_classes] = np.arange(n_classes)
    model = sl.LogisticRegression() if n_classes == 2 else sl.SoftmaxRegression()

    def status(X, y):
        return sl.fit(model, X, y, classes=np.arange(n_classes)).info.status

    truth = np.array([is_separated(*data, n_classes) for data in zip(X, y, strict=True)])
    assert 50 < truth.sum() < 350
    verdicts = jax.jit(jax.vmap(status))(jnp.asarray(X), jnp.asarray(y))
    np.testing.assert_array_equal(
        verdicts, np.where(truth, sl.Status.SEPARATED, sl.Status.CONVERGED)
    )
