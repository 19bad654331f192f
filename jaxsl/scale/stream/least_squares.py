"""Least squares in one pass: the objective depends on the rows through their moments alone.

So a few rows with the same moments go to the ordinary fit, with its penalties and solvers.
"""

from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from jaxsl.api.fitting import fit_admitted
from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Solution
from jaxsl.inputs.columns import as_columns
from jaxsl.inputs.hyperparameters import checked
from jaxsl.inputs.training import Admitted
from jaxsl.linalg.basis import RANK_ROUNDINGS
from jaxsl.models.linear import Anchor, Linear
from jaxsl.runtime.limits import require_matrix_room
from jaxsl.scale.stream.layout import Layout
from jaxsl.scale.stream.moments import Moments, equivalent_rows, without_rounding
from jaxsl.scale.stream.stage import Answer, Stage


@dataclass
class LeastSquaresPass(Stage):
    """The moments are those of X and, beside it, y less any offset."""

    moments: Moments

    @classmethod
    def begin(cls, model: Linear, layout: Layout) -> Self:
        side = layout.n_columns + layout.n_responses
        work, remedy = (
            "fit_stream would factorise a {} matrix",
            "use fit, on fewer rows",
        )
        require_matrix_room(work, side, float, remedy)
        return cls(Moments.empty(side))

    def add(self, model: Linear, layout: Layout, table: np.ndarray) -> None:
        _, y, offset, weight = layout.split(table)
        if offset is not None:
            y -= offset if offset.ndim == y.ndim else offset[:, None]
        self.moments.add(table[:, : layout.n_columns + layout.n_responses], weight)

    def conclude(self, model: Linear, layout: Layout) -> Answer:
        n_columns, dtype = layout.n_columns, layout.dtype
        # In float64 whatever the precision: the rounding of so few rows would not average out.
        with jax.enable_x64(True):
            admitted = Admitted(
                checked(model, np.dtype(float)), self._data(model, layout), None, None
            )
            result = fit_admitted(admitted, None, None)
            params, info, state = jax.device_get((result.params, result.info, result._state))
        typical = self.moments.anchor[:, :n_columns].astype(layout.source)
        row = as_columns(typical, dtype)
        if state is not None:
            state = self._anchor(state, params.coef, row, dtype)
        return Answer(_rounded(Solution(params, info, state), dtype), row.origin)

    def _data(self, model: Linear, layout: Layout) -> Dataset:
        n_columns, moments = layout.n_columns, self.moments
        anchor, shift = moments.anchor[0], moments.shift[0]
        root = moments.root
        if not model.fit_intercept:
            root = np.vstack([anchor + shift, root])
            anchor = shift = np.zeros_like(anchor)
        rows = equivalent_rows(without_rounding(root, n_columns, self._floor(model, layout)))
        above = (rows + shift)[:, n_columns:]
        y = anchor[n_columns:] + above
        remainder = (anchor[n_columns:] - y) + above
        y, remainder = (part.reshape(len(rows), *layout.y_shape) for part in (y, remainder))
        X = Columns(*jax.device_put((rows[:, :n_columns], (anchor + shift)[:n_columns])))
        return Dataset(X, *jax.device_put((y, remainder, None, None, True)))

    def _floor(self, model: Linear, layout: Layout) -> float:
        """Rank is judged at the data's precision, as in memory, unless a penalty makes it full."""
        eps = 0 if np.all(np.asarray(model.l2) > 0) else float(np.finfo(layout.dtype).eps)
        return max(self.moments.rounding, RANK_ROUNDINGS * eps)

    def _anchor(self, state: Anchor, coef: np.ndarray, row: Columns, dtype: np.dtype) -> Anchor:
        """Move the anchor from near the mean, which an outlier drags away, to the typical `row`."""
        anchor, shift = (part[0, : len(coef)] for part in (self.moments.anchor, self.moments.shift))
        values, origin = np.asarray(row.values)[0], np.asarray(row.origin)
        from_mean = (origin - anchor) + values - shift
        above = state.above_level + (from_mean - state.row.values) @ coef
        level = (state.level + above).astype(dtype)
        return Anchor(row.replace(values=values), level, (state.level - level) + above)


def _rounded(tree: Any, dtype: np.dtype) -> Any:
    def hold(leaf: Any) -> Any:
        return leaf.astype(dtype) if leaf.dtype.kind == "f" else leaf

    return jax.device_put(jax.tree.map(hold, tree))
