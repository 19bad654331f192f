import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsl as sl
from tests.support import assert_close, coefficients, expected, read_csv

NIST = [
    "Norris",
    "Pontius",
    "NoInt1",
    "NoInt2",
    "Filip",
    "Longley",
    *(f"Wampler{k}" for k in range(1, 6)),
]


def digits(values, certified):
    certified = np.array(certified)
    error = np.abs(values - certified) / np.where(certified == 0, 1, np.abs(certified))
    return -np.log10(max(error.max(), 1e-15))


@pytest.mark.parametrize("name", NIST)
def test_nist_certified_digits(float64, name):
    reference = expected("nist_strd")["sets"][name]
    X = read_csv(f"nist_strd/{reference['file']}", dtype=str).map(float)
    y, model = X.pop("y"), sl.LinearRegression(fit_intercept=reference["intercept"])
    if reference["intercept"] and X.shape[1] == 1:
        model = sl.PolynomialRegression(reference["degree"])
    table = sl.inference.summary(sl.fit(model, X, y), X, y)
    assert digits(table.coef, reference["coef"]) >= 13
    assert digits(table.se, reference["se"]) >= 12
    assert digits(table.r_squared, reference["r_squared"]) >= 12


def test_raw_powers_of_calendar_years_leave_no_residual(dtype):
    years = np.arange(2001, 2013)
    y = (years - 2006.0) ** 3
    result = sl.fit(sl.PolynomialRegression(3), jnp.asarray(years, float), y)
    assert_close(sl.predict(result, years), y, 1e-7, 1e-15)
    assert_close(coefficients(result), [-(2006**3), 3 * 2006**2, -3 * 2006, 1], 1e-7, 1e-15)


@pytest.mark.parametrize("spacing", [np.linspace, np.geomspace])
def test_interpolation_at_a_high_degree(dtype, rng, spacing):
    x, y = spacing(1, 100, 60), rng.normal(size=60)
    result = sl.fit(sl.PolynomialRegression(59), x, y)
    assert result.info.rank == 60
    assert_close(sl.predict(result, x), y, 1e-6, 1e-14)


@pytest.mark.slow
def test_weights_offsets_outputs_and_derivatives_match_numpy(dtype, rng):
    x, y, weight, offset = (
        rng.normal(size=20),
        rng.normal(size=(20, 2)),
        rng.random(20),
        rng.normal(size=20),
    )
    model, powers = sl.PolynomialRegression(3), np.vander(x, 4, increasing=True)
    solver = np.linalg.pinv(np.sqrt(weight)[:, None] * powers) * np.sqrt(weight)
    answer = solver @ (y - offset[:, None])

    def fit(y):
        return sl.fit(model, x, y, sample_weight=weight, offset=offset)

    result = fit(y)
    assert_close(coefficients(result), answer, 1e-5, 1e-12)
    assert_close(sl.apply(model, result.params, x), powers @ answer, 1e-5, 1e-12)
    value = sl.objective(model, result.params, x, y, sample_weight=weight, offset=offset)
    assert_close(value, result.info.objective, 1e-5, 1e-12)
    assert_close(
        jax.jit(jax.grad(lambda y: fit(y).params.coef[1, 0]))(y)[:, 0], solver[2], 1e-5, 1e-12
    )


@pytest.mark.slow
def test_too_few_distinct_points_take_a_lower_degree_and_get_no_tests():
    x, y = [1, 1, 1, 2, 2], [0, 1, 2, 3, 5]
    result = sl.fit(sl.PolynomialRegression(3), x, y)
    assert result.info.rank == 2
    assert_close(coefficients(result), [-2, 3, 0, 0], 1e-6)
    assert np.isnan(sl.inference.summary(result, x, y).se).all()


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="below the number of rows, 3"):
        sl.fit(sl.PolynomialRegression(3), [0, 1, 2], [0, 1, 4])
    with pytest.raises(ValueError, match="takes one input"):
        sl.fit(sl.PolynomialRegression(1), np.eye(3), [0, 1, 4])
