"""Checking rows that are spread over devices, some of which may be other processes'.

Every process takes the same path and raises the same error, so none is left waiting for another.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxsl.core.model import Model, Task
from jaxsl.inputs.arrays import is_sharded
from jaxsl.runtime.tracing import is_traced

Prepare = TypeVar("Prepare", bound=Callable[..., Any])

# The arrays that `shard` has added rows to, by their ids.
PADDED: WeakValueDictionary[int, Array] = WeakValueDictionary()


def across_devices(prepare: Prepare) -> Prepare:
    """Make `prepare` leave y, the weights and the offset spread as X is."""

    @functools.wraps(prepare)
    def prepare_sharded(
        model: Model,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        offset: Any = None,
        classes: Any = None,
        **options: Any,
    ) -> Any:
        _refuse_explicit_axes(X)
        rows = y, sample_weight, offset
        if not is_sharded(X):
            return prepare(model, X, *rows, classes, **options)
        if sample_weight is None and any(id(array) in PADDED for array in (X, y)):
            raise ValueError(
                "shard has padded these rows, so pass the weights that it gave as sample_weight=."
            )
        prepared = _prepare_in_place(prepare, model, X, rows, classes, options)
        if prepared is None:
            prepared = prepare(model, X, *map(on_host, rows), classes, **options)
        data = prepared.data
        names = ("y", "y_remainder", "weight", "offset")
        spread = {name: _sharded_like(X, getattr(data, name)) for name in names}
        return prepared._replace(data=data.replace(**spread))

    return prepare_sharded  # type: ignore[return-value]


def on_host(array: Any) -> Any:
    """A spread array, whole and in NumPy; anything else as it is. Every process must ask."""
    if not is_sharded(array):
        return array
    if array.is_fully_addressable:
        return np.asarray(array)
    with jax.ensure_compile_time_eval():
        return _gathered(array, tiled=True)


def from_each_process(values: np.ndarray) -> list[np.ndarray]:
    """Every process's vector, in their order. They share a dtype, and may differ in length."""
    # As bytes, which JAX does not narrow.
    raw = np.ascontiguousarray(values).view(np.uint8)
    lengths = _gathered(np.int32(len(raw)))
    table = _gathered(np.pad(raw, (0, lengths.max() + 1 - len(raw))))
    return [row[:n].copy().view(values.dtype) for row, n in zip(table, lengths, strict=True)]


def _gathered(array: Any, tiled: bool = False) -> np.ndarray:
    from jax.experimental import multihost_utils  # Slow to import.

    return multihost_utils.process_allgather(array, tiled=tiled)


def _prepare_in_place(
    prepare: Callable[..., Any], model: Any, X: Array, rows: Any, classes: Any, options: Any
) -> Any:
    """Check other processes' rows where they are, by tracing the checks.

    None leaves it to the host, which can say what is wrong but must gather y and the weights.
    """
    if X.is_fully_addressable or not isinstance(model, Model) or is_traced((model, rows, classes)):
        return None
    y, weight, _ = rows
    if not all(is_sharded(a) and a.shape == X.shape[:1] for a in (y, weight)):
        return None
    if classes is None and model.task is not Task.REGRESSION:
        classes = _live_labels(y, weight)
    if classes is not None and not _are_plain(classes := np.asarray(classes)):
        return None
    prepared = _traced(prepare, tuple(options.items()), model, X, rows, classes)
    columns = prepared.data.X.replace(values=X.astype(prepared.data.X.origin.dtype))
    is_valid = prepared.data.valid
    return prepared._replace(data=prepared.data.replace(X=columns)) if is_valid else None


@functools.partial(jax.jit, static_argnums=(0, 1))
def _traced(prepare: Any, options: Any, model: Model, X: Array, rows: Any, classes: Any) -> Any:
    """All but the values of X, which to return would be to copy."""
    prepared = prepare(model, X, *rows, classes, **dict(options))
    return prepared._replace(data=prepared.data.replace(X=prepared.data.X.replace(values=None)))


def _live_labels(y: Array, weight: Array) -> np.ndarray:
    weight = jax.device_put(weight, y.sharding)
    pieces = zip(y.addressable_shards, weight.addressable_shards, strict=True)
    own = np.concatenate([np.asarray(a.data)[np.asarray(w.data) > 0] for a, w in pieces])
    return np.unique(np.concatenate(from_each_process(np.unique(own))))


def _are_plain(classes: np.ndarray) -> bool:
    """Whether these are two or more different whole numbers, which need none of the host's care."""
    if classes.ndim != 1 or classes.dtype.kind not in "biuf":
        return False
    is_small = np.all(np.abs(classes.astype(float)) < 2**24)
    return bool(
        is_small and not (classes % 1).any() and 2 <= len(np.unique(classes)) == len(classes)
    )


def _sharded_like(X: Array, array: Any) -> Any:
    if not isinstance(array, np.ndarray) or not isinstance(X.sharding, NamedSharding):
        return array
    sharding = NamedSharding(X.sharding.mesh, PartitionSpec(X.sharding.spec[0]))
    with jax.ensure_compile_time_eval():
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def _refuse_explicit_axes(X: Any) -> None:
    if isinstance(X, Array) and any(jax.typeof(X).sharding.spec):
        raise TypeError(
            "X is spread over a mesh with Explicit axes, and jaxsl needs Auto ones. Spread it with "
            "scale.shard, or make the mesh with axis_types=(jax.sharding.AxisType.Auto,)."
        )
