"""LDA draws straight boundaries, and QDA follows classes that differ in spread."""

import matplotlib.pyplot as plt
import numpy as np
from _figures import save
from matplotlib.colors import ListedColormap

import jaxsl as sl

rng = np.random.default_rng(0)
means = [[0, 0], [2, 1.5], [-1, 3]]
covariances = [[[0.3, 0], [0, 0.3]], [[3, -1.5], [-1.5, 2.5]], [[1.5, 0.9], [0.9, 0.7]]]
y = rng.integers(3, size=2300)
X = np.array([rng.multivariate_normal(means[k], covariances[k]) for k in y])
(X, X_test), (y, y_test) = np.split(X, [300]), np.split(y, [300])

across, up = np.meshgrid(np.linspace(-5, 7, 400), np.linspace(-3, 6, 300))
grid = np.column_stack([across.ravel(), up.ravel()])
colours = ListedColormap(["C0", "C1", "C2"])
figure, axes = plt.subplots(1, 2, figsize=(11, 4.4), sharey=True, layout="constrained")
for model, axis in zip([sl.LDA(), sl.QDA()], axes, strict=True):
    result = sl.fit(model, X, y)
    regions = sl.predict(result, grid).reshape(across.shape)
    axis.pcolormesh(across, up, regions, cmap=colours, alpha=0.15)
    axis.scatter(*X.T, c=y, cmap=colours, s=9)
    for k, density in enumerate(sl.class_log_density(result, grid).T):
        two_deviations = [density.max() - 2]
        axis.contour(
            across,
            up,
            density.reshape(across.shape),
            two_deviations,
            colors=f"C{k}",
            linestyles="-",
        )
    error = np.mean(sl.predict(result, X_test) != y_test)
    axis.set(title=f"{type(model).__name__}: {error:.1%} test error", xlabel="$x_1$")
    print(axis.get_title())
axes[0].set_ylabel("$x_2$")
save(figure, "discriminants")
