"""Ways to split rows. A split is a pair of weight vectors, so no fold copies the data."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Dataset
from jaxsl.core.labels import Labels
from jaxsl.core.pytree import Axis, Pytree, along, require_count
from jaxsl.inputs.arrays import as_numbers, is_sharded, rounded
from jaxsl.inputs.labels import group_numbers
from jaxsl.inputs.sharded import on_host
from jaxsl.runtime.compiling import compiled, compiled_with
from jaxsl.runtime.limits import check_memory
from jaxsl.runtime.placement import on_device
from jaxsl.runtime.tracing import is_traced

# A class with fewer test rows than this, or a smaller share of them, is rare.
_RARE_ROWS = 5
_RARE_SHARE = 0.05


class Splits(Pytree):
    """Ways to split the rows, as weights for training and for testing.

    A weight of zero leaves a row out, so every split shares one X and none copies it. `kfold` and
    its like make the usual ones. `len(splits)` is their number.

    Args:
        train: `(splits, rows)`, the weight of each row in each fit.
        test: `(splits, rows)`, the weight of each row in each score.

    Examples:
        One split, which holds out the last row:

        >>> import jaxsl as sl, numpy as np
        >>> held_out = np.array([[0.0, 0.0, 0.0, 1.0]])
        >>> len(sl.selection.Splits(train=1 - held_out, test=held_out))
        1
    """

    train: Array = along(None, Axis.ROWS, fill=0)
    test: Array = along(None, Axis.ROWS, fill=0)

    def __len__(self) -> int:
        return len(self.train)


def kfold(n: int, k: int, *, key: Array | None = None) -> Splits:
    """Hold out each of k folds of n rows, whose sizes differ by at most one.

    Args:
        n: The number of rows.
        k: The number of folds, from 2 to `n`.
        key: A random key to shuffle the rows with. With None, the folds are contiguous.

    Returns:
        `Splits` whose `train` and `test` are `(k, n)` weights of 0 and 1.

    Examples:
        >>> import jaxsl as sl
        >>> print(sl.selection.kfold(5, 2).test)
        [[1. 1. 1. 0. 0.]
         [0. 0. 0. 1. 1.]]
    """
    _require_folds(k, n, "rows")
    sizes = n // k + (np.arange(k) < n % k)
    folds = np.repeat(np.arange(k), sizes)
    return _held_out(folds if key is None else _shuffled(key, folds), k)


def stratified_kfold(y: Any, k: int, *, key: Array | None = None) -> Splits:
    """Hold out each of k folds that have their share of every class, to within one row.

    Args:
        y: `(n,)` labels, which cannot be traced.
        k: The number of folds, from 2 to `n`.
        key: A random key to shuffle each class with. With None, a class's rows go to the folds in
            order.

    Returns:
        `Splits` whose `train` and `test` are `(k, n)` weights of 0 and 1.

    Examples:
        >>> import jaxsl as sl
        >>> print(sl.selection.stratified_kfold(["a", "a", "a", "a", "b", "b"], 2).test)
        [[1. 1. 0. 0. 1. 0.]
         [0. 0. 1. 1. 0. 1.]]
    """
    classes = _concrete_numbers("y", y)
    _require_folds(k, len(classes), "rows")
    # Dealing the sorted rows out in turn balances the classes and the sizes at once.
    dealt = np.arange(len(classes)) % k
    if key is None:
        folds = np.empty_like(dealt)
        folds[np.argsort(classes, kind="stable")] = dealt[np.lexsort([dealt, np.sort(classes)])]
        return _held_out(folds, k)
    return _held_out(_dealt_at_random(key, classes, dealt), k)


def group_kfold(groups: Any, k: int, *, key: Array | None = None) -> Splits:
    """Hold out each of k folds of whole groups, so that no group is on both sides of a split.

    The largest group is placed first, and each goes to the fold with the fewest rows so far.

    Args:
        groups: `(n,)` labels, which cannot be traced.
        k: The number of folds, from 2 to the number of groups.
        key: A random key, which shuffles groups of the same size.

    Returns:
        `Splits` whose `train` and `test` are `(k, n)` weights of 0 and 1.

    Examples:
        >>> import jaxsl as sl
        >>> print(sl.selection.group_kfold(["a", "b", "a", "c", "a", "b"], 2).test)
        [[1. 0. 1. 0. 1. 0.]
         [0. 1. 0. 1. 0. 1.]]
    """
    members = _concrete_numbers("groups", groups)
    sizes = np.bincount(members)
    _require_folds(k, len(sizes), "groups")
    order = np.arange(len(sizes))
    if key is not None:
        order = np.asarray(_shuffled(key, order))
    folds = np.empty_like(sizes)
    loads = np.zeros(k)
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        folds[group] = loads.argmin()
        loads[folds[group]] += sizes[group]
    return _held_out(folds[members], k)


def forward(n: int, k: int, *, gap: int = 0) -> Splits:
    """For rows in time order: test on each of the last k of k + 1 blocks, and train on the past.

    A test block has `n // (k + 1)` rows, and any rows left over go to the first block.

    Args:
        n: The number of rows.
        k: The number of splits.
        gap: How many rows before each test block are left out of both training and testing.

    Returns:
        `Splits` whose `train` and `test` are `(k, n)` weights of 0 and 1.

    Examples:
        >>> import jaxsl as sl
        >>> splits = sl.selection.forward(6, 2, gap=1)
        >>> print(splits.train)
        [[1. 0. 0. 0. 0. 0.]
         [1. 1. 1. 0. 0. 0.]]
        >>> print(splits.test)
        [[0. 0. 1. 1. 0. 0.]
         [0. 0. 0. 0. 1. 1.]]
    """
    require_count("k", k, least=1)
    require_count("gap", gap, least=0)
    _check_memory(k, n)
    size = n // (k + 1)
    rows = np.arange(n)[None]
    starts = n - size * np.arange(k, 0, -1)[:, None]
    if size < 1 or starts[0, 0] <= gap:
        raise ValueError(
            f"{n} rows are too few for {k} blocks after a first one and a gap of {gap}."
        )
    test = (rows >= starts) & (rows < starts + size)
    return _from_masks(rows < starts - gap, test)


def bootstrap(n: int, b: int, *, key: Array) -> Splits:
    """Resample the rows with replacement: train on the counts, and test on the rows not drawn.

    Args:
        n: The number of rows, and of draws in a resample.
        b: The number of resamples.
        key: A random key.

    Returns:
        `Splits` of shape `(b, n)`. `train` is how often each row was drawn, and `test` is 1 where
            that is zero.

    Examples:
        >>> import jax, jaxsl as sl
        >>> splits = sl.selection.bootstrap(5, 3, key=jax.random.key(0))
        >>> splits.train.sum(axis=1).tolist()
        [5.0, 5.0, 5.0]
        >>> bool((splits.test == (splits.train == 0)).all())
        True
    """
    require_count("n", n, least=1)
    require_count("b", b, least=1)
    _check_memory(b, n)
    return _resampled(key, n, b)


def resample_counts(key: Array, n: int) -> Array:
    return jnp.zeros(n).at[jax.random.randint(key, (n,), 0, n, jnp.int32)].add(1)


def read_splits(splits: Any, data: Dataset) -> Splits:
    n_rows, dtype = len(data.y), data.X.dtype
    if isinstance(splits, int | np.integer):
        splits = _of_live_rows(int(splits), data)
    elif hasattr(splits, "split") and not isinstance(splits, str):
        if is_traced(data.y):
            raise TypeError(
                "A splitter cannot read a traced y; pass a number of folds, or a Splits."
            )
        splits = _from_indices(
            splits.split(np.empty((n_rows, 0)), np.asarray(on_host(data.y))), n_rows
        )
    elif isinstance(splits, list | tuple | Iterator):
        splits = _from_indices(splits, n_rows)
    if not isinstance(splits, Splits):
        raise TypeError(
            "splits must be a number of folds, a Splits such as kfold(n, 5), or a scikit-learn "
            f"splitter, not {type(splits).__name__}."
        )
    train, test = (
        as_numbers(f"splits.{name}", getattr(splits, name)) for name in ("train", "test")
    )
    if train.shape != test.shape or train.shape[1:] != (n_rows,) or not len(train):
        raise ValueError(
            f"splits.train and splits.test must both be (splits, {n_rows}) for this X, but they "
            f"are {train.shape} and {test.shape}."
        )
    return Splits(rounded(train, dtype), rounded(test, dtype))  # type: ignore[arg-type]


def require_tested_classes(splits: Splits, data: Dataset, labels: Labels | None) -> None:
    """Refuse a split that never trains on a class that is a real part of its test rows."""
    rows = data.y, data.weight, splits, labels
    if labels is None or data.y.ndim > 1 or is_traced(rows) or is_sharded(data.y):
        return
    y = np.asarray(data.y)
    is_live = (y >= 0) & (True if data.weight is None else np.asarray(data.weight) > 0)
    for split, sides in enumerate(zip(*jax.device_get((splits.train, splits.test)), strict=True)):
        trained, tested = (
            np.bincount(y[is_live & (side > 0)], minlength=labels.count) for side in sides
        )
        is_lacking = (trained == 0) & (tested >= max(_RARE_ROWS, _RARE_SHARE * tested.sum()))
        if is_lacking.any():
            label = np.asarray(labels.values).tolist()[is_lacking.argmax()]
            raise ValueError(
                f"Split {split} tests {tested[is_lacking.argmax()]:,} rows of the class {label!r}, "
                "and trains on none. If the rows are sorted by class, use stratified_kfold(y, k), "
                "or shuffle them with key=."
            )


def _of_live_rows(k: int, data: Dataset) -> Splits:
    """scikit-learn's unshuffled folds of the rows that count, stratified if y holds classes."""
    _require_folds(k, len(data.y), "rows")
    backend: Any = jnp if is_traced((data.y, data.weight)) else np
    y, weight = on_host(data.y), on_host(data.weight)
    is_live = np.ones(len(y), bool) if weight is None else backend.asarray(weight) > 0
    is_stratified = data.n_classes is not None and y.ndim == 1
    kinds = backend.asarray(y) if is_stratified else np.zeros(len(y), np.int32)
    n_kinds = (data.n_classes or 1) if is_stratified else 1
    # Classes stand in the order in which they first occur, and deleted rows last.
    firsts = ((kinds[None] == np.arange(n_kinds)[:, None]) & is_live[None]).argmax(axis=1)
    keys = backend.where(is_live, firsts[kinds], len(y))
    order = backend.argsort(keys, stable=True)
    dealt = np.arange(len(y), dtype=np.int32) % k
    folds = backend.asarray(dealt)[backend.lexsort([dealt, keys[order]])]
    return _held_out(folds[backend.argsort(order)], k)


def _from_indices(pairs: Any, n_rows: int) -> Splits:
    """From the positions of each split's training and test rows."""
    weights: list[list[np.ndarray]] = []
    for pair in pairs:
        sides = [np.asarray(side) for side in pair] if np.iterable(pair) else []
        if len(sides) != 2 or any(
            s.ndim != 1 or s.dtype.kind not in "iu" or ((s < 0) | (s >= n_rows)).any()
            for s in sides
        ):
            raise ValueError(f"Each split must be two lists of positions among the {n_rows} rows.")
        _check_memory(len(weights) + 1, n_rows)
        weights.append([np.bincount(side, minlength=n_rows).astype(np.float32) for side in sides])
    return Splits(*np.array(weights).reshape(-1, 2, n_rows).swapaxes(0, 1))


def held_out_rows(splits: Splits) -> np.ndarray:
    """Each split's test rows, and after them as many others as make the counts equal."""
    test = np.asarray(splits.test)
    most = max(1, np.count_nonzero(test, axis=1).max())
    return np.argsort(test == 0, axis=1, kind="stable")[:, :most]


def _held_out(folds: Any, k: int) -> Splits:
    _check_memory(k, len(folds))
    test = (folds if is_traced(folds) else np.asarray(folds))[None] == np.arange(k, dtype=np.int32)[
        :, None
    ]
    return _from_masks(~test, test)


def _from_masks(train: Any, test: Any) -> Splits:
    dtype = jnp.result_type(float)
    return on_device(Splits(train.astype(dtype), test.astype(dtype)))


@compiled
def _shuffled(key: Array, values: Array) -> Array:
    return jax.random.permutation(key, values)


@compiled
def _dealt_at_random(key: Array, classes: Array, dealt: Array) -> Array:
    order = jnp.lexsort([jax.random.permutation(key, len(classes)), classes])
    return jnp.zeros_like(order).at[order].set(dealt)


@compiled_with("n", "b")
def _resampled(key: Array, n: int, b: int) -> Splits:
    counts = jax.vmap(resample_counts, (0, None))(jax.random.split(key, b), n)
    return Splits(counts, (counts == 0).astype(counts.dtype))


def _concrete_numbers(name: str, labels: Any) -> np.ndarray:
    if is_traced(labels):
        raise TypeError(
            f"{name} is traced; make the splits outside jit and vmap, and pass them in."
        )
    return group_numbers(name, labels)


def _require_folds(k: int, available: int, unit: str) -> None:
    require_count("k", k, least=2)
    require_count(f"the number of {unit}", available, least=k)


def _check_memory(n_splits: int, n_rows: int) -> None:
    remedy = "use fewer splits, or leave_one_out or bootstrap_interval, which store none"
    shape = (n_splits, n_rows)
    dtype = jnp.result_type(float)
    check_memory("The splits would hold {} weights", shape, dtype, remedy, copies=2)
