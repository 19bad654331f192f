"""Polynomials of degree 1, 2 and 6 through seven noisy points of a parabola."""

import matplotlib.pyplot as plt
import numpy as np
from _figures import legend_below, save

import jaxsl as sl
from jaxsl import plot

x = np.linspace(0, 6, 7)
grid = np.linspace(0, 6, 100)
y = (x - 2) ** 2 / 2 + np.random.default_rng(3).normal(size=7) * 0.6

figure, panels = plt.subplots(1, 3, figsize=(10, 4), sharey=True, layout="constrained")
for ax, degree in zip(panels, (1, 2, 6), strict=True):
    result = sl.fit(sl.PolynomialRegression(degree), x, y)
    ax.plot(grid, (grid - 2) ** 2 / 2, "k:", label="true parabola")
    plot.fitted_curve(result, x, y, label="fit", ax=ax)
    error = np.sqrt(2 * result.info.objective)
    ax.set(title=f"degree {degree}: training RMSE {error:.2f}", xlabel="x", ylim=(-4, 11))
figure.suptitle("Polynomials through seven noisy points of a parabola")
legend_below(figure)
save(figure, "polynomial_degrees")
