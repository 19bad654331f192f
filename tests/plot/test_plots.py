"""What is on the axes, against numbers from elsewhere."""

import io
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure
from sklearn import calibration, metrics

import jaxsl as sl
from jaxsl import plot
from jaxsl.selection import Search
from tests.support import assert_close

NAMES, CLASSES = ["$x$", "_id <b>"], np.array([r"$\oops$", "_low", "z"])
rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(60, 2)), columns=NAMES)
y = pd.Series(X.to_numpy() @ [1, 2] + rng.normal(size=60), name="$y^$")
two, three = CLASSES[np.digitize(y, [0])], CLASSES[np.digitize(y, [-1, 1])]
LINE, weight = X[NAMES[:1]], rng.integers(0, 4, 60)


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.fixture(scope="module")
def lda():
    return sl.fit(sl.LDA(), X, two)


def drawn_text(ax):
    """Each piece of text as it is rendered. Typeset mathematics would come in fragments."""
    with mpl.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(page := io.BytesIO(), format="svg")
    texts = ElementTree.fromstring(page.getvalue()).iterfind(".//{*}text")
    return {(text.text or "").lstrip("\N{ZERO WIDTH SPACE}") for text in texts}


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def test_regions_follow_the_boundary_and_names_stay_text(ax, lda):
    assert plot.decision_regions(lda, X[NAMES[::-1]], two, levels=[1], resolution=40, ax=ax) is ax
    mesh, contour, first, _ = ax.collections
    corners = np.asarray(mesh.get_coordinates())
    centres, (coef, intercept) = (corners[1:, 1:] + corners[:-1, :-1]) / 2, line_of(lda)
    np.testing.assert_array_equal(mesh.get_array(), centres @ coef + intercept > 0)
    assert_close(contour.get_paths()[0].vertices @ coef + intercept, 1)
    assert_close(first.get_offsets(), X[two == CLASSES[0]])
    ax.legend()
    assert {*NAMES, *CLASSES[:2]} <= drawn_text(ax)


def line_of(result):
    return np.asarray(result.params.coef), float(result.params.intercept)


@pytest.mark.slow
def test_a_curve_its_band_residuals_and_intervals_match_statsmodels(dtype):
    axes, peer = Figure().subplots(3), sm.OLS(y, sm.add_constant(LINE)).fit()
    result = sl.fit(sl.LinearRegression(), LINE, y)
    plot.fitted_curve(result, LINE, y, level=0.9, ax=axes[0])
    grid, curve = axes[0].lines[0].get_data()
    desired = peer.get_prediction(sm.add_constant(grid))
    assert_close(curve, desired.predicted_mean)
    outline = axes[0].collections[-1].get_paths()[0].vertices
    ends = pd.Series(outline[:, 1]).groupby(outline[:, 0]).agg(["min", "max"])
    assert_close(ends, desired.conf_int(alpha=0.1))

    points = plot.residuals(result, LINE, y, ax=axes[1]).collections[0].get_offsets()
    assert_close(points, np.c_[peer.fittedvalues, peer.resid])
    plot.coefficients(sl.inference.summary(result, LINE, y), intercept=True, ax=axes[2])
    assert_close(axes[2].lines[-1].get_xdata().reshape(2, 3)[:, :2], peer.conf_int())
    assert {"$x$", "$y^$", "90% confidence band", "intercept"} <= drawn_text(axes[0])


def test_deviance_residuals_match_statsmodels(ax):
    counts, offset = rng.poisson(2, 60), rng.normal(size=60) / 4
    peer = sm.GLM(counts, sm.add_constant(LINE), sm.families.Poisson(), offset=offset).fit()
    result = sl.fit(sl.Linear(sl.losses.Poisson()), LINE, counts, offset=offset)
    plot.residuals(result, LINE, counts, kind="deviance", offset=offset, ax=ax)
    assert_close(ax.collections[0].get_offsets()[:, 1], peer.resid_deviance)


def test_a_batch_of_classifiers_gets_a_curve_for_each_fit_and_class(ax):
    fits = [sl.fit(sl.LDA(priors=p), LINE, three) for p in ([0.2, 0.3, 0.5], [0.6, 0.3, 0.1])]
    line = plot.fitted_curve(stacked(fits), LINE, three, ax=ax).lines[4]
    assert_close(line.get_ydata(), sl.predict_proba(fits[1], line.get_xdata()[:, None])[:, 1])
    assert "fit 1, _low" in {text.replace("\u200b", "") for text in drawn_text(ax)}


def test_a_path_names_the_largest_coefficients(ax, lda):
    def at(shrinkage):
        params = lda.params.replace(coef=np.array([1 - shrinkage, -3 * shrinkage]))
        return lda.replace(model=sl.LDA(shrinkage=shrinkage), params=params)

    plot.penalty_path(stacked(map(at, [1.0, 0.0, 0.01])), limit=1, ax=ax)
    assert_close(ax.lines[-1].get_xydata(), [[0, 0], [0.01, -0.03], [1, -3]])
    assert_close(ax.lines[-2].get_ydata()[:3], [1, 0.99, 0])
    assert ax.get_xscale() == "symlog"
    assert {"shrinkage", NAMES[1]} <= drawn_text(ax)
    other = plot.coefficients(at(1.0), limit=1, ax=Figure().add_subplot())
    assert {NAMES[1], "the 1 largest of 2"} <= drawn_text(other)


@pytest.mark.slow
def test_odds_ratios_are_drawn_about_one(ax):
    table = sl.inference.summary(sl.fit(sl.LogisticRegression(), X, two), X, two)
    plot.coefficients(table.exp(), ax=ax)
    assert list(ax.lines[0].get_xdata()) == [1, 1]
    assert ax.get_xlabel().startswith("ratio")


def test_a_cv_curve_has_a_line_for_each_other_setting(ax):
    candidates = [{"l2": l2, "rule": rule} for l2 in (1, 0.1, 0.01) for rule in ("$a$", "b")]
    scores, status = np.arange(12.0).reshape(6, 2), np.zeros((6, 2), int)
    status[0] = sl.Status.MAX_ITER
    search = Search(candidates, scores, status, 3, sl.LDA(), None, "log_loss", "best")
    line, _, (bars,) = plot.cv_curve(search, ax=ax).containers[1]
    assert_close(line.get_xydata(), [[0.01, 10.5], [0.1, 6.5], [1, 2.5]])
    assert_close(bars.get_segments()[0][:, 1], [10, 11])
    assert_close(ax.lines[-2].get_xydata(), [[0.1, 6.5]])
    assert {"rule = $a$", "failed", "held-out log loss"} <= drawn_text(ax)
    assert {"$a$", "l2 = 0.1"} <= drawn_text(plot.cv_curve(search, over="rule", ax=Figure().gca()))


def bowl(p, curvature):
    return (p["a"] ** 2 + curvature * p["b"] ** 2) / 2


def test_steps_and_convergence_follow_the_textbook_and_survive_divergence():
    def run(step):
        solver = sl.solvers.GradientDescent(step_size=step, max_iter=60, tol=0.0, history=True)
        return sl.minimize(bowl, {"a": 1.0, "b": 1.0}, args=(4.0,), solver=solver)[1]

    infos, (left, right) = jax.vmap(run)(jnp.array([0.1, 3.0])), Figure().subplots(2)
    steps = np.array([0.9, 0.6]) ** np.arange(61)[:, None]
    plot.solver_steps(bowl, {"_gd": infos}, args=(4.0,), ax=left)
    assert_close(left.lines[0].get_xydata(), steps)
    assert max(map(abs, left.get_ylim())) < 2
    contours = left.collections[0]
    a, b = contours.get_paths()[8].vertices.T
    assert_close(bowl({"a": a, "b": b}, 4), contours.levels[8], 1e-3)
    plot.convergence(infos, minimum=0, ax=right)
    assert_close(right.lines[0].get_ydata(), steps**2 @ [0.5, 2], floor=0)
    assert right.get_ylim()[1] < 1e4
    assert {"a", "b", "_gd, run 1"} <= drawn_text(left)


@pytest.mark.parametrize("labels", [two, three])
def test_roc_calibration_and_confusion_match_scikit_learn_on_repeated_rows(labels):
    result, axes = sl.fit(sl.LDA(), X, labels), Figure().subplots(3)
    # Rounding makes ties, and a deleted row may hold anything.
    rounded = X.round().mask(np.c_[weight, weight] == 0)
    for draw, ax in zip((plot.roc, plot.calibration, plot.confusion_matrix), axes, strict=True):
        assert draw(result, rounded, labels, sample_weight=weight, ax=ax) is ax
    chances = np.asarray(sl.predict_proba(result, rounded.fillna(0))).repeat(weight, axis=0)
    truth, last = labels.repeat(weight), result.classes[-1]

    curve = metrics.roc_curve(truth == last, chances[:, -1], drop_intermediate=False)
    assert_close(axes[0].lines[-1].get_data(), curve[:2])
    area = metrics.roc_auc_score(truth == last, chances[:, -1])
    assert axes[0].lines[-1].get_label().endswith(f"AUC {area:.3f}")
    counts = metrics.confusion_matrix(truth, result.classes[chances.argmax(axis=1)])
    np.testing.assert_array_equal(axes[2].images[0].get_array(), counts)
    assert set(result.classes) <= drawn_text(axes[2])


def test_calibration_matches_scikit_learn_and_weights_are_repeats(lda):
    def points(rows, **options):
        ax = plot.calibration(lda, X.iloc[rows], two[rows], bins=5, ax=Figure().gca(), **options)
        return ax.lines[-1].get_data()

    chances, every = np.asarray(sl.predict_proba(lda, X))[:, 1], np.arange(60)
    peer = calibration.calibration_curve(two == "_low", chances, n_bins=5, strategy="quantile")
    assert_close(points(every), peer[::-1])
    assert_close(points(every, sample_weight=weight), points(every.repeat(weight)))


def test_calibration_of_counts_compares_rates(ax):
    exposure = np.linspace(0.2, 3, 60)
    counts = np.floor(exposure * np.exp(y / 3))
    result = sl.fit(sl.Linear(sl.losses.Poisson()), X, counts, offset=np.log(exposure))
    plot.calibration(result, X, counts, offset=np.log(exposure), exposure=exposure, bins=2, ax=ax)
    rate = np.asarray(sl.predict(result, X, offset=0))
    order = np.argsort(rate)
    n_low = np.searchsorted(np.cumsum(exposure[order]), exposure.sum() / 2) + 1
    halves = np.split(order, [n_low])
    totals = [
        [v[half].sum() / exposure[half].sum() for half in halves]
        for v in (rate * exposure, counts.to_numpy())
    ]
    assert_close(ax.lines[-1].get_data(), totals)


def test_the_four_panels_match_statsmodels():
    axes = plot.diagnostics(sl.fit(sl.LinearRegression(), X, y), X, y, ax=Figure().subplots(2, 2))
    peer = sm.OLS(y, sm.add_constant(X)).fit()
    influence = peer.get_influence()
    scaled = influence.resid_studentized_internal
    assert_close(axes[0].collections[0].get_offsets(), np.c_[peer.fittedvalues, peer.resid])
    assert_close(axes[2].collections[0].get_offsets()[:, 1], np.sqrt(np.abs(scaled)))
    assert_close(axes[3].collections[0].get_offsets(), np.c_[influence.hat_matrix_diag, scaled])
    assert axes[3].texts[0].get_text() == str(np.argmax(influence.cooks_distance[0]))


def test_many_series_all_differ_in_colour(ax, lda):
    fits = [lda.replace(model=sl.LDA(shrinkage=s)) for s in (0.0, 1.0)]
    wide = stacked(fit.replace(params=fit.params.replace(coef=np.arange(12.0))) for fit in fits)
    plot.penalty_path(wide.replace(feature_names=tuple("abcdefghijkl")), limit=12, ax=ax)
    assert len({mpl.colors.to_hex(line.get_color()) for line in ax.lines[2:]}) == 12


def test_without_axes_a_plot_makes_its_own_figure(lda):
    ax = plot.confusion_matrix(lda, X, two, normalize=True)
    assert ax.figure is plt.gcf()
    assert_close(ax.images[0].get_array().sum(axis=1), 1)
    plt.close(ax.figure)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda fit: plot.fitted_curve(fit, X, two), "exactly 1 of X's columns"),
        (lambda fit: plot.residuals(fit, X, y), "is for a regression"),
        (lambda fit: plot.roc(stacked([fit, fit]), X, two), r"pass result\[i\]"),
        (lambda fit: plot.roc(fit, X, three), "not one of classes"),
        (lambda fit: plot.roc(fit, X, pd.Series(two)[::-1]), "index disagrees"),
        (lambda fit: plot.roc(fit, X, two[:5]), "60 rows, but y has 5"),
        (lambda fit: plot.roc(fit, X, np.full(60, "_low")), "two or more classes"),
        (lambda fit: plot.confusion_matrix(fit, X.to_numpy() * np.nan, two), "Row 0 cannot"),
        (lambda fit: plot.decision_regions(fit, X, two, limits=(0, 1)), "limits must be"),
        (lambda fit: plot.convergence(fit), "history=True"),
        (lambda fit: plot.penalty_path(fit), "selection.path"),
        (lambda fit: plot.cv_curve(fit), "what grid_search returns"),
        (lambda fit: plot.coefficients(fit, ax=Figure()), "one matplotlib Axes"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_figure(lda, draw, message):
    before = plt.get_fignums()
    with pytest.raises((TypeError, ValueError), match=message):
        draw(lda)
    assert plt.get_fignums() == before
