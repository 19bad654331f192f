"""Ways to split rows. A split is a pair of weight vectors, so no fold copies the data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.padding import on_device
from jaxsl.core.pytree import Pytree, require_count
from jaxsl.inputs.arrays import as_numbers, rounded
from jaxsl.inputs.labels import group_numbers
from jaxsl.runtime.compiling import compiled, compiled_with
from jaxsl.runtime.limits import check_memory
from jaxsl.runtime.tracing import is_traced


class Splits(Pytree):
    """Weights for training and for testing: (splits, rows) each."""

    train: Array
    test: Array

    def __len__(self) -> int:
        return len(self.train)


def kfold(n: int, k: int, *, key: Array | None = None) -> Splits:
    """Hold out each of k folds of n rows. They are contiguous, unless `key` shuffles them."""
    _require_folds(k, n, "rows")
    sizes = n // k + (np.arange(k) < n % k)
    folds = np.repeat(np.arange(k), sizes)
    return _held_out(folds if key is None else _shuffled(key, folds), k)


def stratified_kfold(y: Any, k: int, *, key: Array | None = None) -> Splits:
    """k folds that each have their share of every class, to within one row."""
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
    """k folds of whole groups, as even as putting the largest first in the emptiest makes them.

    `key` shuffles groups of the same size.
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

    The `gap` rows before each block are left out of both.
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
    """b resamples of n rows: train on the counts, and test on the rows that were not drawn."""
    require_count("n", n, least=1)
    require_count("b", b, least=1)
    _check_memory(b, n)
    return _resampled(key, n, b)


def resample_counts(key: Array, n: int) -> Array:
    return jnp.zeros(n).at[jax.random.randint(key, (n,), 0, n, jnp.int32)].add(1)


def read_splits(splits: Any, n_rows: int, dtype: np.dtype) -> Splits:
    if not isinstance(splits, Splits):
        raise TypeError(
            f"splits must be a Splits, such as kfold(n, 5), not {type(splits).__name__}."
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
