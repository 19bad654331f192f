"""The fits that need one pass, since their objectives depend on the rows through moments alone.

For least squares, a few rows with the same moments go to the ordinary fit, with its penalties and
solvers. LDA and QDA learn from the moments of each class.
"""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.api.fitting import fit_prepared
from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Solution
from jaxsl.inputs.columns import as_columns
from jaxsl.inputs.hyperparameters import checked
from jaxsl.inputs.training import Prepared
from jaxsl.linalg.basis import RANK_ROUNDINGS
from jaxsl.linalg.leverage import FAR
from jaxsl.linalg.moments import Classes
from jaxsl.linalg.running_moments import Moments, equivalent_rows, without_rounding
from jaxsl.models.gaussian import GaussianDiscriminant
from jaxsl.models.lda import LDA
from jaxsl.models.linear import Anchor, Linear
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.limits import check_matrix_memory, check_memory
from jaxsl.scale.stream.batches import Answer, Layout, Stage


@dataclass
class LeastSquaresPass(Stage):
    """The moments are those of X and, beside it, y less any offset.

    Attributes:
        usual: the size of each of X's columns in the first block, which outliers do not sway.
    """

    moments: Moments
    usual: np.ndarray | None = None

    @classmethod
    def begin(cls, model: Linear, layout: Layout) -> Self:
        side = layout.n_columns + layout.n_responses
        work = "fit_stream would factorise a {} matrix"
        remedy = "use fit, on fewer rows"
        check_matrix_memory(work, side, float, remedy)
        return cls(Moments.empty(side))

    def add(self, model: Linear, layout: Layout, table: np.ndarray) -> None:
        X, y, offset, weight = layout.split(table)
        if offset is not None:
            y -= offset if offset.ndim == y.ndim else offset[:, None]
        self.moments.add(table[:, : layout.n_columns + layout.n_responses], weight)
        if self.usual is None:
            distances = np.abs(X - self.moments.anchor[:, : layout.n_columns])
            logs = np.ma.log(distances).mean(axis=0)
            self.usual = np.exp(np.ma.filled(logs, np.inf))

    def conclude(self, model: Linear, layout: Layout) -> Answer:
        n_columns = layout.n_columns
        dtype = layout.dtype
        # In float64 whatever the precision: the rounding of so few rows would not average out.
        with jax.enable_x64(True):
            prepared = Prepared(
                checked(model, np.dtype(float)), self._data(model, layout), None, None
            )
            result = fit_prepared(prepared, None, None)
            params, info, state = jax.device_get((result.params, result.info, result._state))
        typical = self.moments.anchor[:, :n_columns].astype(layout.source)
        row = as_columns(typical, dtype)
        if model.fit_intercept:
            state = self._anchor(state, params.coef, row, dtype)
        state = state.replace(remainder=params.coef - params.coef.astype(dtype))
        return Answer(_rounded(Solution(params, info, state), dtype), row.origin)

    def _data(self, model: Linear, layout: Layout) -> Dataset:
        n_columns = layout.n_columns
        moments = self.moments
        anchor = moments.anchor[0]
        shift = moments.shift[0]
        root = moments.root
        if not model.fit_intercept:
            root = np.vstack([anchor + shift, root])
            anchor = shift = np.zeros_like(anchor)
        rows = equivalent_rows(without_rounding(root, n_columns, self._floor(model, layout, root)))
        above = (rows + shift)[:, n_columns:]
        y = anchor[n_columns:] + above
        remainder = (anchor[n_columns:] - y) + above
        y, remainder = (part.reshape(len(rows), *layout.y_shape) for part in (y, remainder))
        X = Columns(*jax.device_put((rows[:, :n_columns], (anchor + shift)[:n_columns])))
        return Dataset(X, *jax.device_put((y, remainder, None, None, True)))

    def _floor(self, model: Linear, layout: Layout, root: np.ndarray) -> np.ndarray:
        """Rank is judged at the data's precision, as in memory, unless a penalty makes it full.

        What is left of a column is never rounding if it is near the column's usual size.
        """
        eps = 0 if np.all(np.asarray(model.l2) > 0) else float(np.finfo(layout.dtype).eps)
        floor = np.full(layout.n_columns, RANK_ROUNDINGS * eps)
        if self.usual is not None and model.fit_intercept:
            lengths = np.hypot.reduce(root[:, : layout.n_columns], axis=0)
            floor = np.fmin(floor, self.usual / (FAR * lengths))
        return np.maximum(self.moments.rounding, floor)

    def _anchor(self, state: Anchor, coef: np.ndarray, row: Columns, dtype: np.dtype) -> Anchor:
        """Move the anchor from near the mean, which an outlier drags away, to the typical `row`."""
        anchor, shift = (part[0, : len(coef)] for part in (self.moments.anchor, self.moments.shift))
        values = np.asarray(row.values)[0]
        origin = np.asarray(row.origin)
        from_mean = (origin - anchor) + values - shift
        above = state.above_level + (from_mean - state.row.values) @ coef
        level = (state.level + above).astype(dtype)
        return Anchor(row.replace(values=values), level, (state.level - level) + above)


def _rounded(tree: Any, dtype: np.dtype) -> Any:
    def hold(leaf: Any) -> Any:
        return leaf.astype(dtype) if leaf.dtype.kind == "f" else leaf

    return jax.device_put(jax.tree.map(hold, tree))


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
        _check_memory(model, layout)
        pooled = isinstance(model, LDA)
        return cls(Moments.empty(layout.n_columns, pooled=pooled, diagonal=model.diagonal))

    def check_memory(self, model: GaussianDiscriminant, layout: Layout) -> None:
        _check_memory(model, layout)

    def add(self, model: GaussianDiscriminant, layout: Layout, table: np.ndarray) -> None:
        X, y, _, weight = layout.split(table)
        self.moments.add_by_group(X, weight, y)

    def conclude(self, model: GaussianDiscriminant, layout: Layout) -> Answer:
        assert layout.classes is not None
        moments = self.moments
        order = np.argsort(layout.classes)
        dtype = layout.dtype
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


def _check_memory(model: GaussianDiscriminant, layout: Layout) -> None:
    n_classes = layout.n_classes or 0
    width = layout.n_columns
    work = "fit_stream would hold {} moments"
    remedy = "use fewer columns or classes"
    check_memory(work, (n_classes, width), float, remedy, copies=4)
    if not model.diagonal:
        model.check_memory(width, n_classes, np.dtype(float))
