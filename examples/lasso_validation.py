"""The lasso's path and its cross-validated error on the prostate data (Stamey et al., 1989)."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from _data import DATA
from _figures import save

import jaxsl as sl
from jaxsl import plot

X = pd.read_csv(DATA / "prostate" / "prostate.csv").drop(columns="train")
y = X.pop("lpsa")
penalties = np.geomspace(1, 1e-3, 30)
model = sl.Pipeline([sl.features.Standardize()], sl.LinearRegression(l1=1))
grid = {"model.l1": penalties}

path = sl.selection.path(model, X, y, grid=grid)
splits = sl.selection.kfold(len(X), 10, key=jax.random.key(0))
search = sl.selection.grid_search(
    model, X, y, splits, grid=grid, metric=sl.metrics.mean_squared_error, rule="one_se", refit=False
)

figure, (slopes, errors) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
plot.penalty_path(path, ax=slopes)
slopes.axvline(penalties[search.best], color="grey", linestyle=":")
slopes.set_title("Standardised coefficients")
plot.cv_curve(search, ax=errors).set_title("The one-standard-error rule")
save(figure, "lasso_validation")
