"""Three spirals, classified by softmax on a Gaussian kernel at three bandwidths in one vmap."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from _figures import legend_below, save

import jaxsl as sl
from jaxsl import plot

rng = np.random.default_rng(0)
arm = np.arange(1650) % 3
radius = rng.uniform(0.3, 3, len(arm))
angle = 2 * np.pi * arm / 3 + 1.6 * radius + 0.2 * rng.normal(size=len(arm))
X, X_test = np.split(radius[:, None] * np.c_[np.cos(angle), np.sin(angle)], [150])
y, y_test = np.split(np.array(["arm 1", "arm 2", "arm 3"])[arm], [150])


def fit(bandwidth):
    return sl.fit(sl.Pipeline([sl.features.RBF(bandwidth)], sl.SoftmaxRegression(l2=1e-3)), X, y)


bandwidths = jnp.array([0.1, 0.6, 4.0])
results = sl.check(jax.vmap(fit)(bandwidths))
figure, panels = plt.subplots(1, 3, figsize=(10, 4.2), layout="constrained")
for ax, bandwidth, result in zip(panels, bandwidths, results, strict=True):
    plot.decision_regions(result, X, y, ax=ax)
    right = np.mean(sl.predict(result, X_test) == y_test)
    ax.set_title(f"bandwidth {bandwidth:.1f}\nheld-out accuracy {right:.1%}")
    ax.set(xlabel="horizontal position", ylabel="vertical position")
figure.suptitle("Softmax on a Gaussian kernel: 150 training points, over the predicted regions")
legend_below(figure)
save(figure, "kernel_softmax")
