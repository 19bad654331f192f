"""Three spirals, classified by softmax on a Gaussian kernel at three bandwidths in one vmap."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from _figures import save

import jaxsl as sl
from jaxsl import plot

rng = np.random.default_rng(0)
y = np.arange(150) % 3
radius = rng.uniform(0.3, 3, 150)
angle = 2 * np.pi * y / 3 + 1.6 * radius + 0.2 * rng.normal(size=150)
X = radius[:, None] * np.c_[np.cos(angle), np.sin(angle)]


def fit(bandwidth):
    return sl.fit(sl.Pipeline([sl.features.RBF(bandwidth)], sl.SoftmaxRegression(l2=1e-3)), X, y)


bandwidths = jnp.array([0.1, 0.6, 4.0])
results = sl.check(jax.vmap(fit)(bandwidths))
figure, panels = plt.subplots(1, 3, figsize=(11, 3.7), layout="constrained")
for ax, bandwidth, result in zip(panels, bandwidths, results, strict=True):
    plot.decision_regions(result, X, y, ax=ax)
    ax.set_title(f"bandwidth {bandwidth:.1f}: {np.mean(sl.predict(result, X) == y):.0%} right")
save(figure, "kernel_softmax")
