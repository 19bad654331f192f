"""Code matrices: a row for each class and a column for each two-class member.

An entry is the side that the member puts the class on, +1 or -1, or 0 if it never sees the class.
"""

import itertools
from typing import Any

import numpy as np

from jaxsl.runtime.limits import check_memory
from jaxsl.runtime.tracing import is_traced

Code = tuple[tuple[int, ...], ...]

_MAX_EXHAUSTIVE_CLASSES = 7
# A code is structure, so Python holds it, and each compiled program has copies as floats.
_BYTES_PER_ENTRY = 32


def one_vs_rest(n_classes: int) -> np.ndarray:
    _check_memory("OneVsRest", n_classes, n_classes)
    return 2 * np.eye(n_classes, dtype=np.int8) - 1


def one_vs_one(n_classes: int) -> np.ndarray:
    """The pairs (0, 1), (0, 2), ..., (1, 2), ..., each with its later class positive."""
    _check_memory("OneVsOne", n_classes, n_classes * (n_classes - 1) // 2)
    earlier, later = np.triu_indices(n_classes, 1)
    identity = np.eye(n_classes, dtype=np.int8)
    return identity[:, later] - identity[:, earlier]


def error_correcting(n_classes: int) -> np.ndarray:
    """Every split of a few classes; for more, rows of a Hadamard matrix of Sylvester's.

    Either way any two rows differ in just over half of the columns. The first row is all -1, so no
    two columns are complements.
    """
    if n_classes <= _MAX_EXHAUSTIVE_CLASSES:
        splits = itertools.product((-1, 1), repeat=n_classes - 1)
        return np.array([(-1, *split) for split in splits][1:], np.int8).T
    columns = np.arange(1, 1 << (n_classes - 1).bit_length())
    _check_memory("OutputCode", n_classes, len(columns))
    parity = np.bitwise_count(np.arange(n_classes)[:, None] & columns[None]) % 2
    return 2 * parity.astype(np.int8) - 1


def min_distance(code: np.ndarray) -> int:
    """The fewest columns that oppose two rows.

    A column that sees only one of the two may favour either, so half of any imbalance in the
    numbers of those is taken off.
    """
    seen = np.count_nonzero(code, axis=1)
    distance = _opposed(code) - np.abs(seen[:, None] - seen[None]) / 2
    return max(0, int(distance[np.triu_indices(len(code), 1)].min()))


def frozen(code: np.ndarray) -> Code:
    return tuple(map(tuple, code.tolist()))


def read_code(given: Any) -> Code:
    """The user's matrix of 0 and 1, or of -1, +1 and any zeros for classes left out."""
    if is_traced(given):
        raise TypeError("code is static and cannot be traced; close over a NumPy array.")
    code = np.asarray(given)
    if code.ndim != 2 or len(code) < 2 or not code.size:
        raise ValueError(f"code must be (classes, members), but its shape is {code.shape}.")
    if code.dtype.kind not in "biuf" or not np.isin(code, (-1, 0, 1)).all():
        raise ValueError("code must hold only 0 and 1, or only -1, 0 and +1.")
    code = code.astype(np.int8)
    code = code if (code < 0).any() else 2 * code - 1
    if (one_sided := code.max(axis=0) - code.min(axis=0) < 2).any():
        raise ValueError(
            f"Column {one_sided.argmax()} of code has no class on one of its sides; remove it."
        )
    if len(alike := np.argwhere(np.triu(_opposed(code) == 0, 1))):
        first, second = alike[0]
        raise ValueError(f"No column of code tells rows {first} and {second} apart; add one.")
    return frozen(code)


def _check_memory(wrapper: str, n_classes: int, n_members: int) -> None:
    work = f"{wrapper} would fit {n_members:,} members, by a {{}} code"
    remedy = "use OneVsRest or LDA" if n_members > n_classes else "use LDA or KNNClassifier"
    check_memory(work, (n_classes, n_members), np.int8, remedy, copies=_BYTES_PER_ENTRY)


def _opposed(code: np.ndarray) -> np.ndarray:
    work = "The code would be checked on {} pairs of classes"
    shape = (len(code), len(code))
    check_memory(work, shape, float, "use LDA or KNNClassifier", copies=3)
    one_way = (code > 0).astype(float) @ (code < 0).T
    return one_way + one_way.T
