"""Squared error follows a few wild rows; absolute error and the quantiles do not.

The data are Engel's 235 Belgian households (1857), from Koenker and Bassett (1982).
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
from _figures import legend_under, save
from statsmodels.datasets import engel

import jaxsl as sl
from jaxsl import plot

households = engel.load_pandas().data
X = households[["income"]]
y = households["foodexp"]
wild = households["income"].nlargest(24).index[2::3]
spoiled = y.mask(y.index.isin(wild), y / 10)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.6), sharey=True, layout="constrained")
for loss in (sl.losses.Squared(), sl.losses.Absolute()):
    before, after = (sl.fit(sl.Linear(loss), X, spent) for spent in (y, spoiled))
    slopes = f"slope {after.params.coef[0]:.2f}, was {before.params.coef[0]:.2f}"
    label = f"{type(loss).__name__} error: {slopes}"
    plot.fitted_curve(after, X, spoiled, band=None, label=label, ax=left)
    print(label)
left.plot(X.loc[wild], spoiled[wild], "rx", label="divided by ten")

levels = np.array([0.9, 0.75, 0.5, 0.25, 0.1])
fan = sl.check(jax.vmap(lambda q: sl.fit(sl.Linear(sl.losses.Quantile(q)), X, y))(levels))
plot.fitted_curve(fan, X, y, ax=right)
for line, level in zip(right.lines, levels, strict=True):
    line.set_label(f"{level:.0%} quantile")
for ax, title in (
    (left, "With eight values spoiled"),
    (right, "Five quantiles of the unspoiled data"),
):
    ax.set(title=title, xlabel="income, francs a year", ylabel="spent on food, francs a year")
figure.suptitle("What 235 Belgian households spent on food (Engel, 1857)")
legend_under(left, ncols=1)
legend_under(right, ncols=2)
save(figure, "outliers")
