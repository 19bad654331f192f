"""Three ways to build four classes from a two-class model, beside three direct models."""

import matplotlib.pyplot as plt
import numpy as np
from _figures import legend_below, save

import jaxsl as sl
from jaxsl import plot

BASE = sl.LogisticRegression(l2=1e-3)
MODELS = {
    "OneVsRest": sl.OneVsRest(BASE),
    "OneVsOne": sl.OneVsOne(BASE),
    "OutputCode": sl.OutputCode(BASE),
    "Softmax": sl.SoftmaxRegression(l2=1e-3),
    "Hinge, every rival": sl.Linear(sl.losses.MulticlassHinge(), l2=1e-3),
    "Hinge, worst rival": sl.Linear(sl.losses.MulticlassHinge(worst_rival=True), l2=1e-3),
}
CENTRES = np.array([[-3, -2], [3, -2], [0, 3.5], [0, 0]])
NAMES = np.array(["south-west", "south-east", "north", "centre"])

rng = np.random.default_rng(0)
y = np.arange(200) % 4
y_test = np.arange(2000) % 4
X, X_test = (CENTRES[labels] + rng.normal(size=(len(labels), 2)) * 0.9 for labels in (y, y_test))
y, y_test = NAMES[y], NAMES[y_test]

figure, panels = plt.subplots(2, 3, figsize=(10, 7), sharex=True, sharey=True, layout="constrained")
for ax, (name, model) in zip(panels.flat, MODELS.items(), strict=True):
    result = sl.fit(model, X, y)
    # Each member claims one side of its line, and none claims the middle.
    levels = [0] if isinstance(model, sl.OneVsRest) else []
    plot.decision_regions(result, X, y, levels=levels, ax=ax)
    error = np.mean(sl.predict(result, X_test) != y_test)
    ax.set(title=f"{name}\nheld-out error {error:.1%}", xlabel="east, km", ylabel="north, km")
    ax.label_outer()
    print(f"{name}: {error:.1%} wrong")
ax.plot(
    [],
    [],
    "k-",
    linewidth=1,
    label="even odds of that colour against the rest\n(the centre never reaches them)",
)
figure.suptitle(
    "Four simulated clusters: wrappers of a two-class model (above), direct models (below)"
)
legend_below(figure)
save(figure, "multiclass")
