"""The perceptron stops at any separating line; the hinge finds the one with the widest margin.

The data are Fisher's irises (1936).
"""

import warnings

import matplotlib.pyplot as plt
import numpy as np
from _figures import legend_below, save
from sklearn.datasets import load_iris

import jaxsl as sl
from jaxsl import plot

MODELS = {
    "perceptron": sl.Perceptron(rule="row"),
    "hinge": sl.Linear(sl.losses.Hinge(), l2=1e-3),
    "logistic": sl.LogisticRegression(l2=1e-3),
}

COLOURS = {"setosa": "tab:blue", "versicolor": "tab:orange", "virginica": "tab:green"}
PAIRS = [("setosa", "versicolor"), ("versicolor", "virginica")]

iris = load_iris(as_frame=True)
species = iris.target_names[iris.target]
# No line separates the second pair, so the perceptron never settles. Its title says so.
warnings.simplefilter("ignore", sl.ConvergenceWarning)

figure, panels = plt.subplots(2, 3, figsize=(10, 7), layout="constrained")
for row, pair in zip(panels, PAIRS, strict=True):
    chosen = np.isin(species, pair)
    X = iris.data.loc[chosen, ["petal length (cm)", "sepal length (cm)"]]
    y = species[chosen]
    plt.rc("axes", prop_cycle=plt.cycler(color=[COLOURS[name] for name in pair]))
    for ax, (name, model) in zip(row, MODELS.items(), strict=True):
        result = sl.fit(model, X, y)
        plot.decision_regions(result, X, y, levels=[-1, 0, 1] if name == "hinge" else [0], ax=ax)
        status = sl.Status(int(result.info.status)).name
        wrong = np.sum(sl.predict(result, X) != y)
        ax.set(title=f"{name}: {status}\n{wrong} of {len(y)} training rows wrong", aspect="equal")
        print(f"{name}: {status}, {wrong} wrong")
ax.plot([], [], "k-", linewidth=1, label="boundary")
ax.plot([], [], "k--", linewidth=1, label="the hinge's margin")
figure.suptitle("Irises that a line separates (above), and irises that overlap (below)")
legend_below(figure)
save(figure, "boundaries")
