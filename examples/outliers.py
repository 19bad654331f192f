"""Squared error follows a few wild rows; absolute error and the quantiles do not."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from _figures import save

import jaxsl as sl

rng = np.random.default_rng(0)
X = rng.uniform(0, 10, (150, 1))
y = 1 + 2 * X[:, 0] + rng.normal(size=150) * (0.5 + 0.3 * X[:, 0])
y[np.argsort(-X[:, 0])[:24:3]] -= 50
ends = np.array([[0.0], [10.0]])

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
left.plot(ends, 1 + 2 * ends, "k:", label="truth: slope 2")
for loss in (sl.losses.Squared(), sl.losses.Absolute()):
    result = sl.fit(sl.Linear(loss), X, y)
    label = f"{type(loss).__name__}: slope {result.params.coef[0]:.2f}"
    left.plot(ends, sl.predict(result, ends), label=label)
    print(label)

levels = np.array([0.9, 0.75, 0.5, 0.25])
fan = sl.check(jax.vmap(lambda q: sl.fit(sl.Linear(sl.losses.Quantile(q)), X, y))(levels))
right.plot(ends, sl.predict(fan, ends).T, label=[f"q = {q}" for q in levels])

for axes, title in ((left, "Eight outliers"), (right, "Four quantiles from one vmap")):
    axes.scatter(X, y, s=8, color="grey")
    axes.set(title=title, xlabel="x", ylabel="y")
    axes.legend(loc="lower left")
save(figure, "outliers")
