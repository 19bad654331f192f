"""Refusing work that is too large, from its shapes alone: before it is compiled or allocated.

In a refusal, `work` is a clause with `{}` where the shape goes, and `remedy` is the alternative.
"""

import math
import numbers
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike

from jaxsl.runtime.contexts import byte_limit
from jaxsl.runtime.placement import accelerator_budget
from jaxsl.runtime.shards import count_shards
from jaxsl.runtime.tracing import is_open, tracers_in

# The default limit, in bytes, unless an accelerator's budget is more.
_LEAST_DEFAULT = 4e9
# Finding a basis and factorising in it holds about this many square matrices at once.
_FACTORISATION_COPIES = 12
# Work below this share of the limit is not followed into a vmap, which would slow its tracing.
_WORTH_WATCHING = 2**-16


class TooLargeError(ValueError):
    """Work that would pass the memory limit."""


def memory_limit(n_bytes: float) -> AbstractContextManager[None]:
    """Within a `with` block, let one piece of work take up to `n_bytes` on a device.

    The default is 4e9, or a quarter of an accelerator's memory if that is more. Larger work is
    refused with a `ValueError`, from its shapes alone, before it is compiled or allocated.

    Args:
        n_bytes: the limit, as a positive Python number. `math.inf` refuses nothing.

    Returns:
        A context manager, which restores the earlier limit when it ends.

    Examples:
        >>> import numpy as np
        >>> import jaxsl as sl
        >>> ridge_on_rbf = sl.Pipeline([sl.features.RBF()], sl.LinearRegression(l2=0.1))
        >>> with sl.scale.memory_limit(1e6):
        ...     sl.fit(ridge_on_rbf, np.zeros((1000, 2)), np.zeros(1000))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        jaxsl.runtime.limits.TooLargeError: RBF would make 1,000 x 1,000 features. That takes ...
    """
    if isinstance(n_bytes, bool) or not isinstance(n_bytes, numbers.Real):
        raise TypeError(f"n_bytes must be a plain number of bytes, such as 16e9, not {n_bytes!r}.")
    if not float(n_bytes) > 0:
        raise ValueError(f"n_bytes must be positive, not {n_bytes}.")
    return byte_limit(float(n_bytes))


def current_limit() -> float:
    return byte_limit.value or max(_LEAST_DEFAULT, accelerator_budget())


def check_memory(
    work: str,
    shape: Sequence[int],
    dtype: DTypeLike,
    remedy: str,
    *,
    copies: int = 1,
    varies_with: Any = (),
) -> None:
    """Refuse `copies` arrays of `shape`, for each entry of any `vmap` over `varies_with`."""
    if not is_open(*shape):
        _Demand(work, shape, remedy, copies * _n_bytes(shape, dtype)).check((), varies_with)


def check_matrix_memory(
    work: str, side: int, dtype: DTypeLike, remedy: str, *, varies_with: Any = ()
) -> None:
    """`check_memory` for a square matrix that is to be factorised."""
    copies = _FACTORISATION_COPIES
    check_memory(work, (side, side), dtype, remedy, copies=copies, varies_with=varies_with)


def largest_factorised(dtype: DTypeLike) -> int:
    """The side of the largest matrix that `check_matrix_memory` passes."""
    return math.isqrt(int(min(current_limit(), 2**62)) // _n_bytes((_FACTORISATION_COPIES,), dtype))


def check_row_memory(
    work: str, shape: Sequence[int], X: Any, remedy: str, *, copies: int = 1, varies_with: Any = ()
) -> None:
    """`check_memory` for an array that has X's precision and rows, and is spread as they are.

    One that is no larger than X passes whatever the limit, since the user could hold X.
    """
    if is_open(*shape):
        return
    given = jax.tree.leaves(X)
    dtype = next(array.dtype for array in given if jnp.issubdtype(array.dtype, jnp.floating))
    needed, held = (
        copies * n_bytes // count_shards(given)
        for n_bytes in (_n_bytes(shape, dtype), total_bytes(given))
    )
    _Demand(work, shape, remedy, needed, held).check(given[0], varies_with)


def check_batch_memory(n_entries: int, entry_bytes: int) -> None:
    """Refuse to keep the results of a batch, where chunks bound only the work on them."""
    remedy = "keep less of each fit, such as its score, or fit fewer at a time"
    check_memory("The results would be {} bytes", (n_entries, entry_bytes), np.uint8, remedy)


def total_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class _Demand(NamedTuple):
    """`needed` bytes for each of `n_entries`, which may pass the limit by staying within `held`."""

    work: str
    shape: Sequence[int]
    remedy: str
    needed: int
    held: int = 0
    n_entries: int = 1

    def check(self, given: Any, others: Any) -> None:
        if self.needed * self.n_entries > max(current_limit(), self.held):
            raise TooLargeError(self._refusal())
        traced = [tracers_in(tree) for tree in (given, others)]
        if any(traced) and self.needed * self.n_entries > _WORTH_WATCHING * current_limit():
            self._watch(*lax.stop_gradient(traced))

    def _watch(self, given: Any, others: Any) -> None:
        """Leave a mark that checks again under `vmap`, and compiles to nothing."""
        mark = custom_vmap(lambda given, others: ())

        @mark.def_vmap
        def _(size: int, is_mapped: list[Any], given: Any, others: Any) -> tuple[Any, Any]:
            if any(jax.tree.leaves(is_mapped)):
                held = self.held * size if any(is_mapped[0]) else self.held
                self._replace(held=held, n_entries=self.n_entries * size).check(given, others)
            return (), ()

        mark(given, others)

    def _refusal(self) -> str:
        from tqdm import tqdm  # Slow to import.

        work = self.work.format(" x ".join(f"{side:,}" for side in self.shape))
        remedy = self.remedy
        if self.n_entries > 1:
            work += f" for each of a batch of {self.n_entries:,}"
            remedy += (
                "; or shrink the batch, which is a wrapper's members or a vmap (selection.fit_many "
                "runs one in chunks)"
            )
        needed, limit = (
            tqdm.format_sizeof(min(n_bytes, 1e300), "B")
            for n_bytes in (self.needed * self.n_entries, current_limit())
        )
        return (
            f"{work}. That takes about {needed} of memory, and the limit is {limit}; {remedy}. "
            "To raise the limit, work inside `with jaxsl.scale.memory_limit(n_bytes):`."
        )


def _n_bytes(shape: Sequence[int], dtype: DTypeLike) -> int:
    # In Python's own integers, which cannot overflow.
    return math.prod(map(int, shape)) * np.dtype(dtype).itemsize
