"""Three ways to build four classes from a two-class model, beside three direct models."""

import matplotlib.pyplot as plt
import numpy as np
from _figures import save

import jaxsl as sl

BASE = sl.LogisticRegression(l2=1e-3)
MODELS = {
    "OneVsRest (pale: in doubt)": sl.OneVsRest(BASE),
    "OneVsOne": sl.OneVsOne(BASE),
    "OutputCode": sl.OutputCode(BASE),
    "Softmax": sl.SoftmaxRegression(l2=1e-3),
    "Hinge, every rival": sl.Linear(sl.losses.MulticlassHinge(), l2=1e-3),
    "Hinge, worst rival": sl.Linear(sl.losses.MulticlassHinge(worst_rival=True), l2=1e-3),
}
CENTRES = np.array([[-3, -2], [3, -2], [0, 3.5], [0, 0]])
COLOURS = np.array(plt.colormaps["tab10"].colors[:4])

rng = np.random.default_rng(0)
y, y_test = np.arange(200) % 4, np.arange(2000) % 4
X, X_test = (CENTRES[labels] + rng.normal(size=(len(labels), 2)) * 0.9 for labels in (y, y_test))
grid = np.stack(np.meshgrid(*2 * [np.linspace(-6, 6, 300)]), axis=-1).reshape(-1, 2)

figure, panels = plt.subplots(2, 3, figsize=(11, 7.6), layout="constrained")
for axes, (name, model) in zip(panels.flat, MODELS.items(), strict=True):
    result = sl.fit(model, X, y)
    strength = np.full(len(grid), 0.4)
    if isinstance(model, sl.OneVsRest):
        strength[model.claims(sl.decision_function(result, grid)) != 1] = 0.15
    image = np.column_stack([COLOURS[np.asarray(sl.predict(result, grid))], strength])
    axes.imshow(image.reshape(300, 300, 4), extent=(-6, 6, -6, 6), origin="lower")
    axes.scatter(*X.T, c=COLOURS[y], s=8)
    title = f"{name}: {np.mean(sl.predict(result, X_test) != y_test):.1%} wrong"
    axes.set(title=title, xticks=[], yticks=[])
    print(title)
save(figure, "multiclass")
