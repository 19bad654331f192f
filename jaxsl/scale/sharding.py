"""Spreading rows over the devices, those of other processes too."""

import json
import warnings
from typing import Any, NamedTuple

import jax
import narwhals as nw
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsl.core.pytree import NON_NEGATIVE
from jaxsl.inputs.arrays import as_array, as_numbers, is_sparse, rounded, working_dtype
from jaxsl.inputs.labels import plain_labels
from jaxsl.inputs.sharded import PADDED, from_each_process
from jaxsl.inputs.training import within
from jaxsl.runtime.tracing import is_traced

Rows = dict[str, np.ndarray]

# A column whose distance from zero is this many times its spread loses two digits to rounding.
_FAR_OFF_CENTRE = 100
_JUDGED_ROWS = 4096


class _Report(NamedTuple):
    """What one process tells the others: its share of the rows and their layout, or its error."""

    n_rows: int = 0
    rows_per_device: int = 0
    layout: str = ""
    error: str = ""


def shard(X: Any, y: Any, *more_rows: Any, sample_weight: Any = None) -> tuple[Array, ...]:
    """Spread rows over all the devices, so that `fit` works on them together.

    Every device gets as many rows, so copies of one row pad them, with a weight of zero. Pass the
    weights on to `fit` and to inference. Under `jax.distributed`, every process calls this with
    its own rows, of any number, and the arrays hold them all. Call it outside `jit` and `vmap`.

    Args:
        X: a dense (n, d) array of numbers or booleans. A JAX array cannot hold the names of
            columns, so a data frame is refused.
        y: numbers or booleans, with an entry for each row. A JAX array cannot hold text.
        *more_rows: other arrays with an entry for each row, such as an offset or groups.
        sample_weight: (n,) repeat counts. None is 1 for every row.

    Returns:
        The tuple `(X, y, sample_weight, *more_rows)` of JAX arrays, each sharded along its rows,
            whose number is a multiple of the number of devices.

    Examples:
        >>> import jaxsl as sl
        >>> X, y, weight = sl.scale.shard([[0], [1], [2]], [1, 3, 5])
        >>> result = sl.fit(sl.LinearRegression(), X, y, sample_weight=weight)
        >>> print(f"{result.params.intercept:.3f} + {result.params.coef[0]:.3f} x")
        1.000 + 2.000 x
    """
    rows, reports = _read_together(X, y, sample_weight, more_rows)
    if not sum(report.n_rows for report in reports):
        raise ValueError("X has no rows.")
    size = max(report.rows_per_device for report in reports)
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows"))
    spread = tuple(
        _spread(array, size, sharding, is_weight=name == "sample_weight")
        for name, array in rows.items()
    )
    if len(spread[0]) > sum(report.n_rows for report in reports):
        PADDED.update((id(array), array) for array in spread)
    return spread


def _read_together(*given: Any) -> tuple[Rows, list[_Report]]:
    """Read this process's rows, and raise on every process if any one of them fails."""
    try:
        rows = _read(*given)
    except Exception as error:
        _exchange(_Report(error=f"{type(error).__name__}: {error}"))
        raise
    n_rows = len(rows["X"])
    layout = ", ".join(f"{name} {a.dtype}{list(a.shape[1:])}" for name, a in rows.items())
    reports = _exchange(_Report(n_rows, -(-n_rows // jax.local_device_count()), layout))
    for process, report in enumerate(reports):
        if report.error:
            raise ValueError(f"shard failed on process {process}, with {report.error}")
    for process, report in enumerate(reports):
        if report.layout != reports[0].layout:
            raise ValueError(
                "Every process must give rows of the same shapes and dtypes, but process 0 has "
                f"{reports[0].layout}; and process {process} has {report.layout}."
            )
    return rows, reports


def _exchange(report: _Report) -> list[_Report]:
    if jax.process_count() == 1:
        return [report]
    messages = from_each_process(np.frombuffer(json.dumps(report).encode(), np.uint8))
    return [_Report(*json.loads(message.tobytes())) for message in messages]


def _read(X: Any, y: Any, sample_weight: Any, more_rows: tuple[Any, ...]) -> Rows:
    if nw.dependencies.is_into_dataframe(X):
        raise TypeError(
            "X is a data frame, and a sharded array cannot keep its column names; pass "
            "X.to_numpy(), and give predict the columns in the same order."
        )
    if is_sparse(X):
        raise TypeError("shard needs dense input, and X is sparse; fit it on one device.")
    if is_traced((X, y, sample_weight, more_rows)):
        raise TypeError(
            "shard runs on the host; call it outside jit and vmap, and pass its arrays."
        )
    X = np.asarray(as_numbers("X", X))
    if not X.ndim:
        raise ValueError("X must have one entry for each row, but it is a single number.")
    dtype = working_dtype(X)
    given = {"y": y, "sample_weight": np.ones(len(X)) if sample_weight is None else sample_weight}
    given |= {f"more_rows[{index}]": array for index, array in enumerate(more_rows)}
    rows = {"X": X} | {name: _numbers(name, value, len(X)) for name, value in given.items()}
    weight = _weights(rows["sample_weight"], dtype)
    for name, array in rows.items():
        if name == "sample_weight":
            rows[name] = weight
        elif name != "X" and array.dtype.kind in "biu":
            rows[name] = _whole_numbers(name, array)
        else:
            rows[name] = _floats(name, array, weight > 0)
    return rows


def _numbers(name: str, value: Any, n_rows: int) -> np.ndarray:
    array = np.asarray(as_array(name, value))
    if array.shape[:1] != (n_rows,):
        raise ValueError(f"X has {n_rows} rows, but {name} has shape {array.shape}.")
    if array.ndim == 1 and array.dtype.kind in "OUST" and _is_text(name, array):
        raise TypeError(
            f"{name} holds text, which a JAX array cannot. Number it first, as with `classes, y = "
            "np.unique(y, return_inverse=True)`, and after fitting use "
            "result.replace(classes=classes)."
        )
    return np.asarray(as_numbers(name, array))


def _is_text(name: str, vector: np.ndarray) -> bool:
    return plain_labels(name, vector)[0].dtype.kind in "US"


def _weights(given: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if given.ndim != 1:
        raise ValueError(f"sample_weight must have shape ({len(given)},), not {given.shape}.")
    if not len(given):
        return given.astype(dtype)
    return np.asarray(
        within(NON_NEGATIVE, "sample_weight", given, dtype, np.ones(len(given), bool))
    )


def _whole_numbers(name: str, array: np.ndarray) -> np.ndarray:
    held = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if (wrapped := held != array).any():
        raise ValueError(
            f"{name} holds {array[wrapped][0]}, which is too large for {held.dtype}. Number labels "
            "or groups from zero, convert a response to floats, or enable x64."
        )
    return held


def _floats(name: str, array: np.ndarray, live: np.ndarray) -> np.ndarray:
    held = np.asarray(rounded(array, working_dtype(array)))
    if held.dtype != array.dtype and live.any():
        judged = np.flatnonzero(live)[:: -(-live.sum() // _JUDGED_ROWS)]
        _warn_of_lost_digits(name, *(a[judged].reshape(len(judged), -1) for a in (array, held)))
    return held


def _warn_of_lost_digits(name: str, given: np.ndarray, held: np.ndarray) -> None:
    """`fit` would take an origin off such a column before rounding, but a plain array has none."""
    # Compared as floats, large integers would seem to have been kept.
    exact = given.astype(np.longdouble)
    for column in np.flatnonzero(((exact != held) & np.isfinite(exact)).any(axis=0)):
        values = np.unique(exact[:, column][np.isfinite(exact[:, column])])
        origin = np.clip(0, values[0], values[-1])
        if len(values) > 1 and abs(origin) > _FAR_OFF_CENTRE * np.median(np.abs(values - origin)):
            place = f"{name}'s column {column}" if given.shape[1] > 1 else name
            warnings.warn(
                f"{place} lies near {origin:.6g} and varies little, so {held.dtype} loses the "
                "digits in which its rows differ. Subtract one origin from it, here and in the "
                "rows to predict, or enable x64.",
                stacklevel=6,
            )
            return


def _spread(array: np.ndarray, size: int, sharding: NamedSharding, is_weight: bool) -> Array:
    """Give each of this process's devices `size` rows. Copies of a row cannot invent a class."""
    has_filler = len(array) and not is_weight
    filler = array[-1:] if has_filler else np.zeros((1, *array.shape[1:]), array.dtype)

    def piece(position: int) -> np.ndarray:
        own = array[position * size : (position + 1) * size]
        return np.concatenate([own, filler.repeat(size - len(own), axis=0)])

    pieces = [jax.device_put(piece(i), device) for i, device in enumerate(jax.local_devices())]
    shape = (size * jax.device_count(), *array.shape[1:])
    return jax.make_array_from_single_device_arrays(shape, sharding, pieces)
