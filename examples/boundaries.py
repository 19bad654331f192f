"""The perceptron stops at any separating line; the hinge finds the one with the widest margin."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from _figures import save

import jaxsl as sl
from jaxsl import plot

MODELS = {
    "perceptron": sl.Perceptron(rule="row"),
    "hinge": sl.Linear(sl.losses.Hinge(), l2=1e-3),
    "logistic": sl.LogisticRegression(l2=1e-3),
}

y = np.arange(80) % 2
noise = np.random.default_rng(1).normal(size=(80, 2)) * [1.0, 1.5]
# Under jit a fit reports through its status, where an eager one would warn.
fit = jax.jit(lambda model, X: sl.fit(model, X, y))

figure, panels = plt.subplots(2, 3, figsize=(12, 7.5), layout="constrained")
for row, gap in zip(panels, (2.2, 0.9), strict=True):
    X = noise + np.outer(2 * y - 1, [gap, gap / 2])
    for ax, (name, model) in zip(row, MODELS.items(), strict=True):
        result = fit(model, X)
        plot.decision_regions(result, X, y, levels=[-1, 0, 1] if name == "hinge" else [0], ax=ax)
        status = sl.Status(int(result.info.status)).name
        ax.set_title(f"{name}: {np.sum(sl.predict(result, X) != y)} wrong, {status}")
        print(ax.get_title())
save(figure, "boundaries")
