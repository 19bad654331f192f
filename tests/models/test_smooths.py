"""Smooths, against mgcv's answers, SciPy's splines and constrained least squares."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy
from hypothesis import given
from hypothesis import strategies as st

import jaxsl as sl
from jaxsl import inference, plot
from jaxsl.core.dataset import Columns
from jaxsl.features.smooth import smooth_basis
from jaxsl.inference.smooth_tests import Smooths
from tests.support import assert_close, expected, read_csv

LINEAR = sl.LinearRegression()


def table(seed=0, n_rows=120):
    rng = np.random.default_rng(seed)
    x, sex = rng.uniform(0, 6, n_rows), rng.choice(["f", "m"], n_rows)
    mean = np.where(sex == "f", np.sin(x), x / 3)
    return pd.DataFrame({"x": x, "sex": sex, "mean": mean, "y": mean + rng.normal(0, 0.3, n_rows)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model", "formula", "link"),
    [
        ("prestige", LINEAR, "prestige ~ s(income) + s(education) + type", np.positive),
        (
            "saheart",
            sl.LogisticRegression(),
            "chd ~ s(age) + s(obesity) + s(tobacco) + famhist",
            scipy.special.logit,
        ),
        (
            "car_claims",
            sl.Linear(sl.losses.Poisson()),
            "numclaims ~ s(veh_value) + (1 | veh_body) + C(agecat) + offset(log(exposure))",
            np.log,
        ),
    ],
)
def test_it_agrees_with_mgcv(name, model, formula, link):
    frame, theirs = read_csv(f"{name}/{name}.csv").dropna(), expected("smooths")[name]
    result = sl.fit(model, frame, formula)
    found = inference.summary(result, frame)
    fixed, count = found.to_frame(), len(found.smooths.names)
    assert np.abs((fixed["coef"] - [*theirs["parametric"].values()]) / fixed["se"]).max() < 2e-3
    np.testing.assert_allclose(fixed["se"], [*theirs["parametric_se"].values()], 1e-3)
    np.testing.assert_allclose(found.smooths.edf, [*theirs["edf"].values()][:count], 1e-3)
    # mgcv's own p-values are good to about 1e-6.
    np.testing.assert_allclose(found.smooths.p_value, theirs["smooth_p"][:count], 2e-3, 1e-6)
    np.testing.assert_allclose(
        [found.dispersion, found.deviance], [theirs["scale"], theirs["deviance"]], 1e-4
    )
    band, errors = (
        inference.confidence_interval(result, frame, frame[:5]),
        theirs["first_scores_se"],
    )
    assert np.abs((link(band.mean) - theirs["first_scores"]) / errors).max() < 2e-3
    reach = scipy.stats.t.ppf(0.975, float(found.df))
    np.testing.assert_allclose((link(band.upper) - link(band.mean)) / reach, errors, 2e-3)


@given(st.integers(0, 2**16))
def test_the_basis_is_natural_splines_whose_roughness_is_a_ridge(seed):
    rng = np.random.default_rng(seed)
    x = np.float32(np.round(rng.lognormal(size=80), 1))
    column = Columns(x[:, None], np.zeros(1, np.float32))
    basis = jax.jit(smooth_basis, static_argnums=2)(column, np.ones(80, np.float32), 7)
    knots = np.quantile(np.unique(x), np.linspace(0, 1, 7))
    assert_close(x.min() + basis.knots * basis.extent, knots)
    spline = scipy.interpolate.CubicSpline(knots, np.float64(basis.values), bc_type="natural")
    features = basis.features(column).values
    assert_close(features, spline(x), 1e-3)
    assert_close(features.mean(axis=0), 0)
    beyond = basis.features(Columns(np.float32([[x.max() + 2]]), column.origin)).values[0]
    assert_close(beyond, spline(knots[-1]) + 2 * spline(knots[-1], 1), 1e-3)
    roughness = scipy.integrate.quad_vec(
        lambda t: np.outer(*2 * [spline(t, 2)]), *knots[[0, -1]], points=knots
    )[0]
    assert_close(roughness / roughness[0, 0], np.diag([1, 1, 1, 1, 1, 0]), 1e-2)


@pytest.mark.parametrize("df", [1.0, 1.4, 2.0, 5.7])
@pytest.mark.parametrize("denominator", [np.inf, 12.0])
def test_the_p_value_is_that_of_the_mixture_of_chi_squares(df, denominator):
    rng, whole, part = np.random.default_rng(0), int(df), df % 1
    scales = np.r_[np.ones(whole - 1), (1 + part + np.array([1, -1]) * np.sqrt(1 - part**2)) / 2]
    draws = rng.chisquare(1, (200_000, whole + 1)) @ scales
    if np.isfinite(denominator):
        draws /= df * rng.chisquare(denominator, len(draws)) / denominator
    statistic, ones = np.quantile(draws, [0.3, 0.95]), np.ones(2)
    found = Smooths(ones, df * ones, statistic, np.array(denominator), ("a", "b"), 0 * ones)
    np.testing.assert_allclose(found.p_value, [0.7, 0.05], atol=3e-3)


@pytest.mark.slow
def test_each_level_has_its_own_curve_and_a_straight_one_is_an_ordinary_answer():
    frame = table()
    result = sl.fit(LINEAR, frame, "y ~ sex + s(x, by=sex)")
    found = inference.summary(result, frame)
    assert found.smooths.names == ("s(x):sex[f]", "s(x):sex[m]")
    assert found.smooths.edf[0] > 4
    assert_close(found.smooths.edf[1], 1)
    assert found.to_frame()["term"].tolist() == ["intercept", "sex[m]"]
    men = frame[frame["sex"] == "m"]
    line = np.polyfit(men["x"], men["y"], 1)
    assert_close(sl.predict(result, men), np.polyval(line, men["x"]))

    slopes = inference.effects(result, frame, by="sex")
    at = slopes.names.index("x | sex=m")
    se = np.sqrt(found.dispersion / len(men) / men["x"].var(ddof=0))
    assert_close([slopes.estimate[at], slopes.se[at]], [line[0], se], 1e-3)
    assert np.isfinite(slopes.conf_int).all()
    assert inference.anova(result, frame).names == ("sex",)
    _, curves = plot.terms(result, frame)
    assert len(curves.collections) == 2
    assert np.isfinite(curves.collections[0].get_paths()[0].vertices).all()
    plt.close(curves.figure)
    with pytest.raises(TypeError, match="do not allow for smooths"):
        inference.diagnostics(result, frame)


@pytest.mark.slow
def test_bands_cover_the_curve_on_average():
    frame = table().query("sex == 'f'")
    y = frame["mean"].to_numpy() + np.random.default_rng(1).normal(0, 0.3, (200, len(frame)))
    model = sl.Pipeline([sl.features.Formula("s(x)")], LINEAR)
    band = jax.vmap(
        lambda y: inference.confidence_interval(sl.fit(model, frame, y), frame, y, frame)
    )(y)
    truth = frame["mean"].to_numpy()[None]
    assert 0.93 < np.mean((band.lower < truth) & (truth < band.upper)) < 0.985


@pytest.mark.slow
def test_a_monotone_smooth_is_the_constrained_fit_at_the_free_smoothness(dtype):
    frame = table().assign(y=lambda f: f["x"] / 4 + np.sin(f["x"]) + f["y"] - f["mean"])
    result, free = (sl.fit(LINEAR, frame, f"y ~ {name}(x)") for name in ("increasing", "s"))
    grid = pd.DataFrame({"x": np.linspace(-1, 7, 400)})
    assert (
        np.diff(sl.predict(result, grid)).min()
        > -2e-6
        > -1e-3
        > np.diff(sl.predict(free, grid)).min()
    )

    # The free fit's normal equations give its ridge, and the dual is non-negative least squares.
    X, y, coef = (
        np.float64(sl.transform(free, frame)),
        frame["y"].to_numpy(),
        np.float64(free.params.coef),
    )
    ridge = (X.T @ (y - X @ coef))[1] / coef[1]
    root = np.linalg.inv(np.linalg.cholesky(X.T @ X + np.diag([ridge] * 8 + [0])))
    rises = np.float64(result.params.transforms[0]["increasing(x)"].rises())
    duals = scipy.optimize.nnls(root @ rises.T, -root @ X.T @ y)[0]
    desired = y.mean() + X @ root.T @ root @ (X.T @ y + rises.T @ duals)
    assert_close(sl.predict(result, frame), desired, 1e-3, 1e-6)
    mirrored = sl.fit(LINEAR, frame, "I(-y) ~ decreasing(x)")
    assert_close(-sl.predict(mirrored, frame), desired, 1e-3, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("term", ["s(x, 6)", "increasing(x, 6)"])
def test_gradients_match_finite_differences(term):
    frame = table().assign(y=lambda f: np.round(np.exp(f["y"] + 1)))
    model = sl.Pipeline([sl.features.Formula(term)], sl.Linear(sl.losses.Poisson()))
    direction = np.float32(np.cos(frame["x"]))

    def outcome(step):
        result = sl.fit(model, frame, frame["y"].to_numpy(), offset=step * direction)
        return sl.predict(result, frame[:3], offset=0).sum()

    around = jax.vmap(outcome)(np.float32([0.09, 0.11]))
    np.testing.assert_allclose(jax.grad(outcome)(0.1), np.diff(around)[0] / 0.02, 5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("term", ["s(x)", "x + (1 | cut(x, c(0, 1, 2, 3, 4, 5, 6)))"])
def test_a_level_with_no_events_blanks_only_itself(term):
    frame = table().assign(y=lambda f: np.round(np.exp(f["y"])), site=np.arange(120) % 10 == 0)
    frame.loc[frame["site"], "y"] = 0
    model = sl.Linear(sl.losses.Poisson())
    with pytest.warns(sl.SeparationWarning):
        result = sl.fit(model, frame, f"y ~ sex + {term} + site")
    found = inference.summary(result, frame).to_frame()
    assert found["term"][found["se"].isna()].tolist() == ["site"]
    kept = frame[~frame["site"]]
    desired = inference.summary(sl.fit(model, kept, f"y ~ sex + {term}"), kept).to_frame()
    assert_close(found[["coef", "se"]].iloc[1], desired[["coef", "se"]].iloc[1], 5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("n_values", [1, 2, 4])
def test_a_column_with_fewer_values_than_knots_is_fitted(n_values):
    frame = table().assign(x=lambda f: np.floor(f["x"] * n_values / 6))
    frame["y"] = 100 * frame["x"] ** 2 + frame["y"] - frame["mean"]
    result = sl.fit(LINEAR, frame, "y ~ s(x)")
    assert_close(sl.predict(result, frame), frame.groupby("x")["y"].transform("mean"), 1e-2)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("s(x, 2)", "at least 3 knots"),
        ("s(x, mean)", "takes one column"),
        ("s(x, bs='tp')", 'only bs="cr"'),
        ("s(x, by=mean)", r"write by=C\(mean\)"),
        ("s(x):s(mean)", "one factor alone"),
        ("s(sex)", "text where numbers belong"),
        ("(s(x) | sex)", "needs plain terms"),
    ],
)
def test_what_is_not_served_is_refused(formula, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sl.fit(LINEAR, table(), f"y ~ {formula}")
