"""Polynomials of degree 1, 2 and 6 through seven noisy points of a parabola."""

import matplotlib.pyplot as plt
import numpy as np
from _figures import save

import jaxsl as sl

x, grid = np.linspace(0, 6, 7), np.linspace(-0.3, 6.3, 300)
y = (x - 2) ** 2 / 2 + np.random.default_rng(3).normal(size=7) * 0.6

figure, panels = plt.subplots(1, 3, figsize=(11, 3.4), sharey=True, layout="constrained")
for axes, degree in zip(panels, (1, 2, 6), strict=True):
    result = sl.fit(sl.PolynomialRegression(degree), x, y)
    band = sl.inference.confidence_interval(result, x, y, grid)
    axes.fill_between(grid, band.lower, band.upper, alpha=0.2, label="95% band for the mean")
    axes.plot(grid, band.mean, label="fit")
    axes.plot(grid, (grid - 2) ** 2 / 2, "k:", label="truth")
    axes.plot(x, y, "ko")
    error = np.sqrt(2 * result.info.objective)
    axes.set(title=f"degree {degree}: training error {error:.2f}", xlabel="x", ylim=(-4, 11))
panels[0].legend()
save(figure, "polynomial_degrees")
