"""Host arrays that reach a CPU device, and gain padding rows, without being copied."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

# The CPU backend adopts a buffer with this alignment, and copies any other, slowly.
_ALIGNMENT = 64


class _Buffer(np.ndarray):
    used_shape: tuple[int, ...]


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """With room for an eighth more, which takes no memory until it is written to."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = _Buffer(size + size // 8 + _ALIGNMENT, np.uint8)
    buffer.used_shape = tuple(shape)
    return _in_buffer(buffer, shape, dtype)


def lengthened(array: np.ndarray, axis: int, length: int, fill: float | None) -> np.ndarray:
    """Without a `fill`, the last entry is repeated."""
    shape = (*array.shape[:axis], length, *array.shape[axis + 1 :])
    before, end = (slice(None),) * axis, array.shape[axis]
    is_whole = isinstance(array.base, _Buffer) and array.base.used_shape == array.shape
    if is_whole and axis == 0 and 8 * length <= 9 * end:
        longer = _in_buffer(array.base, shape, array.dtype)
    else:
        longer = aligned_empty(shape, array.dtype)
        longer[(*before, slice(end))] = array
    longer[(*before, slice(end, None))] = array.take([-1], axis) if fill is None else fill
    return longer


def _in_buffer(buffer: Any, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % _ALIGNMENT)
