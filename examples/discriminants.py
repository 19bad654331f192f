"""LDA draws straight boundaries, and QDA follows classes that differ in spread."""

import matplotlib.pyplot as plt
import numpy as np
from _figures import save

import jaxsl as sl
from jaxsl import plot

rng = np.random.default_rng(0)
means = [[0, 0], [2, 1.5], [-1, 3]]
covariances = [[[0.3, 0], [0, 0.3]], [[3, -1.5], [-1.5, 2.5]], [[1.5, 0.9], [0.9, 0.7]]]
y = rng.integers(3, size=2300)
X = np.array([rng.multivariate_normal(means[k], covariances[k]) for k in y])
(X, X_test) = np.split(X, [300])
(y, y_test) = np.split(y, [300])


def below_peak(result, points):
    """Two standard deviations from a class's mean, this is -2."""
    densities = np.asarray(sl.class_log_density(result, points))
    return densities - densities.max(axis=0)


figure, panels = plt.subplots(1, 2, figsize=(11, 4.4), layout="constrained")
for model, ax in zip([sl.LDA(), sl.QDA()], panels, strict=True):
    result = sl.fit(model, X, y)
    plot.decision_regions(result, X, y, levels=[-2], of=below_peak, ax=ax)
    error = np.mean(sl.predict(result, X_test) != y_test)
    ax.set_title(f"{type(model).__name__}: {error:.1%} test error")
    print(ax.get_title())
save(figure, "discriminants")
