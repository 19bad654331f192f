"""Squared error follows a few wild rows; absolute error and the quantiles do not."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from _figures import save

import jaxsl as sl
from jaxsl import plot

rng = np.random.default_rng(0)
X = rng.uniform(0, 10, (150, 1))
y = 1 + 2 * X[:, 0] + rng.normal(size=150) * (0.5 + 0.3 * X[:, 0])
y[np.argsort(-X[:, 0])[:24:3]] -= 50

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
left.plot([0, 10], [1, 21], "k:", label="truth: slope 2")
for loss in (sl.losses.Squared(), sl.losses.Absolute()):
    result = sl.fit(sl.Linear(loss), X, y)
    label = f"{type(loss).__name__}: slope {result.params.coef[0]:.2f}"
    plot.fitted_curve(result, X, y, band=None, label=label, ax=left).set_title("Eight outliers")
    print(label)

levels = np.array([0.9, 0.75, 0.5, 0.25])
fan = sl.check(jax.vmap(lambda q: sl.fit(sl.Linear(sl.losses.Quantile(q)), X, y))(levels))
plot.fitted_curve(fan, X, y, ax=right).set_title("Four quantiles from one vmap")
save(figure, "outliers")
