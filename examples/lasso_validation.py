"""The lasso's path and its cross-validated error on the prostate data (Stamey et al., 1989)."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from _data import DATA
from _figures import save

import jaxsl as sl

X = pd.read_csv(DATA / "prostate" / "prostate.csv").drop(columns="train")
y, penalties = X.pop("lpsa"), np.geomspace(1, 1e-3, 30)
model, grid = (
    sl.Pipeline([sl.features.Standardize()], sl.LinearRegression(l1=1)),
    {"model.l1": penalties},
)

path = sl.selection.path(model, X, y, grid=grid)
splits = sl.selection.kfold(len(X), 10, key=jax.random.key(0))
search = sl.selection.grid_search(
    model, X, y, splits, grid=grid, metric=sl.metrics.mean_squared_error, rule="one_se", refit=False
)

figure, (slopes, errors) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
slopes.semilogx(penalties, path.params.coef, label=X.columns)
errors.errorbar(penalties, search.mean, search.standard_error, fmt=".")
for axes in (slopes, errors):
    axes.axvline(penalties[search.best], color="grey", linestyle=":")
slopes.set(xlabel="l1", ylabel="standardised coefficient")
errors.set(
    xlabel="l1",
    xscale="log",
    ylabel="held-out squared error",
    title="dotted: the one-standard-error rule",
)
slopes.legend(ncols=2)
save(figure, "lasso_validation")
