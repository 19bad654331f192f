"""Checking arguments that have a batch axis."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.model import Model, Task
from jaxsl.core.schema import Schema
from jaxsl.core.table import Table
from jaxsl.inputs.arrays import as_array
from jaxsl.inputs.frames import read_table
from jaxsl.inputs.headers import as_frame
from jaxsl.inputs.vectors import columns_in, read_labels, read_numbers, require_aligned

_BY_ROW = ("X", "y", "sample_weight", "offset")


def read_batch(
    arguments: dict[str, Any], axes: Mapping[str, Any], model: Model
) -> tuple[dict[str, Any], Schema | None]:
    """The arguments that `axes` names, batch axis first, and the encoding of a list of frames."""
    _require_aligned_entries(arguments, axes)
    given = {name: arguments[name] for name in axes}
    schema = None
    tables = given.get("X")
    if isinstance(tables, list | tuple) and tables and as_frame("X", tables[0]) is not None:
        weight = None if "sample_weight" in axes else arguments["sample_weight"]
        if model.reads_terms and not model.formula:
            raise TypeError("With a list of frames, a penalty that goes by terms needs a Formula.")
        reader = model if model.formula else None
        schema = read_table(tables[0], None, weight, reader)[1]
        given["X"] = [read_table(table, schema, weight, reader)[0] for table in tables]
    batch = {name: _batch_first(name, given[name], axes[name], model.task) for name in given}
    return batch, schema


def _require_aligned_entries(arguments: dict[str, Any], axes: Mapping[str, Any]) -> None:
    """A frame that is batched by its columns still has rows; a list has them in each entry."""
    shared = {name: arguments[name] for name in _BY_ROW if axes.get(name) != 0}
    lists = {
        name: arguments[name]
        for name in _BY_ROW
        if axes.get(name) == 0 and isinstance(arguments[name], list | tuple)
    }
    require_aligned(**shared)
    for entry in zip(*lists.values(), strict=False):
        require_aligned(**dict.fromkeys(_BY_ROW) | shared | dict(zip(lists, entry, strict=True)))


def _batch_first(name: str, value: Any, axis: int, task: Task) -> Any:
    def move(array: Any) -> Any:
        return (jnp if isinstance(array, Array) else np).moveaxis(array, axis, 0)

    if name == "init":
        return jax.tree.map(move, value)
    if isinstance(value, list) and value and isinstance(value[0], Table):
        if len(lengths := set(map(len, value))) > 1:
            raise ValueError(f"The frames must have one number of rows, not {sorted(lengths)}.")
        return jax.tree.map(lambda *columns: np.stack(columns), *value)
    if not columns_in(name, value):
        return move(as_array(name, value))
    read = read_labels if name == "y" and task is not Task.REGRESSION else read_numbers
    array = read(name, value)
    return move(array if as_frame(name, value) is None else array.reshape(len(array), -1))
