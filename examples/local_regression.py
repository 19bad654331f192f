"""Local lines at many bandwidths in one program, and the one that predicts new rows best."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from _figures import legend_under, save

import jaxsl as sl
from jaxsl import plot

rng = np.random.default_rng(0)
X = rng.uniform(0, 10, (150, 1))
y = np.sin(X[:, 0]) + np.sin(X[:, 0] ** 2 / 6) / 2 + rng.normal(size=150) / 4

model = sl.LocalRegression(bandwidth=1.0)
bandwidths = np.geomspace(0.08, 3, 25).round(2)
splits = sl.selection.kfold(150, 5)
error = sl.metrics.mean_squared_error
search = sl.selection.grid_search(
    model, X, y, splits, grid={"bandwidth": bandwidths}, metric=error, refit=False
)
print(f"best bandwidth: {search.model.bandwidth:.2f}")
shown = bandwidths[[0, search.best, -1]]
fits = jax.vmap(lambda h: sl.fit(model.replace(bandwidth=h), X, y))(shown)

figure, (left, right) = plt.subplots(
    1, 2, figsize=(10, 4.4), width_ratios=[3, 2], layout="constrained"
)
plot.fitted_curve(fits, X, y, ax=left)
left.set(title="Too narrow, best and too wide", xlabel="time, s", ylabel="signal")
plot.cv_curve(search, ax=right)
right.containers[0].set_label("mean of 5 folds ± standard error")
right.set(title="Choosing by cross-validation", xlabel="bandwidth, s")
figure.suptitle("Local linear regression on 150 simulated readings")
legend_under(left)
legend_under(right, ncols=1)
save(figure, "local_regression")
