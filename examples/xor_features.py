"""No line separates XOR, but a line through better features does."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from _figures import save

import jaxsl as sl
from jaxsl import plot

rng = np.random.default_rng(0)
corners = rng.choice([-1, 1], size=(200, 2))
X = corners + 0.4 * rng.normal(size=(200, 2))
y = corners.prod(axis=1)

features = {
    "raw": [],
    "quadratic": [sl.features.Polynomial(2)],
    "20 RBFs": [sl.features.RBF(0.7, centers=20)],
}
figure, panels = plt.subplots(1, 3, figsize=(11, 3.7), layout="constrained")
for ax, (name, transforms) in zip(panels, features.items(), strict=True):
    model = sl.Pipeline(transforms, sl.LogisticRegression(l2=1e-3))
    result = sl.fit(model, X, y, key=jax.random.key(0))
    plot.decision_regions(result, X, y, ax=ax)
    ax.set_title(f"{name}: {np.mean(sl.predict(result, X) == y):.0%} right")
save(figure, "xor_features")
