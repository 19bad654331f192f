import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import jaxsl as sl
from jaxsl import plot
from tests.support import assert_close


@pytest.mark.slow
def test_each_term_is_drawn_from_its_mean_with_its_band(rng):
    frame = pd.DataFrame({"x": rng.uniform(1, 5, 80), "g": rng.choice(["$a$", "b", "c"], 80)})
    y = np.log(frame["x"]) + rng.normal(size=80)
    result = sl.fit(
        sl.Pipeline([sl.features.Formula("log(x) * g")], sl.LinearRegression()), frame, y
    )
    theirs = smf.ols("y ~ np.log(x) * g", frame.assign(y=y)).fit()
    curve, points, crossed = plot.terms(result, frame, y, level=0.9)

    grid, effect = curve.lines[1].get_data()
    centred = np.log(grid) - np.log(frame["x"]).mean()
    assert_close(effect, centred * theirs.params["np.log(x)"])
    band = curve.collections[0].get_paths()[0].vertices
    ends = np.outer(centred, theirs.conf_int(0.1).loc["np.log(x)"])
    assert_close([band[:, 1].min(), band[:, 1].max()], [ends.min(), ends.max()])
    assert_close(np.diff(points.lines[1].get_ydata())[0], theirs.params["g[T.b]"])
    assert points.get_xticklabels()[0].get_text() == r"\$a\$"
    assert crossed.get_title() == "log(x):g"
    assert len(crossed.get_legend().texts) == 3
    with pytest.raises(ValueError, match=r"terms must be among .*'log\(x\)'"):
        plot.terms(result, frame, y, terms="x")
    plt.close("all")


def test_a_formula_of_one_column_has_a_fitted_curve():
    frame = pd.DataFrame({"note": None, "x": np.linspace(1, 5, 80)})
    y = 2 * np.log(frame["x"]) + np.cos(np.arange(80) * np.pi) / 1000
    result = sl.fit(sl.Pipeline([sl.features.Formula("log(x)")], sl.LinearRegression()), frame, y)
    ax = plot.fitted_curve(result, frame, y)
    grid, curve = ax.lines[0].get_data()
    assert_close(curve, 2 * np.log(grid), 1e-3)
    assert ax.get_xlabel() == "x"
    plt.close("all")
