"""k-NN's cross-validated error on 5,000 MNIST digits (LeCun et al.), for every k in one search."""

import numpy as np
from _digits import load_digits
from _figures import legend_below, save

import jaxsl as sl
from jaxsl import plot

images, labels = load_digits()
X = images.reshape(len(images), -1)[:5000]
y = labels[:5000]
ks = np.arange(1, 26)
splits = sl.selection.stratified_kfold(y, 5)
search = sl.selection.grid_search(
    sl.KNNClassifier(1), X, y, splits, grid={"k": ks}, metric=sl.metrics.error_rate, refit=False
)
print(search)
ax = plot.cv_curve(search)
ax.set(title=f"k-NN on {len(X):,} handwritten digits", xlabel="k, the number of neighbours")
ax.containers[0].set_label("mean of 5 folds ± standard error")
ax.yaxis.set_major_formatter("{x:.1%}")
ax.figure.set_size_inches(7, 4)
legend_below(ax.figure)
save(ax.figure, "choosing_k")
