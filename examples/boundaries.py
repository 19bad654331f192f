"""The perceptron stops at any separating line; the hinge finds the one with the widest margin."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from _figures import save

import jaxsl as sl

MODELS = {
    "perceptron": (sl.Perceptron(rule="row"), "C2"),
    "hinge": (sl.Linear(sl.losses.Hinge(), l2=1e-3), "C3"),
    "logistic": (sl.LogisticRegression(l2=1e-3), "C4"),
}

y = np.arange(80) % 2
noise = np.random.default_rng(1).normal(size=(80, 2)) * [1.0, 1.5]
grid = np.stack(np.meshgrid(*2 * [np.linspace(-6, 6, 50)]), axis=-1)
# Under jit a fit reports through its status, where an eager one would warn.
fit = jax.jit(lambda model, X: sl.fit(model, X, y))

figure, panels = plt.subplots(1, 2, figsize=(10, 5), layout="constrained")
for axes, title, gap in zip(panels, ("Separable", "Overlapping"), (2.2, 0.9), strict=True):
    X = noise + np.outer(2 * y - 1, [gap, gap / 2])
    axes.scatter(*X.T, c=np.where(y, "C0", "C1"), s=14)
    for name, (model, colour) in MODELS.items():
        result = fit(model, X)
        scores = sl.decision_function(result, grid.reshape(-1, 2)).reshape(50, 50)
        levels, styles = ([-1, 0, 1], [":", "-", ":"]) if name == "hinge" else ([0], "-")
        axes.contour(*grid.transpose(2, 0, 1), scores, levels, colors=colour, linestyles=styles)
        status = sl.Status(int(result.info.status)).name
        label = f"{name}: {np.sum(sl.predict(result, X) != y)} mistakes, {status}"
        axes.plot([], [], color=colour, label=label)
        print(f"{title}, {label}")
    axes.set(title=title, xlabel="x1", ylabel="x2", aspect="equal")
    axes.legend(loc="lower right")
save(figure, "boundaries")
