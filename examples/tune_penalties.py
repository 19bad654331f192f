"""A hundred penalties tuned by gradient, beside the best single one."""

import matplotlib.pyplot as plt
import numpy as np
from _figures import save

import jaxsl as sl
from jaxsl import plot

rng = np.random.default_rng(0)
X = rng.normal(size=(5300, 100))
truth = np.r_[np.linspace(3, 0.5, 8), np.zeros(92)]
y = X @ truth + 3 * rng.normal(size=len(X))
train = slice(300)
fresh = slice(300, None)
rows = (X[train], y[train], sl.selection.kfold(300, 5))
error = sl.metrics.mean_squared_error

grid = {"l2": np.geomspace(0.01, 10, 20)}
single = sl.selection.grid_search(sl.LinearRegression(), *rows, grid=grid, metric=error)
start = single.model.replace(l2=np.full(100, single.model.l2))
tuned = sl.selection.tune(start, *rows, over="l2", metric=error)

figure, (*panels, penalties) = plt.subplots(1, 3, figsize=(12, 4.4), layout="constrained")
for ax, name, result in zip(panels, ("best single", "tuned"), (single.fit, tuned.fit), strict=True):
    plot.coefficients(result, limit=20, ax=ax)
    ax.set_title(f"{name}: error {error(y[fresh], sl.predict(result, X[fresh])):.1f} on fresh rows")
    penalties.semilogy(np.broadcast_to(result.model.l2, 100), ".", label=name)
penalties.set(xlabel="feature", ylabel="l2", title="x0 to x7 matter; the least error is 9")
penalties.legend()
save(figure, "tune_penalties")
