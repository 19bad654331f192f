"""LDA draws straight boundaries, and QDA follows classes that differ in spread.

The data are 178 Italian wines of three cultivars (Forina et al., PARVUS).
"""

import matplotlib.pyplot as plt
import numpy as np
from _figures import legend_below, save
from sklearn.datasets import load_wine

import jaxsl as sl
from jaxsl import plot

wines = load_wine(as_frame=True)
columns = wines.data[["flavanoids", "color_intensity"]]
cultivars = np.array(["cultivar 1", "cultivar 2", "cultivar 3"])[wines.target]
X, X_test = columns[::2], columns[1::2]
y, y_test = cultivars[::2], cultivars[1::2]


def below_peak(result, points):
    """Two standard deviations from a class's mean, this is -2."""
    densities = np.asarray(sl.class_log_density(result, points))
    return densities - densities.max(axis=0)


models = {"LDA: one shared covariance": sl.LDA(), "QDA: a covariance for each class": sl.QDA()}
figure, panels = plt.subplots(1, 2, figsize=(10, 4.8), layout="constrained")
for (name, model), ax in zip(models.items(), panels, strict=True):
    result = sl.fit(model, X, y)
    plot.decision_regions(result, X, y, levels=[-2], of=below_peak, ax=ax)
    wrong = np.sum(sl.predict(result, X_test) != y_test)
    ax.set(
        title=f"{name}\n{wrong} of {len(y_test)} held-out wines wrong", ylabel="colour intensity"
    )
    print(f"{name}, {wrong} wrong")
ax.plot([], [], "k--", linewidth=1, label="two standard deviations from a class's mean")
figure.suptitle(f"{len(y)} training wines, over the regions predicted for each cultivar")
legend_below(figure)
save(figure, "discriminants")
