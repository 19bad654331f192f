"""No line separates XOR, but a line through better features does."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from _figures import legend_below, save

import jaxsl as sl
from jaxsl import plot

rng = np.random.default_rng(0)
corners = rng.choice([-1, 1], size=(2200, 2))
X, X_test = np.split(corners + 0.4 * rng.normal(size=corners.shape), [200])
y, y_test = np.split(np.where(corners[:, 0] == corners[:, 1], "bits agree", "bits differ"), [200])

features = {
    "the two inputs alone": [],
    "quadratic features": [sl.features.Polynomial(2)],
    "20 Gaussian bumps (RBF)": [sl.features.RBF(0.7, centers=20)],
}
figure, panels = plt.subplots(1, 3, figsize=(10, 4.2), layout="constrained")
for ax, (name, transforms) in zip(panels, features.items(), strict=True):
    model = sl.Pipeline(transforms, sl.LogisticRegression(l2=1e-3))
    result = sl.fit(model, X, y, key=jax.random.key(0))
    plot.decision_regions(result, X, y, ax=ax)
    right = np.mean(sl.predict(result, X_test) == y_test)
    ax.set_title(f"{name}\nheld-out accuracy {right:.0%}")
    ax.set(xlabel="first bit (±1), with noise", ylabel="second bit (±1), with noise")
figure.suptitle("Logistic regression on XOR: 200 training points, over the predicted regions")
legend_below(figure)
save(figure, "xor_features")
