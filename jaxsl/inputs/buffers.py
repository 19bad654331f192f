"""Host arrays that reach a CPU device without being copied."""

import numpy as np
from numpy.typing import DTypeLike

# The CPU backend adopts a buffer with this alignment, and copies any other, slowly.
_ALIGNMENT = 64


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)
