"""Scoring a linear fit a block of rows at a time, so that a batch never holds all its scores."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.dataset import Columns, heaviest_row
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model
from jaxsl.metrics.base import Metric
from jaxsl.metrics.labels import accuracy, error_rate
from jaxsl.metrics.probabilities import brier_score, log_loss
from jaxsl.metrics.regression import mean_absolute_error, mean_squared_error
from jaxsl.models.linear import Linear
from jaxsl.runtime.precision import where
from jaxsl.runtime.shards import count_shards
from jaxsl.runtime.tiles import Block, sum_blocks, tile_size
from jaxsl.selection.measures import Metrics
from jaxsl.selection.shared_data import SharedData

# The metrics that are a weighted mean over the rows.
_MEANS = accuracy, error_rate, log_loss, brier_score, mean_squared_error, mean_absolute_error
# The scores of a hundred fits on so many rows stay in a CPU's cache.
_BLOCK_ROWS = 4096
# Fewer blocks would not repay the compiling of a loop.
_LEAST_BLOCKS = 8


def measure_sides(
    shared: SharedData, metric: Metric | Metrics, model: Model, result: Fit, sides: list[Array]
) -> list[Any]:
    """The metric under each vector of weights."""
    data, n_rows = shared.data, shared.n_rows
    size = tile_size(n_rows, 1, _BLOCK_ROWS)
    each = metric.each.values() if isinstance(metric, Metrics) else [metric]
    are_means = all(any(own.formula is mean.formula for mean in _MEANS) for own in each)
    is_plain = isinstance(model, Linear) and type(data.X) is Columns and count_shards(data.X) == 1
    if not (are_means and is_plain and n_rows >= _LEAST_BLOCKS * size):
        scores = shared.scores(result)
        return [shared.measure(metric, model, scores, side) for side in sides]

    weights = [shared.weighted(side).normalised_weights for side in sides]
    is_live, stand_in = data.row_weights > 0, heaviest_row(data.row_weights)

    def visit(block: Block) -> list[Any]:
        # A deleted row may hold anything.
        rows = data.take(where(block.of(is_live), block.positions, stand_in))
        part = shared.replace(data=rows.replace(weight=None))
        scores = part.scores(result)

        def share(weight: Array) -> Any:
            weight = block.of(weight) * block.is_new
            is_empty = jnp.all(weight == 0)
            means = part.measure(metric, model, scores, weight + is_empty)
            return jax.tree.map(lambda mean: where(is_empty, 0, mean) * weight.sum(), means)

        return list(map(share, weights))

    return sum_blocks(visit, n_rows, size)
