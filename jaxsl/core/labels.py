"""The user's class labels, in a form that can cross `jit`."""

from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jaxsl.core.pytree import Pytree, static


class Labels(Pytree):
    """Sorted labels: an array where JAX holds them exactly, and structure otherwise."""

    numbers: Array | None
    others: tuple[Any, ...] = static(default=())
    others_dtype: str = static(default="")

    @classmethod
    def from_host(cls, classes: np.ndarray) -> Self:
        if classes.dtype.kind in "biuf":
            with np.errstate(over="ignore"):
                held = classes.astype(jax.dtypes.canonicalize_dtype(classes.dtype))
            if np.array_equal(held, classes):
                with jax.ensure_compile_time_eval():
                    return cls(jax.device_put(held))
        return cls(None, tuple(classes.tolist()), classes.dtype.str)

    def anonymous(self) -> "Labels":
        """With positions in place of any labels that are structure."""
        return self if self.numbers is not None else Labels(None, (*range(self.count),), "int32")

    @property
    def values(self) -> Array | np.ndarray:
        return np.array(self.others, self.others_dtype) if self.numbers is None else self.numbers

    @property
    def count(self) -> int:
        return len(self.others) if self.numbers is None else self.numbers.shape[-1]
