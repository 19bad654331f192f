"""Two handwritten digits, matched point to point, and one warped onto the other."""

import matplotlib.pyplot as plt
import numpy as np
from _digits import load_digits
from _figures import legend_below, save

import jaxsl as sl

images, labels = load_digits()
first, second = images[labels == 3][[0, 2]]
match = sl.distances.ShapeContext().match(first, second)
print(
    f"context {match.context:.3f}, appearance {match.appearance:.3f}, bending {match.bending:.3f}"
)

# Points are (row, column), and a plot takes (across, down).
a, b, warped = (np.asarray(points)[:, ::-1] for points in (match.a, match.b, match.warped))
partner = np.asarray(match.partner)
figure, axes = plt.subplots(1, 4, figsize=(10, 3.4), layout="constrained")
for axis, image, points, colour in zip(axes, (first, second), (a, b), ("C0", "C1"), strict=False):
    axis.imshow(image, cmap="gray_r", alpha=0.4)
    axis.scatter(*points.T, s=8, color=colour)
axes[2].plot(*np.stack([a, b[partner]])[:, partner >= 0].transpose(2, 0, 1), color="0.5", lw=0.7)
for axis, points in zip(axes[2:], (a, warped), strict=True):
    axis.scatter(*points.T, s=8, label="points on the first outline")
    axis.scatter(*b.T, s=8, label="points on the second")
    axis.set(xlim=axes[0].get_xlim(), ylim=axes[0].get_ylim(), aspect="equal")
axes[2].lines[0].set_label("a match")
titles = [
    "first digit",
    "second digit",
    f"{np.sum(partner >= 0)} matches",
    "first warped onto second",
]
for axis, title in zip(axes, titles, strict=True):
    axis.set(title=title, xticks=[], yticks=[])
figure.suptitle("Matching two handwritten threes by their shape contexts")
legend_below(figure)
save(figure, "shape_matching")
