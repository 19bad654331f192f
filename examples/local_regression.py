"""Local lines at many bandwidths in one program, and the one that predicts new rows best."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from _figures import save

import jaxsl as sl

rng = np.random.default_rng(0)
x = rng.uniform(0, 10, 400)
y = np.sin(x) + np.sin(x**2 / 6) / 2 + rng.normal(size=len(x)) / 4
(x, x_new), (y, y_new) = np.split(x, [150]), np.split(y, [150])

bandwidths = np.geomspace(0.08, 3, 25)
fits = jax.vmap(lambda h: sl.fit(sl.LocalRegression(bandwidth=h), x[:, None], y))(bandwidths)
errors = np.mean((np.asarray(sl.predict(fits, x_new[:, None])) - y_new) ** 2, axis=1)
print(f"best bandwidth: {bandwidths[errors.argmin()]:.2f}")

grid = np.linspace(x.min(), x.max(), 250)
curves = sl.predict(fits, grid[:, None])
figure, (left, right) = plt.subplots(
    1, 2, figsize=(11, 4), width_ratios=[2, 1], layout="constrained"
)
left.scatter(x, y, s=9, color="0.6")
right.semilogx(bandwidths, errors, color="0.4")
for chosen in (0, errors.argmin(), -1):
    left.plot(grid, curves[chosen], label=f"bandwidth {bandwidths[chosen]:.2f}")
    right.scatter(bandwidths[chosen], errors[chosen], zorder=3)
left.set(xlabel="x", ylabel="y")
left.legend()
right.set(xlabel="bandwidth", ylabel="mean squared error on new rows")
save(figure, "local_regression")
