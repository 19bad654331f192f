"""What the examples that draw have in common."""

from pathlib import Path

import numpy as np

import jaxsl as sl


def save(figure, name):
    path = Path("figures") / f"{name}.png"
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=120)
    print(f"wrote {path}")


def draw_regions(axes, result, X, y, title):
    """Shade each class's region of the plane, under the training rows."""
    low, high = X.min(axis=0) - 0.5, X.max(axis=0) + 0.5
    grid = np.stack(np.meshgrid(*np.linspace(low, high, 250).T), axis=-1)
    regions = sl.predict_index(result, grid.reshape(-1, 2)).reshape(grid.shape[:2])
    colours = {"cmap": "tab10", "vmin": 0, "vmax": 10}
    axes.pcolormesh(grid[..., 0], grid[..., 1], regions, alpha=0.25, **colours)
    axes.scatter(*X.T, c=np.searchsorted(result.classes, y), s=12, **colours)
    accuracy = np.mean(np.asarray(sl.predict(result, X)) == y)
    axes.set(title=f"{title}: {accuracy:.0%} right", xticks=[], yticks=[])
