"""Local lines at many bandwidths in one program, and the one that predicts new rows best."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from _figures import save

import jaxsl as sl
from jaxsl import plot

rng = np.random.default_rng(0)
X = rng.uniform(0, 10, (150, 1))
y = np.sin(X[:, 0]) + np.sin(X[:, 0] ** 2 / 6) / 2 + rng.normal(size=150) / 4

model = sl.LocalRegression(bandwidth=1.0)
bandwidths = np.geomspace(0.08, 3, 25)
splits = sl.selection.kfold(150, 5)
error = sl.metrics.mean_squared_error
search = sl.selection.grid_search(
    model, X, y, splits, grid={"bandwidth": bandwidths}, metric=error, refit=False
)
print(f"best bandwidth: {search.model.bandwidth:.2f}")
shown = bandwidths[[0, search.best, -1]]
fits = jax.vmap(lambda h: sl.fit(model.replace(bandwidth=h), X, y))(shown)

figure, (left, right) = plt.subplots(
    1, 2, figsize=(11, 4), width_ratios=[2, 1], layout="constrained"
)
plot.fitted_curve(fits, X, y, ax=left)
plot.cv_curve(search, ax=right)
save(figure, "local_regression")
