import numpy as np
import pytest
import statsmodels.api as sm

import jaxsl as sl
from jaxsl.inference import diagnostics
from tests import tables
from tests.support import assert_close, coefficients

OLS = sl.LinearRegression()
RNG = np.random.default_rng(0)
X = RNG.normal(size=(50, 2))
Y = RNG.gamma(5, 1 / (5 * (2 + X[:, 0] / 3)))
WEIGHT = RNG.integers(0, 4, 50)


def test_prestige_matches_r(dtype):
    X, y, recorded = tables.prestige()
    found = diagnostics(sl.fit(OLS, X, y), X, y)
    names = {"leverage": "hat", "cooks_distance": "cook", "standardized": "rstandard"}
    for ours, theirs in (names | {"studentized": "rstudent", "vif": "gvif"}).items():
        assert_close(getattr(found, ours), recorded[theirs], 2e-5, 1e-11)
    se = np.array(recorded["se"])
    assert_close(np.asarray(found.dfbeta) / se, recorded["dfbeta"] / se, 1e-5, 1e-11)
    assert list(found.terms) == recorded["gvif_terms"]
    assert str(found).splitlines()[3].split()[:3] == ["1", "0.384", "0.2072"]
    assert found.to_frame().shape == (98, 14)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The InversePower link")
@pytest.mark.parametrize("name", ["logistic", "gamma"])
def test_a_glm_matches_statsmodels(dtype, name):
    model, family, y = sl.LogisticRegression(), sm.families.Binomial(), Y > 0.5
    if name == "gamma":
        model, family, y = sl.Linear(sl.losses.Gamma(link="inverse")), sm.families.Gamma(), Y
    found = diagnostics(sl.fit(model, X, y), X, y)
    peer = sm.GLM(y, sm.add_constant(X), family).fit(tol=1e-13)
    influence = peer.get_influence(observed=False)
    assert_close(found.leverage, influence.hat_matrix_diag, 1e-5, 1e-7)
    assert_close(found.pearson, peer.resid_pearson, 1e-5, 1e-7)
    assert_close(found.deviance, peer.resid_deviance, 1e-4, 1e-7)
    assert_close(found.cooks_distance, influence.cooks_distance[0], 1e-5, 1e-7)


def test_a_frequency_deletes_one_repeat(dtype):
    rows = np.repeat(np.arange(50), WEIGHT)
    weighted = diagnostics(
        sl.fit(OLS, X, Y, sample_weight=WEIGHT, weights="frequency"), X, Y, sample_weight=WEIGHT
    )
    repeated = diagnostics(sl.fit(OLS, X[rows], Y[rows]), X[rows], Y[rows])
    for name in ("leverage", "cooks_distance", "studentized", "dfbeta"):
        assert_close(getattr(weighted, name)[rows], getattr(repeated, name), 1e-5, 1e-11)
    assert np.isnan(weighted.leverage[WEIGHT == 0]).all()


def test_a_row_of_leverage_near_one_keeps_its_digits():
    far = np.vstack([X, [3e3, 0]])
    y = np.append(Y, 100)
    result = sl.fit(OLS, far, y)
    desired = coefficients(result) - coefficients(sl.fit(OLS, X, Y))
    np.testing.assert_allclose(diagnostics(result, far, y).dfbeta[-1], desired, 1e-3, 1e-6)


@pytest.mark.slow
def test_several_scores_are_refused():
    labels = np.arange(50) % 3
    for model in (sl.SoftmaxRegression(), sl.OrdinalRegression()):
        with pytest.raises(ValueError, match="need one score a row"):
            diagnostics(sl.fit(model, X, labels), X, labels)
