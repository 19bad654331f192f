"""Warning of a kernel feature whose default bandwidth does not suit the data's units."""

from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from jaxsl.core.dataset import Dataset
from jaxsl.core.model import Model
from jaxsl.features.kernels import RBF, Nystroem, RandomFourier
from jaxsl.inputs.arrays import is_sharded
from jaxsl.models.pipeline import Pipeline
from jaxsl.models.reduction import Reduction
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.sizes import padded_size
from jaxsl.runtime.warning import warn_caller

# So many rows are compared with so many others.
_PROBES = 64
_ROWS = 4096
# In bandwidths. The kernel is 0.0003 at the first, and 0.9996 at the second.
_FAR = 4.0
_NEAR = 0.03


def warn_of_bandwidths(model: Model, data: Dataset) -> None:
    """On the host, for concrete data."""
    for name, before in _at_default(model):
        if any(map(is_sharded, jax.tree.leaves(data))):
            return
        distances = _distances(before, data)
        if not distances.count():
            return
        nearest, farthest = (np.ma.median(end(distances, axis=1)) for end in (np.min, np.max))
        if nearest > _FAR or farthest < _NEAR:
            warn_caller(
                f"{name}'s bandwidth is the default of 1, and rows lie about "
                f"{np.ma.median(distances):.3g} apart, so the kernel is all but "
                f"{'zero' if nearest > _FAR else 'one'} between them. Give a bandwidth of about "
                "that size, or use KernelMachine, which chooses one."
            )
            return


def _at_default(model: Model) -> Iterator[tuple[str, Pipeline]]:
    """Each such feature's name, and the steps before it."""
    if isinstance(model, Reduction):
        for base in model.bases:
            yield from _at_default(base)
    if isinstance(model, Pipeline):
        for place, step in enumerate(model.transforms):
            if isinstance(step, RBF | Nystroem | RandomFourier) and np.all(
                np.asarray(step.bandwidth) == 1
            ):
                yield type(step).__name__, model.replace(transforms=model.transforms[:place])


def _distances(before: Pipeline, data: Dataset) -> np.ma.MaskedArray:
    """From a few rows to many, with equal rows masked."""
    data = jax.device_get(data)
    live = np.arange(len(data.y)) if data.weight is None else np.flatnonzero(data.weight)
    live = live[:: -(-len(live) // _ROWS)]
    if before.transforms:
        repeated = np.resize(live, padded_size(len(live), data.X.shape[1]))
        rows = np.asarray(_features(before, data.take(repeated)), float)[: len(live)]
    else:
        rows = np.asarray(data.X.values[live], float)
    rows -= rows[:1]
    squares = np.sum(rows**2, axis=1)
    probes = slice(None, None, -(-len(rows) // _PROBES))
    sizes = squares[probes, None] + squares[None]
    gaps = sizes - 2 * rows[probes] @ rows.T
    return np.ma.sqrt(np.ma.masked_where(gaps <= 1e-12 * sizes, gaps))


@compiled
def _features(before: Pipeline, data: Dataset) -> Array:
    return before.features(before.learn(data, jax.random.key(0))[0], data).X.values
