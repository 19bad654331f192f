"""How well a classifier does on some rows, which are best held out."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxsl.api.prediction import decision_function, predict_index, predict_proba
from jaxsl.core.fit import Fit
from jaxsl.plot.canvas import GUIDE, axes_for, caption, literal, with_legend
from jaxsl.plot.inputs import Rows, read_rows, require_one

_MAX_ANNOTATED = 20
_MAX_TICKS = 40


def roc(
    result: Fit,
    X: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    offset: Any = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the ROC curve, with its area in the legend.

    There is a curve for the later of two classes, or for each of K against the rest.

    Args:
        result: One `Fit` of a classifier.
        X: Any rows, which are best held out.
        y: Their labels, of two or more classes.
        sample_weight: A weight for each row.
        offset: What is added to each row's score.
        label: A name for the legend, to tell apart several calls on the same axes.
        ax: The axes to draw on. None makes a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jaxsl as sl, matplotlib.pyplot as plt
        >>> from jaxsl import plot
        >>> X, y = [[0], [1], [2], [3]], ["no", "yes", "no", "yes"]
        >>> result = sl.fit(sl.LogisticRegression(), X, y)
        >>> ax = plot.roc(result, X, y)
        >>> ax.get_legend_handles_labels()[1]
        ['AUC 0.750']
        >>> plt.close(ax.figure)
    """
    require_one("roc", result, classifier=True)
    rows = read_rows(_ranking, result, X, y, sample_weight, offset=offset)
    if len(np.unique(rows.y)) < 2:
        raise ValueError("roc needs rows of two or more classes, and y has one.")

    ax = axes_for(ax, rows.values[0].size)
    ax.plot([0, 1], [0, 1], **GUIDE)
    for name, scores, is_member in against_the_rest(result, rows):
        if is_member.any():
            false, true = _rates(scores, is_member, rows.weight)
            ax.plot(false, true, label=caption(label, name, f"AUC {np.trapezoid(true, false):.3f}"))
    ax.set(xlabel="false positive rate", ylabel="true positive rate", aspect="equal")
    return with_legend(ax, loc="lower right")


def confusion_matrix(
    result: Fit,
    X: Any,
    y: Any = None,
    *,
    normalize: bool = False,
    sample_weight: Any = None,
    offset: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the weight of each true class (down) and predicted class (across).

    Up to 20 classes, each cell shows its number. With more there is a colour bar.

    Args:
        result: One `Fit` of a classifier.
        X: Any rows, which are best held out.
        y: Their labels.
        normalize: Whether to divide each true class's row by its total.
        sample_weight: A weight for each row.
        offset: What is added to each row's score.
        ax: The axes to draw on. None makes a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jaxsl as sl, matplotlib.pyplot as plt
        >>> from jaxsl import plot
        >>> X, y = [[0], [1], [2], [3]], ["no", "yes", "no", "yes"]
        >>> result = sl.fit(sl.LogisticRegression(), X, y)
        >>> ax = plot.confusion_matrix(result, [[0], [1], [3]], ["no", "yes", "yes"])
        >>> ax.images[0].get_array().tolist()
        [[1.0, 0.0], [1.0, 1.0]]
        >>> plt.close(ax.figure)
    """
    require_one("confusion_matrix", result, classifier=True)
    rows = read_rows(_positions, result, X, y, sample_weight, offset=offset)
    names = [literal(label) for label in np.asarray(result.classes).tolist()]
    cells = np.zeros((len(names), len(names)))
    np.add.at(cells, (rows.y, rows.values.astype(int)), rows.weight)
    if normalize:
        cells /= np.where(cells.any(axis=1), cells.sum(axis=1), 1)[:, None]

    ax = axes_for(ax)
    ticks = slice(None, None, -(-len(names) // _MAX_TICKS))
    image = ax.imshow(cells, cmap="Blues", vmin=0)
    if len(names) <= _MAX_ANNOTATED:
        _annotate(ax, cells, normalize)
    else:
        ax.figure.colorbar(image, ax=ax)
    is_crowded = max(map(len, names)) * len(names[ticks]) > 40
    ax.set_xticks(range(len(names))[ticks], names[ticks], rotation=90 * is_crowded)
    ax.set_yticks(range(len(names))[ticks], names[ticks])
    ax.set(xlabel="predicted", ylabel="true")
    return ax


def _positions(result: Fit, X: Any, offset: Any) -> np.ndarray:
    index = np.asarray(predict_index(result, X, offset=offset))
    return np.where(index < 0, np.nan, index)


def _ranking(result: Fit, X: Any, offset: Any) -> np.ndarray:
    """What `metrics.roc_auc` ranks rows by. Two classes' scores never saturate, as chances do."""
    scores = np.asarray(decision_function(result, X, offset=offset))
    if scores.shape[1:] in ((), (2,)):
        return scores if scores.ndim == 1 else scores[:, 1] - scores[:, 0]
    try:
        return np.asarray(predict_proba(result, X, offset=offset))
    except TypeError:
        return scores


def against_the_rest(result: Fit, rows: Rows) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
    """Each class's name, values and members. Of two classes, the later alone, with no name."""
    classes = np.asarray(result.classes).tolist()
    values = rows.values.reshape(len(rows.y), -1)
    if len(classes) == 2:
        yield None, values[:, -1], rows.y == 1
    else:
        yield from ((name, values[:, k], rows.y == k) for k, name in enumerate(classes))


def _rates(scores: np.ndarray, is_member: np.ndarray, weight: np.ndarray) -> list[np.ndarray]:
    """The false and the true positive rate at each threshold. Tied rows cross it together."""
    rank = np.unique(-scores, return_inverse=True)[1]
    totals = (np.bincount(rank, weight * side).cumsum() for side in (~is_member, is_member))
    return [np.r_[0, total / total[-1]] for total in totals]


def _annotate(ax: Axes, cells: np.ndarray, normalize: bool) -> None:
    size = "medium" if len(cells) <= 6 else "x-small"
    for (row, column), value in np.ndenumerate(cells):
        text = f"{value:.2f}" if normalize else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        colour = "white" if value > 0.6 * cells.max() else "black"
        ax.text(column, row, text, ha="center", va="center", color=colour, fontsize=size)
