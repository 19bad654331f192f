"""k-NN on a few digits, by pixels and by shape contexts: the error against k, and the mistakes."""

import matplotlib.pyplot as plt
import numpy as np
from _digits import load_digits
from _figures import legend_under, save

import jaxsl as sl

MOST_K = 5
SHOWN = 10
images, labels = load_digits()
X = images[:300]
y = labels[:300]
X_test = images[-150:]
y_test = labels[-150:]
models = {
    "pixels": sl.KNNClassifier(MOST_K),
    "shape contexts": sl.KNNClassifier(MOST_K, distance=sl.distances.ShapeContext(), shortlist=8),
}


def vote(neighbours):
    """The commonest label in each row, and the nearest of any that tie."""
    support = np.sum(neighbours[:, :, None] == neighbours[:, None], axis=2)
    return neighbours[np.arange(len(neighbours)), support.argmax(axis=1)]


figure = plt.figure(figsize=(10, 4), layout="constrained")
left, right = figure.subfigures(1, 2, width_ratios=[2, 3])
curves = left.subplots()
ks = range(1, MOST_K + 1)
for (name, model), panel in zip(models.items(), right.subfigures(2), strict=True):
    # One search serves every k.
    neighbours = y[np.asarray(sl.neighbors(sl.fit(model, X, y), X_test).index)]
    curves.plot(
        ks, [100 * np.mean(vote(neighbours[:, :k]) != y_test) for k in ks], "o-", label=name
    )
    said = vote(neighbours[:, :3])
    wrong = np.flatnonzero(said != y_test)
    print(summary := f"3-NN on {name}: {len(wrong)} of {len(y_test)} held-out digits wrong")
    panel.suptitle(f"{summary}, the first {SHOWN} shown" if len(wrong) > SHOWN else summary)
    axes = panel.subplots(1, SHOWN)
    for axis in axes:
        axis.set_axis_off()
    for axis, row in zip(axes, wrong, strict=False):
        axis.imshow(X_test[row], cmap="gray_r")
        axis.set_title(f"label {y_test[row]}\nread {said[row]}", fontsize=9)
curves.set(title=f"k-NN with {len(X)} training digits", xticks=ks, ylim=(0, None))
curves.set(xlabel="k, the number of neighbours", ylabel="held-out error, %")
legend_under(curves)
save(figure, "digit_neighbours")
