"""The lasso's path and its cross-validated error on the prostate data (Stamey et al., 1989)."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from _data import DATA
from _figures import legend_under, save

import jaxsl as sl
from jaxsl import plot

NAMES = {
    "lcavol": "log cancer volume",
    "lweight": "log prostate weight",
    "lbph": "log benign hyperplasia",
    "svi": "seminal vesicle invasion",
    "lcp": "log capsular penetration",
    "gleason": "Gleason score",
    "pgg45": "% Gleason 4 or 5",
}

X = pd.read_csv(DATA / "prostate" / "prostate.csv").drop(columns="train")
y = X.pop("lpsa")
X = X.rename(columns=NAMES)
penalties = np.geomspace(1, 1e-3, 30)
model = sl.Pipeline([sl.features.Standardize()], sl.LinearRegression(l1=1))
grid = {"model.l1": penalties}

path = sl.selection.path(model, X, y, grid=grid)
splits = sl.selection.kfold(len(X), 10, key=jax.random.key(0))
search = sl.selection.grid_search(
    model, X, y, splits, grid=grid, metric=sl.metrics.mean_squared_error, rule="one_se", refit=False
)

figure, (slopes, errors) = plt.subplots(1, 2, figsize=(10, 5.2), layout="constrained")
plot.penalty_path(path, ax=slopes)
slopes.axvline(penalties[search.best], color="grey", linestyle=":", label="chosen l1")
slopes.set(title="The path", xlabel="penalty, l1", ylabel="coefficient of a standardised column")
plot.cv_curve(search, ax=errors)
errors.containers[0].set_label("mean of 10 folds ± standard error")
errors.set(title="The largest l1 within a standard error of the best", xlabel="penalty, l1")
figure.suptitle(f"The lasso, predicting log PSA for {len(X)} men with prostate cancer")
legend_under(slopes)
legend_under(errors, ncols=1)
save(figure, "lasso_validation")
