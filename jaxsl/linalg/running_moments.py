"""Running means, and a running square root of the scatter about them, in float64.

A scatter matrix would square the condition number. Its triangular root, updated by Householder
reflections, is as accurate as a QR factorisation of all the rows at once. A block that is well
conditioned loses nothing to its scatter matrix, and goes that quicker way.
"""

import functools
import threading
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import lapack, qr
from threadpoolctl import ThreadpoolController

from jaxsl.linalg.basis import RANK_ROUNDINGS

# The limit on threads is the whole process's, and two at once would each restore the other's.
_LIMITING = threading.Lock()
_PANEL_COLUMNS = 16
_TYPICAL_ROWS = 15
_LEAST_CONDENSED_ROWS = 1024
# A scatter matrix with this variance inflation keeps 13 digits, as a long stream's root does.
_MOST_INFLATION = 1e3
# Within this factor of 1, a column's squares neither overflow nor vanish.
_LONGEST = 1e100
# A narrow update is hundreds of tiny products. Threads gain it nothing, and on a busy machine they
# wait for each other and make it fifty times slower.
_LEAST_THREADED_COLUMNS = 1024

_thread_pools = functools.cache(ThreadpoolController)


@dataclass
class Moments:
    """For groups of weighted rows. A group's mean is `anchor + shift`.

    Attributes:
        pooled: whether all the groups share one root.
        total: (K,) each group's weight.
        anchor: (K, m) typical values of the group's own, which leave a constant column exactly
            zero and an off-centre one its digits.
        roots: (1 or K, m, m) triangles with `root.T @ root` the scatter, or (1 or K, m) if only
            its diagonal is wanted.
    """

    pooled: bool
    total: np.ndarray
    anchor: np.ndarray
    shift: np.ndarray
    roots: np.ndarray
    n_rows: int = 0

    @classmethod
    def empty(cls, width: int, *, pooled: bool = True, diagonal: bool = False) -> Self:
        roots = np.zeros((1, width) if diagonal else (1, width, width))
        return cls(pooled, np.zeros(1), np.zeros((1, width)), np.zeros((1, width)), roots)

    @property
    def root(self) -> np.ndarray:
        """Of the only group's covariance."""
        return self.roots[0] / np.sqrt(self.total[0])

    @property
    def rounding(self) -> float:
        """The relative error that a root has picked up, one row at a time."""
        return float(np.finfo(float).eps * (RANK_ROUNDINGS + np.sqrt(self.n_rows) / 4))

    def add(self, rows: np.ndarray, weight: np.ndarray) -> None:
        """Take in rows of the only group."""
        self._absorb(0, self._residuals(0, rows, weight))

    def add_by_group(self, rows: np.ndarray, weight: np.ndarray, groups: np.ndarray) -> None:
        order = np.argsort(groups, kind="stable")
        present, starts = np.unique(groups[order].astype(int), return_index=True)
        self.reserve(present[-1] + 1)
        residuals = [
            self._residuals(group, rows[members], weight[members])
            for group, members in zip(present, np.split(order, starts[1:]), strict=True)
        ]
        if self.pooled:
            return self._absorb(0, np.concatenate(residuals))
        for group, own in zip(present, residuals, strict=True):
            self._absorb(group, own)

    def reserve(self, count: int) -> None:
        """Make space for `count` groups."""
        if count > len(self.total):
            own_roots = () if self.pooled else ("roots",)
            for name in ("total", "anchor", "shift", *own_roots):
                old = getattr(self, name)
                more = np.zeros((count - len(old), *old.shape[1:]))
                setattr(self, name, np.concatenate([old, more]))

    def _residuals(self, group: int, rows: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Move the group's mean, and give rows whose scatter is what the group's has gained."""
        before = self.total[group]
        added = weight.sum()
        if before == 0:
            self.anchor[group] = typical_values(rows)
        residuals = np.empty((len(rows) + 1, rows.shape[1]))
        own = np.subtract(rows, self.anchor[group], out=residuals[:-1])
        mean = np.einsum("n,nj->j", weight / added, own)
        own -= mean
        if (weight != 1).any():
            own *= np.sqrt(weight)[:, None]
        # One more row carries the scatter between the old mean and the new rows' mean.
        gap = mean - self.shift[group]
        share = added / (before + added)
        residuals[-1] = np.sqrt(before * share) * gap
        self.shift[group] += share * gap
        self.total[group] += added
        self.n_rows += len(rows)
        return residuals

    def _absorb(self, which: int, residuals: np.ndarray) -> None:
        root = self.roots[which]
        if root.ndim == 1:
            root[:] = np.hypot(root, np.linalg.norm(residuals, axis=0))
        elif root.size:
            threads = 1 if len(root) < _LEAST_THREADED_COLUMNS else None
            with _LIMITING, _thread_pools().limit(limits=threads, user_api="blas"):
                rows = _condensed(residuals)
                root[:] = lapack.dtpqrt(0, min(_PANEL_COLUMNS, len(root)), root, rows)[0]


def _condensed(rows: np.ndarray) -> np.ndarray:
    """Few rows with the same scatter, by Cholesky's method, unless that would cost them digits."""
    if len(rows) < max(_LEAST_CONDENSED_ROWS, 4 * rows.shape[1]):
        return rows
    scatter = rows.T @ rows
    lengths = np.sqrt(np.diagonal(scatter))
    is_used = (lengths > 1 / _LONGEST) & (lengths < _LONGEST)
    if not is_used.any() or rows[:, ~is_used].any():
        return rows
    lengths = lengths[is_used]
    root, failed = lapack.dpotrf(scatter[is_used][:, is_used] / np.outer(lengths, lengths))
    if failed or not np.diagonal(lapack.dpotri(root)[0]).max() <= _MOST_INFLATION:
        return rows
    few = np.zeros((len(root), rows.shape[1]))
    few[:, is_used] = root * lengths
    return few


def typical_values(rows: np.ndarray) -> np.ndarray:
    """Each column's median over a few rows: `linalg.sampling.typical_row`, in float64."""
    few = rows[np.linspace(0, len(rows) - 1, _TYPICAL_ROWS).astype(int)]
    return np.sort(few, axis=0)[_TYPICAL_ROWS // 2]


def equivalent_rows(root: np.ndarray) -> np.ndarray:
    """Rows of equal weight with a mean of zero and second moments of `root.T @ root`."""
    return np.sqrt(len(root)) * np.concatenate([root, -root])


def without_rounding(root: np.ndarray, n_columns: int, floor: float | np.ndarray) -> np.ndarray:
    """An equivalent root, in which the first columns are exactly dependent where nearly so.

    Nearly is when a column is within `floor` of its length from a combination of the others.
    """
    columns = root[:, :n_columns]
    others = root[:, n_columns:]
    lengths = np.hypot.reduce(columns, axis=0)
    unit = columns / np.where(lengths > 0, lengths, 1)
    turn, triangle, order = qr(unit, pivoting=True, check_finite=False)
    floors = np.broadcast_to(floor, n_columns)[order]
    is_kept = np.abs(np.diagonal(triangle)) > floors[: len(triangle)]
    triangle[np.flatnonzero(is_kept).max(initial=-1) + 1 :] = 0
    return np.hstack([triangle[:, np.argsort(order)] * lengths, turn.T @ others])
