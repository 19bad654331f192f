"""LDA and QDA in one pass: the ordinary fit, on the moments of each class."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Dataset
from jaxsl.core.model import Solution
from jaxsl.inputs.columns import as_columns
from jaxsl.linalg.moments import Classes
from jaxsl.models.gaussian import GaussianDiscriminant
from jaxsl.models.lda import LDA
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.limits import require_room
from jaxsl.scale.stream.layout import Layout
from jaxsl.scale.stream.moments import Moments
from jaxsl.scale.stream.stage import Answer, Stage


class _Summarised(Classes):
    """Classes whose `values` are not rows, but the roots of their scatters: see `Moments`."""

    def pooled_scatter(self, diagonal: bool) -> Array:
        return self.scatters(diagonal).sum(axis=0)

    def scatters(self, diagonal: bool) -> Array:
        return self.values**2 if diagonal else self.values.mT @ self.values

    def scatter_times(self, directions: Array, only: Array | None = None) -> Array:
        root = self.values[0 if only is None else only]
        return root.T @ (root @ directions)


@dataclass
class DiscriminantPass(Stage):
    moments: Moments

    @classmethod
    def begin(cls, model: GaussianDiscriminant, layout: Layout) -> Self:
        name = type(model).__name__
        if layout.offset_shape is not None:
            raise TypeError(f"{name} has no score to offset; leave offset= out.")
        if not layout.n_columns:
            raise ValueError(f"X has no columns, and {name} needs at least one.")
        _require_room(model, layout)
        pooled = isinstance(model, LDA)
        return cls(Moments.empty(layout.n_columns, pooled=pooled, diagonal=model.diagonal))

    def require_room(self, model: GaussianDiscriminant, layout: Layout) -> None:
        _require_room(model, layout)

    def add(self, model: GaussianDiscriminant, layout: Layout, table: np.ndarray) -> None:
        X, y, _, weight = layout.split(table)
        self.moments.add_by_group(X, weight, y)

    def conclude(self, model: GaussianDiscriminant, layout: Layout) -> Answer:
        assert layout.classes is not None
        moments, order, dtype = self.moments, np.argsort(layout.classes), layout.dtype
        moments.reserve(len(order))
        # A class with no rows borrows an anchor, so that it does not move the origin.
        anchors = moments.anchor[np.where(moments.total[order] > 0, order, moments.total.argmax())]
        X = as_columns(anchors.astype(layout.source), dtype)
        # A power of two scales without rounding, so that a class of one row has a divisor of zero.
        unit = 2.0 ** -np.frexp(moments.total.max())[1]
        roots = np.sqrt(unit) * (moments.roots if moments.pooled else moments.roots[order])
        sizes = np.abs(roots).max(axis=1) if roots.ndim == 3 else roots
        summary = roots, unit * moments.total[order], moments.shift[order], sizes, np.array(unit)
        index = np.arange(len(order), dtype=np.int32)
        data = Dataset(X, *jax.device_put((index, None, None, None, True))).replace(
            n_classes=len(order)
        )
        return Answer(_learn(model, data, *(part.astype(dtype) for part in summary)), X.origin)


@compiled
def _learn(model: GaussianDiscriminant, anchors: Dataset, *summary: Any) -> Solution:
    roots, total, shift, sizes, unit = summary
    deviation = jnp.broadcast_to(sizes, shift.shape)
    classes = _Summarised(roots, anchors.y, total, total, anchors.X.values, shift, deviation)
    return model.learn_from(anchors, classes, unit)


def _require_room(model: GaussianDiscriminant, layout: Layout) -> None:
    n_classes, width = layout.n_classes or 0, layout.n_columns
    work, remedy = "fit_stream would hold {} moments", "use fewer columns or classes"
    require_room(work, (n_classes, width), float, remedy, copies=4)
    if not model.diagonal:
        model.require_room(width, n_classes, np.dtype(float))
