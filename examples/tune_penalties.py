"""A hundred penalties tuned by gradient, beside the best single one."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from _figures import legend_below, save

import jaxsl as sl
from jaxsl import plot

rng = np.random.default_rng(0)
names = [f"signal {j}" if j <= 8 else f"noise {j}" for j in range(1, 101)]
X = pd.DataFrame(rng.normal(size=(5300, 100)), columns=names)
truth = np.r_[np.linspace(3, 0.5, 8), np.zeros(92)]
y = X.to_numpy() @ truth + 3 * rng.normal(size=len(X))
train = slice(300)
fresh = slice(300, None)
rows = (X[train], y[train], sl.selection.kfold(300, 5))
error = sl.metrics.mean_squared_error

grid = {"l2": np.geomspace(0.01, 10, 20)}
single = sl.selection.grid_search(sl.LinearRegression(), *rows, grid=grid, metric=error)
start = single.model.replace(l2=np.full(100, single.model.l2))
tuned = sl.selection.tune(start, *rows, over="l2", metric=error)

figure, (*panels, penalties) = plt.subplots(1, 3, figsize=(10, 5), layout="constrained")
fits = {"one shared penalty": single.fit, "a tuned penalty each": tuned.fit}
for ax, colour, (name, result) in zip(
    panels, ("tab:blue", "tab:orange"), fits.items(), strict=True
):
    ax.set_prop_cycle(color=[colour])
    plot.coefficients(result, limit=20, ax=ax)
    ax.plot(truth[:8], range(8), "kx", label="true coefficient (0 for noise)")
    ax.set_title(f"{name}\nheld-out MSE {error(y[fresh], sl.predict(result, X[fresh])):.1f}")
    penalties.semilogy(range(1, 101), np.broadcast_to(result.model.l2, 100), ".", label=name)
penalties.axvspan(0, 8.5, color="0.9", zorder=0, label="the 8 signals")
penalties.set(xlabel="feature", ylabel="penalty, l2", title="the penalties")
figure.suptitle("Ridge regression on 8 signals and 92 noise features; the true model's MSE is 9")
legend_below(figure)
save(figure, "tune_penalties")
